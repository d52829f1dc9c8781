"""Moves pods off broken devices, by carrying out what `policy.devices.eviction` decides."""

import asyncio
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import structlog

from extender import faults
from extender.cache.cluster import Cluster
from extender.controllers.executor import Cause, Executor
from extender.controllers.histories import HistoryKeeper
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.pacing import Pacer
from extender.telemetry.events import about_pod
from policy.devices import eviction
from policy.devices.eviction import Decision, Limits, Stay, Suspect
from policy.model.claims import ClaimKey, DeviceResult
from policy.model.histories import Eviction
from policy.model.pods import Pod
from policy.model.slices import DeviceId
from policy.placement import budgets
from policy.state.holds import Holds

_PASS_SECONDS = 1
_RETRY_SECONDS = 10
"""How long a claim is left alone after a call for it has failed."""
_STAYS = "StaysOnDevice"

log = structlog.get_logger()


@dataclass
class BrokenDeviceController:
    """Looks at the claims on broken devices every second, as reports, budgets, labels and the time all matter.

    With no such device a pass does nothing.
    """

    executor: Executor
    histories: HistoryKeeper
    holds: Holds
    readiness: Readiness
    staying: dict[str, Stay] = field(default_factory=dict)
    """By UID, the pods that stay, as of the last pass."""
    would_evict: set[str] = field(default_factory=set)
    """Under --observe, the UIDs of the pods that would go."""
    open_breakers: dict[str, bool] = field(default_factory=dict)
    """By driver."""
    _evicted: dict[str, None] = field(default_factory=dict)
    """Those that the watch does not yet show as terminating."""
    _failed: dict[ClaimKey, float] = field(default_factory=dict)

    @property
    def _cluster(self) -> Cluster:
        return self.executor.cluster

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PASS_SECONDS)
            with faults.logged("could not look at the broken devices"):
                await self.run_pass()

    async def run_pass(self) -> None:
        if not (self._cluster.policy.eviction.enabled and self.readiness.leading):
            self.staying, self.would_evict, self.open_breakers = {}, set(), {}
            return self._note_evicted()
        if not self._is_current():
            return None
        self._note_evicted()
        pacer, limits, staying, would_evict = Pacer(), self._limits(), dict[str, Stay](), set[str]()
        breakers = {driver: limits.is_open(driver) for driver in limits.nodes}
        self._failed = {key: until for key, until in self._failed.items() if until > self.histories.clock()}
        for key in self._claims_on_suspects():
            await pacer.yield_if_due()
            if not (decision := self._decide(key, limits)):
                continue
            if decision.evict and not await self._carry_out(key, decision, would_evict):
                decision = decision._replace(stay=tuple((pod, Stay.BUDGET) for pod in decision.evict))
            elif decision.counts:
                limits = self._limits()
            for pod, cause in decision.stay:
                breakers |= {decision.suspect.device.pool.driver: True} if cause is Stay.BREAKER else {}
                if staying.setdefault(pod.uid, cause) is cause and self.staying.get(pod.uid) is not cause:
                    self._tell(pod, decision.suspect, cause)
        self.staying, self.would_evict, self.open_breakers = staying, would_evict, breakers
        return None

    def _is_current(self) -> bool:
        return not (self.readiness.problem() or self.readiness.relisting())

    def _note_evicted(self, *uids: str) -> None:
        known = self._cluster.pods.items
        self._evicted = {uid: None for uid in (*self._evicted, *uids) if uid in known and not known[uid].terminating}
        self.holds.replace(BrokenDeviceController, (), tuple(self._evicted))

    def _limits(self) -> Limits:
        cluster = self._cluster
        histories = [history for known in cluster.health.histories.values() for history in known.values()]
        nodes: dict[str, set[str]] = {}
        for pool in cluster.inventory.pools.values() if any(h.reported for h in histories) else ():
            nodes.setdefault(pool.id.driver, set()).update(slice_info.source.node for slice_info in pool.slice_infos)
        sizes = {driver: len(cluster.nodes.items if "" in names else names) for driver, names in nodes.items()}
        return Limits.of(histories if sizes else (), sizes, cluster.policy.eviction, self.histories.clock())

    def _claims_on_suspects(self) -> Iterator[ClaimKey]:
        cluster, seen = self._cluster, set[ClaimKey]()
        for pool in filter(None, map(cluster.inventory.pools.get, sorted(cluster.health.troubled))):
            for name in sorted(pool.faulty() | pool.tainted()):
                keys = {use.claim for use in pool.uses.get(name, ()) if not use.placeholder}
                keys |= cluster.health.admin_claims.get(DeviceId(pool.id, name), set())
                yield from sorted(keys - seen)
                seen |= keys

    def _decide(self, key: ClaimKey, limits: Limits) -> Decision | None:
        cluster = self._cluster
        if not (claim := cluster.claims.items.get(key)):
            return None
        suspects = [suspect for result in claim.results or () for suspect in self._suspects(result)]
        placed = cluster.ledger.pod_infos
        holders = [placed[uid].pod for uid in sorted(cluster.users.get(key, ())) if uid in placed]
        if not all(pod.node for pod in holders):  # One that is still being bound has to go with the others.
            return None
        holders = [replace(pod, terminating=True) if self.holds.is_leaving(pod.uid) else pod for pod in holders]
        rules, now = cluster.policy.eviction, self.histories.clock()
        return eviction.decide(
            claim, suspects, holders, cluster.namespaces.items, self.executor.jobs, limits, rules, now
        )

    def _suspects(self, result: DeviceResult) -> Iterator[Suspect]:
        health, find = self._cluster.health, self._cluster.inventory.find
        for name in (result.device.name, *find(result.device).inherits_from):
            device = DeviceId(result.device.pool, name)
            # Under --observe no quarantine is made, so the one that is due stands in for it.
            record = health.active(device) or (health.due.get(device) if self.histories.observing else None)
            yield Suspect(result, device, find(device), record, health.history_of(device))

    async def _carry_out(self, key: ClaimKey, decision: Decision, would_evict: set[str]) -> bool:
        """False if a budget stands in the way."""
        pods = decision.evict
        if len(budgets.allowed(self._cluster.budgets.items.values(), pods)) < len(pods):
            return False
        if self.histories.observing:
            would_evict.update(pod.uid for pod in pods)
            return True
        if key in self._failed:
            return self.staying.get(pods[0].uid) is not Stay.BUDGET
        try:
            await self._evict(key, decision)
        except ApiError as error:
            self._failed[key] = self.histories.clock() + _RETRY_SECONDS
            if error.status != 429 and not error.outdated:
                log.warning("could not evict", claim="/".join(key), cause=str(error))
                self.executor.events.emit(about_pod(pods[0]), _STAYS, f"This pod could not be evicted: {error}")
            return error.status != 429
        return True

    async def _evict(self, key: ClaimKey, decision: Decision) -> None:
        def is_still_due() -> bool:
            return bool((again := self._decide(key, self._limits())) and again.evict == decision.evict)

        eviction = _DeviceEviction(decision, self.histories, is_still_due)
        try:
            await self.executor.carry_out(decision.evict, eviction)
        except ApiError:
            if eviction.is_counted and not eviction.has_begun:
                await self.histories.take_back(decision.suspect.device)
            raise
        finally:
            self._note_evicted(*eviction.gone)
            self.executor.metrics.device_evictions.inc(len(eviction.gone))

    def _tell(self, pod: Pod, suspect: Suspect, cause: Stay) -> None:
        if not self.histories.observing:
            message = f"This pod is not evicted, as {cause.meaning}. It holds {_describe(suspect)}"
            occasion = f"{suspect.device} {suspect.history.faults if suspect.history else 0} {cause}"
            self.executor.events.emit(about_pod(pod), _STAYS, message, occasion=occasion)


@dataclass
class _DeviceEviction:
    """The holders of one claim, as the executor sees them."""

    decision: Decision
    histories: HistoryKeeper
    is_still_due: Callable[[], bool]
    is_counted: bool = False
    has_begun: bool = False
    gone: list[str] = field(default_factory=list)

    async def is_still_wanted(self) -> bool:
        return self.is_still_due()

    async def record(self) -> None:
        """It is counted first, so that no restart can lose the count."""
        if self.decision.counts:
            pods, now = self.decision.evict, math.ceil(self.histories.clock())
            controllers = tuple(dict.fromkeys(pod.attributes.controller for pod in pods))
            await self.histories.count(self.decision.suspect.device, Eviction(now, pods[0].node, controllers))
            self.is_counted = True

    def cause(self, victim: Pod) -> Cause:
        return Cause("EvictedFromDevice", f"Evicted from {_describe(self.decision.suspect)}", is_warning=True)

    def evicted(self, victim: Pod, surely: bool) -> None:
        self.has_begun = True
        self.gone += [victim.uid] if surely else []


def _describe(suspect: Suspect) -> str:
    info, held = suspect.device_info, suspect.result.device
    through = "" if suspect.device == held else f", which shares hardware with {suspect.device.name}"
    return f"device {held}{through}: {(info.fault or info.health).message}"
