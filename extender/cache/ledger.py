"""The ledger: each node's room, kept up to date one pod at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from weakref import WeakValueDictionary

from extender.cache.inventory import ANYWHERE, Inventory
from extender.cache.quotas import Quotas
from policy.config.settings import Policy
from policy.devices.allocator import NodeDevices
from policy.model.nodes import Node
from policy.placement.node_info import NodeInfo, PodInfo


class _DeviceLayout:
    """Stands for a long description of a room, and is far quicker to hash."""

    __slots__ = ("__weakref__",)


class Ledger:
    """A pod has at most one holding, keyed by its UID, and `post` swaps it in a single step.

    So no reader ever sees a pod counted twice, or between two places. Pods on a node that is not
    listed keep their holdings, which are there when the node returns.
    """

    def __init__(self, policy: Policy, inventory: Inventory, quotas: Quotas, grew: Callable[[str], None]) -> None:
        """`grew` hears of each node that may now take a pod that it could not take before."""
        self.holdings: dict[str, PodInfo] = {}
        self.priorities: Counter[int] = Counter()
        self._policy, self._inventory, self._quotas, self._grew = policy, inventory, quotas, grew
        self._accounts: dict[str, NodeInfo] = {}
        self._listed: dict[str, NodeInfo] = {}
        self._unbalanced: set[NodeInfo] = set()
        self._kinds: WeakValueDictionary[object, _DeviceLayout] = WeakValueDictionary()
        self._stamps = count(1)

    @property
    def rooms(self) -> dict[str, NodeInfo]:
        """The listed nodes. Valid until the next `await`."""
        self.balance()
        return self._listed

    def balance(self) -> None:
        while self._unbalanced:
            self._unbalanced.pop().balance()

    def post(self, uid: str, new: PodInfo | None) -> None:
        old = self.holdings.get(uid)
        if old:
            room = self._accounts[old.node]
            room.remove(uid)
            self._note(room, old, -1)
        if new:
            self.holdings[uid] = new
            room = self._account(new.node)
            room.add(new)
            self._note(room, new, 1)
        elif old:
            del self.holdings[uid]
        if holding := new or old:
            self._quotas.post(holding.pod, new)
        if old and (not new or _outlook(old) != _outlook(new)):
            self._forget_if_empty(old.node)
            self._grew(old.node)

    def _note(self, room: NodeInfo, holding: PodInfo, sign: int) -> None:
        self._unbalanced.add(room)
        priority = holding.pod.traits.priority
        self.priorities[priority] += sign
        if not self.priorities[priority]:
            del self.priorities[priority]

    def adopt(self, policy: Policy) -> None:
        self._policy = policy
        for room in self._accounts.values():
            room.reserve, room.scoring = policy.reserve, policy.scoring
            self._unbalanced.add(room)

    def node_changed(self, old: Node | None, new: Node | None) -> None:
        if new:
            room = self._listed[new.name] = self._account(new.name)
            room.node = new
            self._unbalanced.add(room)
            self.restock([new.name])
        elif old:
            del self._listed[old.name]
            self._forget_if_empty(old.name)

    def restock(self, nodes: Iterable[str]) -> None:
        """The devices that these nodes reach, or their health, have changed."""
        for room in self._reached(nodes):
            self._furnish(room)
            self._grew(room.node.name)

    def restamp(self, nodes: Iterable[str]) -> None:
        """Devices that these nodes reach were taken or released, which can change a pick either way."""
        for room in self._reached(nodes):
            room.stamp = next(self._stamps)
            self._grew(room.node.name)

    def imagine(self, node: Node) -> NodeInfo:
        """The room of a node that the scheduler has shown us before the watch did."""
        room = self._blank(node)
        self._furnish(room)
        account = self._accounts.get(node.name)
        return room.copy(plus=account.holders.values() if account else ())

    def _reached(self, nodes: Iterable[str]) -> Sequence[NodeInfo]:
        if ANYWHERE in nodes:
            return list(self._listed.values())
        return [self._listed[name] for name in nodes if name in self._listed]

    def _furnish(self, room: NodeInfo) -> None:
        shelves = self._inventory.shelves_for(room.node)
        extended = frozenset(name for name, amount in room.node.allocatable.items() if amount and "/" in name)
        description = (extended, *((shelf.catalog, shelf.pool.plain) for shelf in shelves))
        room.scene = NodeDevices(shelves)
        room.kind = self._kinds.setdefault(description, _DeviceLayout())
        room.stamp = next(self._stamps)

    def _account(self, name: str) -> NodeInfo:
        if name not in self._accounts:
            self._accounts[name] = self._blank(Node(name, {}, {}, ()))
        return self._accounts[name]

    def _blank(self, node: Node) -> NodeInfo:
        return NodeInfo(node, self._policy.reserve, self._policy.scoring)

    def _forget_if_empty(self, name: str) -> None:
        if name not in self._listed and not self._accounts[name].holders:
            self._unbalanced.discard(self._accounts.pop(name))


def _outlook(holding: PodInfo) -> tuple[object, ...]:
    """What a waiting pod cares about: the room taken, and whether its holder could be evicted."""
    pod = holding.pod
    return holding.node, holding.total, holding.state, pod.terminating, pod.ready, pod.traits
