"""Sums the ledger, by node and by group of nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from extender.analysis.what_if import WhatIf
from extender.cache.cluster import Cluster
from policy.devices.allocator import MAX_DEVICES_PER_CLAIM
from policy.devices.pools import Pool
from policy.model import kinds, quantity
from policy.model.fields import Json
from policy.placement.node_info import NodeInfo

PARTS = ("allocatable", "requested", "claimed", "free")
_ANYONE = kinds.POD.parse({"metadata": {"name": "-"}, "spec": {"priority": -(2**31)}})
"""A pod that finds every hold and reserve in its way."""


def summarize(cluster: Cluster, chosen: list[str], by: str) -> Json:
    """`by` is the label to group them by, if any."""
    node_infos = [
        replace(cluster.ledger.node_infos[seen.node.name], free=seen.free)
        for seen in WhatIf(cluster).node_infos(_ANYONE, chosen)
    ]
    groups: dict[str, list[NodeInfo]] = {}
    for node_info in node_infos if by else ():
        groups.setdefault(node_info.node.labels.get(by, "<none>"), []).append(node_info)
    return {
        "nodes": list(map(describe, node_infos)),
        "unmappedDrivers": cluster.inventory.unmapped_drivers(),
        "totals": _group("TOTAL", node_infos),
        "groups": [_group(value, group) for value, group in sorted(groups.items())],
        "brokenDevices": [
            {"node": node, **device.to_json(), "message": finding.message}
            for device, finding in cluster.broken_devices().items()
            if (node := cluster.inventory.node_of(device) or None) in (None, *chosen)
        ],
    }


def describe(node_info: NodeInfo) -> Json:
    return _totals(node_info.node.name, [node_info]) | {
        "cordoned": node_info.node.is_cordoned,
        "closed": sorted(set(node_info.closed.values())),
        "hiddenPods": sorted(str(pod_info.pod) for pod_info in node_info.holders.values() if pod_info.hidden),
    }


def _group(name: str, node_infos: Sequence[NodeInfo]) -> Json:
    """`whole` gives, by driver, the nodes with every device free, and the most free devices on any one node."""
    whole: Json = {}
    for node_info in node_infos:
        for driver, counts in _devices([node_info]).items():
            figures = whole.setdefault(driver, {"nodes": 0, "largestClaim": 0})
            if not (node_info.node.is_cordoned or node_info.closed):
                figures["nodes"] += 0 < counts["free"] == counts["total"]
                figures["largestClaim"] = max(figures["largestClaim"], min(counts["free"], MAX_DEVICES_PER_CLAIM))
    cordoned = [node_info for node_info in node_infos if node_info.node.is_cordoned]
    idle = quantity.total({r: n for r, n in c.free.items() if n > 0 and quantity.is_compute(r)} for c in cordoned)
    devices = {f"devices/{driver}": str(counts["free"]) for driver, counts in _devices(cordoned).items()}
    return _totals(name, node_infos) | {
        "whole": dict(sorted(whole.items())),
        "freeOnCordoned": quantity.format_amounts(idle) | devices,
    }


def _totals(name: str, node_infos: Sequence[NodeInfo]) -> Json:
    allocatable = quantity.total(node_info.node.allocatable for node_info in node_infos)
    used, requested, hidden = (
        quantity.total(getattr(node_info, part) for node_info in node_infos) for part in ("used", "requested", "hidden")
    )
    over = {resource for node_info in node_infos for resource in node_info.overcommitted()}
    resources = {}
    for resource in sorted({*allocatable, *used}):
        whole, taken, asked = (amounts.get(resource, 0) for amounts in (allocatable, used, requested))
        if resource in over or taken != asked or (quantity.is_compute(resource) and whole):
            free = sum(n.free.get(resource, -n.used.get(resource, 0)) for n in node_infos)
            amounts = zip((*PARTS, "kept"), (whole, asked, taken - asked, free, whole - taken - free), strict=True)
            formatted = {part: quantity.format_amount(resource, amount) for part, amount in amounts}
            resources[resource] = {**formatted, "overcommitted": resource in over}
    return {
        "name": name,
        "overcommitted": bool(over),
        "hidden": quantity.format_amounts({resource: amount for resource, amount in hidden.items() if amount}),
        "pods": sum(len(node_info.holders) for node_info in node_infos),
        "resources": resources,
        "devices": _devices(node_infos),
    }


def _devices(node_infos: Sequence[NodeInfo]) -> Json:
    """By driver. A device that several nodes reach counts once, and a shared one is allocated from its first share."""
    counts: dict[str, Counter[str]] = {}
    seen = {}
    for node_info in node_infos:
        for pool, source, device_set, _ in node_info.node_devices.slice_infos:
            seen[source.name, device_set] = pool
    done: dict[Pool, set[str]] = {}
    for (_, device_set), pool in seen.items():
        names = device_set.by_name.keys() - done.setdefault(pool, set())
        done[pool] |= names
        allocated = {n for n, uses in pool.uses.items() if n in names and not all(use.placeholder for use in uses)}
        withheld = (pool.faulty() | pool.tainted()) & names - allocated
        figures = {"total": len(names), "allocated": len(allocated), "withheld": len(withheld)}
        counts.setdefault(pool.id.driver, Counter()).update(figures, free=len(names) - len(allocated) - len(withheld))
    return {driver: dict(figures) for driver, figures in sorted(counts.items())}
