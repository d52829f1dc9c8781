"""Withholds unhealthy devices from the allocator, so that it picks their healthy neighbours."""

import time
from dataclasses import dataclass, field

import structlog

from extender.cache.cluster import Cluster
from extender.controllers.loop import ControllerLoop
from extender.kube import quarantines as objects
from extender.kube.api import Api
from extender.kube.discovery import Discovery, Server
from extender.kube.errors import ApiError
from extender.kube.quarantines import Location
from extender.kube.readiness import Readiness
from extender.telemetry.events import Events, about_node, about_pod
from policy.devices import quarantine
from policy.devices.health import UNHEALTHY
from policy.model import kinds
from policy.model.quarantines import Quarantine, Record
from policy.model.slices import DeviceId, PoolId

_TICK_SECONDS = 1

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
    _told: dict[PoolId, set[tuple[str, str]]] = field(default_factory=dict)

    def take_over(self) -> None:
        """A placeholder may have lapsed while nobody was watching."""
        health = self.cluster.health
        health.dirty_pools.paused = False
        for known in self.cluster.inventory.pools.values():
            health.pool_changed(known)
        for device in health.due:
            health.dirty_pools.add(device.pool)
        for pool, found in health.quarantines.items():
            health.lapsed.update(q.record.device for q in found)
            health.dirty_pools.add(pool)

    async def run(self) -> None:
        pools = self.cluster.health.dirty_pools
        await ControllerLoop("could not update a quarantine", pools, self.readiness, self._reconcile_pool).run()

    async def _reconcile_pool(self, pool: PoolId) -> None:
        """One device's failure does not keep the others waiting."""
        health, failure = self.cluster.health, None
        self._tell_holders(pool)
        known = {q.record.device for q in health.quarantines.get(pool, ())}
        for device in known | {device for device in health.due if device.pool == pool}:
            await self.readiness.wait_until_ready()
            try:
                await self._reconcile(device)
            except ApiError as error:
                failure = error
        if failure:
            raise failure
        if ends := [q.record.expires for q in health.quarantines.get(pool, ()) if q.record.expires]:
            health.dirty_pools.add_after(pool, max(min(ends) - time.time(), _TICK_SECONDS))

    def _tell_holders(self, pool_id: PoolId) -> None:
        """Records an Event for each pod that holds an Unhealthy device, and for its node, once."""
        cluster, pool = self.cluster, self.cluster.inventory.pools.get(pool_id)
        told, affected = self._told.pop(pool_id, set()), set()
        for name in pool.uses if pool else ():
            device = DeviceId(pool_id, name)
            if (finding := cluster.inventory.find(device).health).state != UNHEALTHY:
                continue
            for uid in {uid for use in cluster.inventory.uses(device) for uid in cluster.users.get(use.claim, ())}:
                if pod_info := cluster.ledger.pod_infos.get(uid):
                    affected.add((name, uid))
                    if (name, uid) not in told:
                        message = f"device {device}, which pod {pod_info.pod} holds, is Unhealthy: {finding.message}"
                        self.events.emit(about_pod(pod_info.pod), "DeviceUnhealthy", message)
                        self.events.emit(about_node(pod_info.node), "DeviceUnhealthy", message)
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
        health = self.cluster.health
        existing = health.quarantines_of(device)
        if not existing and (record := health.due.get(device)):
            await self._start(record, afresh=False)
        for found in existing:
            await self._maintain(found)

    async def _start(self, record: Record, afresh: bool) -> None:
        location = new_location(self.cluster.policy.quarantine_method, self.discovery.server, self.namespace)
        uid = await objects.create(self.api, location, record)
        if uid:
            self._announce(location, uid, record, started=True)
        if location.namespace:
            await objects.allocate(self.api, location, record.device, afresh=afresh and not uid)

    async def _maintain(self, found: Quarantine) -> None:
        health, inventory, device = self.cluster.health, self.cluster.inventory, found.record.device
        location = objects.location_of(found, self.discovery.server.taint_rules)
        device_info = inventory.find(device)
        record = quarantine.review(health.due.get(device, found.record), device, device_info)
        record = quarantine.count_down(record, device_info, time.time(), self.cluster.policy.quarantine_seconds)
        lapsed = device in health.lapsed and not inventory.is_held(device)
        health.lapsed.discard(device)
        if not record:
            await objects.end(self.api, location, found, inventory.is_held(device))
            if not found.record.ended:
                self._announce(location, found.uid, found.record, started=False)
            return
        # One write at a time: each comes back through the watch, and brings us here again.
        if found.namespace and (lapsed or not any(use.placeholder for use in inventory.uses(device))):
            try:
                await objects.allocate(self.api, location, device, afresh=lapsed)
            except ApiError:
                health.lapsed.add(device)
                raise
        elif record != found.record:
            await objects.update(self.api, location, found, record)
            if found.record.ended:
                self._announce(location, found.uid, record, started=True)

    def _announce(self, location: Location, uid: str, record: Record, started: bool) -> None:
        reason = "QuarantineStarted" if started else "QuarantineEnded"
        message = f"device {record.device} is " + (f"quarantined: {record.message}" if started else "usable again")
        self.events.emit(location.reference(record.device, uid), reason, message, warning=started)
        log.info("quarantine started" if started else "quarantine ended", device=str(record.device))
