"""Lists objects page by page, and parses each into a store."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Hashable
from contextlib import aclosing
from typing import Any, Protocol, runtime_checkable

import structlog

from extender.kube import api as calls
from extender.kube.api import Api, Query
from extender.pacing import Pacer
from policy.model import fields
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

MAX_PAGE_SIZE = 500
FIRST_PAGE_SIZE = 50
PAGE_BYTES = 2**20
"""Parsing a page holds up every verb, and a slice can be a hundred times the size of a claim."""
PAGE_SECONDS = 60

log = structlog.get_logger()


class Sink(Protocol):
    """What a list or a watch is applied to."""

    def put(self, key: Any, new: Any) -> None: ...
    def drop(self, key: Any) -> None: ...
    def known(self) -> Collection[Any]: ...
    def advance(self, version: int) -> None: ...


@runtime_checkable
class MarksUnreadable(Protocol):
    """A sink that has to know when an object is missing from it."""

    def mark_unreadable(self, key: Any, raw: object, cause: str) -> None: ...


async def pages(api: Api, where: str, query: Query | None = None) -> AsyncGenerator[Json, None]:
    """Fetches each page while the caller works on the one before."""

    def fetch(size: int, token: str) -> asyncio.Task[bytes]:
        paging: Query = {"limit": size, "continue": token} if token else {"limit": size}
        return asyncio.create_task(api.fetch("GET", where, None, paging | (query or {}), calls.JSON, PAGE_SECONDS))

    size = FIRST_PAGE_SIZE
    ahead = fetch(size, "")
    try:
        while True:
            page = calls.decode(content := await ahead)
            if token := fields.text(fields.section(page, "metadata"), "continue"):
                size = min(size * PAGE_BYTES // len(content) + 1, MAX_PAGE_SIZE)
                ahead = fetch(size, token)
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
    on_unreadable: Callable[[], None] = lambda: None,
    on_page: Callable[[], None] = lambda: None,
) -> int:
    """Makes the sink hold exactly what is listed, and returns the list's resourceVersion."""
    unseen = dict.fromkeys(sink.known())  # The garbage collector would walk a set, but skips a dict of strings.
    version, pacer = 0, Pacer() if unseen else Pacer(rest=0)  # No verb is answered during a first list.
    async with aclosing(pages(api, where, query)) as listed:
        async for page in listed:
            version = version_of(page)
            items = fields.sequence(page, "items")
            items.reverse()
            while items:  # Freed one by one, so that the garbage collector has less to walk.
                await pacer.yield_if_due()
                unseen.pop(apply(kind, sink, items.pop(), on_unreadable), None)
            on_page()
    for key in unseen:
        sink.drop(key)
        await pacer.yield_if_due()
    sink.advance(version)
    return version


def version_of(raw: Json) -> int:
    return fields.integer(fields.section(raw, "metadata"), "resourceVersion")


def apply(kind: Kind, sink: Sink, raw: object, on_unreadable: Callable[[], None], deleted: bool = False) -> Hashable:
    """Returns the object's key. One that we cannot read is logged, and marked so in a sink that cares."""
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
        on_unreadable()
        bug = not isinstance(error, Malformed)
        log.warning("skipped an object", kind=kind.name, key=key, cause=str(error), exc_info=bug)
        if key is not None and not deleted and isinstance(sink, MarksUnreadable):
            sink.mark_unreadable(
                key, raw, f"{type(error).__name__} in dra-extender: see its log" if bug else str(error)
            )
    return key
