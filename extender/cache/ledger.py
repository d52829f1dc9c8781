"""The ledger: what each node has free, kept up to date one pod at a time."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from weakref import WeakValueDictionary

from extender.cache.inventory import ANYWHERE, Inventory
from extender.cache.quotas import Quotas
from policy.config.settings import Policy
from policy.devices.allocator import NodeDevices
from policy.model.nodes import Node
from policy.model.topology import PodTerm
from policy.state.node_info import NodeInfo, PodInfo


class _DeviceLayout:
    """Stands for a long description of a node's devices, and is far quicker to hash."""

    __slots__ = ("__weakref__",)


class Ledger:
    """The NodeInfo of every node, and the PodInfo of every pod that counts on one.

    A pod has at most one PodInfo, keyed by its UID, and `set_pod` swaps it in a single step.
    So no reader ever sees a pod counted twice, or between two places. Pods on a node that is not
    listed stay counted, for when the node returns.
    """

    def __init__(self, policy: Policy, inventory: Inventory, quotas: Quotas, node_freed: Callable[[str], None]) -> None:
        """`node_freed` hears of each node that may now take a pod that it could not take before."""
        self.pod_infos: dict[str, PodInfo] = {}
        self.terminating: dict[str, PodInfo] = {}
        self.priorities: Counter[int] = Counter()
        self.anti_affinity: dict[tuple[str, PodTerm], dict[str, int]] = {}
        """For each namespace and required anti-affinity term, how many pods have it on each node."""
        self._policy, self._inventory, self._quotas, self._node_freed = policy, inventory, quotas, node_freed
        self._node_infos: dict[str, NodeInfo] = {}
        self._listed: dict[str, NodeInfo] = {}
        self._dirty: set[NodeInfo] = set()
        self._layouts: WeakValueDictionary[object, _DeviceLayout] = WeakValueDictionary()
        self._generations = count(1)

    @property
    def node_infos(self) -> dict[str, NodeInfo]:
        """The listed nodes. Valid until the next `await`."""
        self.recompute()
        return self._listed

    def recompute(self) -> None:
        while self._dirty:
            self._dirty.pop().recompute()

    def set_pod(self, uid: str, new: PodInfo | None) -> None:
        old = self.pod_infos.get(uid)
        if old:
            node_info = self._node_infos[old.node]
            node_info.remove(uid)
            self._note(node_info, old, -1)
        if new:
            self.pod_infos[uid] = new
            node_info = self._node_info(new.node)
            node_info.add(new)
            self._note(node_info, new, 1)
        elif old:
            del self.pod_infos[uid]
        if pod_info := new or old:
            self._quotas.set_pod(pod_info.pod, new)
        if old and (not new or _preemption_view(old) != _preemption_view(new)):
            self._forget_if_empty(old.node)
            self._node_freed(old.node)

    def _note(self, node_info: NodeInfo, pod_info: PodInfo, sign: int) -> None:
        self._dirty.add(node_info)
        if pod_info.pod.terminating and sign > 0:
            self.terminating[pod_info.pod.uid] = pod_info
        elif pod_info.pod.terminating:
            del self.terminating[pod_info.pod.uid]
        priority = pod_info.pod.attributes.priority
        self.priorities[priority] += sign
        if not self.priorities[priority]:
            del self.priorities[priority]
        for term in pod_info.pod.attributes.anti_affinity:
            nodes = self.anti_affinity.setdefault(key := (pod_info.pod.namespace, term), {})
            if pods := nodes.pop(pod_info.node, 0) + sign:
                nodes[pod_info.node] = pods
            elif not nodes:
                del self.anti_affinity[key]

    def adopt(self, policy: Policy) -> None:
        self._policy = policy
        for node_info in self._node_infos.values():
            node_info.reserve, node_info.scoring = policy.reserve, policy.scoring
            self._dirty.add(node_info)

    def node_changed(self, old: Node | None, new: Node | None) -> None:
        if new:
            node_info = self._listed[new.name] = self._node_info(new.name)
            node_info.node = new
            self._dirty.add(node_info)
            self.devices_changed([new.name])
        elif old:
            del self._listed[old.name]
            self._forget_if_empty(old.name)
            self._node_freed(old.name)  # A pod may hold room on it.

    def devices_changed(self, nodes: Iterable[str]) -> None:
        """The devices that these nodes reach, or their health, have changed."""
        for node_info in self._reached(nodes):
            self._attach_devices(node_info)
            self._node_freed(node_info.node.name)

    def allocations_changed(self, nodes: Iterable[str]) -> None:
        """Devices that these nodes reach were taken or released, which can change a pick either way."""
        for node_info in self._reached(nodes):
            node_info.generation = next(self._generations)
            self._node_freed(node_info.node.name)

    def set_closed(self, node: str, subject: Hashable, message: str) -> None:
        """An empty message takes back what `subject` said."""
        node_info = self._node_info(node)
        self._dirty.add(node_info)
        if message:
            node_info.closed[subject] = message
        else:
            node_info.closed.pop(subject, None)
            self._forget_if_empty(node)
            self._node_freed(node)

    def preview(self, node: Node) -> NodeInfo:
        """The NodeInfo of a node that the scheduler has shown us before the watch did."""
        node_info = self._blank(node)
        self._attach_devices(node_info)
        known = self._node_infos.get(node.name)
        node_info.closed = known.closed if known else {}
        return node_info.copy(plus=known.pods.values() if known else ())

    def _reached(self, nodes: Iterable[str]) -> Sequence[NodeInfo]:
        if ANYWHERE in nodes:
            return list(self._listed.values())
        return [self._listed[name] for name in nodes if name in self._listed]

    def _attach_devices(self, node_info: NodeInfo) -> None:
        slice_infos = self._inventory.slices_for(node_info.node)
        extended = frozenset(name for name, amount in node_info.node.allocatable.items() if amount and "/" in name)
        description = (extended, *((slice_info.device_set, slice_info.pool.unaffected) for slice_info in slice_infos))
        node_info.node_devices = NodeDevices(slice_infos)
        node_info.layout = self._layouts.setdefault(description, _DeviceLayout())
        node_info.generation = next(self._generations)

    def _node_info(self, name: str) -> NodeInfo:
        if name not in self._node_infos:
            self._node_infos[name] = self._blank(Node(name, {}, {}, ()))
        return self._node_infos[name]

    def _blank(self, node: Node) -> NodeInfo:
        return NodeInfo(node, self._policy.reserve, self._policy.scoring)

    def _forget_if_empty(self, name: str) -> None:
        if name not in self._listed and not (self._node_infos[name].pods or self._node_infos[name].closed):
            self._dirty.discard(self._node_infos.pop(name))


def _preemption_view(pod_info: PodInfo) -> tuple[object, ...]:
    """What a waiting pod cares about: the room taken, and whether its holder could be evicted."""
    pod = pod_info.pod
    return pod_info.node, pod_info.total, pod_info.state, pod.grace_ends, pod.ready, pod.attributes
