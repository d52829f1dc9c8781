"""Entering each phase. Every change of phase goes through one of these, so each sets its timer and its hold."""

import math

from policy.queue.actions import MAX_BACKOFFS
from policy.queue.state import NO_NODES, NodeBackoff, Nodes, Nomination, Phase, Preemption, QueuedPod

NOMINATED_SECONDS = 20
"""Well over the scheduler's longest backoff, which is 10 s by default."""
DELEGATED_SECONDS = 3
"""How long the scheduler has to evict the victims that our preempt verb agreed to."""
SCHEDULING_SECONDS = 30
"""How long a pod that has passed filter keeps its room without being bound."""
PREBIND_SECONDS = 600
"""So much longer, if the scheduler may be waiting for a device to attach, a volume to be made or a gang to gather."""
RECHECK_SECONDS = 30
"""How long we count on an eviction that the watch has not shown."""
FREE_NOMINATIONS = 3
"""So many nodes outside the scheduler's sample are tried before anyone is evicted. Later ones come with pauses."""
_VICTIMS_ROOM_RETRIES = 3
"""The scheduler's cache can be seconds behind ours, and giving up would waste the evictions."""
_PAUSE_PER_FAILURE = 0.5
_MAX_PAUSE_SECONDS = 5


def unschedulable(queued: QueuedPod) -> QueuedPod:
    """Gives up the room, and the nomination if there is one, and looks at every node afresh."""
    return _enter(queued, Phase.UNSCHEDULABLE)._replace(changed=None, abandoned=queued.observed.nominated)


def nominated(queued: QueuedPod, node: str, found: NodeBackoff, now: float, hold: bool) -> QueuedPod:
    """Without `hold`, the nomination only asks the scheduler whether the node passes its own filters.

    When victims have just gone, an attempt that began too early may yet undo the nomination, so it gets retries.
    """
    earlier = queued.backoffs.get(node)
    backoff = earlier if earlier and earlier.applies_to(found.free, found.generation) else found
    retries = _VICTIMS_ROOM_RETRIES if queued.victims_room else 1
    nomination = Nomination(backoff, retries=retries if queued.is_preempting and node == queued.node else 0)
    entered = _enter(queued, Phase.NOMINATED, now + NOMINATED_SECONDS, node, hold)
    return entered._replace(nomination=nomination, abandoned="")


def nomination_failed(queued: QueuedPod, strikes: int, now: float) -> QueuedPod:
    backoffs = {node: backoff for node, backoff in queued.backoffs.items() if node != queued.node}
    if queued.nomination and strikes:
        backoff = queued.nomination.backoff
        backoffs[queued.node] = backoff._replace(strikes=backoff.strikes + strikes)
        queued = queued._replace(backoffs=dict(list(backoffs.items())[-MAX_BACKOFFS:]))
    failures = queued.failed_nominations + bool(strikes)
    queued = unschedulable(queued)._replace(failed_nominations=failures, abandoned=queued.node)
    if not strikes or failures < FREE_NOMINATIONS:
        return queued
    pause_ends = now + min(failures * _PAUSE_PER_FAILURE, _MAX_PAUSE_SECONDS)
    return search_again(queued._replace(explore_after=pause_ends), pause_ends)


def evicting(queued: QueuedPod, node: str, preemption: Preemption) -> QueuedPod:
    """It needs no timer, as it always has a next action."""
    return _enter(queued, Phase.EVICTING, math.inf, node, hold=True)._replace(preemption=preemption, abandoned="")


def awaiting_victims(queued: QueuedPod, node: str, preemption: Preemption, now: float) -> QueuedPod:
    entered = _enter(queued, Phase.AWAITING_VICTIMS, now + RECHECK_SECONDS, node, hold=True)
    abandoned = "" if queued.abandoned == node else queued.abandoned
    return entered._replace(preemption=preemption._replace(remaining=()), changed=None, abandoned=abandoned)


def delegated(queued: QueuedPod, now: float) -> QueuedPod:
    ends = now + DELEGATED_SECONDS
    return _enter(queued, Phase.DELEGATED, ends)._replace(preempt_after=ends, delegations=queued.delegations + 1)


def scheduling(queued: QueuedPod, now: float, may_wait: bool = False) -> QueuedPod:
    ends = now + SCHEDULING_SECONDS + (PREBIND_SECONDS if may_wait else 0)
    entered = _enter(queued, Phase.SCHEDULING, ends, hold=queued.holds_room)
    return entered._replace(abandoned="", vetoed="", errors=0, delegations=0)


def attempt_failed(queued: QueuedPod, now: float) -> QueuedPod:
    """The pod passed filter and was not bound. It keeps its room until a search has judged it afresh."""
    if queued.fallback or not queued.holds_room:
        return unschedulable(queued)
    return awaiting_victims(queued, queued.node, Preemption(incidental=True), now)


def done(queued: QueuedPod) -> QueuedPod:
    return _enter(queued, Phase.DONE)._replace(abandoned="", search_at=math.inf, victims_room=None)


def search_again(queued: QueuedPod, when: float) -> QueuedPod:
    return queued._replace(search_at=min(when, queued.search_at))


def with_changed(queued: QueuedPod, nodes: Nodes) -> QueuedPod:
    if queued.changed is None or nodes == NO_NODES:
        return queued
    return queued._replace(changed=nodes if nodes is None or not queued.changed else queued.changed | nodes)


def _enter(
    queued: QueuedPod, phase: Phase, deadline: float = math.inf, node: str = "", hold: bool = False
) -> QueuedPod:
    return queued._replace(
        phase=phase,
        deadline=deadline,
        node=node or queued.node,
        holds_room=hold,
        nomination=None,
        preemption=Preemption(),
        search=None,
        changed=NO_NODES,
    )
