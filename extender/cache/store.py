"""The objects of one kind, and those who hear when they change."""

from collections.abc import Callable, Collection, Hashable
from typing import Generic, ParamSpec, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
P = ParamSpec("P")


class Subscribers(Generic[P]):
    """The functions to call when something happens, in the order in which they subscribed."""

    def __init__(self, *subscribers: Callable[P, None]) -> None:
        self._subscribers = list(subscribers)

    def add(self, subscriber: Callable[P, None]) -> None:
        self._subscribers.append(subscriber)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for subscriber in self._subscribers:
            subscriber(*args, **kwargs)


class Store(Generic[K, T]):
    """The objects of one kind. `changed(old, new)` runs after each real change, before `put` returns.

    An object that could not be parsed, or that made a subscriber raise, is marked unreadable until a `put`
    succeeds or it is dropped. Its last good version stays meanwhile.
    """

    def __init__(self, changed: Callable[[T | None, T | None], None] | None = None) -> None:
        self.items: dict[K, T] = {}
        self.version = 0
        """Every change up to this resourceVersion has been applied."""
        self.changed: Subscribers[[T | None, T | None]] = Subscribers(changed) if changed else Subscribers()
        self.advanced: Subscribers[[]] = Subscribers()
        self.readability_changed: Subscribers[[K, object, str]] = Subscribers()
        """Hears the key, the raw object and the cause. The cause is empty once the object is readable, or gone."""
        self._unreadable: set[K] = set()

    def put(self, key: K, new: T) -> None:
        old = self.items.get(key)
        if old != new or key in self._unreadable:
            self.items[key] = new
            self.changed(old, new)
            if self._unreadable:
                self._mark_readable(key)

    def drop(self, key: K) -> None:
        self._mark_readable(key)
        if key in self.items:
            self.changed(self.items.pop(key), None)

    def mark_unreadable(self, key: K, raw: object, cause: str) -> None:
        self._unreadable.add(key)
        self.readability_changed(key, raw, cause)

    def known(self) -> Collection[K]:
        return self.items.keys() | self._unreadable if self._unreadable else self.items.keys()

    def advance(self, version: int) -> None:
        self.version = version
        self.advanced()

    def _mark_readable(self, key: K) -> None:
        if key in self._unreadable:
            self._unreadable.remove(key)
            self.readability_changed(key, None, "")


def link(index: dict[K, set[T]], key: K, value: T, present: bool) -> None:
    """Adds to or removes from an index, leaving no empty set behind."""
    if present:
        index.setdefault(key, set()).add(value)
    elif key in index:
        index[key].discard(value)
        if not index[key]:
            del index[key]
