"""What a waiting workload has to tell, in Events and metrics."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from policy.queue import backoff


class Paused(NamedTuple):
    """It has lost its victims' room too often, last on this node, and evicts nobody for a while."""

    node: str
    losses: int
    seconds: float


class Wasted(NamedTuple):
    """So many pods were evicted for room that it does not get."""

    evictions: int
    is_lost: bool
    """False if the workload has found room that was free sooner."""


class Stuck(NamedTuple):
    """It has stopped waiting for this pod to end."""

    uid: str


class NominationFailed(NamedTuple):
    """The scheduler did not place it where we pointed."""


class Waits(NamedTuple):
    """Why a gang cannot start."""

    cause: str


class GangStarted(NamedTuple):
    """Its last planned member is bound, so long after it was queued."""

    seconds: float


class NodesHeld(NamedTuple):
    """These whole nodes are now kept for it."""

    nodes: Collection[str]


Report = Paused | Wasted | Stuck | NominationFailed | Waits | GangStarted | NodesHeld


@dataclass(slots=True)
class WaitCause:
    """Why a gang waits. A cause is told once it has stood for a while, and each one told makes that while longer."""

    text: str = ""
    tell_at: float = math.inf
    told: int = 0

    def set(self, text: str, now: float) -> None:
        if text != self.text:
            self.text, self.tell_at = text, now + backoff.seconds(self.told + 1, 2, 300) if text else math.inf
