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
    nodes = [describe(room) for _, room in sorted(cluster.ledger.rooms.items())]
    unmapped = cluster.inventory.unmapped_drivers()
    if form == "json":
        return output.print_json({"nodes": nodes, "unmappedDrivers": unmapped})
    rows = [
        (
            node["name"],
            name,
            *(amounts[part] for part in _PARTS),
            "OVERCOMMITTED" if amounts["overcommitted"] else "",
        )
        for node in nodes
        for name, amounts in node["resources"].items()
    ]
    output.print_table(("NODE", "RESOURCE", *(part.upper() for part in _PARTS), ""), rows)
    output.say()
    output.say(f"{sum(node['overcommitted'] for node in nodes)} of {len(nodes)} nodes are overcommitted.")
    if unmapped:
        output.say(f"Not counted, as nothing says what their devices are worth: {', '.join(unmapped)}")
    return None


def describe(room: NodeInfo) -> Json:
    allocatable, over = room.node.allocatable, room.overcommitted()
    resources = {}
    for name in sorted({*allocatable, *room.used}):
        if name in over or room.claimed(name) or (quantity.is_compute(name) and allocatable.get(name)):
            whole = allocatable.get(name, 0)
            amounts = (whole, room.requested.get(name, 0), room.claimed(name), whole - room.used.get(name, 0))
            spelled = {part: quantity.spell(name, amount) for part, amount in zip(_PARTS, amounts, strict=True)}
            resources[name] = {**spelled, "overcommitted": name in over}
    return {
        "name": room.node.name,
        "overcommitted": bool(over),
        "pods": len(room.holders),
        "resources": resources,
    }
