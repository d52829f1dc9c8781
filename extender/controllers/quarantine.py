"""Withholds unhealthy devices from the allocator, so that it picks their healthy neighbours."""

import math
import time
from dataclasses import dataclass, field

import structlog

from extender.cache.cluster import Cluster
from extender.controllers.histories import HistoryKeeper
from extender.controllers.loop import ControllerLoop
from extender.kube import quarantines as objects
from extender.kube.api import Api
from extender.kube.discovery import Discovery, Server
from extender.kube.errors import ApiError
from extender.kube.quarantines import Location
from extender.kube.readiness import Readiness
from extender.telemetry.events import Events, about_node, about_pod
from policy.devices import history, quarantine
from policy.devices.health import UNHEALTHY
from policy.model import kinds
from policy.model.quarantines import Quarantine, Record
from policy.model.slices import DeviceId, PoolId

_TICK_SECONDS = 1
_MAX_WAIT_SECONDS = 86400
_RECOVERED = "is reported Healthy, and is usable again"
_EXPIRED = "is given out again as its time is up, although nothing has confirmed that it works"

log = structlog.get_logger()


def uses_taint_rules(method: str, server: Server) -> bool:
    """A version before v1 may be served and yet ignored by the scheduler, so only a policy can choose it."""
    served = server.taint_rules
    return bool(served) and (method == "TaintRule" or (method == "Auto" and served == kinds.TAINT_RULE))


def new_location(method: str, server: Server, namespace: str) -> Location:
    """Where a quarantine that begins now is kept."""
    by_rule = server.taint_rules if uses_taint_rules(method, server) else None
    return Location(by_rule, "") if by_rule else Location(kinds.CLAIM, namespace)


@dataclass
class Quarantiner:
    """The controller that starts, renews and ends quarantines."""

    api: Api
    cluster: Cluster
    readiness: Readiness
    events: Events
    namespace: str
    discovery: Discovery
    observing: bool = False
    """It then writes nothing, and keeps only histories."""
    _told: dict[PoolId, set[tuple[str, str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.histories = HistoryKeeper(self.api, self.cluster, self.namespace, self.observing)

    def take_over(self) -> None:
        """A placeholder may have lapsed while nobody was watching."""
        health = self.cluster.health
        health.dirty_pools.paused = False
        for known in self.cluster.inventory.pools.values():
            health.pool_changed(known)
        for pool in (*health.histories, *(device.pool for device in health.due)):
            health.dirty_pools.add(pool)
        for pool, found in health.quarantines.items():
            health.lapsed.update(q.record.device for q in found)
            health.dirty_pools.add(pool)

    async def run(self) -> None:
        pools = self.cluster.health.dirty_pools
        await ControllerLoop("could not update a quarantine", pools, self.readiness, self._reconcile_pool).run()

    async def _reconcile_pool(self, pool_id: PoolId) -> None:
        """One device's failure does not keep the others waiting."""
        health, failure, pool = self.cluster.health, None, self.cluster.inventory.pools.get(pool_id)
        self._tell_holders(pool_id)
        known = {q.record.device for q in health.quarantines.get(pool_id, ())} | {*health.histories.get(pool_id, ())}
        known |= {DeviceId(pool_id, name) for name in (pool.tainted() & pool.uses.keys() if pool else ())}
        for device in known | {device for device in health.due if device.pool == pool_id}:
            await self.readiness.wait_until_ready()
            try:
                await self._reconcile(device)
            except ApiError as error:
                failure = error
        if failure:
            raise failure
        ends = [q.record.expires for q in health.quarantines.get(pool_id, ()) if q.record.expires]
        ends += [h.ended + history.FORGET_SECONDS for h in health.histories.get(pool_id, {}).values() if not h.since]
        if ends:
            health.dirty_pools.add_after(pool_id, min(max(min(ends) - time.time(), _TICK_SECONDS), _MAX_WAIT_SECONDS))

    def _tell_holders(self, pool_id: PoolId) -> None:
        """Records an Event for each pod that holds an Unhealthy device, and for its node, once for each fault."""
        cluster, pool = self.cluster, self.cluster.inventory.pools.get(pool_id)
        told, affected = self._told.pop(pool_id, set()), set()
        for name in pool.uses if pool and not self.observing else ():
            device = DeviceId(pool_id, name)
            if (finding := cluster.inventory.find(device).health).state != UNHEALTHY:
                continue
            for pod in cluster.holders_of(device):
                affected.add((name, pod.uid))
                if (name, pod.uid) not in told:
                    message = f"device {device}, which pod {pod} holds, is Unhealthy: {finding.message}"
                    for subject in (about_pod(pod), about_node(cluster.ledger.pod_infos[pod.uid].node)):
                        self.events.emit(subject, "DeviceUnhealthy", message, is_change=True)
        if affected:
            self._told[pool_id] = affected

    async def withhold(self, freed: list[DeviceId], held: list[DeviceId]) -> None:
        """Freeing a claim makes the scheduler forget that anything else has its devices. This reminds it."""
        health = self.cluster.health
        home = Location(kinds.CLAIM, self.namespace)
        for device in dict.fromkeys(freed):
            active = [q for q in health.quarantines_of(device) if not q.record.ended]
            if record := health.due.get(device):
                await self._start(record, afresh=True)
            elif any(q.namespace for q in active):
                await objects.allocate(self.api, home, device, afresh=True)
            elif active:  # A scheduler older than the API server ignores taint rules.
                log.warning("a taint rule did not withhold a device, so a placeholder will", device=str(device))
                await objects.create(self.api, home, active[0].record)
                await objects.allocate(self.api, home, device, afresh=True)
            elif device in held:
                await objects.create(self.api, home, Record(device, "bind", "allocated twice", ended=True))
                await objects.allocate(self.api, home, device, afresh=True)

    async def _reconcile(self, device: DeviceId) -> None:
        """A quarantine starts before its history is written, as the allocator does not wait."""
        health = self.cluster.health
        if not (self.observing or health.quarantines_of(device)) and (record := health.due.get(device)):
            await self._start(record, afresh=False, held=self.cluster.inventory.is_held(device))
        await self.histories.review(device)
        for found in () if self.observing else health.quarantines_of(device):
            await self._maintain(found)

    async def _start(self, record: Record, afresh: bool, held: bool = False) -> None:
        location = new_location(self.cluster.policy.quarantine_method, self.discovery.server, self.namespace)
        uid = await objects.create(self.api, location, record)
        if uid:
            self._announce(location, uid, record)
        if location.namespace and not held:
            await objects.allocate(self.api, location, record.device, afresh=afresh and not uid)

    async def _maintain(self, found: Quarantine) -> None:
        """While a real claim has the device to itself, a placeholder's allocation is neither made nor cleared."""
        health, inventory, device = self.cluster.health, self.cluster.inventory, found.record.device
        location = objects.location_of(found, self.discovery.server.taint_rules)
        device_info, held = inventory.find(device), inventory.is_held(device)
        seconds = history.quarantine_seconds(health.history_of(device), self.cluster.policy.quarantine_seconds)
        reviewed = quarantine.review(health.due.get(device, found.record), device, device_info, seconds == math.inf)
        record = quarantine.count_down(reviewed, device_info, time.time(), seconds)
        lapsed = device in health.lapsed
        health.lapsed.discard(device)
        if not record:
            await objects.end(self.api, location, found, held)
            if not found.record.ended:
                self._announce(location, found.uid, found.record, _EXPIRED if reviewed else _RECOVERED)
            return
        # One write at a time: each comes back through the watch, and brings us here again.
        if found.namespace and not held and (lapsed or not found.allocated):
            try:
                await objects.allocate(self.api, location, device, afresh=found.allocated)
            except ApiError:
                health.lapsed.add(device)
                raise
        elif record != found.record:
            await objects.update(self.api, location, found, record)
            if found.record.ended:
                self._announce(location, found.uid, record)

    def _announce(self, location: Location, uid: str, record: Record, ending: str = "") -> None:
        past = self.cluster.health.history_of(record.device)
        faults = past.faults + (not past.since) if past else 1
        again = f" again (fault {faults})" if faults > 1 else ""
        message = f"device {record.device} " + (ending or f"is quarantined{again}: {record.message}")
        reason = "QuarantineEnded" if ending else "QuarantineStarted"
        self.events.emit(location.reference(record.device, uid), reason, message, not ending, is_change=True)
        log.info("quarantine ended" if ending else "quarantine started", device=str(record.device))
