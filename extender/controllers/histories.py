"""Keeps each device's history current, in the cache and in the API server."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from extender.cache.cluster import Cluster
from extender.kube import quarantines as objects
from extender.kube.api import Api
from policy.devices import history as rules
from policy.model.histories import Eviction, History
from policy.model.slices import DeviceId


@dataclass
class HistoryKeeper:
    """Two controllers write histories, so each change waits for the last. Under --observe they stay in memory."""

    api: Api
    cluster: Cluster
    namespace: str
    observing: bool = False
    clock: Callable[[], float] = time.time
    _writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def review(self, device: DeviceId) -> None:
        cluster = self.cluster

        def reviewed(old: History) -> History | None:
            record = cluster.health.active(device) or cluster.health.due.get(device)
            holders = (pod for part in cluster.inventory.with_overlapping(device) for pod in cluster.holders_of(part))
            held_on = next((pod.node for pod in holders if pod.node), "")
            return rules.review(old, cluster.inventory.find(device), record, held_on, self.clock())

        await self._change(device, reviewed)

    async def count(self, device: DeviceId, eviction: Eviction) -> None:
        await self._change(device, lambda old: old._replace(evictions=(*old.evictions, eviction)))

    async def take_back(self, device: DeviceId) -> None:
        """The eviction that was counted last did not happen."""
        await self._change(device, lambda old: old._replace(evictions=old.evictions[:-1]))

    async def _change(self, device: DeviceId, change: Callable[[History], History | None]) -> None:
        async with self._writing:
            old = self.cluster.health.history_of(device)
            if (new := change(old or History(device))) != old:
                new = new and new._replace(serial=new.serial + 1)
                if not self.observing:
                    await objects.write_history(self.api, self.namespace, device, new)
                self.cluster.health.set_history(device, new)
