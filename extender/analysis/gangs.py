"""What `explain` says of a gang, and of the whole nodes that a workload holds."""

from collections.abc import Collection, Sequence

from extender.analysis import inquiry as inquiries
from extender.analysis import subjects
from extender.analysis.evictions import Preemptions
from extender.analysis.inquiry import Inquiry
from extender.analysis.subjects import Subject
from extender.cache.cluster import Cluster
from policy.model.fields import Json
from policy.model.gangs import Gang
from policy.model.pods import Pod
from policy.placement.verdict import PodCost
from policy.planning.fit import Misfit
from policy.planning.plan import Plan
from policy.planning.workload import Workload


def of_subjects(cluster: Cluster, found: Sequence[Subject]) -> list[Gang]:
    """The gangs that a pod or a workload is in. If a workload has no pods yet, this puts them in the snapshot."""
    pods = [subject.pod for subject in found]
    if any(pod.attributes.gang for pod in pods) and any(subject.replica for subject in found):
        pods = subjects.members(found)
        if not any((gang := cluster.gangs.of(pod)) and gang.members for pod in pods):
            for pod in pods:
                cluster.pods.put(pod.uid, pod)
    gangs = {gang.key: gang for pod in pods if (gang := cluster.gangs.of(pod)) and gang.members}
    return [gang for gang in gangs.values() if gang.size > 1 or gang.problem]


def judge(inquiry: Inquiry, gang: Gang, nodes: Sequence[str], schedulers: Collection[str], live: bool) -> Json:
    """A gang that is running whole is judged as if it were new. Of any other, the members that have yet to start."""
    report: Json = {"name": gang.name, "size": gang.size, "members": len(gang.members), "canStart": False}
    report |= {"cause": None, "placements": [], "victims": [], "terminating": [], "moves": []}
    pods = [member for member in gang.members if not member.node] or gang.members
    size = max(gang.size - gang.succeeded - (len(gang.members) - len(pods)), 1)
    if gang.problem or len(pods) < size:
        return report | {"cause": gang.problem or f"{gang.size - size + len(pods)} of {gang.size} members exist"}
    members = inquiries.only(inquiry.made_again(pods))
    as_new = gang._replace(members=()) if inquiry.scenario.removed else gang
    workload = Workload(gang.key, members, size, as_new)
    preemptions = Preemptions(inquiry, workload, schedulers, live)
    if not preemptions.is_served:
        return report | {
            "cause": f"its scheduler, {workload.pod.attributes.scheduler}, is not known to call dra-extender"
        }
    if not isinstance(plan := preemptions.plan(nodes), Plan):
        return report | {"cause": plan.describe(workload), "moves": preemptions.moves(nodes)}
    charged = (inquiry.charge(m, PodCost({}, {}, ())) for m in members if m.pod.uid in plan.by_uid)
    if over := next(filter(None, charged), None):
        return report | {"cause": over.detail}
    placements = [
        {"pod": str(p.pod_info.pod), "node": p.node, "devices": [r.device.to_json() for r in p.pod_info.results]}
        for p in plan.placements
    ]
    cause = None if plan.is_ready else "other pods have to go first"
    return report | preemptions.names(plan) | {"canStart": plan.is_ready, "cause": cause, "placements": placements}


def held_nodes(inquiry: Inquiry, pod: Pod) -> Json | None:
    """The whole nodes that are held for the pod's workload, and the waiting pods that would otherwise fit there."""
    cluster, gang = inquiry.cluster, inquiry.cluster.gangs.of(pod)
    owners = [member.uid for member in gang.members] if gang else [pod.uid]
    records = [other.pending.plan for other in map(cluster.pods.items.get, owners) if other and other.pending]
    if not (nodes := sorted({record.node for record in records if record and record.holds_node})):
        return None
    kept_out = []
    for other in map(cluster.pods.items.__getitem__, cluster.unbound.difference(owners)):
        (member,) = inquiry.made_again([other])
        if other.attributes.priority <= pod.attributes.priority and not isinstance(member, Exception):
            fit = inquiry.fit(member)
            kept_out += [str(other)] if any(not isinstance(fit.judge(node), Misfit) for node in nodes) else []
    return {"nodes": nodes, "keepsOut": sorted(kept_out)}
