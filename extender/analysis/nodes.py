"""Sums the ledger, by node and by group of nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from extender.analysis.inquiry import Inquiry
from extender.cache.cluster import Cluster
from policy.devices import shares
from policy.devices.allocator import MAX_DEVICES_PER_CLAIM, NodeDevices
from policy.devices.shares import CardShare
from policy.model import kinds, quantity
from policy.model.fields import Json
from policy.model.pods import LOWEST_PRIORITY
from policy.state.node_info import NodeInfo

PARTS = ("allocatable", "requested", "claimed", "free")
_ANYONE = kinds.POD.parse({"metadata": {"name": "-"}, "spec": {"priority": LOWEST_PRIORITY}})
"""A pod that finds every hold and reserve in its way."""


def summarize(cluster: Cluster, chosen: list[str], by: str) -> Json:
    """`by` is the label to group them by, if any."""
    node_infos = [
        replace(cluster.ledger.node_infos[seen.node.name], free=seen.free)
        for seen in Inquiry(cluster).node_infos(_ANYONE, chosen)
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
        "hiddenPods": sorted(str(pod_info.pod) for pod_info in node_info.pods.values() if pod_info.hidden),
    }


def _group(name: str, node_infos: Sequence[NodeInfo]) -> Json:
    """`whole` gives, by driver, the nodes with every card free, and the most devices that any one node could give."""
    whole: Json = {}
    for node_info in node_infos:
        for driver, totals in shares.by_driver(_cards([node_info])).items():
            figures = whole.setdefault(driver, {"nodes": 0, "largestClaim": 0})
            if not (node_info.node.is_cordoned or node_info.closed):
                figures["nodes"] += totals.whole
                figures["largestClaim"] = max(figures["largestClaim"], min(totals.available, MAX_DEVICES_PER_CLAIM))
    cordoned = [node_info for node_info in node_infos if node_info.node.is_cordoned]
    idle = quantity.total({r: n for r, n in c.free.items() if n > 0 and quantity.is_compute(r)} for c in cordoned)
    devices = {f"devices/{driver}": str(counts["free"]) for driver, counts in _devices(_cards(cordoned)).items()}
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
    resources, card_shares = {}, _cards(node_infos)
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
        "pods": sum(len(node_info.pods) for node_info in node_infos),
        "resources": resources,
        "devices": _devices(card_shares),
        "cards": {
            driver: {"total": totals.cards, "used": shares.rounded(totals.used), "free": shares.rounded(totals.free)}
            for driver, totals in shares.by_driver(card_shares).items()
        },
    }


def _devices(card_shares: Sequence[CardShare]) -> Json:
    """By driver. A shared device is allocated from its first share, and `free` is the most that could go together."""
    counts: dict[str, Counter[str]] = {}
    for pool, names, _, _, available, unusable in card_shares:
        allocated = {name for name in names if not all(use.placeholder for use in pool.uses.get(name, ()))}
        withheld = set(unusable) - allocated
        figures = {"total": len(names), "allocated": len(allocated), "withheld": len(withheld), "free": len(available)}
        counts.setdefault(pool.id.driver, Counter()).update(figures)
    return {driver: dict(figures) for driver, figures in sorted(counts.items())}


def _cards(node_infos: Sequence[NodeInfo]) -> list[CardShare]:
    """A card that several nodes reach is given once."""
    reached = {(s.source.name, s.device_set): s for n in node_infos for s in n.node_devices.slice_infos}
    return shares.of_cards(NodeDevices(tuple(reached.values())))
