"""Sends binds off together while the scheduler works through a backlog.

The scheduler does not wait for a bind, but it does wait for the next filter, which a bind in progress
holds up. And binds that go together cost us, the API server and etcd less than binds that go alone. On 500
nodes that gave 0.97 of a no-op extender's pods a second, against 0.86 without it, where the noise is 0.03. On 12 nodes
it saves 7% of the processor time of all the programs together.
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
MIN_TO_COME = 8
"""With fewer pods yet to reach bind, nothing is held back. So a small burst never is, nor the end of a large one."""
_QUIET_SECONDS = 0.1
"""With no filter for this long, the backlog is over."""
_BACKLOG_SECONDS = 0.25


class BindBatcher:
    """Holds binds back for a moment during a backlog, and then lets them go together."""

    def __init__(self) -> None:
        self._last_filter = -math.inf
        self._released: asyncio.Event | None = None
        self._flushes = self._binds = 0

    def note_backlog(self) -> None:
        """A filter has come while a bind was still unanswered."""
        self._last_filter = time.monotonic()

    async def join(self, to_come: float = math.inf) -> None:
        """`to_come` counts the pods that have yet to reach bind."""
        if self._flushes or to_come < MIN_TO_COME or time.monotonic() > self._last_filter + _BACKLOG_SECONDS:
            self._release()
            return
        if not self._released or self._released.is_set():
            self._released, self._binds = asyncio.Event(), 0
            self._release_later(self._released, time.monotonic() + GATHER_SECONDS)
        self._binds += 1
        if self._binds == MAX_BINDS:
            self._release()
        await self._released.wait()

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """For as long as a filter waits for binds, none is held back."""
        self._flushes += 1
        self._release()
        try:
            yield
        finally:
            self._flushes -= 1

    def _release(self) -> None:
        if self._released:
            self._released.set()

    def _release_later(self, released: asyncio.Event, latest: float) -> None:
        def check() -> None:
            now = time.monotonic()
            if now >= min(latest, self._last_filter + _QUIET_SECONDS):
                released.set()
            elif not released.is_set():
                self._release_later(released, latest)

        asyncio.get_running_loop().call_later(min(_QUIET_SECONDS, latest - time.monotonic()), check)
