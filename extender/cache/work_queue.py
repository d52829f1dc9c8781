"""Keys that a controller has yet to look at."""

import asyncio
import heapq
import math
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """A set of keys that are due now, and at most one timer for each key. Queues may share one `wakeup`."""

    def __init__(self, wakeup: asyncio.Event | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.wakeup = wakeup or asyncio.Event()
        self.paused = False
        """Nobody is taking keys, so `add` keeps none. Whoever ends the pause must look at everything."""
        self._clock = clock
        self._keys: set[K] = set()
        self._timers: dict[K, float] = {}
        self._heap: list[tuple[float, int, K]] = []  # It keeps replaced timers until they come up.
        self._serial = count()

    def add(self, key: K) -> None:
        if not self.paused:
            self._keys.add(key)
            self.wakeup.set()

    def add_after(self, key: K, seconds: float) -> None:
        self.set_timer(key, self._clock() + seconds)

    def set_timer(self, key: K, when: float) -> None:
        """Replaces the key's timer. Infinity cancels it."""
        if when == math.inf:
            self._timers.pop(key, None)
        elif when != self._timers.get(key):
            self._timers[key] = when
            heapq.heappush(self._heap, (when, next(self._serial), key))
            if self._heap[0][0] == when:
                self.wakeup.set()

    def discard(self, key: K) -> None:
        self._keys.discard(key)
        self._timers.pop(key, None)

    def __contains__(self, key: K) -> bool:
        return key in self._keys

    def due_at(self, key: K) -> float:
        return self._clock() if key in self._keys else self._timers.get(key, math.inf)

    async def wait(self, seconds: float | None = None) -> None:
        """Until there may be something to take, or for this long."""
        limits = [self._heap[0][0] - self._clock()] if self._heap else []
        with suppress(TimeoutError):
            async with asyncio.timeout(min(limits if seconds is None else [*limits, seconds], default=None)):
                await self.wakeup.wait()

    def take(self) -> set[K]:
        keys, self._keys = self._keys, set()
        now = self._clock()
        while self._heap and self._heap[0][0] <= now:
            when, _, key = heapq.heappop(self._heap)
            if self._timers.get(key) == when:
                del self._timers[key]
                keys.add(key)
        self.wakeup.clear()
        return keys
