"""The gauges that say how full the cluster's cards are, who has them, and who waits."""

from collections import Counter, defaultdict

from extender.cache import devices_asked
from extender.cache.cluster import Cluster
from extender.pacing import Pacer
from extender.telemetry.gauge import Gauge, single
from policy.devices import shares
from policy.devices.allocator import NodeDevices
from policy.devices.pools import DeviceUse, Pool
from policy.model import pods
from policy.model.claims import ClaimKey
from policy.model.gangs import GangKey
from policy.model.quantity import NANO
from policy.state.node_info import NodeInfo

RUN_OUT = {"cpu": NANO, "memory": 2**30 * NANO, "pods": NANO}
"""A node with less than this free has run out."""

_Samples = dict[tuple[str, ...], float]


async def of_cards(cluster: Cluster, pacer: Pacer) -> list[Gauge]:
    """Cards that several nodes reach are never stranded, and have no say in whether a node is whole."""
    allocated, free, stranded, whole, held = (defaultdict[tuple[str, ...], float](float) for _ in range(5))
    for pool in list(cluster.inventory.pools.values()):
        driver = (pool.id.driver,)
        for samples in (allocated, free, stranded, whole):
            samples.setdefault(driver, 0)
        for card in shares.of_cards(NodeDevices(pool.slice_infos)):
            allocated[driver] += card.used
            free[driver] += card.free
        for namespace, uses in _by_namespace(pool).items():
            held[namespace, pool.id.driver] += shares.held(pool, uses)
        await pacer.yield_if_due()
    for node_info in list(cluster.ledger.node_infos.values()):
        own = NodeDevices(tuple([s for s in node_info.node_devices.slice_infos if s.source.node]))
        for name, totals in shares.by_driver(shares.of_cards(own)).items():
            stranded[name,] += totals.free * _has_run_out(node_info)
            whole[name,] += totals.whole and not (node_info.node.is_cordoned or node_info.closed)
        await pacer.yield_if_due()
    by_driver = ["driver"]
    return [
        Gauge("devices_allocated", "Cards in use. A partition or a share counts as its part.", by_driver, allocated),
        Gauge("devices_free", "Cards that could be allocated now.", by_driver, free),
        Gauge("devices_stranded", "Free cards on nodes that have run out of CPU, memory or pods.", by_driver, stranded),
        Gauge("whole_nodes", "Schedulable nodes on which every card is free.", by_driver, whole),
        Gauge("namespace_devices", "Cards that a namespace's claims have.", ["namespace", "driver"], held),
    ]


async def of_waiting(cluster: Cluster, now: float, pacer: Pacer) -> list[Gauge]:
    """A pod with a scheduling gate is left out, as no scheduler may try it yet. `now` is in seconds since 1970."""
    asked, counted = Counter[str](), set[ClaimKey]()
    ages: list[float] = []
    gang_ages: dict[GangKey, float] = {}
    for uid in list(cluster.unbound):
        if (pod := cluster.pods.items.get(uid)) and pod.pending and not pod.pending.gates:
            ages.append(max(now - pods.seconds(pod.created), 0) if pod.created else 0)
            asked.update(devices_asked.by_class(cluster, [pod], counted))
            if gang := cluster.gangs.of(pod):
                gang_ages[gang.key] = max(gang_ages.get(gang.key, 0), ages[-1])
        await pacer.yield_if_due()
    devices: _Samples = {(pool.driver,): 0 for pool in cluster.inventory.pools}
    for class_name, count in asked.items():
        if driver := devices_asked.driver_of(cluster, class_name):
            devices[driver,] = devices.get((driver,), 0) + count
    return [
        single("waiting_pods", "Pods that have no node, and no scheduling gate.", len(ages)),
        single("longest_blocked_seconds", "The age of the oldest waiting pod.", max(ages, default=0)),
        Gauge("waiting_devices", "Devices that the waiting pods ask for.", ["driver"], devices),
        single("waiting_gangs", "Gangs with a waiting pod.", len(gang_ages)),
        single("longest_gang_wait_seconds", "The age of the oldest such pod.", max(gang_ages.values(), default=0)),
    ]


def _by_namespace(pool: Pool) -> dict[str, dict[str, list[DeviceUse]]]:
    found: dict[str, dict[str, list[DeviceUse]]] = {}
    for name, uses in pool.uses.items():
        for use in uses:
            if not use.placeholder:
                found.setdefault(use.claim[0], {}).setdefault(name, []).append(use)
    return found


def _has_run_out(node_info: NodeInfo) -> bool:
    return any(node_info.free.get(name, 0) < least for name, least in RUN_OUT.items())
