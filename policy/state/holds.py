"""All the room that is kept for pods which the ledger does not count yet."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from policy.model import quantity
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.model.slices import PoolId
from policy.state.node_info import NodeInfo, PodInfo


class Hold(NamedTuple):
    """Room on one node, and the devices in `pod_info.results`, kept from pods of this priority or lower."""

    pod_info: PodInfo
    priority: int
    awaited: Collection[str] = ()
    """The UIDs of the pods that have to go before the room is free."""
    victims: Collection[str] = ()
    """Those of them that are evicted for it."""
    whole_node: bool = False
    """It keeps the whole node, and names no amounts or devices."""
    last_choice: bool = False
    """Taking the room would waste evictions or break up a gang, so a higher priority looks elsewhere first."""
    controller: str = ""
    """Set if the room is for the pod that this controller will make in place of a moved one."""

    def keeps_out(self, pod: Pod, priority: int, with_last_choices: bool) -> bool:
        if self.whole_node and pod.attributes.daemon:
            return False
        outranks = self.priority >= priority or (with_last_choices and self.last_choice)
        return outranks and not (self.controller and self.controller == pod.attributes.controller)


class Holds:
    """The holds, and the pods that are leaving for them, by their owner: a waiting workload, or any other cause.

    A hold stops counting once the ledger counts its pod, and counts again if that pod's bind fails.
    """

    def __init__(self, pod_infos: Mapping[str, PodInfo], changed: Callable[[PodInfo], None]) -> None:
        """`changed` hears of each hold and leaving pod on whose node a waiting workload may now fare differently."""
        self._placed, self._changed = pod_infos, changed
        self._by_owner: dict[Hashable, Collection[Hold]] = {}
        self._by_node: dict[str, dict[str, tuple[Hashable, Hold]]] = {}
        self._by_pool: dict[PoolId, dict[tuple[str, str], Hold]] = {}
        self._leaving: dict[Hashable, Collection[str]] = {}
        self._leavers: Counter[str] = Counter()
        self._copies: dict[str, tuple[Amounts, int, list[Hold], NodeInfo]] = {}
        """By node, what `_with_holds` last made, and from what. Each change to a node gives it a new `free`."""

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def of(self, owner: Hashable) -> Collection[Hold]:
        return self._by_owner.get(owner, ())

    def has_hold(self, uid: str, node: str) -> bool:
        return uid in self._by_node.get(node, ())

    def owners_on(self, node: str) -> set[Hashable]:
        return {owner for owner, _ in self._by_node.get(node, {}).values()}

    def besides(self, owner: Hashable) -> Iterator[Hold]:
        """Those of the other owners that count now."""
        for other, holds in self._by_owner.items():
            yield from (hold for hold in holds if other != owner and hold.pod_info.pod.uid not in self._placed)

    def leaving(self, besides: Hashable = None) -> set[str]:
        """The UIDs of the pods that have been evicted or are about to be, although the watch may not show it yet."""
        return {uid for owner, uids in self._leaving.items() if owner != besides for uid in uids}

    def is_leaving(self, uid: str) -> bool:
        return uid in self._leavers

    def against(self, pod: Pod, node: str, with_last_choices: bool = False) -> list[Hold]:
        """The holds on a node that count against a pod. One with a hold there has been planned around the others."""
        holds, priority = self._by_node.get(node, {}), pod.attributes.priority
        planned = pod.uid in holds
        return [
            hold
            for uid, (_, hold) in holds.items()
            if uid != pod.uid and uid not in self._placed and not (planned and hold.whole_node)
            if hold.keeps_out(pod, priority, with_last_choices and not planned)
        ]

    def on_devices_of(self, node_info: NodeInfo, pod: Pod, with_last_choices: bool) -> list[Hold]:
        """The holds against a pod that name devices which this node reaches, on whichever node they are."""
        pools = (slice_info.pool.id for slice_info in node_info.node_devices.slice_infos)
        nodes = {node for pool in pools for _, node in self._by_pool.get(pool, ())}
        return [h for node in sorted(nodes) for h in self.against(pod, node, with_last_choices) if h.pod_info.results]

    def as_seen_by(self, pod: Pod, node_info: NodeInfo, with_last_choices: bool = False) -> NodeInfo:
        """The node with the amounts that are held against the pod.

        A pod with a hold there need not wait for the victims of the other holds. It has to fit now without those
        holds, and later beside them.
        """
        name = node_info.node.name
        if name not in self._by_node or not (others := self.against(pod, name, with_last_choices)):
            return node_info
        if not (own := self._by_node[name].get(pod.uid)):
            return self._with_holds(node_info, others)
        going = {uid for hold in others for uid in hold.awaited if uid in node_info.pods} - {*own[1].victims}
        seen = node_info.copy([hold.pod_info for hold in others], going)
        if going:
            seen.free = {resource: min(free, node_info.free.get(resource, 0)) for resource, free in seen.free.items()}
            seen.free_size = min(seen.free_size, node_info.free_size)
        return seen

    def _with_holds(self, node_info: NodeInfo, holds: list[Hold]) -> NodeInfo:
        """A gang can hold every node that filter is offered, and copying them all for each pod would be slow."""
        free, generation, counted, seen = self._copies.get(node_info.node.name, (None, 0, None, node_info))
        if free is not node_info.free or generation != node_info.generation or counted != holds:
            seen = node_info.copy([hold.pod_info for hold in holds])
            self._copies[node_info.node.name] = node_info.free, node_info.generation, holds, seen
        return seen

    def replace(self, owner: Hashable, holds: Collection[Hold], leaving: Collection[str] = ()) -> None:
        """Replaces the owner's holds, and the pods that leave for it."""
        before = {_key(hold): hold for hold in self._by_owner.pop(owner, ())}
        after = {_key(hold): hold for hold in holds}
        for key, old in before.items():
            if (new := after.get(key)) != old:
                self._unindex(key, old)
                if not (new and _covers(new, old)):
                    self._changed(old.pod_info)
        for key, new in after.items():
            if before.get(key) != new:
                if key not in before and self.owners_on(new.pod_info.node) - {owner}:
                    self._changed(new.pod_info)  # A lower priority may have lost its room.
                self._index(owner, key, new)
        if holds:
            self._by_owner[owner] = holds
        self._replace_leaving(owner, leaving)

    def _replace_leaving(self, owner: Hashable, leaving: Collection[str]) -> None:
        self._leavers.update(leaving)
        for uid in self._leaving.pop(owner, ()):
            self._leavers[uid] -= 1
            if not self._leavers[uid]:
                del self._leavers[uid]
                if uid in self._placed:  # Another workload may have counted on its going.
                    self._changed(self._placed[uid])
        if leaving:
            self._leaving[owner] = leaving

    def _index(self, owner: Hashable, key: tuple[str, str], hold: Hold) -> None:
        self._by_node.setdefault(key[1], {})[key[0]] = owner, hold
        for result in hold.pod_info.results:
            self._by_pool.setdefault(result.device.pool, {})[key] = hold

    def _unindex(self, key: tuple[str, str], hold: Hold) -> None:
        _discard(self._by_node, key[1], key[0])
        self._copies.pop(key[1], None)
        for pool in {result.device.pool for result in hold.pod_info.results}:
            _discard(self._by_pool, pool, key)


def _key(hold: Hold) -> tuple[str, str]:
    return hold.pod_info.pod.uid, hold.pod_info.node


def _covers(new: Hold, old: Hold) -> bool:
    larger = quantity.largest((new.pod_info.total, old.pod_info.total))
    return new.whole_node == old.whole_node and larger == new.pod_info.total


def _discard(index: dict[Any, dict[Any, Any]], outer: Hashable, inner: Hashable) -> None:
    if (entries := index.get(outer)) is not None:
        entries.pop(inner, None)
        if not entries:
            del index[outer]
