"""Lists objects page by page, and parses each into a store."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Hashable
from contextlib import aclosing, nullcontext
from typing import Any, Protocol, runtime_checkable

import structlog

from extender.kube import api as calls
from extender.kube.api import Api, Query
from extender.pacing import Pacer
from policy.model import fields, kinds
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

MAX_PAGE_SIZE = 500
FIRST_PAGE_SIZE = 50
PAGE_BYTES = 2**20
"""A size in bytes, since a slice can be a hundred times the size of a claim."""
_RELIST_PAGE_BYTES = 2**17
"""Parsing a page holds up every verb."""
_RELIST_POD_PAGE_BYTES = 2**19
"""The API server's work for each page grows with the number of objects, so smaller ones would slow the relist."""
_KEYS_PER_STEP = 5000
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


async def pages(
    api: Api, where: str, query: Query | None = None, page_bytes: int = PAGE_BYTES, turn: asyncio.Lock | None = None
) -> AsyncGenerator[Json, None]:
    """Fetches each page while the caller works on the one before. `turn` is held for that work."""

    def fetch(size: int, token: str) -> asyncio.Task[bytes]:
        paging: Query = {"limit": size, "continue": token} if token else {"limit": size}
        return asyncio.create_task(api.fetch("GET", where, None, paging | (query or {}), calls.JSON, PAGE_SECONDS))

    size = FIRST_PAGE_SIZE
    ahead = fetch(size, "")
    try:
        while True:
            content = await ahead
            async with turn or nullcontext():
                page = calls.decode(content)
                if token := fields.text(fields.section(page, "metadata"), "continue"):
                    size = min(size * page_bytes // len(content) + 1, MAX_PAGE_SIZE)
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
    version, unseen = 0, await _keys_of(sink)
    if unseen:
        pacer, page_bytes = Pacer(), _RELIST_POD_PAGE_BYTES if kind is kinds.POD else _RELIST_PAGE_BYTES
    else:  # No verb is answered during a first list.
        pacer, page_bytes = Pacer(rest=0), PAGE_BYTES
    async with aclosing(pages(api, where, query, page_bytes, api.relist_turn if unseen else None)) as listed:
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


async def _keys_of(sink: Sink) -> dict[Hashable, None]:
    """The garbage collector would walk a set, but skips a dict of strings."""
    known, pacer = list(sink.known()), Pacer()
    keys: dict[Hashable, None] = {}
    while known:
        keys |= dict.fromkeys(known[-_KEYS_PER_STEP:])
        del known[-_KEYS_PER_STEP:]
        await pacer.yield_if_due()
    return keys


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
