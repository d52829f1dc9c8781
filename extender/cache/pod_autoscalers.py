"""Knows which pods an HPA or a VPA sizes."""

import asyncio
import time
from dataclasses import dataclass

from cachetools import LRUCache

from extender.cache.store import Store
from extender.cache.work_queue import WorkQueue
from policy.admission import autoscalers
from policy.admission.autoscalers import Controller, PodAutoscaler
from policy.model.kinds import Kind
from policy.model.matching import Selector
from policy.model.pod_resources import PodResources
from policy.model.pods import Pod

LATE_SECONDS = 1
"""How long a new controller's first pods wait for an autoscaler, which kubectl and Helm send after the workload."""
_POLL_SECONDS = 0.02
_MAX_CONTROLLERS = 8192

Key = tuple[str, tuple[str, str]]
"""The namespace, and then the kind and the name."""


@dataclass(slots=True)
class Known:
    """An autoscaler, when we first saw it as it is, and its target's selector once that has been read."""

    autoscaler: PodAutoscaler
    since: float
    selector: Selector | None = None


class PodAutoscalers:
    """The autoscalers that read requests, by namespace. An admission asks the API server nothing about them."""

    def __init__(self) -> None:
        self.stores: dict[Kind, Store[tuple[str, str], PodAutoscaler]] = {
            kind: Store(self._changed) for kind in autoscalers.KINDS.values()
        }
        self._known: dict[str, dict[tuple[str, str], Known]] = {}
        self.unchecked: WorkQueue[Key] = WorkQueue()
        self._first_seen: LRUCache[tuple[str, Controller], float] = LRUCache(_MAX_CONTROLLERS)

    def get(self, key: Key) -> Known | None:
        namespace, name = key
        return self._known.get(namespace, {}).get(name)

    def expected_until(self, namespace: str, owner: Controller | None) -> float:
        """The time until which an autoscaler may still arrive from the same file as this controller."""
        if not (owner and owner.is_scalable):
            return 0
        return self._first_seen.setdefault((namespace, owner), time.monotonic()) + LATE_SECONDS

    async def misled(
        self, pod: Pod, owner: Controller | None, mirrored: PodResources, until: float
    ) -> PodAutoscaler | None:
        """An autoscaler of the pod that these resources would mislead. Waits for one until that time."""
        while True:
            for known in self._known.get(pod.namespace, {}).values():
                found = known.autoscaler
                if found.sizes(owner, pod.attributes.labels, known.selector) and found.is_misled_by(mirrored):
                    return found
            if time.monotonic() >= until:
                return None
            await asyncio.sleep(_POLL_SECONDS)

    def _changed(self, old: PodAutoscaler | None, new: PodAutoscaler | None) -> None:
        if old and old.resources:
            del self._known[old.namespace][old.kind, old.name]
            if not self._known[old.namespace]:
                del self._known[old.namespace]
        if new and new.resources:
            self._known.setdefault(new.namespace, {})[new.kind, new.name] = Known(new, time.monotonic())
            self.unchecked.add((new.namespace, (new.kind, new.name)))
