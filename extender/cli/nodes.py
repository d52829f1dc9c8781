"""`nodes`: the ledger, node by node."""

from typing import Any

import click

from extender.cli import options, output
from extender.cli.snapshot import Source
from policy.model import quantity
from policy.model.fields import Json
from policy.placement.node_info import NodeInfo

_PARTS = ("allocatable", "requested", "claimed", "free")


@click.command("nodes")
@options.source
@options.output
def command(form: str, **source: Any) -> None:
    """Show each node's requested, claimed and free resources.

    It only reads, so it is safe to run before installing anything.
    """
    cluster = Source(**source).load().cluster
    nodes = [describe(node_info) for _, node_info in sorted(cluster.ledger.node_infos.items())]
    unmapped = cluster.inventory.unmapped_drivers()
    if form == "json":
        return output.print_json({"nodes": nodes, "unmappedDrivers": unmapped})
    rows = [
        (
            node["name"],
            name,
            *(amounts[part] for part in _PARTS),
            node["hidden"].get(name, "0"),
            "OVERCOMMITTED" if amounts["overcommitted"] else "CLOSED" if node["closed"] else "",
        )
        for node in nodes
        for name, amounts in node["resources"].items()
    ]
    output.print_table(("NODE", "RESOURCE", *(part.upper() for part in _PARTS), "HIDDEN", ""), rows)
    output.say()
    output.say(f"{sum(node['overcommitted'] for node in nodes)} of {len(nodes)} nodes are overcommitted.")
    if hiding := [node for node in nodes if node["hiddenPods"]]:
        output.say("These pods' claims are hidden from autoscalers, quota and other schedulers:")
    for node in hiding:
        output.say(f"  {node['name']}: {', '.join(node['hiddenPods'])}")
    for node in nodes:
        for message in node["closed"]:
            output.say(f"Node {node['name']} is closed: {message}")
    if unmapped:
        output.say(f"Not counted, as nothing says what their devices are worth: {', '.join(unmapped)}")
    return None


def describe(node_info: NodeInfo) -> Json:
    allocatable, over = node_info.node.allocatable, node_info.overcommitted()
    resources = {}
    for name in sorted({*allocatable, *node_info.used}):
        if name in over or node_info.claimed(name) or (quantity.is_compute(name) and allocatable.get(name)):
            whole = allocatable.get(name, 0)
            amounts = (
                whole,
                node_info.requested.get(name, 0),
                node_info.claimed(name),
                whole - node_info.used.get(name, 0),
            )
            formatted = {
                part: quantity.format_amount(name, amount) for part, amount in zip(_PARTS, amounts, strict=True)
            }
            resources[name] = {**formatted, "overcommitted": name in over}
    return {
        "name": node_info.node.name,
        "overcommitted": bool(over),
        "closed": sorted(set(node_info.closed.values())),
        "hidden": quantity.format_amounts({name: amount for name, amount in node_info.hidden.items() if amount}),
        "hiddenPods": sorted(str(pod_info.pod) for pod_info in node_info.holders.values() if pod_info.hidden),
        "pods": len(node_info.holders),
        "resources": resources,
    }
