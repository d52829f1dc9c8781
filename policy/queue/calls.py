"""A waiting pod's state after an API call for it has succeeded or failed."""

from policy.queue import events, phases
from policy.queue.actions import CheckVictims, Evict, FreeClaims, MarkVictim, Nominate, RecordPlan, ReportPause
from policy.queue.state import Phase, QueuedPod

MAX_ERRORS = 6
"""After so many failures in a row, a call that the API server keeps answering with an error is given up."""
REFUSED_SECONDS = 30
_REFUSALS = (400, 403, 422)
_OUTDATED = (404, 409)
"""These say only that our cache is behind."""
_MAX_PAUSE_SECONDS = 5


def succeeded(event: events.Succeeded, queued: QueuedPod, now: float) -> QueuedPod:
    match event.action:
        case FreeClaims():
            return queued._replace(search=None, changed=None)
        case CheckVictims(node, victims) if (node, victims) == (queued.node, queued.preemption.remaining):
            return queued._replace(preemption=queued.preemption._replace(checked=True))
        case RecordPlan(plan):
            return _written(queued, event.version, now, plan=plan)
        case Nominate(node):
            nominations = queued.preemption.nominations + (queued.preemption.started or queued.preemption.incidental)
            queued = queued._replace(errors=0, preemption=queued.preemption._replace(nominations=nominations))
            return _written(queued, event.version, now, nominated=node)
        case Evict(uid):
            return _evicted(queued._replace(unmarked=(*queued.unmarked, uid), errors=0), uid, now)
        case MarkVictim(uid):
            return queued._replace(unmarked=_without(queued.unmarked, uid))
        case ReportPause():
            return queued._replace(unreported_loss="")
    return queued


def _written(queued: QueuedPod, version: int, now: float, **change: object) -> QueuedPod:
    written = queued.observed._replace(version=version, **change)  # type: ignore[arg-type]
    if queued.nomination and not queued.nomination.requeued and written.nominated == queued.node:
        requeued = queued.nomination._replace(requeued=True)
        queued = queued._replace(nomination=requeued, deadline=now + phases.NOMINATED_SECONDS)
    # The watch may be ahead of the answer, but it shows no plan on a pod that has been bound.
    stale = version < queued.observed.version
    return queued._replace(observed=queued.observed._replace(plan=written.plan) if stale else written)


def _evicted(queued: QueuedPod, uid: str, now: float) -> QueuedPod:
    before = queued.preemption
    if uid not in before.remaining:
        return queued
    after = before._replace(remaining=_without(before.remaining, uid), evicted=(*before.evicted, uid), started=True)
    if after.remaining:
        return queued._replace(preemption=after)
    return phases.awaiting_victims(queued, queued.node, after, now)


def failed(event: events.Failed, queued: QueuedPod, now: float) -> QueuedPod:
    action, status, _ = event
    if isinstance(action, Evict) and status in _OUTDATED:  # The victim has gone by itself.
        return _evicted(queued, action.uid, now)
    errors = queued.errors + 1
    hopeless = status in _REFUSALS or (errors >= MAX_ERRORS and status != 0)
    if isinstance(action, MarkVictim) and (hopeless or status in _OUTDATED):
        return queued._replace(unmarked=_without(queued.unmarked, action.uid))
    if isinstance(action, RecordPlan) and queued.phase is Phase.DONE and (hopeless or status in _OUTDATED):
        return queued._replace(observed=queued.observed._replace(plan=None))
    pause = min((0.05 if status in _OUTDATED else 0.5) * 2 ** min(queued.errors, 10), _MAX_PAUSE_SECONDS)
    queued = queued._replace(errors=errors, paused_until=now + pause)
    if queued.phase is Phase.EVICTING:
        return _eviction_failed(event, queued, hopeless, now)
    return queued._replace(search=None, changed=None) if queued.search else queued


def _eviction_failed(event: events.Failed, queued: QueuedPod, hopeless: bool, now: float) -> QueuedPod:
    """A plan that has cost somebody their place keeps its node. Any other lets the room go, and is made again."""
    preemption = queued.preemption
    if not hopeless:
        if isinstance(event.action, Evict) and not event.definite:
            # Asking again is harmless, and settles it. The rest are then chosen anew, as time has passed.
            return queued._replace(preemption=preemption._replace(remaining=preemption.remaining[:1], started=True))
        if preemption.started:
            return phases.awaiting_victims(queued, queued.node, preemption, now)
        if event.status != 429:
            return phases.unschedulable(queued)
    until = now + (REFUSED_SECONDS if hopeless else 2**queued.errors)
    unevictable = {node: ends for node, ends in queued.unevictable.items() if ends > now} | {queued.node: until}
    return phases.search_again(phases.unschedulable(queued)._replace(unevictable=unevictable), until)


def _without(uids: tuple[str, ...], uid: str) -> tuple[str, ...]:
    return tuple(other for other in uids if other != uid)
