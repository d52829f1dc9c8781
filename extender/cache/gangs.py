"""Which gang each pod belongs to."""

from collections.abc import Mapping
from typing import Any

from extender.cache.store import Store, Subscribers
from policy.model.gangs import Gang, GangKey
from policy.model.pods import Pod


class Gangs:
    """The gangs that pods and their owners declare."""

    def __init__(self, pods: Store[str, Pod]) -> None:
        self.stores: Mapping[str, Store[Any, Any]] = {}
        """By kind, the objects besides pods that declare gangs."""
        self.changed: Subscribers[[GangKey]] = Subscribers()
        """Hears when a gang gains, loses or binds a member, and when its declaration changes."""
        self._gangs: dict[GangKey, Gang] = {}

    def of(self, pod: Pod) -> Gang | None:
        """The pod need not be in the store yet, and is then not among the members."""
        return None

    def get(self, key: GangKey) -> Gang | None:
        return self._gangs.get(key)
