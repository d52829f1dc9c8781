"""The loop that every controller runs: wait until ready, take, reconcile, and requeue with backoff."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import structlog

from extender import faults
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.pacing import Pacer
from policy.queue import backoff

K = TypeVar("K", bound=Hashable)

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 5

log = structlog.get_logger()


class Queue(Protocol[K]):
    """Where a controller gets its keys."""

    async def wait(self) -> None: ...
    def take(self) -> Iterable[K]: ...
    def add_after(self, key: K, seconds: float, /) -> None: ...


@dataclass
class ControllerLoop(Generic[K]):
    """Reconciles one key at a time, and only while we lead and the cache is fresh. No error ends it."""

    failure: str
    """What the log says when `reconcile` raises."""
    queue: Queue[K]
    readiness: Readiness
    reconcile: Callable[[K], Awaitable[None]]
    gather_seconds: float = 0
    """The least pause between two rounds, in which keys gather."""
    _failures: Counter[K] = field(default_factory=Counter)

    async def run(self) -> None:
        ended = time.monotonic()
        while True:
            await self.queue.wait()
            await asyncio.sleep(max(ended + self.gather_seconds - time.monotonic(), 0))
            with faults.logged(self.failure):
                await self.run_round()
            ended = time.monotonic()

    async def run_round(self) -> None:
        await self.readiness.wait_until_ready()
        pacer = Pacer()
        for key in self.queue.take():
            await pacer.yield_if_due()
            await self.readiness.wait_until_ready()
            try:
                await self.reconcile(key)
            except Exception as error:
                self._retry(key, error)
            else:
                self._failures.pop(key, None)

    def _retry(self, key: K, error: Exception) -> None:
        self._failures[key] += 1
        pause = backoff.seconds(self._failures[key], _FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        self.queue.add_after(key, max(pause, error.retry_after if isinstance(error, ApiError) else 0))
        if not (isinstance(error, ApiError) and error.outdated):
            log.warning(self.failure, key=str(key), cause=str(error), exc_info=not isinstance(error, ApiError))
