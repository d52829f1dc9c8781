"""Keeps a store equal to one kind of object on the API server."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Container
from contextlib import suppress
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
BOOKMARK_SECONDS = 4
"""The server sends a bookmark about 2 s before a watch's timeout, so this one soon gets one."""
OVERTAKE_SECONDS = 8
"""Less than a silent watch takes to fail, which would start the attempt again."""
MAX_BACKOFF_SECONDS = 5.0
_EVENTS_PER_TURN = 25

log = structlog.get_logger()


@dataclass
class Informer:
    """Keeps a sink equal to one collection on the API server.

    Lists, then watches from the list's version.

    Changes reach the sink in the server's order, and `advance` says how far they have got. A relist
    replaces the sink's content, so changes in between are skipped but deletions are never missed.
    Nothing is promised about order between informers.
    """

    api: Api
    kind: Kind
    sink: Sink
    locate: Callable[[], str | None]
    """The collection's path, or None while the server does not serve it."""
    query: Query = field(default_factory=dict)
    on_unreadable: Callable[[], None] = lambda: None
    contact: float | None = None
    """When the last event, bookmark, clean end of a watch or page of a relist came. None during the first list."""
    _current: float = -math.inf
    """The sink is known to hold every change made before this time."""
    _version: int | None = None
    _path: str | None = None
    _wanted: float = -math.inf
    _progress: asyncio.Event = field(default_factory=asyncio.Event)
    _interrupt: asyncio.Timeout | None = None
    relisting: bool = False
    """From the start of a relist until the watch has made up for the time that it took. The sink may lack much."""

    async def catch_up(self, since: float) -> None:
        """Returns once the sink holds every change made before `since`."""
        self._wanted = max(self._wanted, since)
        if self._current < since and self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)
        while self._current < since:
            await self._progress.wait()

    async def run(self, until: Container[int] = ()) -> None:
        """Raises an answer of the server's whose status is among `until`."""
        failures = 0
        while True:
            try:
                await self._cycle(PROBE_SECONDS if failures else WATCH_SECONDS + random.randint(-3, 3))
                failures = 0
            except Exception as error:
                if isinstance(error, ApiError) and error.status in until:
                    raise
                retry_after = error.retry_after if isinstance(error, ApiError) else 0
                if getattr(error, "status", 0) == 410 or "Too large resource version" in str(error):
                    self._version = None
                bug = not isinstance(error, ApiError | Malformed)
                log.warning("watch interrupted", kind=self.kind.name, cause=str(error), exc_info=bug)
                backoff = min(0.1 * 2 ** min(failures, 10), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
                failures += 1
                await asyncio.sleep(max(backoff, min(retry_after, WATCH_SECONDS)))

    async def _cycle(self, seconds: int) -> None:
        where = self.locate()
        watchable = self._version is not None and where == self._path
        if not (where and watchable and (self._current >= self._wanted or await self._overtake(where))):
            await self._list(where)
        try:
            async with asyncio.timeout(None) as self._interrupt:
                if self._current >= self._wanted:
                    seconds = min(seconds, BOOKMARK_SECONDS) if self.relisting else seconds
                    await (self._watch(where, seconds) if where else asyncio.sleep(PROBE_SECONDS))
        except TimeoutError:
            pass
        finally:
            self._interrupt = None

    async def _list(self, where: str | None) -> None:
        began = time.monotonic()
        self._version, self.relisting = None, bool(where) and self.contact is not None
        if where:
            self._version = await listing.replace(
                self.api, self.kind, where, self.sink, self.query, self.on_unreadable, self._page_applied
            )
            log.info("listed", kind=self.kind.name, objects=len(self.sink.known()))
        else:
            for key in list(self.sink.known()):
                self.sink.drop(key)
        self._path = where
        self._reached(began)

    def _page_applied(self) -> None:
        if self.relisting:
            self.contact = time.monotonic()

    async def _overtake(self, where: str) -> bool:
        """A consistent read names a version that is new enough, and we watch until we have seen it.

        That spares a list, which takes minutes on a large cluster. But the server promises no bookmarks.
        """
        began = time.monotonic()
        newest = listing.version_of(await self.api.get(where, {"limit": 1} | self.query))
        with suppress(TimeoutError):
            async with asyncio.timeout(OVERTAKE_SECONDS):
                while (self._version or 0) < newest:
                    await self._watch(where, BOOKMARK_SECONDS, until=newest)
                self._reached(began)
                return True
        return False

    def _reached(self, moment: float) -> None:
        self._current, self.contact = moment, time.monotonic()
        self._progress.set()
        self._progress.clear()

    async def _watch(self, where: str, seconds: int, until: float = math.inf) -> None:
        began = time.monotonic()
        query: Query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        query |= {"resourceVersion": self._version or 0} | self.query
        events = 0
        async with self.api.lines(where, query, seconds + GRACE_SECONDS) as lines:
            async for line in lines:
                self._handle(calls.decode(line))
                if (self._version or 0) >= until:
                    return
                events += 1
                if events % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        if not events and time.monotonic() - began < 1:
            raise ApiError(0, "the watch ended at once")
        self.contact = time.monotonic()
        self.relisting &= events > 0

    def _handle(self, event: Json) -> None:
        raw = event.get("object")
        if event.get("type") == "ERROR":
            status = fields.section(event, "object")
            raise ApiError(fields.integer(status, "code"), fields.text(status, "message"))
        if event.get("type") == "BOOKMARK":
            self.relisting = False
        else:
            listing.apply(self.kind, self.sink, raw, self.on_unreadable, deleted=event.get("type") == "DELETED")
        self.contact = time.monotonic()
        try:
            version = listing.version_of(fields.section(event, "object"))
        except Malformed:  # It has been logged as odd.
            return
        if version:
            self._version = version
            self.sink.advance(version)
