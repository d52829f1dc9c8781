"""The pods that we have evicted or are about to, although the watch may not show it yet."""

from collections.abc import Hashable

from extender.cache.cluster import Cluster


class LeavingPods:
    """By the cause for which they go, such as a preemptor's UID. A pod that needs room may count on their going."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_cause: dict[Hashable, tuple[str, ...]] = {}

    @property
    def uids(self) -> list[str]:
        return [uid for uids in self._by_cause.values() for uid in uids]

    def set(self, uid: Hashable, victims: tuple[str, ...]) -> None:
        """Replaces the pods that go for this cause."""
        spared = {*self._by_cause.pop(uid, ())}.difference(victims)
        if victims:
            self._by_cause[uid] = victims
        for pod_info in filter(None, map(self._cluster.ledger.pod_infos.get, spared)):
            self._cluster.dirty_nodes.add(pod_info.node)  # Another pod may have counted on its going.
