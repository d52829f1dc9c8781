"""Room promised to pods that we have nominated or preempted for."""

from collections.abc import Iterable

from extender.cache.cluster import Cluster
from policy.model.pods import Pod
from policy.placement.node_info import PodInfo


class NominatedPods:
    """A hold counts against pods of its own priority or lower, until its pod has a holding of its own."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_pod: dict[str, dict[str, PodInfo]] = {}

    def of(self, uid: str) -> dict[str, PodInfo]:
        return self._by_pod.get(uid, {})

    def set(self, uid: str, holds: Iterable[PodInfo]) -> None:
        before = self._by_pod.pop(uid, {})
        after = {hold.node: hold for hold in holds}
        if after:
            self._by_pod[uid] = after
        for node in before.keys() - after.keys():
            self._cluster.dirty_nodes.add(node)
            if self._cluster.quotas.limit(namespace := before[node].pod.namespace):
                self._cluster.dirty_namespaces.add(namespace)

    def against(self, pod: Pod) -> list[PodInfo]:
        return [
            hold
            for uid, holds in self._by_pod.items()
            if uid != pod.uid and uid not in self._cluster.ledger.pod_infos
            for hold in holds.values()
            if hold.pod.attributes.priority >= pod.attributes.priority
        ]
