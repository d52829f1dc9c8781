"""What a controller should do next for a waiting pod, and when."""

import math
from dataclasses import dataclass

from policy.model.pending import PlanRecord
from policy.queue.state import NO_NODES, Nodes, Phase, QueuedPod, Search, Step

MAX_BACKOFFS = 200
"""After failing on this many nodes, a pod tries an unoffered node only when that node changes."""
_MAX_NOMINATIONS = 3
"""The scheduler clears a preemptor's nomination whenever it sees no marked victim. We restore it this often."""


@dataclass(frozen=True)
class FindNode:
    """Look for a node that fits now, among `preferred` and then `others`."""

    preferred: tuple[str, ...]
    others: Nodes


@dataclass(frozen=True)
class FreeClaims:
    """Deallocate the claims that a failed attempt left on a node where the pod does not fit."""


@dataclass(frozen=True)
class FindVictims:
    """Look for the best plan among `preferred` or, if they have none, among `others`."""

    preferred: tuple[str, ...]
    others: Nodes


@dataclass(frozen=True)
class CheckVictims:
    """Ask the API server whether all of these could be evicted."""

    node: str
    victims: tuple[str, ...]


@dataclass(frozen=True)
class RecordPlan:
    """Write the pod's PreemptionPlanned condition, or remove it."""

    plan: PlanRecord | None


@dataclass(frozen=True)
class Evict:
    """Evict one victim."""

    uid: str


@dataclass(frozen=True)
class MarkVictim:
    """Give an evicted pod the scheduler's own reason, by which the scheduler knows to look for no other victims."""

    uid: str


@dataclass(frozen=True)
class Nominate:
    """Set the pod's nominatedNodeName, or clear it, unless the pod has changed since `version`."""

    node: str
    version: int


@dataclass(frozen=True)
class ReportPause:
    """Record an Event that says why the pod has stopped preempting, and who took its room on this node."""

    node: str


Action = FindNode | FreeClaims | FindVictims | CheckVictims | RecordPlan | Evict | MarkVictim | Nominate | ReportPause


def next_action(queued: QueuedPod, now: float) -> Action | None:
    if now < queued.paused_until:
        return None
    if queued.phase is Phase.EVICTING:
        return _eviction_step(queued)
    if queued.unmarked:
        return MarkVictim(queued.unmarked[0])
    if queued.unreported_loss:
        return ReportPause(queued.unreported_loss)
    if queued.search:
        return _search_step(queued, queued.search, now)
    if (node := _nomination_to_write(queued)) is not None:
        return Nominate(node, queued.observed.version)
    return RecordPlan(plan) if (plan := _plan_to_record(queued)) != queued.observed.plan else None


def due_at(queued: QueuedPod, now: float) -> float:
    """When the pod next needs a controller's turn if no event comes. Infinite for a pod at rest."""
    unpaused = max(now, queued.paused_until)
    work = unpaused if queued.wants_search or next_action(queued, unpaused) else math.inf
    return min(work, queued.deadline, queued.search_at)


def is_finished(queued: QueuedPod) -> bool:
    return queued.phase is Phase.DONE and not next_action(queued, math.inf)


def _eviction_step(queued: QueuedPod) -> Action:
    """The plan is recorded before the first eviction, so that a new process carries it on."""
    preemption = queued.preemption
    if not preemption.checked:
        return CheckVictims(queued.node, preemption.remaining)
    if (plan := _plan_to_record(queued)) != queued.observed.plan:
        return RecordPlan(plan)
    return Evict(preemption.remaining[0])


def _plan_to_record(queued: QueuedPod) -> PlanRecord | None:
    """The scheduler's preemptions are recorded too, as it drops its nomination whenever a call to us fails."""
    node, preemption = queued.fallback or (queued.node, queued.preemption)
    if preemption.victims:
        return PlanRecord(node, preemption.victims)
    waits = queued.fallback or queued.phase is Phase.AWAITING_VICTIMS
    theirs = queued.proposed.get(node) if waits and queued.victims_room else None
    return PlanRecord(node, theirs) if theirs else None


def _nomination_to_write(queued: QueuedPod) -> str | None:
    observed = queued.observed
    if queued.nomination and not queued.nomination.requeued:
        if observed.nominated != queued.node:
            return queued.node
        # Only a change requeues the pod. Removing our condition is one; without that, clear and set again.
        return None if observed.plan and not _plan_to_record(queued) else ""
    if queued.preemption.started and observed.nominated != queued.node:
        return queued.node if queued.preemption.nominations < _MAX_NOMINATIONS else None
    if queued.preemption.incidental and not queued.preemption.nominations and observed.nominated != queued.node:
        return queued.node  # Others see the hold by it. Only once: the scheduler clears it if no victim is marked.
    return "" if queued.abandoned else None


def _search_step(queued: QueuedPod, search: Search, now: float) -> Action:
    if search.step is Step.CLAIMS:
        return FreeClaims()
    awaiting = queued.phase is Phase.AWAITING_VICTIMS
    if awaiting and search.step is Step.VICTIMS:
        return FindVictims((queued.node,), NO_NODES)
    offered = [node for node in queued.offer.nodes if search.nodes is None or node in search.nodes]
    preferred = tuple(dict.fromkeys((queued.node, *offered) if awaiting else offered))
    exhausted = search.nodes is None and len(queued.backoffs) >= MAX_BACKOFFS
    ruled_out = queued.offer.complete and not queued.for_devices
    others = NO_NODES if ruled_out or now < queued.explore_after or exhausted else search.nodes
    return FindNode(preferred, others) if search.step is Step.NODE else FindVictims(preferred, others)
