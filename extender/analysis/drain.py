"""Works out where the pods of drained nodes would go, whose eviction a budget would block, and what would be lost."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

from extender.analysis import inquiry as inquiries
from extender.analysis.inquiry import ClaimUnavailable, Inquiry
from extender.cache.cluster import Cluster
from policy.devices import eviction
from policy.devices.eviction import Stay
from policy.model import quantity
from policy.model.fields import Json
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.placement import budgets
from policy.planning.workload import Member
from policy.state import node_info
from policy.state.node_info import PodInfo

_MAX_ORDERS = 3


class _Outcome(NamedTuple):
    """Of placing the pods in one order. Pods are named by UID."""

    nodes: dict[str, str]
    causes: dict[str, dict[str, int]]
    """For each stranded pod, the number of nodes for each cause."""
    unknown: list[str]


def check(cluster: Cluster, drained: list[str]) -> Json:
    """Each pod goes to its best score, and nobody is preempted.

    A drain evicts in no fixed order, so a pod is stranded only if it also finds no room when it goes first.
    """
    listed = cluster.ledger.node_infos
    choices = cache(lambda constraints: sum(constraints.admit(n.node) for n in listed.values()))
    held = [pod_info for name in drained for pod_info in listed[name].pods.values()]
    held.sort(key=lambda pod_info: _order(pod_info, choices(pod_info.pod.constraints)))
    moving = [p for p in held if not (p.pod.attributes.daemon or p.pod.attributes.mirror or p.pod.terminating)]
    order = pods = [pod_info.pod for pod_info in moving]
    outcomes = [_place_all(cluster, drained, order)]
    while outcomes[-1].causes and len(outcomes) < _MAX_ORDERS:
        stranded = outcomes[-1].causes
        if order == (order := sorted(order, key=lambda pod: (-pod.attributes.priority, pod.uid not in stranded))):
            break
        outcomes.append(_place_all(cluster, drained, order))
    nodes, causes, unknown = min(outcomes, key=lambda outcome: len(outcome.causes))
    entries = {
        p.pod.uid: {"pod": str(p.pod), "from": p.node, "requests": quantity.format_amounts(p.total)} for p in moving
    }
    return {
        "nodes": drained,
        "moves": [entry | {"to": nodes[uid]} for uid, entry in entries.items() if uid in nodes],
        "stranded": [entry | {"causes": causes[uid]} for uid, entry in entries.items() if uid in causes],
        "blocked": list(_blocked(cluster, pods, nodes)),
        "lost": list(_lost(cluster, pods)),
        "gangs": list(_broken_gangs(cluster, pods)),
        "skipped": len(held) - len(moving),
        "notModelled": unknown,
    }


def _order(pod_info: PodInfo, choices: int) -> tuple[object, ...]:
    """By priority, then size, then how few nodes the pod may use. Names order only pods that are alike."""
    pod, total = pod_info.pod, sorted(pod_info.total.items())
    asks = choices, total, repr(pod.constraints)
    return -pod.attributes.priority, -node_info.dominant_size(total), asks, pod.created, str(pod)


def _place_all(cluster: Cluster, drained: list[str], pods: list[Pod]) -> _Outcome:
    """Those that find no room try again while others find some, as one may have to be beside another."""
    inquiry, others = Inquiry(cluster, cordoned=drained), sorted(cluster.ledger.node_infos.keys() - set(drained))
    again = dict(zip((pod.uid for pod in pods), inquiry.made_again(pods), strict=True))
    waiting, nodes = [member for member in again.values() if isinstance(member, Member)], dict[str, str]()
    unknown = list(dict.fromkeys(name for member in waiting for name in inquiry.fit(member).unknown))
    tried = waiting
    while tried:
        placed = {m.pod.uid: node for m in tried if (node := inquiry.place_on_best(m, others))}
        nodes |= placed
        waiting = [member for member in waiting if member.pod.uid not in placed]
        tried = [member for member in waiting if placed and inquiry.fit(member).filters.binds_copies]
    causes = {uid: {error.cause: len(others)} for uid, error in again.items() if isinstance(error, ClaimUnavailable)}
    for member in waiting:
        allowed, excluded = inquiry.allowed_nodes(member, others)
        refused = Counter(map(inquiries.cause_of, inquiry.verdicts(member, allowed)))
        causes[member.pod.uid] = dict((refused + excluded).most_common())
    return _Outcome(nodes, causes, unknown)


def _lost(cluster: Cluster, pods: list[Pod]) -> Iterator[Json]:
    """The pods that nothing would make again."""
    for pod in pods:
        cause = eviction.why_unmovable(pod, {}, cluster.jobs.items, pods)
        if cause in (Stay.NO_CONTROLLER, Stay.FAILS_JOB):
            yield {"pod": str(pod), "from": pod.node, "message": cause.meaning}


def _broken_gangs(cluster: Cluster, pods: list[Pod]) -> Iterator[Json]:
    """Those that would be left with fewer members than they need."""
    going = {pod.uid for pod in pods}
    for _, gang in sorted({gang.key: gang for pod in pods if (gang := cluster.gangs.of(pod))}.items()):
        left = sum(bool(member.node) and member.uid not in going for member in gang.members)
        if gang.size > 1 and left + gang.succeeded < gang.size:
            leaving = [str(member) for member in gang.members if member.uid in going]
            yield {"gang": f"{gang.key[0]}/{gang.name}", "size": gang.size, "pods": leaving, "left": left}


def _blocked(cluster: Cluster, pods: list[Pod], moved: Collection[str]) -> Iterator[Json]:
    """A drain retries, and a budget fills again as each replacement starts. So only pods with none use it up.

    A replacement cannot start while another pod keeps their shared claim on a drained node.
    """
    known = [_with_status(budget, cluster) for budget in cluster.budgets.items.values()]
    claims = Counter(key for pod in pods for key in pod.claim_keys())
    tied = {key for key, users in claims.items() if users > 1 and (c := cluster.claims.items.get(key)) and c.reach}
    restarting = [p.uid for p in pods if p.uid in moved and p.attributes.controller and tied.isdisjoint(p.claim_keys())]
    lost = budgets.allowed(known, [pod for pod in pods if pod.uid not in restarting])
    uids, spent = {pod.uid for pod in lost}, Counter(budget for pod in lost for budget in budgets.spent_by(known, pod))
    for pod in pods:
        own = budgets.covering(known, pod)
        if own and pod.uid not in uids and not budgets.allowed(own, [pod], spent):
            names = [budget.name for budget in own]
            if len(own) > 1:
                message = f"it is under more than one budget: {', '.join(names)}"
            elif own[0].allowed:
                message = f"budget {names[0]} would be used up by pods that do not start again"
            else:
                message = f"budget {names[0]} allows no disruption"
            yield {"pod": str(pod), "from": pod.node, "budgets": names, "message": message}


def _with_status(budget: Budget, cluster: Cluster) -> Budget:
    """One that is written by hand has no status, so its running pods are taken to be all, and healthy."""
    if not budget.unobserved:
        return budget
    key, number, is_percent = budget.unobserved
    running = sum(bool(budgets.covering([budget], p.pod)) for p in cluster.ledger.pod_infos.values())
    number = -(-number * running // 100) if is_percent else number
    return budget._replace(allowed=max(running - number, 0) if key == "minAvailable" else number)
