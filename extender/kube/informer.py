"""Keeps a store equal to one kind of object on the API server."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from extender.kube import api as calls
from extender.kube import listing
from extender.kube.api import Api, Query
from extender.kube.errors import ApiError
from extender.kube.listing import Sink
from policy.model import fields
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

WATCH_SECONDS = 30
PROBE_SECONDS = 2
"""The first watch after a failure is short, so that a quiet cluster soon proves to be reachable."""
GRACE_SECONDS = 5
"""How long after its timeout we give up on a watch that has not ended."""
MAX_BACKOFF_SECONDS = 5.0

log = structlog.get_logger()


@dataclass
class Informer:
    """Lists, then watches from the list's version.

    Changes reach the sink in the server's order, and `advance` says how far they have got. A relist
    replaces the sink's content, so changes in between are skipped but deletions are never missed.
    Nothing is promised about order between informers. Only cancellation ends `run`.
    """

    api: Api
    kind: Kind
    sink: Sink
    locate: Callable[[], str | None]
    """The collection's path, or None while the server does not serve it."""
    query: Query = field(default_factory=dict)
    odd: Callable[[], None] = lambda: None
    contact: float | None = None
    """The time of the last event, bookmark or clean end of a watch. None until the first list is in."""
    listed: float = float("-inf")
    """When the last complete list began."""
    _version: int | None = None
    _path: str | None = None
    _wanted: float = float("-inf")
    _progress: asyncio.Event = field(default_factory=asyncio.Event)
    _interrupt: asyncio.Timeout | None = None

    async def catch_up(self, since: float) -> None:
        """Returns once the sink holds every change made before `since`.

        A watch cannot prove that, as the server's cache may lag and a quiet kind has no events.
        """
        self._wanted = max(self._wanted, since)
        if self.listed < since and self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)
        while self.listed < since:
            await self._progress.wait()

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                await self._cycle(PROBE_SECONDS if failures else WATCH_SECONDS + random.randint(-3, 3))
                failures = 0
            except (ApiError, Malformed) as error:
                retry_after = error.retry_after if isinstance(error, ApiError) else 0
                if getattr(error, "status", 0) == 410 or "Too large resource version" in str(error):
                    self._version = None
                log.warning("watch interrupted", kind=self.kind.name, cause=str(error))
                backoff = min(0.1 * 2 ** min(failures, 10), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
                failures += 1
                await asyncio.sleep(max(backoff, min(retry_after, WATCH_SECONDS)))

    async def _cycle(self, seconds: int) -> None:
        where = self.locate()
        if self._version is None or where is None or where != self._path or self.listed < self._wanted:
            await self._list(where)
        try:
            async with asyncio.timeout(None) as self._interrupt:
                if self.listed >= self._wanted:
                    await (self._watch(where, seconds) if where else asyncio.sleep(PROBE_SECONDS))
        except TimeoutError:
            pass
        finally:
            self._interrupt = None

    async def _list(self, where: str | None) -> None:
        began = time.monotonic()
        self._version = None
        if where:
            self._version = await listing.replace(self.api, self.kind, where, self.sink, self.query, self.odd)
            log.info("listed", kind=self.kind.name, objects=len(self.sink.known()))
        else:
            for key in list(self.sink.known()):
                self.sink.drop(key)
        self._path, self.listed, self.contact = where, began, time.monotonic()
        self._progress.set()
        self._progress.clear()

    async def _watch(self, where: str, seconds: int) -> None:
        began = time.monotonic()
        query: Query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        query |= {"resourceVersion": self._version or 0} | self.query
        events = 0
        async with self.api.lines(where, query, seconds + GRACE_SECONDS) as lines:
            async for line in lines:
                self._handle(calls.decode(line))
                events += 1
                if events % listing.BATCH == 0:
                    await asyncio.sleep(0)
        if not events and time.monotonic() - began < 1:
            raise ApiError(0, "the watch ended at once")
        self.contact = time.monotonic()

    def _handle(self, event: Json) -> None:
        raw = event.get("object")
        if event.get("type") == "ERROR":
            status = fields.section(event, "object")
            raise ApiError(fields.integer(status, "code"), fields.text(status, "message"))
        if event.get("type") != "BOOKMARK":
            listing.apply(self.kind, self.sink, raw, self.odd, deleted=event.get("type") == "DELETED")
        self.contact = time.monotonic()
        try:
            version = fields.integer(fields.section(fields.section(event, "object"), "metadata"), "resourceVersion")
        except Malformed:  # It has been logged as odd.
            return
        if version:
            self._version = version
            self.sink.advance(version)
