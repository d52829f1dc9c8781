"""`nodes`: the ledger, node by node."""

from collections.abc import Iterator
from typing import Any

import click

from extender.analysis.nodes import PARTS, summarize
from extender.analysis.snapshot import Wanted
from extender.cli import options, output
from extender.cli.snapshot import Source
from policy.model import kinds
from policy.model.fields import Json
from policy.model.matching import Selector

_HIDING_SHOWN = 10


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
    reading = Source(**source).read(Wanted([kinds.TAINT_RULE], in_files=[kinds.NODE, kinds.SLICE]))
    report = summarize(reading.cluster, options.chosen_nodes(reading.cluster, names, selector), by)
    output.print_report(report | {"policy": reading.policy}, form, _print)


def _print(report: Json, wide: bool) -> None:
    nodes, subjects = report["nodes"], report["groups"] or report["nodes"]
    headers = ("GROUP" if report["groups"] else "NODE", "RESOURCE", *map(str.upper, PARTS), "HIDDEN")
    output.print_table(
        (*headers, *(("KEPT", "PODS") if wide else ()), ""), [row for one in subjects for row in _rows(one, wide)]
    )
    output.note()
    for _, name, whole, requested, claimed, free, *_ in _rows(report["totals"], wide):
        output.note(f"Total {name}: {whole} allocatable, {requested} requested, {claimed} claimed, {free} free.")
    if cordoned := sum(node["cordoned"] for node in nodes):
        amounts = ", ".join(output.pairs(report["totals"]["freeOnCordoned"])) or "nothing"
        output.note(f"Of what is free, this lies on {cordoned} cordoned node{'s' * (cordoned > 1)}: {amounts}.")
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
    """One for each resource, one for each driver's devices, and one for its cards where they say otherwise."""
    cordoned = "CORDONED" if subject.get("cordoned") else ""
    for name, amounts in subject["resources"].items():
        more = (amounts["kept"], str(subject["pods"])) if wide else ()
        mark = "OVERCOMMITTED" if amounts["overcommitted"] else "CLOSED" if subject.get("closed") else ""
        mark = " ".join(filter(None, (mark, cordoned)))
        yield subject["name"], name, *(amounts[p] for p in PARTS), subject["hidden"].get(name, "0"), *more, mark
    more = ("0", str(subject["pods"])) if wide else ()
    for driver, counts in subject["devices"].items():
        figures = map(str, (counts["total"], 0, counts["allocated"], counts["free"], 0))
        mark = " ".join(filter(None, (counts["withheld"] and f"{counts['withheld']} WITHHELD", cordoned)))
        yield subject["name"], f"devices/{driver}", *figures, *more, mark
        cards = subject["cards"][driver]
        if (cards["total"], cards["used"], cards["free"]) != (counts["total"], counts["allocated"], counts["free"]):
            figures = map(str, (cards["total"], 0, cards["used"], cards["free"], 0))
            yield subject["name"], f"cards/{driver}", *figures, *more, cordoned
