"""The pods that another scheduler has nominated to a node."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from extender.cache.cluster import Cluster
from policy.model.pods import Pod

LAPSE_SECONDS = 60
"""That scheduler may have died, or given the pod up, so a nomination holds only this long once its room is free."""
_LAPSED = -math.inf


@dataclass(slots=True)
class _Nomination:
    node: str
    lapses_at: float


class ForeignNominations:
    """Says where room is to be held for other schedulers' pods. We never write to such a pod.

    Besides the names that we are given for our own scheduler, we learn them from the pods that it asks about.
    """

    def __init__(self, cluster: Cluster, clock: Callable[[], float], changed: Callable[[str], None]) -> None:
        """`changed` hears the UID of each pod whose `held_node` or `due_at` may have changed."""
        self._cluster, self._clock, self._changed = cluster, clock, changed
        self.own_schedulers: set[str] = set()
        self._by_pod: dict[str, _Nomination] = {}
        cluster.pods.changed.add(self._pod_changed)

    def is_own(self, pod: Pod) -> bool:
        return pod.attributes.scheduler in self.own_schedulers

    def note_own(self, pod: Pod) -> None:
        """A verb has been called for this pod. If its scheduler is new to us, every waiting pod is looked at again."""
        if not self.is_own(pod):
            self.own_schedulers.add(pod.attributes.scheduler)
            for uid in list(self._cluster.unbound):
                self._cluster.pending_changed(uid, self._cluster.pods.items[uid])

    def observe(self, uid: str, pod: Pod | None) -> None:
        """None stands for a pod that waits no more."""
        node = pod.pending.nominated if pod and pod.pending and not self.is_own(pod) else ""
        known = self._by_pod.pop(uid, None)
        if node:
            same = known if known and known.node == node else None
            self._by_pod[uid] = same or _Nomination(node, self._clock() + LAPSE_SECONDS)
        if node or known:
            self._changed(uid)

    def clear(self) -> None:
        for uid in list(self._by_pod):
            self.observe(uid, None)

    def held_node(self, uid: str) -> str:
        """A nomination that is found to have lapsed stays so."""
        if not (nomination := self._by_pod.get(uid)):
            return ""
        node_info = self._cluster.ledger.node_infos.get(nomination.node)
        clearing = node_info and any(pod_info.pod.terminating for pod_info in node_info.holders.values())
        if not clearing and self._clock() >= nomination.lapses_at:
            nomination.lapses_at = _LAPSED
        return "" if nomination.lapses_at == _LAPSED else nomination.node

    def due_at(self, uid: str) -> float:
        """When the hold may lapse."""
        nomination = self._by_pod.get(uid)
        return nomination.lapses_at if nomination and self._clock() < nomination.lapses_at else math.inf

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        """A terminating pod that ends starts the time afresh, for the nominations that have not lapsed."""
        if self._by_pod and old and old.terminating and not old.finished and (not new or new.finished):
            for uid, nomination in self._by_pod.items():
                if nomination.node == old.node and nomination.lapses_at != _LAPSED:
                    nomination.lapses_at = self._clock() + LAPSE_SECONDS
                    self._changed(uid)
