"""`nodes`: the ledger, node by node."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import click

from extender.cli import options, output
from extender.cli.snapshot import Source, Wanted
from extender.cli.what_if import WhatIf
from policy.devices.allocator import MAX_DEVICES_PER_CLAIM
from policy.devices.pools import Pool
from policy.model import kinds, quantity
from policy.model.fields import Json
from policy.model.matching import Selector
from policy.placement.node_info import NodeInfo

_PARTS = ("allocatable", "requested", "claimed", "free")
_HIDING_SHOWN = 10
_ANYONE = kinds.POD.parse({"metadata": {"name": "-"}, "spec": {"priority": -(2**31)}})
"""A pod that finds every hold and reserve in its way."""


@click.command("nodes")
@click.argument("names", metavar="[NODE]...", nargs=-1)
@options.source
@options.scope
@options.selector("Only nodes with these labels.")
@click.option("--by", metavar="LABEL", help="Show totals for each value of this label, such as a pool's.")
@options.output
def command(form: str, names: tuple[str, ...] = (), selector: Selector = (), by: str = "", **source: Any) -> None:
    """Show each node's requested, claimed and free resources, and its devices.

    It only reads, so it is safe to run before installing anything.
    """
    reading = Source(**source).read(Wanted([kinds.TAINT_RULE]))
    cluster, chosen = reading.cluster, options.chosen_nodes(reading.cluster, names, selector)
    node_infos = [
        replace(cluster.ledger.node_infos[seen.node.name], free=seen.free)
        for seen in WhatIf(cluster).node_infos(_ANYONE, chosen)
    ]
    groups: dict[str, list[NodeInfo]] = {}
    for node_info in node_infos if by else ():
        groups.setdefault(node_info.node.labels.get(by, "<none>"), []).append(node_info)
    report = {
        "nodes": list(map(describe, node_infos)),
        "unmappedDrivers": cluster.inventory.unmapped_drivers(),
        "totals": _group("TOTAL", node_infos),
        "groups": [_group(value, group) for value, group in sorted(groups.items())],
        "brokenDevices": [
            {"node": node, **device.to_json(), "message": finding.message}
            for device, finding in cluster.broken_devices().items()
            if (node := cluster.inventory.node_of(device) or None) in (None, *chosen)
        ],
        "policy": reading.policy,
    }
    output.print_report(report, form, _print)


def _print(report: Json, wide: bool) -> None:
    nodes, subjects = report["nodes"], report["groups"] or report["nodes"]
    headers = ("GROUP" if report["groups"] else "NODE", "RESOURCE", *map(str.upper, _PARTS), "HIDDEN")
    output.print_table(
        (*headers, *(("KEPT", "PODS") if wide else ()), ""), [row for one in subjects for row in _rows(one, wide)]
    )
    output.note()
    for _, name, whole, requested, claimed, free, *_ in _rows(report["totals"], wide):
        output.note(f"Total {name}: {whole} allocatable, {requested} requested, {claimed} claimed, {free} free.")
    output.note(f"{sum(node['overcommitted'] for node in nodes)} of {len(nodes)} nodes are overcommitted.")
    if hiding := [node for node in nodes if node["hiddenPods"]]:
        output.note("These pods' claims are hidden from autoscalers, quota and other schedulers:")
    for node in hiding if wide else hiding[:_HIDING_SHOWN]:
        output.note(f"  {node['name']}: {', '.join(node['hiddenPods'])}")
    if len(hiding) > _HIDING_SHOWN and not wide:
        output.note(f"  and those of {len(hiding) - _HIDING_SHOWN} more nodes, which -o wide lists")
    for group in report["groups"] or [report["totals"]]:
        where = f" in {group['name']}" if report["groups"] else ""
        for driver, whole in group["whole"].items():
            largest = whole["largestClaim"]
            output.note(f"Whole nodes of {driver}{where}: {whole['nodes']}. The largest claim that fits: {largest}.")
    for broken in report["brokenDevices"]:
        where = f" on node {broken['node']}" if broken["node"] else ""
        output.note("Device {driver}/{pool}/{device}{where} is broken: {message}".format(where=where, **broken))
    for node in nodes:
        for message in node["closed"]:
            output.note(f"Node {node['name']} is closed: {message}")
    if unmapped := report["unmappedDrivers"]:
        output.note(f"Not counted, as nothing says what their devices are worth: {', '.join(unmapped)}")


def _rows(subject: Json, wide: bool) -> Iterator[tuple[str, ...]]:
    """One for each resource, and one for each driver's devices."""
    for name, amounts in subject["resources"].items():
        more = (amounts["kept"], str(subject["pods"])) if wide else ()
        mark = "OVERCOMMITTED" if amounts["overcommitted"] else "CLOSED" if subject.get("closed") else ""
        yield subject["name"], name, *(amounts[p] for p in _PARTS), subject["hidden"].get(name, "0"), *more, mark
    for driver, counts in subject["devices"].items():
        figures = map(str, (counts["total"], 0, counts["allocated"], counts["free"], 0))
        mark = f"{counts['withheld']} WITHHELD" if counts["withheld"] else ""
        yield subject["name"], f"devices/{driver}", *figures, *(("0", str(subject["pods"])) if wide else ()), mark


def describe(node_info: NodeInfo) -> Json:
    return _totals(node_info.node.name, [node_info]) | {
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
    return _totals(name, node_infos) | {"whole": dict(sorted(whole.items()))}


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
            amounts = zip((*_PARTS, "kept"), (whole, asked, taken - asked, free, whole - taken - free), strict=True)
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
