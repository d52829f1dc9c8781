"""Says what stops a pending pod now, and groups all such pods by that."""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import NamedTuple

from extender.analysis import gangs, shortage, stalls
from extender.analysis import inquiry as inquiries
from extender.analysis.inquiry import ClaimUnavailable, Inquiry
from extender.analysis.snapshot import Reading
from extender.cache import devices_asked
from extender.cache.cluster import Cluster
from policy.admission.routing import DEFAULT_SCHEDULER
from policy.model.fields import Json
from policy.model.gangs import Gang
from policy.model.pods import Pod, seconds
from policy.placement.verdict import OUR_SUMMARY
from policy.planning import steps
from policy.planning.plan import Plan
from policy.planning.solver import Solver
from policy.planning.workload import Member, Workload, priority_of

_DISTANT = [shortage.MEANINGS[cause] for cause in (shortage.TOO_FEW, shortage.WRONG_MODEL, shortage.NONE)]
"""Nodes that could never take the pod say less about it than any others, however many they are."""
_NODES_AT_ONCE = 50
"""A pod goes on the best of so many nodes, which keeps a long list of pods quick."""
_NAMES_SHOWN = 5


class Cause(NamedTuple):
    """The `cause` is the same for like pods, and the `message` is about one."""

    cause: str
    message: str


_FITS = Cause("fits now", "A node would take it.")
_OVERTAKEN = Cause(
    "the free room goes to pods ahead", "It would fit alone, but pods of higher priority or age go first."
)


def before_verdict(pod: Pod, now: float, fits: bool) -> Cause | None:
    """What our verdict does not show: a gate, a scheduler that has not tried the pod, or one that differs from us."""
    pending, scheduler = pod.pending, pod.attributes.scheduler
    if pod.node or not pending:
        return None
    if gates := ", ".join(pending.gates):
        return Cause(f"scheduling gate {gates}", f"No scheduler will try it while it has the scheduling gate {gates}.")
    if pending.failure is None and pod.created:
        age = duration(now - seconds(pod.created))
        return Cause(f"not tried by scheduler {scheduler}", f"Scheduler {scheduler} has not tried it, for {age}.")
    if pending.failure and (fits or not OUR_SUMMARY.search(pending.failure)):
        cause = f"fits now, but scheduler {scheduler} has refused it"
        return Cause(cause, f"Scheduler {scheduler} says: {pending.failure}")
    return None


def groups(reading: Reading, shown: Collection[Pod], now: float) -> list[Json]:
    """The largest first. Each has the message of its first pod. A gang, or a pod that holds nodes, has its own.

    Workloads are judged by priority and then by age, and each that fits takes its room from those after it.
    """
    cluster, judge, uids = reading.cluster, _Judge(reading, now), {pod.uid for pod in shown}
    found: dict[Hashable, list[tuple[Pod, Cause]]] = {}
    heads: dict[Hashable, Json] = {}
    for gang, pods in _workloads(cluster):
        cause = judge.of_gang(gang, pods) if gang else judge.of_pod(pods[0])
        if not (own := [pod for pod in pods if pod.uid in uids]):
            continue
        holds_nodes = any(pod.pending and pod.pending.plan and pod.pending.plan.holds_node for pod in pods)
        if hold := gangs.held_nodes(judge.inquiry, pods[0]) if holds_nodes else None:
            cause = _holding(hold)
        key, name = pods[0].uid if gang or hold else cause.cause, gang.name if gang else None
        heads[key] = {"cause": f"{name}: {cause.cause}" if gang else cause.cause, "gang": name, "hold": hold}
        found.setdefault(key, []).extend((pod, cause) for pod in own)
    rows = [
        heads[key] | _describe(cluster, sorted(own, key=lambda pair: str(pair[0])), now) for key, own in found.items()
    ]
    return sorted(rows, key=lambda group: (-len(group["pods"]), group["cause"]))


def _workloads(cluster: Cluster) -> list[tuple[Gang | None, list[Pod]]]:
    """The unbound pods, in the order in which they get room. A member that may start alone is in no gang here."""
    found: dict[Hashable, tuple[Gang | None, list[Pod]]] = {}
    for pod in sorted(map(cluster.pods.items.__getitem__, cluster.unbound), key=lambda pod: (pod.created, str(pod))):
        gang = cluster.gangs.of(pod)
        if gang and (gang.key in found or gang.problem or _still_to_start(gang) > 1):
            found.setdefault(gang.key, (gang, []))[1].append(pod)
        else:
            found[pod.uid] = None, [pod]
    return sorted(found.values(), key=lambda one: -min(priority_of(pod, one[0]) for pod in one[1]))


def _still_to_start(gang: Gang) -> int:
    return gang.size - gang.succeeded - sum(bool(member.node) for member in gang.members)


def _holding(hold: Json) -> Cause:
    kept_out = f" That keeps out {_some(hold['keepsOut'])}." if hold["keepsOut"] else ""
    return Cause("holding nodes until their pods end", f"It holds {_some(hold['nodes'])}.{kept_out}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)


def _describe(cluster: Cluster, judged: list[tuple[Pod, Cause]], now: float) -> Json:
    """The group has the age of its oldest pod, and the priority of its highest."""
    pods = [pod for pod, _ in judged]
    details: list[Json] = [
        {
            "pod": str(pod),
            "namespace": pod.namespace,
            "priority": priority_of(pod, cluster.gangs.of(pod)),
            "ageSeconds": max(int(now - seconds(pod.created)), 0) if pod.created else None,
            "devices": dict(devices_asked.by_class(cluster, [pod])),
        }
        for pod in pods
    ]
    return {
        "pods": list(map(str, pods)),
        "message": judged[0][1].message,
        "namespaces": sorted({pod.namespace for pod in pods}),
        "priority": max(one["priority"] for one in details),
        "ageSeconds": max((one["ageSeconds"] for one in details if one["ageSeconds"] is not None), default=None),
        "devices": dict(sorted(devices_asked.by_class(cluster, pods).items())),
        "details": details,
    }


class _Judge:
    """Finds each cause in the cluster as it is, and gives out the room that is free in a scenario of its own."""

    def __init__(self, reading: Reading, now: float) -> None:
        self.inquiry, self._room = Inquiry(reading.cluster, reading.live), Inquiry(reading.cluster, reading.live)
        self._reading, self._now, self._nodes = reading, now, sorted(reading.cluster.ledger.node_infos)
        self._judged: dict[Hashable, Cause | list[str]] = {}
        """For like pods, why no node takes them, or else the nodes that may still have room."""

    def of_pod(self, pod: Pod) -> Cause:
        """No scheduler tries a pod whose claims are not ready, so a refusal on every node comes before that."""
        if not isinstance(member := self._member(pod), Member):
            return member
        pending, first = pod.pending, before_verdict(pod, self._now, fits=True)
        if pending and (node := pending.plan.node if pending.plan else pending.nominated):
            return Cause("nominated, and waiting for its room", f"It is nominated for node {node}.")
        untried = bool(first and pending and pending.failure is None)
        likeness = (member.signature, pod.attributes, pod.volumes, untried, *self._claims_of(pod, member))
        if likeness not in self._judged:
            self._judged[likeness] = _verdict(self.inquiry, member, self._nodes, untried)
        if isinstance(nodes := self._judged[likeness], Cause):
            return nodes
        may_never_be_tried = untried and pod.attributes.scheduler not in (*self._reading.schedulers, DEFAULT_SCHEDULER)
        while nodes and not (may_never_be_tried or self._place(pod, nodes[:_NODES_AT_ONCE])):
            del nodes[:_NODES_AT_ONCE]
        return (first or _FITS) if nodes or untried else _OVERTAKEN

    def of_gang(self, gang: Gang, pods: list[Pod]) -> Cause:
        members = [self._member(pod) for pod in pods]
        if causes := [member for member in members if isinstance(member, Cause)]:
            return causes[0]
        report = gangs.judge(self.inquiry, gang, self._nodes, self._reading.schedulers, self._reading.live)
        size = _still_to_start(gang)
        if not report["canStart"]:
            return Cause(report["cause"], f"{size} of its members must start together.")
        workload, room = Workload(gang.key, list(map(self._room.member, pods)), size, gang), self._room
        if not isinstance(plan := steps.finish(Solver(room.planner, room.scenario).solve(workload, self._nodes)), Plan):
            return _OVERTAKEN
        for placement in plan.placements:
            room.scenario.place(placement.pod_info, placement.claims)
        return Cause(_FITS.cause, f"There is room for the {size} members that must start together.")

    def _member(self, pod: Pod) -> Member | Cause:
        if pod.pending and pod.pending.gates and (gated := before_verdict(pod, self._now, fits=True)):
            return gated
        if stall := stalls.of_claims(self.inquiry.cluster, pod):
            return Cause(*stall)
        try:
            return self.inquiry.member(pod)
        except ClaimUnavailable as error:
            return Cause(error.cause, str(error))

    def _claims_of(self, pod: Pod, member: Member) -> list[object]:
        """What a signature leaves out: whether each claim has been made, and whether it is being deleted."""
        return [*(bool(ref.name) for ref in pod.claims), *(claim.terminating and claim.key for claim in member.claims)]

    def _place(self, pod: Pod, nodes: list[str]) -> bool:
        return bool(self._room.place_on_best(self._room.member(pod), nodes))


def _verdict(inquiry: Inquiry, member: Member, names: list[str], untried: bool) -> Cause | list[str]:
    """The nodes that take the pod, or else why none does. That it has not been tried says more than a lack of room."""
    allowed, excluded = inquiry.allowed_nodes(member, names)
    verdicts = inquiry.verdicts(member, allowed)
    fitting = [node_info.node.name for node_info, verdict in zip(allowed, verdicts, strict=True) if not verdict.reason]
    if fitting or (untried and not any(verdict.ends_attempt for verdict in verdicts)):
        return fitting
    counts, examples = Counter[str](), dict[str, str]()
    for node_info, verdict, short in zip(allowed, verdicts, inquiry.shortages(member, allowed, verdicts), strict=True):
        cause = shortage.MEANINGS[short.cause] if short else inquiries.cause_of(verdict)
        counts[cause] += 1
        examples.setdefault(
            cause, f"On {node_info.node.name}: {short.message if short else verdict.describe(node_info)}"
        )
    counts += excluded
    far = [*_DISTANT, inquiries.RULED_OUT]
    cause = min(counts, key=lambda c: (far.index(c) if c in far else -1, -counts[c]), default="there are no nodes")
    return Cause(cause, examples.get(cause, ""))


def duration(age: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "m")) if age >= 2 * pair[0]), (1, "s"))
    return f"{max(int(age // size), 0)}{unit}"
