"""Lets long background work share the event loop with the verbs."""

import asyncio
import time

_SLICE_SECONDS = 0.002
_REST_SECONDS = 0.001
"""A real pause, as a verb needs several turns of the loop and each would otherwise wait for a slice."""


class Pacer:
    """Makes a long loop give the event loop back every few milliseconds."""

    def __init__(self, rest: float = _REST_SECONDS) -> None:
        self._rest = rest
        self._until = time.monotonic() + _SLICE_SECONDS

    async def yield_if_due(self) -> None:
        if time.monotonic() > self._until:
            await asyncio.sleep(self._rest)
            self._until = time.monotonic() + _SLICE_SECONDS
