"""`explain`: the verdict on one pod for every node, with its reasons."""

import time
from typing import Any

import click

from extender.analysis import explanation, room, stalls, subjects, waiting
from extender.analysis.snapshot import FOR_VERDICTS, Reading, Wanted
from extender.analysis.subjects import Subject
from extender.analysis.what_if import WhatIf
from extender.cli import explain_table, options, output
from extender.cli.snapshot import Source
from policy.model import kinds
from policy.model.fields import Json
from policy.model.matching import Selector

_NEEDED_FOR_VERDICTS = {kind.plural for kind in (kinds.NODE, kinds.POD, kinds.CLAIM, kinds.SLICE, kinds.CLASS)}


@click.command("explain")
@click.argument("name", metavar="[NS/]POD | KIND/NAME")
@options.source
@options.scope
@click.option("--node", "only", metavar="NAME", multiple=True, help="Only this node.")
@options.selector("Only nodes with these labels.")
@options.output
def command(name: str, only: tuple[str, ...], form: str, selector: Selector = (), **source: Any) -> None:
    """Say where a pod, or a workload's next pod, fits and why not elsewhere.

    Exits 0 if it fits a node that it may use, 1 if not, and 2 on bad input. A bound pod is judged as if it were new.
    """
    origin = Source(**source)
    reading = origin.read(Wanted(FOR_VERDICTS, name, partial=True))
    found = subjects.find(reading, name, origin.scope, origin.namespace, origin.dry_run if reading.live else None)
    reports = [_report(reading, subject, only, selector) for subject in found]
    # The top level is about the first template that does not fit, or else the first.
    report = min(reports, key=lambda one: bool(one["placeable"])) | {"templates": reports if len(reports) > 1 else []}
    output.print_report(report | {"policy": reading.policy}, form, explain_table.show)
    raise SystemExit(0 if report["placeable"] else 1)


def _report(reading: Reading, subject: Subject, only: tuple[str, ...], selector: Selector) -> Json:
    cluster, pod = reading.cluster, subject.pod
    if _NEEDED_FOR_VERDICTS.isdisjoint(reading.forbidden):
        report = explanation.on_nodes(cluster, pod, options.chosen_nodes(cluster, only, selector))
        placeable = not subject.refusal and any(map(explanation.takes_the_pod, report["nodes"]))
        with WhatIf(cluster) as trial:
            nodes = [node["name"] for node in report["nodes"] if node["eligible"] and not subject.refusal]
            # An error on one node stops the pod on all, which filling them one by one would not show.
            nodes = nodes if placeable or not any(node["endsAttempt"] for node in report["nodes"]) else []
            found = room.measure(trial, trial.with_claims(trial.remove(pod))[0], nodes)
        report |= {"room": found.pods, "roomLimits": found.limits, "roomComplete": found.complete}
    else:
        report, placeable = explanation.within_namespace(cluster, pod), bool(pod.node)
    stall = stalls.of_claims(cluster, pod)
    first = waiting.Cause(*stall) if stall else waiting.before_verdict(pod, time.time(), placeable)
    report |= {"refusal": subject.refusal or None, "notChecked": subject.unchecked, "template": subject.path or None}
    report |= {"preemptionNode": None} if subject.refusal else {}
    more = {"live": reading.live, "forbidden": reading.forbidden}
    return report | more | {"placeable": placeable, "waiting": first and first._asdict()}
