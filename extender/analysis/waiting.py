"""Says what stops a pending pod now, and groups all such pods by that."""

from collections import Counter
from collections.abc import Hashable
from datetime import datetime
from typing import NamedTuple

from extender.analysis import inquiry as inquiries
from extender.analysis import shortage, stalls
from extender.analysis.inquiry import ClaimUnavailable, Inquiry
from extender.cache.cluster import Cluster
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.placement.verdict import OUR_SUMMARY
from policy.planning.workload import Member

_DISTANT = [shortage.MEANINGS[cause] for cause in (shortage.TOO_FEW, shortage.WRONG_MODEL, shortage.NONE)]
"""Nodes that could never take the pod say less about it than any others, however many they are."""


class Cause(NamedTuple):
    """The `cause` is the same for like pods, and the `message` is about one."""

    cause: str
    message: str


def before_verdict(pod: Pod, now: float, fits: bool) -> Cause | None:
    """What our verdict does not show: a gate, a scheduler that has not tried the pod, or one that differs from us."""
    pending, scheduler = pod.pending, pod.attributes.scheduler
    if pod.node or not pending:
        return None
    if gates := ", ".join(pending.gates):
        return Cause(f"scheduling gate {gates}", f"No scheduler will try it while it has the scheduling gate {gates}.")
    if pending.failure is None and pod.created:
        age = _duration(now - datetime.fromisoformat(pod.created).timestamp())
        return Cause(f"not tried by scheduler {scheduler}", f"Scheduler {scheduler} has not tried it, for {age}.")
    if pending.failure and (fits or not OUR_SUMMARY.search(pending.failure)):
        cause = f"fits now, but scheduler {scheduler} has refused it"
        return Cause(cause, f"Scheduler {scheduler} says: {pending.failure}")
    return None


def groups(cluster: Cluster, pods: list[Pod], now: float) -> list[Json]:
    """The largest first. Each has the message of its first pod."""
    found: dict[str, Json] = {}
    inquiry, judged = Inquiry(cluster), dict[Hashable, Cause | None]()
    for pod in sorted(pods, key=str):
        cause, message = _cause(inquiry, pod, now, judged)
        found.setdefault(cause, {"cause": cause, "pods": [], "message": message})["pods"].append(str(pod))
    return sorted(found.values(), key=lambda group: (-len(group["pods"]), group["cause"]))


def _cause(inquiry: Inquiry, pod: Pod, now: float, judged: dict[Hashable, Cause | None]) -> Cause:
    """No scheduler tries a pod whose claims are not ready, so a refusal on every node comes before that."""
    pending, first = pod.pending, before_verdict(pod, now, fits=True)
    if first and pending and pending.gates:
        return first
    if stall := stalls.of_claims(inquiry.cluster, pod):
        return Cause(*stall)
    try:
        member = inquiry.member(pod)
    except ClaimUnavailable as error:
        return Cause(error.cause, str(error))
    if pending and (node := pending.plan.node if pending.plan else pending.nominated):
        return Cause("nominated, and waiting for its room", f"It is nominated for node {node}.")
    made = [c.key if c.results is not None or c.terminating else c.spec for c in member.claims]
    where = pending and (pod.constraints, pod.volumes, pending.failure is None)
    likeness = (pod.namespace, pod.resources, pod.attributes, where, *made, *(bool(ref.name) for ref in pod.claims))
    if likeness not in judged:
        judged[likeness] = _verdict(inquiry, member, untried=bool(first and pending and pending.failure is None))
    return judged[likeness] or first or Cause("fits now", "A node would take it.")


def _verdict(inquiry: Inquiry, member: Member, untried: bool) -> Cause | None:
    names = sorted(inquiry.cluster.ledger.node_infos)
    allowed, excluded = inquiry.allowed_nodes(member, names)
    verdicts = inquiry.verdicts(member, allowed)
    if not all(verdict.reason for verdict in verdicts) or (untried and not any(v.ends_attempt for v in verdicts)):
        return None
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


def _duration(seconds: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= 2 * pair[0]), (1, "s"))
    return f"{max(int(seconds // size), 0)}{unit}"
