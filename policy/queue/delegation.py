"""Whether the scheduler may evict for a pod, or should leave that to us."""

from policy.queue import phases
from policy.queue.state import QueuedPod

MAX_DELEGATIONS = 3


def has_room_coming(queued: QueuedPod) -> bool:
    """True if the pod holds room that we have not yet found lost. Further victims would go in vain."""
    return bool(queued.held_nodes)


def may_fit_outside_sample(queued: QueuedPod) -> bool:
    """True if a node that the scheduler did not look at is worth a try before anyone is evicted."""
    sampled = bool(queued.offer.nodes) and not queued.offer.complete
    return sampled and queued.failed_nominations < phases.FREE_NOMINATIONS


def priority_to_beat(queued: QueuedPod, schedulers_victim: int, preemptor: int) -> int:
    """We evict in the scheduler's place if all our victims are below this priority.

    That is its most important victim's, unless its evictions have come to nothing several times.
    """
    return preemptor if queued.delegations >= MAX_DELEGATIONS else schedulers_victim
