"""The gauges: what the ledger holds when Prometheus asks."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from extender.controllers import capacity_gauges
from extender.controllers.broken_devices import BrokenDeviceController
from extender.kube import statuses
from extender.kube.readiness import Readiness
from extender.pacing import Pacer
from extender.queue.pending import PendingWorkloads
from extender.telemetry.gauge import Gauge, single
from extender.telemetry.metrics import PREFIX, Metrics
from policy.accounting import footprint
from policy.devices import health
from policy.devices.eviction import Stay
from policy.model import quantity
from policy.model.pods import Pod
from policy.model.quantity import NANO
from policy.state.node_info import NodeInfo

_SAMPLES_PER_STEP = 200


@dataclass
class _Part:
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


@dataclass
class GaugeCollector:
    """Works out the gauges at each scrape, and counts the pods that get a node."""

    pending: PendingWorkloads
    readiness: Readiness
    metrics: Metrics
    status_writer: statuses.StatusWriter
    observing: bool
    broken_devices: BrokenDeviceController | None = None

    def note_binding(self, pod: Pod, ours: bool) -> None:
        """Another scheduler's bind is a risk if claims on the node are hidden from it, or if it allocates too."""
        self.metrics.pods_bound.labels(pod.attributes.scheduler).inc()
        if not ours and self.readiness.leading and not pod.attributes.daemon:
            node_info = self.pending.cluster.ledger.node_infos.get(pod.node)
            if node_info and (pod.claims or (any(node_info.hidden.values()) and footprint.total(pod.resources))):
                self.metrics.foreign.inc()

    async def scrape(self) -> bytes:
        """Done in short steps, as it grows with the number of nodes."""
        pacer = Pacer()
        gauges = self._process()
        if not self.readiness.cache_problem():  # Figures from half a cache would raise false alarms.
            gauges += await self._nodes(pacer) + await self._devices(pacer) + self._faults()
            gauges += await capacity_gauges.of_cards(self.pending.cluster, pacer)
            gauges += await capacity_gauges.of_waiting(self.pending.cluster, time.time(), pacer)
        parts = [prometheus_client.generate_latest(self.metrics.registry)]
        for name, meaning, labels, samples in gauges:
            items = list(samples.items())
            for start in range(0, len(items) or 1, _SAMPLES_PER_STEP):
                family = GaugeMetricFamily(f"{PREFIX}_{name}", meaning, labels=labels)
                for values, value in items[start : start + _SAMPLES_PER_STEP]:
                    family.add_metric(values, value)
                text = prometheus_client.generate_latest(_Part(family))
                parts.append(text.split(b"\n", 2)[2] if start else text)  # HELP and TYPE come once.
                await pacer.yield_if_due()
        return b"".join(parts)

    def _process(self) -> list[Gauge]:
        now, cluster, shape = self.pending.clock(), self.pending.cluster, self.status_writer.shape
        ages: dict[tuple[str, ...], float] = {
            (i.kind.name,): now - i.contact for i in self.readiness.informers if i.contact is not None
        }
        blocked = sum(queued.is_blocked for queued in self.pending.queued.values())
        return [
            single("ready", "1 while the cache is complete and fresh.", not self.readiness.cache_problem()),
            single("leader", "1 while this replica answers verbs.", self.readiness.leading),
            single("observing", "1 under --observe.", self.observing),
            single("reservations", "Binds that the watches have not yet confirmed.", len(cluster.assumed_pods)),
            single("blocked_pods", "Pending pods that the scheduler would place, but for us.", blocked),
            Gauge("cache_age_seconds", "Time since a watch last showed signs of life.", ["kind"], ages),
            Gauge(
                "status_shape",
                "1 for the shape of pod status entry that the API server keeps.",
                ["shape"],
                {(name,): name == shape for name in statuses.SHAPES},
            ),
        ]

    async def _nodes(self, pacer: Pacer) -> list[Gauge]:
        amounts: dict[str, Callable[[NodeInfo, str], int]] = {
            "allocatable": lambda node_info, name: node_info.node.allocatable[name],
            "requested": lambda node_info, name: node_info.requested.get(name, 0),
            "claimed": NodeInfo.claimed,
            "hidden": lambda node_info, name: node_info.hidden.get(name, 0),
        }
        samples: dict[str, dict[tuple[str, ...], float]] = {part: {} for part in amounts}
        overcommitted = closed = 0
        for node_info in list(self.pending.cluster.ledger.node_infos.values()):
            overcommitted += bool(node_info.overcommitted())
            closed += bool(node_info.closed)
            for name, allocatable in node_info.node.allocatable.items():
                if allocatable and quantity.is_compute(name):
                    key = (node_info.node.name, name)
                    for part, amount in amounts.items():
                        samples[part][key] = amount(node_info, name) / NANO
            await pacer.yield_if_due()
        return [
            single(
                "overcommitted_nodes",
                "Nodes whose requests and claims pass their allocatable.",
                overcommitted,
            ),
            single("closed_nodes", "Nodes that take no pod, as an object on them cannot be read.", closed),
            *(Gauge(f"node_{p}", f"Cores or bytes {p}.", ["node", "resource"], samples[p]) for p in amounts),
        ]

    async def _devices(self, pacer: Pacer) -> list[Gauge]:
        cluster = self.pending.cluster
        states: Counter[tuple[str, ...]] = Counter()
        unmapped: Counter[tuple[str, ...]] = Counter()
        for pool in list(cluster.inventory.pools.values()):
            driver = pool.id.driver
            states.update({(driver, state): 0 for state in (health.HEALTHY, health.UNKNOWN, health.UNHEALTHY)})
            items = {
                name: device_info
                for slice_info in pool.slice_infos
                for name, device_info in slice_info.device_set.by_name.items()
            }
            states.update((driver, device_info.health.state) for device_info in (items | pool.overlay).values())
            unmapped[driver,] += sum(device_info.config.mappings is None for device_info in items.values())
            await pacer.yield_if_due()
        active = {
            q.record.device: q.record.source
            for found in cluster.health.quarantines.values()
            for q in found
            if not q.record.ended
        }
        serviced = sum(source == health.MAINTENANCE for source in active.values())
        ambiguous = sum(map(len, cluster.health.ambiguous.values()))
        return [
            Gauge("devices", "Devices by health.", ["driver", "health"], states),
            Gauge(
                "unmapped_devices",
                "Devices that no slice, rule or preset gives a worth.",
                ["driver"],
                unmapped,
            ),
            single("quarantines", "Devices in quarantine for a fault.", len(active) - serviced),
            single("devices_in_maintenance", "Devices that `quarantine` has taken out of service.", serviced),
            single("ambiguous_health_reports", "Unhealthy reports that could mean several devices.", ambiguous),
        ]

    def _faults(self) -> list[Gauge]:
        cluster, controller = self.pending.cluster, self.broken_devices
        broken: dict[tuple[str, ...], float] = {
            (cluster.inventory.node_of(device), device.pool.driver, device.pool.name, device.name): 1
            for device in cluster.broken_devices()
        }
        gauges = [Gauge("broken_device", "1 for each Unhealthy device.", ["node", "driver", "pool", "device"], broken)]
        if not controller:
            return gauges
        staying = Counter(controller.staying.values())
        breakers = {pool.driver: False for pool in cluster.inventory.pools} | controller.open_breakers
        return [
            *gauges,
            Gauge("pods_on_broken_devices", "Pods that stay.", ["cause"], {(c,): staying[c] for c in Stay}),
            Gauge(
                "eviction_breaker_open",
                "1 while too many nodes report faults for anyone to be evicted.",
                ["driver"],
                {(driver,): is_open for driver, is_open in breakers.items()},
            ),
            single(
                "would_evict_pods", "Pods that only --observe keeps on a broken device.", len(controller.would_evict)
            ),
        ]
