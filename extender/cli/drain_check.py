"""`drain-check`: where the pods of some nodes would go."""

from typing import Any

import click

from extender.analysis.drain import check
from extender.analysis.snapshot import FOR_VERDICTS, Wanted
from extender.cli import options, output
from extender.cli.snapshot import Source
from policy.model import kinds
from policy.model.fields import Json
from policy.model.matching import Selector


@click.command("drain-check")
@click.argument("names", metavar="NODE...", nargs=-1)
@options.source
@options.scope
@options.selector("The nodes with these labels.")
@click.option(
    "--strict",
    is_flag=True,
    help="Also fail if a disruption budget would block a pod, or nothing would make one again.",
)
@options.output
def command(names: tuple[str, ...], selector: Selector, form: str, strict: bool = False, **source: Any) -> None:
    """Say where each pod of these nodes would go if it were made again. It changes nothing.

    Exits 1 if any pod would be stranded or, with --strict, blocked by a disruption budget or lost for good.
    """
    if not (names or selector):
        raise click.UsageError("name the nodes, or select them with -l")
    reading = Source(**source).read(Wanted(FOR_VERDICTS, optional=[] if strict else [kinds.BUDGET]))
    if not (drained := options.chosen_nodes(reading.cluster, names, selector)):
        raise output.Failure("no node has these labels")
    report = check(reading.cluster, drained) | {"policy": reading.policy, "forbidden": reading.forbidden}
    output.print_report(report, form, _print)
    raise SystemExit(1 if report["stranded"] or (strict and (report["blocked"] or report["lost"])) else 0)


def _print(report: Json, wide: bool) -> None:
    rows = [
        (
            entry["pod"],
            entry["from"],
            entry.get("to", "STRANDED"),
            *([output.pairs(entry["requests"])] if wide else []),
            output.with_node_counts(entry.get("causes", {})),
        )
        for entry in (*report["stranded"], *report["moves"])
    ]
    output.print_table(("POD", "FROM", "TO", *(["NEEDS"] if wide else []), "WHY"), rows)
    output.note()
    output.note(f"{len(report['stranded'])} of {len(rows)} pods would be stranded.")
    if report["skipped"]:
        output.note(f"{report['skipped']} DaemonSet, static or terminating pods would not be made again elsewhere.")
    for entry in report["blocked"]:
        output.note("The eviction of {pod} would be blocked: {message}.".format(**entry))
    for entry in report["lost"]:
        output.note("Pod {pod} would be lost, as {message}.".format(**entry))
    for entry in report["gangs"]:
        output.note("Gang {gang} would be broken: {left} of its {size} members would go on running.".format(**entry))
    unread = [f"{plural}, which you may not list" for plural in report["forbidden"]]
    output.note(f"Not checked: {'; '.join([*report['notModelled'], *unread, 'preemption'])}.")
