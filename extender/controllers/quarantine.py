"""Withholds unhealthy devices from the allocator, so that it picks their healthy neighbours."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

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
from policy.devices import history, quarantine, withholding
from policy.devices.health import TAINT, UNHEALTHY
from policy.devices.pools import Pool
from policy.model import kinds
from policy.model.quarantines import Quarantine, Record
from policy.model.slices import DeviceId, PoolId

_TICK_SECONDS = 1
_MAX_WAIT_SECONDS = 86400
_RECOVERED = "is reported Healthy, and is usable again"
_EXPIRED = "is given out again as its time is up, although nothing has confirmed that it works"
_DELETED = "is no longer withheld, as somebody has deleted this object"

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
        for pool in (*health.histories, *(device.pool for device in (*health.due, *health.lapsed))):
            health.dirty_pools.add(pool)
        for pool, found in health.quarantines.items():
            placeholders = (q.record.device for q in found if q.namespace and q.allocated)
            health.lapsed.update(device for device in placeholders if not self.cluster.inventory.is_held(device))
            health.dirty_pools.add(pool)

    async def run(self) -> None:
        pools = self.cluster.health.dirty_pools
        await ControllerLoop("could not update a quarantine", pools, self.readiness, self._reconcile_pool).run()

    async def withhold(self, freed: list[DeviceId], held: list[DeviceId]) -> None:
        """Freeing a claim makes the scheduler forget that anything else has its devices. This reminds it.

        Bind calls it before it answers. Whatever fails here is made good once the watch shows the freed claim.
        """
        writes = (self._withhold(device, device in held) for device in dict.fromkeys(freed))
        for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            if not (isinstance(error, ApiError) and error.outdated):
                raise error

    async def _withhold(self, device: DeviceId, held: bool) -> None:
        health, home = self.cluster.health, Location(kinds.CLAIM, self.namespace)
        found = health.quarantines_of(device)
        record = health.due.get(device) or health.active(device)
        record = record or (withholding.for_card(device) if self.cluster.inventory.find(device).inherits_from else None)
        placeholder = next((q for q in found if q.namespace), None)
        if record and not (found or held or self._location.namespace):
            await self._create(self._location, record)
        elif record or held:
            if not found:
                await self._create(home, record or withholding.reminder(device))
            elif not placeholder:
                if not held:  # A scheduler older than the API server ignores taint rules.
                    log.warning("a taint rule did not withhold a device, so a placeholder will", device=str(device))
                await objects.create(self.api, home, record or withholding.reminder(device))
            await objects.allocate(self.api, home, device, lapsed=placeholder)

    @property
    def _location(self) -> Location:
        return new_location(self.cluster.policy.quarantine_method, self.discovery.server, self.namespace)

    async def _reconcile_pool(self, pool_id: PoolId) -> None:
        """One device's failure does not keep the others waiting. Placeholders are allocated before any is cleared."""
        health, failure = self.cluster.health, None
        pool = self.cluster.inventory.pools.get(pool_id) or Pool(pool_id)
        self._tell_holders(pool)
        for gone in health.deleted.pop(pool_id, ()):
            if not (self.observing or health.active(gone.record.device)):
                self._announce(self._location_of(gone), gone.uid, gone.record, _DELETED)
        known = {q.record.device.name for q in health.quarantines.get(pool_id, ())}
        known |= _names_in(pool_id, (*health.histories.get(pool_id, ()), *health.due, *health.lapsed))
        known |= (pool.tainted() & pool.uses.keys()) | withholding.origins(pool) | withholding.inheriting(pool)
        to_allocate = self._to_allocate(pool)
        for name in sorted(known, key=lambda name: name not in to_allocate):
            await self.readiness.wait_until_ready()
            try:
                await self._reconcile(DeviceId(pool_id, name), name in to_allocate)
            except ApiError as error:
                failure = error
        if failure:
            raise failure
        ends = [q.record.expires for q in health.quarantines.get(pool_id, ()) if q.record.expires]
        ends += [h.ended + history.FORGET_SECONDS for h in health.histories.get(pool_id, {}).values() if not h.since]
        if ends:
            health.dirty_pools.add_after(pool_id, min(max(min(ends) - time.time(), _TICK_SECONDS), _MAX_WAIT_SECONDS))

    def _to_allocate(self, pool: Pool) -> set[str]:
        """Under the method TaintRule, only those devices count that have a placeholder all the same."""
        health = self.cluster.health
        found = health.quarantines.get(pool.id, ())
        own = {q.record.device.name for q in found if q.namespace and not q.record.ended}
        inherited = withholding.inheriting(pool)
        if self._location.namespace:
            own |= _names_in(pool.id, health.due) | withholding.origins(pool)
        else:
            inherited &= {q.record.device.name for q in found if q.namespace}
        return withholding.to_allocate(pool, own, inherited)

    async def _reconcile(self, device: DeviceId, allocate: bool) -> None:
        """A quarantine starts before its history is written, as the allocator does not wait."""
        if not self.observing:
            await self._create_missing(device, allocate)
        await self.histories.review(device)
        for found in () if self.observing else self.cluster.health.quarantines_of(device):
            await self._maintain(found, allocate)

    async def _create_missing(self, device: DeviceId, allocate: bool) -> None:
        health, inventory, home = self.cluster.health, self.cluster.inventory, Location(kinds.CLAIM, self.namespace)
        found, location = health.quarantines_of(device), self._location
        remind = device in health.lapsed and inventory.is_held(device)
        inherits = allocate if location.namespace else inventory.find(device).inherits_from
        if not found and (record := health.due.get(device) or (withholding.for_card(device) if inherits else None)):
            if (
                await self._create(location, record)
                and location.namespace
                and allocate
                and not inventory.is_held(device)
            ):
                await objects.allocate(self.api, location, device)
        elif remind and not any(q.namespace for q in found) and await self._create(home, withholding.reminder(device)):
            await objects.allocate(self.api, home, device)

    async def _create(self, location: Location, record: Record) -> bool:
        """False if the object was there already."""
        uid = await objects.create(self.api, location, record)
        if uid and not record.ended:
            self._announce(location, uid, record)
        return bool(uid)

    async def _maintain(self, found: Quarantine, allocate: bool) -> None:
        """Makes one write at a time: each comes back through the watch, and brings us here again.

        While a real claim has the device to itself, a placeholder's allocation is never cleared for good. It is
        made only if the schedulers have forgotten that claim.
        """
        health, inventory, device = self.cluster.health, self.cluster.inventory, found.record.device
        location, device_info = self._location_of(found), inventory.find(device)
        seconds = history.quarantine_seconds(health.history_of(device), self.cluster.policy.quarantine_seconds)
        reviewed = quarantine.review(health.due.get(device, found.record), device, device_info, seconds == math.inf)
        record = quarantine.count_down(reviewed, device_info, time.time(), seconds)
        lapsed = device in health.lapsed
        if not found.namespace:
            needed = bool(device_info.inherits_from)
        elif inventory.is_held(device):
            needed = found.allocated or lapsed or found.record.source == withholding.REMINDER
        else:
            needed = allocate
        if not (record or found.record.ended):
            await objects.update(self.api, location, replace(found.record, ended=True, expires=None), found.version)
            self._announce(location, found.uid, found.record, _EXPIRED if reviewed else _RECOVERED)
        elif found.namespace and needed and (lapsed or not found.allocated):
            await objects.allocate(self.api, location, device, lapsed=found)
        elif record and record != found.record:
            await objects.update(self.api, location, record, found.version)
            if found.record.ended:
                self._announce(location, found.uid, record)
        elif found.namespace and found.allocated and not needed:
            await objects.deallocate(self.api, location, device, found.version)
        elif not (record or needed):
            await objects.delete(self.api, location, device, found.version)

    def _location_of(self, found: Quarantine) -> Location:
        return objects.location_of(found, self.discovery.server.taint_rules)

    def _tell_holders(self, pool: Pool) -> None:
        """Records an Event for each pod that holds an Unhealthy device, and for its node, once for each fault."""
        cluster, told, affected = self.cluster, self._told.pop(pool.id, set()), set()
        for name in () if self.observing else pool.uses:
            device = DeviceId(pool.id, name)
            device_info = cluster.inventory.find(device)
            if (finding := device_info.health).state != UNHEALTHY:
                continue
            faults = [self._fault_number(DeviceId(pool.id, origin)) for origin in (name, *device_info.inherits_from)]
            for pod in cluster.holders_of(device):
                affected.add((name, pod.uid))
                if (name, pod.uid) not in told:
                    message = f"device {device}, which pod {pod} holds, is Unhealthy: {finding.message}"
                    occasion = f"{device} {pod.uid} {faults} {finding.source == TAINT}"
                    for subject in (about_pod(pod), about_node(cluster.ledger.pod_infos[pod.uid].node)):
                        self.events.emit(subject, "DeviceUnhealthy", message, is_change=True, occasion=occasion)
        if affected:
            self._told[pool.id] = affected

    def _fault_number(self, device: DeviceId) -> int:
        """That of its present fault, whether or not its history has that one yet."""
        past = self.cluster.health.history_of(device)
        return past.faults + (not past.since) if past else 1

    def _announce(self, location: Location, uid: str, record: Record, ending: str = "") -> None:
        faults = self._fault_number(record.device)
        again = f" again (fault {faults})" if faults > 1 else ""
        message = f"device {record.device} " + (ending or f"is quarantined{again}: {record.message}")
        reason = "QuarantineEnded" if ending else "QuarantineStarted"
        warning = ending in ("", _DELETED)
        self.events.emit(location.reference(record.device, uid), reason, message, warning, is_change=True)
        log.info("quarantine ended" if ending else "quarantine started", device=str(record.device))


def _names_in(pool: PoolId, devices: Iterable[DeviceId]) -> set[str]:
    return {device.name for device in devices if device.pool == pool}
