"""One node's entry in the ledger: what it has, who holds it, and which devices it reaches."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from policy.accounting import footprint
from policy.accounting.quota import DeviceCounts
from policy.devices.allocator import NodeDevices
from policy.model import quantity
from policy.model.claims import DeviceResult
from policy.model.nodes import Node
from policy.model.pods import Pod
from policy.model.quantity import NANO, Amounts

TOP_SCORE = 10
_NO_POD_LIMIT = 2**31 * NANO
_UNITS = {"cpu": NANO, "memory": 4 * 2**30 * NANO}
"""Fast path: CPU and memory in one unit, where 1 core = 4 GiB. If a pod's larger request is below a node's smaller
free amount, it fits. The ratio affects speed only."""


class Scoring(NamedTuple):
    """The strategy and the weights by which nodes are ranked."""

    most_allocated: bool = False
    weights: tuple[tuple[str, int], ...] = (("cpu", 1), ("memory", 1))


@dataclass(frozen=True, slots=True, eq=False)
class Scale:
    """Score points per nano-unit of each resource. Nodes of one size share one."""

    points: tuple[tuple[str, float], ...]


@dataclass(slots=True)
class PodInfo:
    """One pod's share of one node."""

    pod: Pod
    node: str
    total: Amounts
    requested: Amounts
    """What it would cost without its claims."""
    state: Literal["bound", "binding", "held"]
    devices: DeviceCounts = ()
    results: tuple[DeviceResult, ...] = ()
    """Only where the cache cannot show them: not yet seen, or not yet allocated."""
    admitted: Amounts | None = None
    """Its total without a Deferred resize, which the kubelet grants only once there is room."""

    @property
    def hidden(self) -> Amounts:
        """The part of its total that those who read only requests, such as autoscalers, do not see."""
        return footprint.hidden(self.pod.resources, self.total, self.requested)


@dataclass(slots=True, eq=False)
class NodeInfo:
    """A node, the pods that count on it, its devices, and the totals that follow."""

    node: Node
    reserve: Amounts
    scoring: Scoring
    node_devices: NodeDevices = field(default=NodeDevices(()))
    layout: object = None
    """Equal for nodes whose DeviceSets and extended resources are the same."""
    generation: int = 0
    """Changes whenever its devices or their allocations do. Zero on a copy whose allocations are hypothetical."""
    pods: dict[str, PodInfo] = field(default_factory=dict)
    used: Amounts = field(default_factory=dict)
    requested: Amounts = field(default_factory=dict)
    daemons: Amounts = field(default_factory=dict)
    free: Amounts = field(default_factory=dict)
    scale: Scale = Scale(())
    base_score: float = 0
    """The LeastAllocated score before the next pod."""
    free_size: float = 0
    """A pod whose `dominant_size` is less than this certainly fits."""
    closed: dict[Hashable, str] = field(default_factory=dict)
    """A message for each object on the node that we cannot read. While there is one, nothing fits."""
    hidden: Amounts = field(default_factory=dict)
    packed: tuple[Any, ...] = (None, None, None)
    """Packing's view of the node. It holds while `generation` is the same, and `free` is the same object."""

    def add(self, pod_info: PodInfo) -> None:
        """Call `recompute` before `free` or `base_score` is next read."""
        self.pods[pod_info.pod.uid] = pod_info
        self._count(pod_info, 1)

    def remove(self, uid: str) -> None:
        """Call `recompute` before `free` or `base_score` is next read."""
        self._count(self.pods.pop(uid), -1)

    def _count(self, pod_info: PodInfo, sign: int) -> None:
        quantity.add(self.used, pod_info.total, sign)
        quantity.add(self.requested, pod_info.requested, sign)
        if pod_info.total is not pod_info.requested:
            quantity.add(self.hidden, pod_info.hidden, sign)
        if pod_info.pod.attributes.daemon:
            quantity.add(self.daemons, pod_info.total, sign)

    def recompute(self) -> None:
        allocatable, used = self.node.allocatable, self.used
        free = self.free = {name: amount - used.get(name, 0) for name, amount in allocatable.items()}
        self.scale = _scale(tuple([(n, w, allocatable.get(n, 0)) for n, w in self.scoring.weights]))
        self.base_score = sum([max(free[name], 0) * points for name, points in self.scale.points])
        free["pods"] = allocatable.get("pods", _NO_POD_LIMIT) - len(self.pods) * NANO
        for name in self.reserve:
            free[name] = free.get(name, 0) - self.kept(name)
        usable = free["pods"] >= NANO and not self.closed
        self.free_size = min([free.get(n, 0) / unit for n, unit in _UNITS.items()]) if usable else 0

    def kept(self, resource: str) -> int:
        """What is left of the reserve for DaemonSet pods."""
        return max(self.reserve.get(resource, 0) - self.daemons.get(resource, 0), 0)

    def claimed(self, resource: str) -> int:
        return self.used.get(resource, 0) - self.requested.get(resource, 0)

    def overcommitted(self) -> list[str]:
        """Extended resources that the node does not list are served by DRA, and do not count."""
        allocatable = self.node.allocatable
        return sorted(
            name
            for name, amount in self.used.items()
            if amount > allocatable.get(name, 0)
            and (allocatable.get(name) or quantity.is_compute(name))
            and sum((h.admitted or h.total).get(name, 0) for h in self.pods.values()) > allocatable.get(name, 0)
        )

    def copy(self, plus: Iterable[PodInfo] = (), minus: Iterable[str] = (), daemon: bool = False) -> "NodeInfo":
        """The same devices, with other pods. A DaemonSet pod may use the reserve."""
        reserve, totals = {} if daemon else self.reserve, (dict(self.used), dict(self.requested), dict(self.daemons))
        devices = (self.node_devices, self.layout, self.generation)
        node_info = NodeInfo(self.node, reserve, self.scoring, *devices, dict(self.pods), *totals)
        node_info.closed, node_info.hidden = self.closed, dict(self.hidden)
        for uid in minus:
            node_info.remove(uid)
        for pod_info in plus:
            node_info.add(pod_info)
        node_info.recompute()
        return node_info


def dominant_size(needs: Iterable[tuple[str, int]]) -> float:
    sizes = [amount / _UNITS[name] if name in _UNITS else math.inf for name, amount in needs if name != "pods"]
    return max(sizes, default=0)


@lru_cache(1024)
def _scale(sizes: tuple[tuple[str, int, int], ...]) -> Scale:
    weights = sum(weight for _, weight, size in sizes if size)
    return Scale(tuple((name, TOP_SCORE * weight / weights / size) for name, weight, size in sizes if size))
