"""A waiting pod's state after each event.

No timer here is restarted by a filter call, as a scheduler may retry a pod without pause.
"""

import math
from collections.abc import Sequence
from functools import singledispatch
from sys import intern

from policy.queue import calls, events, losses, phases
from policy.queue.events import Event
from policy.queue.state import (
    MAX_STRIKES,
    NO_NODES,
    Fallback,
    NodeBackoff,
    Offer,
    Phase,
    Preemption,
    QueuedPod,
    Search,
    Step,
)

LEAST_SAMPLE = 100
"""The scheduler stops looking only once it has this many nodes, so a shorter list is complete."""
MAX_OFFERED = 500
SCHEDULER_FIRST_SECONDS = 0.3
"""After a rejection the scheduler runs its own preemption, which may find cheaper victims than we can see."""
UNSEEN_SECONDS = 10
"""A pod that the watch has not shown by now does not exist."""
_MAX_OVERRUN_PAUSE_SECONDS = 60


def transition(queued: QueuedPod, event: Event, now: float) -> QueuedPod:
    """Start from `QueuedPod()`. The result of an action that another event has overtaken changes nothing."""
    return losses.note_victims(_follow_nomination(_handle(event, queued, now), now))


def _follow_nomination(queued: QueuedPod, now: float) -> QueuedPod:
    """Squares the phase with the nominatedNodeName that the pod really has."""
    actual = queued.observed.nominated
    if queued.nomination and queued.nomination.requeued and actual != queued.node:
        queued = _unanswered(queued, now)
    queued = _fall_back(queued, now)
    if queued.abandoned and queued.abandoned != actual:
        queued = queued._replace(abandoned="")
    if actual and not queued.abandoned and queued.phase in (Phase.UNSCHEDULABLE, Phase.DELEGATED):
        # It is the scheduler's own preemption, or an earlier process's work. A search tells if it still holds.
        return phases.awaiting_victims(queued, actual, Preemption(), now)
    return queued


def _fall_back(queued: QueuedPod, now: float) -> QueuedPod:
    """Once its try of a free node has failed, in whatever way, a preemptor waits for its victims again."""
    if not (fallback := queued.fallback) or queued.phase in (Phase.NOMINATED, Phase.SCHEDULING):
        return queued
    queued = queued._replace(fallback=None)
    return phases.awaiting_victims(queued, *fallback, now) if queued.phase is Phase.UNSCHEDULABLE else queued


def _retry_or_fail(queued: QueuedPod, strikes: int, now: float) -> QueuedPod:
    if (nomination := queued.nomination) and nomination.retries:
        again = nomination._replace(requeued=False, retries=nomination.retries - 1)
        return queued._replace(nomination=again, deadline=now + phases.NOMINATED_SECONDS)
    return phases.nomination_failed(queued, strikes, now)


def _unanswered(queued: QueuedPod, now: float) -> QueuedPod:
    """The nomination led to no filter call. So no node passes the scheduler's filters, or a call is yet to come."""
    queued = _retry_or_fail(queued, 1, now)
    return queued if queued.nomination else queued._replace(offer=Offer(complete=True))


@singledispatch
def _handle(event: Event, queued: QueuedPod, now: float) -> QueuedPod:
    raise TypeError(f"no transition for {event!r}")


_handle.register(events.Succeeded, calls.succeeded)
_handle.register(events.Failed, calls.failed)
_handle.register(events.RoomLost, losses.room_lost)


@_handle.register
def _passed(event: events.Passed, queued: QueuedPod, now: float) -> QueuedPod:
    return phases.scheduling(queued, now, event.may_wait)


@_handle.register
def _rejected(event: events.Rejected, queued: QueuedPod, now: float) -> QueuedPod:
    before, offer = queued.offer, _offer(queued.offer, event.nodes, event.nominated, now)
    queued = queued._replace(offer=offer, vetoed="", since=min(queued.since, now))
    if queued.phase is Phase.SCHEDULING and queued.victims_room:
        return phases.attempt_failed(queued, now)
    if queued.phase in (Phase.DONE, Phase.SCHEDULING):
        unseen_at = now + UNSEEN_SECONDS if queued.observed.needs is None else math.inf
        return phases.unschedulable(queued)._replace(preempt_after=now + SCHEDULER_FIRST_SECONDS, deadline=unseen_at)
    if queued.nomination and event.nominated == queued.node:
        if offer.alone:  # It passes the scheduler's filters, which is all that a nomination without a hold asks.
            return phases.nomination_failed(queued, int(queued.holds_room), now)
        if queued.nomination.requeued and before.alone != queued.node:
            return _retry_or_fail(queued, MAX_STRIKES, now)
    widened = before.complete and not offer.complete
    return phases.with_changed(queued, None if widened else frozenset(offer.nodes).difference(before.nodes))


def _offer(before: Offer, nodes: Sequence[str], nominated: str, now: float) -> Offer:
    """A nominated pod is first offered its node alone and then, if that fails, the usual sample."""
    alone = nominated if len(nodes) == 1 and nodes[0] == nominated else ""
    first = [nominated] if nominated and nominated in (alone, before.alone) else []
    names = (*first, *(before.nodes if alone else nodes)[:MAX_OFFERED])
    complete = before.complete if alone else len(nodes) < LEAST_SAMPLE
    return Offer(tuple(dict.fromkeys(map(intern, names))), complete, now, alone)


@_handle.register
def _delegated(event: events.Delegated, queued: QueuedPod, now: float) -> QueuedPod:
    if queued.phase is Phase.DONE:  # Filter was not called, so no node passes the scheduler's own filters.
        queued = queued._replace(offer=Offer(complete=True))
    actual = queued.observed.nominated
    abandoned = "" if actual in event.nodes else actual
    return phases.delegated(queued, now)._replace(vetoed="", abandoned=abandoned, proposed=event.victims)


@_handle.register
def _vetoed(event: events.Vetoed, queued: QueuedPod, now: float) -> QueuedPod:
    if queued.nomination and queued.nomination.requeued and event.nominated == queued.node:
        queued = _unanswered(queued, now)
    elif queued.phase is Phase.SCHEDULING:
        queued = phases.attempt_failed(queued, now)
    elif queued.phase in (Phase.DONE, Phase.DELEGATED):
        queued = phases.unschedulable(queued)
    return queued._replace(vetoed=event.node, changed=None)


@_handle.register
def _observed(event: events.Observed, queued: QueuedPod, now: float) -> QueuedPod:
    before, pod = queued.observed, event.pod
    if before.needs is None and queued.phase is Phase.UNSCHEDULABLE:
        queued = queued._replace(deadline=math.inf)
    if pod.version < before.version:  # The watch has yet to show our own last write.
        pod = before._replace(needs=pod.needs, reserved=pod.reserved)
    if queued.phase is Phase.SCHEDULING and queued.held_nodes and pod.shows_failure_since(before):
        return phases.attempt_failed(queued._replace(observed=pod), now)
    moved = pod.nominated not in ("", before.nominated, queued.node)
    if moved and queued.phase is Phase.AWAITING_VICTIMS and queued.preemption == Preemption():
        # What we took for the scheduler's choice was an earlier nomination. Its victims are on this node.
        queued = phases.awaiting_victims(queued, pod.nominated, Preemption(), now)
    return phases.with_changed(queued._replace(observed=pod), NO_NODES if pod.needs == before.needs else None)


@_handle.register
def _resumed(event: events.Resumed, queued: QueuedPod, now: float) -> QueuedPod:
    """A plan under which nobody was evicted is dropped, but its node stays the one to prefer."""
    plan = event.pod.plan
    queued = queued._replace(observed=event.pod, node=plan.node if plan else "")
    if plan and (event.terminating or event.gone):
        resumed = phases.awaiting_victims(queued, plan.node, Preemption(plan.victims, started=True), now)
        return resumed._replace(unmarked=event.terminating)
    return phases.unschedulable(queued)._replace(abandoned=queued.node)


@_handle.register
def _lacks_devices(event: events.LacksDevices, queued: QueuedPod, now: float) -> QueuedPod:
    if queued.phase is Phase.DONE:  # Filter was not called, so no node passes the scheduler's own filters.
        queued = phases.unschedulable(queued._replace(offer=Offer(complete=True)))
    return phases.with_changed(queued._replace(for_devices=True), None)


@_handle.register
def _like_another(event: events.LikeAnother, queued: QueuedPod, now: float) -> QueuedPod:
    return queued._replace(changed=NO_NODES) if queued.phase is Phase.UNSCHEDULABLE and not queued.vetoed else queued


@_handle.register
def _plan_invalid(event: events.PlanInvalid, queued: QueuedPod, now: float) -> QueuedPod:
    return phases.unschedulable(queued)


@_handle.register
def _bound(event: events.Bound, queued: QueuedPod, now: float) -> QueuedPod:
    return phases.done(queued)


@_handle.register
def _nodes_changed(event: events.NodesChanged, queued: QueuedPod, now: float) -> QueuedPod:
    if queued.phase not in (Phase.UNSCHEDULABLE, Phase.AWAITING_VICTIMS):
        return queued  # Other phases ignore node changes: entering one of these two searches all nodes anyway.
    irrelevant = event.nodes is not None and queued.ignores(event.nodes)
    return queued if irrelevant and not queued.holds_room else phases.with_changed(queued, event.nodes)


@_handle.register
def _room_shared(event: events.RoomShared, queued: QueuedPod, now: float) -> QueuedPod:
    """Until the other's victims have gone, both they and its hold count against this pod, so it waits for them too.

    They may not be terminating yet, as the scheduler nominates before it evicts.
    """
    queued = queued._replace(preempt_after=now + phases.DELEGATED_SECONDS)
    if queued.phase is Phase.EVICTING or queued.fallback:
        return queued
    return phases.awaiting_victims(queued, queued.node, queued.preemption, now)


@_handle.register
def _tick(event: events.Tick, queued: QueuedPod, now: float) -> QueuedPod:
    if now >= queued.deadline:
        queued = _time_out(queued, now)
    if now >= queued.search_at:
        queued = queued._replace(changed=None, search_at=math.inf)
        for later in (queued.explore_after, queued.no_victims_until, *queued.unevictable.values()):
            queued = phases.search_again(queued, later) if later > now else queued
    if queued.wants_search and now >= queued.paused_until:
        return queued._replace(search=Search(Step.NODE, queued.changed), changed=NO_NODES)
    return queued


def _time_out(queued: QueuedPod, now: float) -> QueuedPod:
    if queued.nomination and queued.holds_room and queued.observed.reserved:
        return phases.scheduling(queued, now, may_wait=True)  # It passed filter before we took it over.
    if nomination := queued.nomination:
        last_try = queued._replace(nomination=nomination._replace(retries=0))
        return _unanswered(last_try, now) if nomination.requeued else phases.unschedulable(queued)
    if queued.phase is Phase.AWAITING_VICTIMS:
        return phases.awaiting_victims(queued, queued.node, queued.preemption._replace(evicted=()), now)
    if queued.phase is Phase.DELEGATED and queued.observed.needs is not None:
        return phases.unschedulable(queued)
    return phases.done(queued)


@_handle.register
def _node_found(event: events.NodeFound, queued: QueuedPod, now: float) -> QueuedPod:
    if not queued.search:
        return queued
    if queued.phase is Phase.AWAITING_VICTIMS and event.node != queued.node and not queued.preemption.incidental:
        queued = queued._replace(
            fallback=Fallback(queued.node, queued.preemption._replace(started=True, nominations=0))
        )
    found = NodeBackoff(event.free, event.generation)
    return phases.nominated(queued._replace(deferred=False), event.node, found, now, hold=True)


@_handle.register
def _victims_found(event: events.VictimsFound, queued: QueuedPod, now: float) -> QueuedPod:
    if not queued.search:
        return queued
    node, victims, preemption = event.node, event.victims, queued.preemption
    if queued.phase is Phase.AWAITING_VICTIMS:
        if not victims:
            return queued._replace(search=None, delegations=0)
        if set(victims) <= set(preemption.victims):  # The plan was interrupted.
            return phases.evicting(queued, node, preemption._replace(remaining=victims, checked=False))
        if event.unfinished and not preemption.victims:
            begun = (*queued.proposed.get(node, ()), *victims)
            return phases.evicting(queued, node, Preemption(tuple(dict.fromkeys(begun)), victims, started=True))
        return phases.unschedulable(queued)
    if not (event.for_devices or queued.is_confirmed(node, now)):
        return phases.nominated(queued, node, NodeBackoff(event.free, event.generation), now, hold=not victims)
    if victims:
        return phases.evicting(queued, node, Preemption(victims, remaining=victims))
    return phases.awaiting_victims(queued, node, Preemption(incidental=True), now)


@_handle.register
def _nothing_found(event: events.NothingFound, queued: QueuedPod, now: float) -> QueuedPod:
    if not queued.search:
        return queued
    search, queued = queued.search, queued._replace(search=None, deferred=False)
    if event.excluded:
        queued = phases.search_again(queued, now + phases.RECHECK_SECONDS)
    if search.step is Step.VICTIMS:
        if queued.phase is Phase.AWAITING_VICTIMS:
            return phases.unschedulable(queued)
        if queued.vetoed and now >= queued.no_victims_until:  # The nomination requeues the pod.
            return phases.nominated(queued._replace(vetoed=""), queued.vetoed, NodeBackoff({}, 0), now, hold=False)
        return queued._replace(overruns=0)
    if event.stranded:
        return queued._replace(search=search._replace(step=Step.CLAIMS))
    if now < queued.preempt_after:
        return phases.search_again(queued, queued.preempt_after)
    return queued._replace(search=search._replace(step=Step.VICTIMS))


@_handle.register
def _search_postponed(event: events.SearchPostponed, queued: QueuedPod, now: float) -> QueuedPod:
    if not queued.search:
        return queued
    postponed = queued._replace(search=None, deferred=True)
    if event.overran:
        pause = min(2 ** min(queued.overruns, 10), _MAX_OVERRUN_PAUSE_SECONDS)
        postponed = postponed._replace(overruns=queued.overruns + 1, paused_until=now + pause)
    return phases.with_changed(postponed, queued.search.nodes)
