"""Binds that we refused, so that filter does not send the pod back for the same answer."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from extender.cache.cluster import Cluster
from policy.model.claims import Claim
from policy.model.pods import Pod
from policy.placement.verdict import Outcomes, Reason, Verdict
from policy.state.node_info import NodeInfo

MAX_PODS = 10_000
MAX_PER_POD = 256
FREE_RETRIES = 3
_SEEN_BY_FILTER = (Reason.SHARED_CLAIM, Reason.UNREADABLE, Reason.DEVICES_HELD, Reason.NODE_HELD, Reason.GANG)


class _Refusal(NamedTuple):
    node: str
    outcomes: Outcomes
    devices: Hashable
    resource: str
    free: int


@dataclass(slots=True)
class _History:
    refusals: deque[_Refusal] = field(default_factory=lambda: deque(maxlen=MAX_PER_POD))
    retries: int = 0


class Refusals:
    """The binds that we refused, by pod.

    A refusal stands while the node's devices are as the allocator found them, and its room has not grown.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_pod: LRUCache[str, _History] = LRUCache(MAX_PODS)

    def record(
        self, pod: Pod, claims: Sequence[Claim], node_info: NodeInfo, outcomes: Outcomes, verdict: Verdict
    ) -> None:
        if not claims or verdict.reason in _SEEN_BY_FILTER:
            return
        history = self._by_pod.setdefault(pod.uid, _History())
        if verdict.reason in (Reason.DEVICE_UNHEALTHY, Reason.NO_DEVICES) and history.retries < FREE_RETRIES:
            history.retries += 1  # We withhold the device, so the next pick will differ though nothing else does.
            return
        # Allocations made after this pod's had no say in its pick.
        devices = self._devices(pod, node_info, before=max(claim.version for claim in claims))
        resource = verdict.resource if verdict.reason is Reason.INSUFFICIENT else ""
        free = self._cluster.ledger.node_infos[node_info.node.name].free.get(resource, 0)
        history.refusals.append(
            _Refusal(node_info.node.name, outcomes, (self._cluster.generation, devices), resource, free)
        )

    def known(self, pod: Pod) -> dict[str, Outcomes]:
        history = self._by_pod.get(pod.uid)
        if not history:
            return {}
        node_infos = self._cluster.ledger.node_infos
        return {
            refusal.node: refusal.outcomes
            for refusal in history.refusals
            if (node_info := node_infos.get(refusal.node))
            and node_info.free.get(refusal.resource, 0) <= refusal.free
            and (self._cluster.generation, self._devices(pod, node_info)) == refusal.devices
        }

    def __contains__(self, uid: Hashable) -> bool:
        return uid in self._by_pod

    def forget(self, uid: str) -> None:
        self._by_pod.pop(uid, None)

    def _devices(self, pod: Pod, node_info: NodeInfo, before: float = float("inf")) -> Hashable:
        own, claims = pod.claim_keys(), self._cluster.claims.items
        return tuple(
            (
                device_set,
                pool.valid,
                frozenset((n, i.taints, i.withheld) for n, i in pool.overlay.items() if i.taints or i.withheld),
                frozenset(pool.faulty()),
                frozenset(
                    (name, use.claim)
                    for name, uses in pool.uses.items()
                    for use in uses
                    if use.placeholder or (use.claim not in own and claims[use.claim].version < before)
                ),
            )
            for pool, _, device_set, _ in node_info.node_devices.slice_infos
        )
