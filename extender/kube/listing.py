"""Lists objects page by page, and parses each into a store."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Hashable
from contextlib import aclosing
from typing import Any, Protocol

import structlog

from extender.kube import api as calls
from extender.kube.api import Api, Query
from policy.model import fields
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

PAGE_SIZE = 500
PAGE_SECONDS = 60
BATCH = 25
"""Objects handled before verbs get a turn."""

log = structlog.get_logger()


class Sink(Protocol):
    def put(self, key: Any, new: Any) -> None: ...
    def drop(self, key: Any) -> None: ...
    def known(self) -> Collection[Any]: ...
    def advance(self, version: int) -> None: ...


async def pages(api: Api, where: str, query: Query | None = None) -> AsyncGenerator[Json, None]:
    """Fetches each page while the caller works on the one before."""

    def fetch(token: str) -> asyncio.Task[bytes]:
        paging: Query = {"limit": PAGE_SIZE, "continue": token} if token else {"limit": PAGE_SIZE}
        return asyncio.create_task(api.fetch("GET", where, None, paging | (query or {}), calls.JSON, PAGE_SECONDS))

    ahead = fetch("")
    try:
        while True:
            page = calls.decode(await ahead)
            if token := fields.text(fields.section(page, "metadata"), "continue"):
                ahead = fetch(token)
            yield page
            if not token:
                return
    finally:
        if not ahead.cancel() and not ahead.cancelled():
            ahead.exception()


async def replace(
    api: Api,
    kind: Kind,
    where: str,
    sink: Sink,
    query: Query | None = None,
    odd: Callable[[], None] = lambda: None,
) -> int:
    """Makes the sink hold exactly what is listed, and returns the list's resourceVersion."""
    unseen = set(sink.known())
    version = 0
    async with aclosing(pages(api, where, query)) as listed:
        async for page in listed:
            version = fields.integer(fields.section(page, "metadata"), "resourceVersion")
            for index, raw in enumerate(fields.sequence(page, "items")):
                if index % BATCH == 0:
                    await asyncio.sleep(0)
                unseen.discard(apply(kind, sink, raw, odd))
    for index, key in enumerate(unseen):
        sink.drop(key)
        if index % BATCH == 0:
            await asyncio.sleep(0)
    sink.advance(version)
    return version


def apply(kind: Kind, sink: Sink, raw: object, odd: Callable[[], None], deleted: bool = False) -> Hashable:
    """Returns the object's key. An odd object is logged, and its last good version stays."""
    key = None
    try:
        if not isinstance(raw, dict):
            raise fields.unexpected(kind.name, "an object", raw)
        key = kind.key(fields.section(raw, "metadata"))
        if deleted:
            sink.drop(key)
        else:
            sink.put(key, kind.parse(raw))
    except Exception as error:
        odd()
        bug = not isinstance(error, Malformed)
        log.warning("skipped an object", kind=kind.name, key=key, cause=str(error), exc_info=bug)
    return key
