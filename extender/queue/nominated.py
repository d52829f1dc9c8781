"""Room promised to pods that we have nominated or preempted for."""

from collections.abc import Iterable

from extender.cache.cluster import Cluster
from extender.queue.leaving import LeavingPods
from policy.model import quantity
from policy.model.pods import Pod
from policy.placement.node_info import PodInfo


class NominatedPods:
    """The room held for each waiting pod, and the victims that it comes from. Only `PendingPods` has it written.

    A hold counts against pods of its own priority or lower, until the ledger counts its pod.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_pod: dict[str, dict[str, PodInfo]] = {}
        self.leaving = LeavingPods(cluster)

    def of(self, uid: str) -> dict[str, PodInfo]:
        return self._by_pod.get(uid, {})

    def set(self, uid: str, holds: Iterable[PodInfo]) -> None:
        before = self._by_pod.pop(uid, {})
        after = {hold.node: hold for hold in holds}
        for node in after.keys() - before.keys():
            if any(node in others for others in self._by_pod.values()):  # A lower priority may have lost its room.
                self._cluster.dirty_nodes.add(node)
        if after:
            self._by_pod[uid] = after
        for node in before.keys() - {node for node, hold in after.items() if _covers(hold, before.get(node, hold))}:
            self._cluster.dirty_nodes.add(node)
            if self._cluster.quotas.limit(namespace := before[node].pod.namespace):
                self._cluster.dirty_namespaces.add(namespace)

    def equals_on_node(self, uid: str) -> list[str]:
        """The UIDs of the other pods of its priority that hold room where this one does."""
        return [
            other
            for node, own in self.of(uid).items()
            for other, holds in self._by_pod.items()
            if other != uid and node in holds and holds[node].pod.attributes.priority == own.pod.attributes.priority
        ]

    def unpriced(self) -> list[PodInfo]:
        return [hold for holds in self._by_pod.values() for hold in holds.values() if not hold.priced]

    def against(self, pod: Pod) -> list[PodInfo]:
        return [
            hold
            for uid, holds in self._by_pod.items()
            if uid != pod.uid and uid not in self._cluster.ledger.pod_infos
            for hold in holds.values()
            if hold.pod.attributes.priority >= pod.attributes.priority
        ]


def _covers(new: PodInfo, old: PodInfo) -> bool:
    return new.priced == old.priced and quantity.largest((new.total, old.total)) == new.total
