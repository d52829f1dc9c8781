"""Lets long background work share the event loop with the verbs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from policy.devices.pools import OutOfTime
from policy.planning.steps import Steps

T = TypeVar("T")

_SLICE_SECONDS = 0.002
_REST_SECONDS = 0.001
"""A real pause, as a verb needs several turns of the loop and each would otherwise wait for a slice."""
STEP_SECONDS = 0.025
"""The most that one step of planning spends on selectors and searches, before it stops and is repeated."""
_PLANNING_SLICE_SECONDS = 0.005
_MAX_STALLS = 20
_MAX_PLANNING_SECONDS = 20


class Deadline:
    """Says, when called, whether the time is up."""

    def __init__(self, clock: Callable[[], float], seconds: float) -> None:
        self.clock, self._seconds = clock, seconds
        self.restart()

    def restart(self) -> None:
        self._end = self.clock() + self._seconds

    def __call__(self) -> bool:
        return self.clock() > self._end


class Pacer:
    """Makes a long loop give the event loop back every few milliseconds."""

    def __init__(self, rest: float = _REST_SECONDS, work: float | None = None) -> None:
        self._rest, self._work = rest, work or _SLICE_SECONDS
        self._until = time.monotonic() + self._work

    async def yield_if_due(self) -> None:
        if time.monotonic() > self._until:
            await asyncio.sleep(self._rest)
            self._until = time.monotonic() + self._work


async def take_steps(steps: Steps[T], deadline: Deadline) -> T:
    """Restarts the deadline for each step. Work that keeps stalling, or will not end, raises OutOfTime."""
    pacer, stalls, overall = Pacer(work=_PLANNING_SLICE_SECONDS), 0, Deadline(deadline.clock, _MAX_PLANNING_SECONDS)
    with closing(steps):
        while stalls < _MAX_STALLS and not overall():
            await pacer.yield_if_due()
            deadline.restart()
            try:
                stalls = stalls + 1 if next(steps) else 0
            except StopIteration as end:
                result: T = end.value
                return result
    raise OutOfTime
