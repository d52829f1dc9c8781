"""Sends binds off together while the scheduler works through a backlog.

The scheduler does not wait for a bind, but it does wait for the next filter, which a bind in progress
holds up. And binds that go together cost us, the API server and etcd less than binds that go alone. On 500
nodes that gives 0.97 of a no-op extender's pods a second, against 0.86 without it, where the noise is 0.03.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

GATHER_SECONDS = 0.4
"""The longest that a bind is held back."""
MAX_BINDS = 16
"""Scores do not count the pods that are held back, so a large batch would crowd a small cluster's emptiest node."""
_LEAST_QUIET_SECONDS, _QUIET_SECONDS = 0.012, 0.1
"""The backlog is over when no filter has come for three times the last gap, within these bounds."""
_BACKLOG_SECONDS = 0.25


class BindBatcher:
    """Holds binds back for a moment during a backlog, and then lets them go together."""

    def __init__(self) -> None:
        self._last_filter, self._quiet = -math.inf, _QUIET_SECONDS
        self._released: asyncio.Event | None = None
        self._flushes = self._binds = 0

    def note_backlog(self) -> None:
        """A filter has come while a bind was still unanswered."""
        now = time.monotonic()
        self._quiet = min(max(3 * (now - self._last_filter), _LEAST_QUIET_SECONDS), _QUIET_SECONDS)
        self._last_filter = now

    async def join(self) -> None:
        if self._flushes or time.monotonic() > self._last_filter + _BACKLOG_SECONDS:
            return
        if not self._released or self._released.is_set():
            self._released, self._binds = asyncio.Event(), 0
            self._release_later(self._released, time.monotonic() + GATHER_SECONDS)
        self._binds += 1
        if self._binds == MAX_BINDS:
            self._released.set()
        await self._released.wait()

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """For as long as a filter waits for binds, none is held back."""
        self._flushes += 1
        if self._released:
            self._released.set()
        try:
            yield
        finally:
            self._flushes -= 1

    def _release_later(self, released: asyncio.Event, latest: float) -> None:
        def check() -> None:
            now = time.monotonic()
            if now >= min(latest, self._last_filter + self._quiet):
                released.set()
            elif not released.is_set():
                self._release_later(released, latest)

        asyncio.get_running_loop().call_later(min(self._quiet, latest - time.monotonic()), check)
