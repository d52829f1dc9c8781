"""Passes on what pods, claims and quarantine objects say about the health of devices."""

from collections.abc import Collection, Mapping

from extender.cache.inventory import Inventory
from extender.cache.store import link
from extender.cache.work_queue import WorkQueue
from policy.devices import health, quarantine
from policy.devices.health import Finding
from policy.devices.pools import Pool
from policy.model.claims import Claim, ClaimKey
from policy.model.histories import History
from policy.model.pods import EXTENDED, HealthReport, Pod
from policy.model.quarantines import Quarantine, Record
from policy.model.slices import DeviceId, PoolId


class HealthTracker:
    """Turns pods' reports, claims' conditions and quarantine objects into signals about devices."""

    def __init__(self, inventory: Inventory, claims: Mapping[ClaimKey, Claim], namespaces: Collection[str]) -> None:
        """Only placeholders in the `namespaces` namespaces are ours."""
        self.quarantines: dict[PoolId, set[Quarantine]] = {}
        self.ambiguous: dict[str, list[str]] = {}
        """By pod UID, the Unhealthy reports that could mean several devices, and so count against none."""
        self.dirty_pools: WorkQueue[PoolId] = WorkQueue()
        self.due: dict[DeviceId, Record] = {}
        """Quarantines that are due. They are noted at once, as a report can vanish with its pod."""
        self.lapsed: set[DeviceId] = set()
        """Devices that a placeholder or a real claim has, and that the schedulers take for free all the same.

        A scheduler keeps a plain set of taken devices, from which any claim's release removes one.
        """
        self.deleted: dict[PoolId, list[Quarantine]] = {}
        """Quarantines whose object somebody has deleted, which is yet to be said. We mark ours as ended first."""
        self.histories: dict[PoolId, dict[DeviceId, History]] = {}
        self.troubled: set[PoolId] = set()
        """The pools with a device that is broken, tainted or out of service."""
        self.admin_claims: dict[DeviceId, set[ClaimKey]] = {}
        """The claims with admin access, which the inventory does not count."""
        self._inventory, self._claims, self._namespaces = inventory, claims, namespaces

    def owned(self, found: Quarantine | None) -> Quarantine | None:
        return found if found and (not found.namespace or found.namespace in self._namespaces) else None

    def quarantines_of(self, device: DeviceId) -> list[Quarantine]:
        return [q for q in self.quarantines.get(device.pool, ()) if q.record.device == device]

    def active(self, device: DeviceId) -> Record | None:
        """What its quarantine says, unless that has ended."""
        return next((q.record for q in self.quarantines_of(device) if not q.record.ended), None)

    def history_of(self, device: DeviceId) -> History | None:
        return self.histories.get(device.pool, {}).get(device)

    def set_history(self, device: DeviceId, history: History | None) -> None:
        known = self.histories.setdefault(device.pool, {})
        known.pop(device, None)
        known |= {device: history} if history else {}
        if not known:
            del self.histories[device.pool]

    def pool_changed(self, pool: Pool) -> None:
        faulty, tainted = pool.faulty(), pool.tainted()
        self.troubled.add(pool.id) if faulty or tainted else self.troubled.discard(pool.id)
        if faulty or pool.id in self.quarantines or pool.id in self.histories or (pool.uses and tainted):
            self.dirty_pools.add(pool.id)
        for device in {DeviceId(pool.id, name) for name in faulty} | {d for d in self.due if d.pool == pool.id}:
            device_info = self._inventory.find(device)
            if self.active(device):
                self.due.pop(device, None)
            elif record := quarantine.review(self.due.get(device), device, device_info):
                self.due[device] = record
            else:
                self.due.pop(device, None)

    def quarantine_changed(self, old: Quarantine | None, new: Quarantine | None) -> None:
        old, new = self.owned(old), self.owned(new)
        for owned, present in ((old, False), (new, True)):
            if owned:
                link(self.quarantines, owned.record.device.pool, owned, present)
        if changed := new or old:
            device = changed.record.device
            self._inventory.set_signals((changed.namespace, device), ((device, new.record),) if new else ())
            self.dirty_pools.add(device.pool)
            if not (new or changed.record.ended or self.dirty_pools.paused):
                self.deleted.setdefault(device.pool, []).append(changed)

    def claim_changed(self, key: ClaimKey, old: Claim | None, new: Claim | None) -> None:
        self.quarantine_changed(old.quarantine if old else None, new.quarantine if new else None)
        if (changed := new or old) and changed.history and key[0] in self._namespaces:
            self._history_changed(changed.history, deleted=not new)
        for claim, present in ((old, False), (new, True)):
            for result in claim.results or () if claim else ():
                if result.admin:
                    link(self.admin_claims, result.device, key, present)
        held = {result.device for result in new.results or ()} if new else set()
        statuses = [s for s in new.statuses if s.conditions and s.device in held] if new else []
        self._inventory.set_signals(key, tuple([(status.device, status.conditions) for status in statuses]))
        if (old.results if old else None) != (new.results if new else None):
            self._allocation_changed(old, new)

    def _allocation_changed(self, old: Claim | None, new: Claim | None) -> None:
        before, after = ((claim.results or ()) if claim else () for claim in (old, new))
        taken = {result.device for result in after if result.exclusive and not result.admin}
        for result in (*before, *after):
            device = result.device
            if result.exclusive and not result.admin:
                forgotten = device not in taken and any(use.consumed is None for use in self._inventory.uses(device))
                self.lapsed.add(device) if forgotten else self.lapsed.discard(device)
            if device in self.lapsed or device.pool in self.troubled or device.pool in self.quarantines:
                self.dirty_pools.add(device.pool)

    def _history_changed(self, history: History, deleted: bool) -> None:
        known = self.history_of(history.device)
        if not known or known.serial <= history.serial:
            self.set_history(history.device, None if deleted else history)
            self.dirty_pools.add(history.device.pool)

    def pod_changed(self, uid: str, pod: Pod | None) -> None:
        findings: list[tuple[DeviceId, Finding]] = []
        ambiguous = []
        for report in pod.reports if pod else ():
            devices = self._devices(pod, report) if pod else []
            if len(devices) == 1:
                findings.append((devices[0], health.from_report(report, str(pod))))
            elif devices and report.health == health.UNHEALTHY:
                names = ", ".join(map(str, devices))
                ambiguous.append(f"pod {pod} reports {report.resource_id} Unhealthy, which could be any of {names}")
        self._inventory.set_signals(uid, tuple(findings))
        if ambiguous:
            self.ambiguous[uid] = ambiguous
        else:
            self.ambiguous.pop(uid, None)

    def _devices(self, pod: Pod, report: HealthReport) -> list[DeviceId]:
        names = {ref.name if ref.alias == EXTENDED else ref.alias: ref.name for ref in pod.claims}
        claim = self._claims.get((pod.namespace, names.get(report.alias, "")))
        if not claim:
            return []
        # A finished pod's status is frozen, and its claim may since have been given other devices.
        if pod.finished and not (report.health == health.UNHEALTHY and any(map(pod.is_consumer, claim.consumers))):
            return []
        return health.reported_devices(report, claim)
