"""`pending`: all waiting pods, grouped by what stops them."""

import time
from typing import Any

import click

from extender.analysis import waiting
from extender.analysis.snapshot import FOR_VERDICTS, Wanted
from extender.cli import options, output
from extender.cli.snapshot import Source
from policy.model import kinds, matching
from policy.model.fields import Json
from policy.model.matching import Selector


@click.command("pending")
@options.source
@options.scope
@options.selector("Only pods with these labels.")
@options.output
def command(selector: Selector, form: str, **source: Any) -> None:
    """List the pods that have no node, grouped by cause, with the largest group first. A gang is one row."""
    origin = Source(**source)
    reading = origin.read(Wanted(FOR_VERDICTS, optional=[kinds.BUDGET]))
    unbound = map(reading.cluster.pods.items.__getitem__, reading.cluster.unbound)
    pods = [
        p for p in unbound if origin.scope in (None, p.namespace) and matching.selects(selector, p.attributes.labels)
    ]
    report = {"groups": waiting.groups(reading, pods, time.time()), "policy": reading.policy}
    output.print_report(report, form, _print)


def _print(report: Json, wide: bool) -> None:
    rows = [
        (
            str(len(group["pods"])),
            group["cause"],
            group["namespaces"] if wide else output.some(group["namespaces"]),
            str(group["priority"]),
            "" if group["ageSeconds"] is None else waiting.duration(group["ageSeconds"]),
            output.pairs(group["devices"]),
            group["pods"] if wide else output.some(group["pods"]),
            group["message"],
        )
        for group in report["groups"]
    ]
    output.print_table(("COUNT", "CAUSE", "NAMESPACE", "PRIORITY", "AGE", "DEVICES", "PODS", "FOR EXAMPLE"), rows)
    output.note()
    total = sum(len(group["pods"]) for group in report["groups"])
    output.note(f"Pods that have no node: {total}.")
