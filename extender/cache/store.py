"""The two containers that the cache is built from."""

import asyncio
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Store(Generic[K, T]):
    """The objects of one kind. `changed(old, new)` runs after each real change, before `put` returns."""

    def __init__(self, changed: Callable[[T | None, T | None], None] = lambda old, new: None) -> None:
        self.items: dict[K, T] = {}
        self.version = 0
        """Every change up to this resourceVersion has been applied."""
        self.advanced: Callable[[], None] = lambda: None
        self._changed = changed

    def put(self, key: K, new: T) -> None:
        old = self.items.get(key)
        if old != new:
            self.items[key] = new
            self._changed(old, new)

    def drop(self, key: K) -> None:
        if key in self.items:
            self._changed(self.items.pop(key), None)

    def known(self) -> Collection[K]:
        return self.items.keys()

    def advance(self, version: int) -> None:
        self.version = version
        self.advanced()


class WorkQueue(Generic[K]):
    """Keys that a controller has yet to look at."""

    def __init__(self, wakeup: asyncio.Event | None = None) -> None:
        self.wakeup = wakeup or asyncio.Event()
        self._keys: set[K] = set()

    def add(self, key: K) -> None:
        self._keys.add(key)
        self.wakeup.set()

    def discard(self, key: K) -> None:
        self._keys.discard(key)

    def __contains__(self, key: K) -> bool:
        return key in self._keys

    async def wait(self, seconds: float | None = None) -> None:
        """Until there is something to take, or for this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wakeup.wait()

    def take(self) -> set[K]:
        keys, self._keys = self._keys, set()
        self.wakeup.clear()
        return keys


def link(index: dict[K, set[T]], key: K, value: T, present: bool) -> None:
    """Adds to or removes from an index, leaving no empty set behind."""
    if present:
        index.setdefault(key, set()).add(value)
    elif key in index:
        index[key].discard(value)
        if not index[key]:
            del index[key]
