"""Stops a pod from evicting again and again, when others keep taking its victims' room."""

import math
from types import MappingProxyType

from policy.model.pending import PlanRecord
from policy.queue import events, phases
from policy.queue.state import Phase, QueuedPod

MAX_LOSSES = 2
PAUSE_SECONDS = 300
"""Each further loss doubles it."""
MAX_PAUSE_SECONDS = 3600


def note_victims(queued: QueuedPod) -> QueuedPod:
    """Remembers the preemption whose room the pod holds, once it has begun."""
    preemption = queued.preemption
    if preemption.started and preemption.victims:
        room = PlanRecord(queued.node, preemption.victims)
    elif queued.phase is Phase.AWAITING_VICTIMS and queued.proposed.get(queued.node):
        room = PlanRecord(queued.node, queued.proposed[queued.node])
    else:
        return queued
    return queued if room == queued.victims_room else queued._replace(victims_room=room)


def room_lost(event: events.RoomLost, queued: QueuedPod, now: float) -> QueuedPod:
    room, queued = queued.victims_room, queued._replace(victims_room=None)
    if not (room and event.evicted):
        return queued
    queued = queued._replace(losses=queued.losses + 1, proposed=MappingProxyType({}))
    if event.refused:
        queued = queued._replace(unevictable={**queued.unevictable, room.node: math.inf})
    if queued.losses < MAX_LOSSES:
        return queued
    until = now + min(PAUSE_SECONDS * 2 ** min(queued.losses - MAX_LOSSES, 10), MAX_PAUSE_SECONDS)
    return phases.search_again(queued._replace(no_victims_until=until, unreported_loss=room.node), until)
