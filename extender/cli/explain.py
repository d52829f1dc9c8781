"""`explain`: the verdict on one pod for every node, with its reasons."""

import time
from typing import Any

import click

from extender.analysis import explanation, gangs, room, stalls, subjects, waiting
from extender.analysis import inquiry as inquiries
from extender.analysis.evictions import Preemptions
from extender.analysis.inquiry import Inquiry
from extender.analysis.snapshot import FOR_VERDICTS, Reading, Wanted
from extender.analysis.subjects import Subject
from extender.cli import explain_table, options, output
from extender.cli.snapshot import Source
from policy.model import kinds
from policy.model.fields import Json
from policy.model.matching import Selector
from policy.planning.workload import Workload

_NEEDED_FOR_VERDICTS = {kind.plural for kind in (kinds.NODE, kinds.POD, kinds.CLAIM, kinds.SLICE, kinds.CLASS)}


@click.command("explain")
@click.argument("name", metavar="[NS/]POD | KIND/NAME")
@options.source
@options.scope
@click.option("--node", "only", metavar="NAME", multiple=True, help="Only this node.")
@options.selector("Only nodes with these labels.")
@click.option(
    "--scheduler-name",
    "schedulers",
    metavar="NAME",
    multiple=True,
    help="A scheduler that calls dra-extender, besides the installed one. We evict for no other's pods.",
)
@options.output
def command(
    name: str,
    only: tuple[str, ...],
    form: str,
    schedulers: tuple[str, ...] = (),
    selector: Selector = (),
    **source: Any,
) -> None:
    """Say where a pod, or a workload's next pod, fits and why not elsewhere.

    Exits 0 if it fits a node that it may use, 1 if not, and 2 on bad input. A bound pod is judged as if it were new.
    A gang is judged whole, and exits 0 only if it can start now.
    """
    origin = Source(**source)
    reading = origin.read(Wanted(FOR_VERDICTS, name, partial=True))
    reading = reading._replace(schedulers=(*reading.schedulers, *schedulers))
    found = subjects.find(reading, name, origin.scope, origin.namespace, origin.dry_run if reading.live else None)
    reports = [_report(reading, subject, only, selector) for subject in found]
    # The top level is about the first template that does not fit, or else the first.
    report: Json = min(reports, key=lambda one: bool(one["placeable"])) | {
        "templates": reports if len(reports) > 1 else []
    }
    report["gang"] = gang = _gang(reading, found, only, selector)
    if gang:
        report["placeable"] = gang["canStart"] and not any(subject.refusal for subject in found)
    output.print_report(report | {"policy": reading.policy}, form, explain_table.show)
    raise SystemExit(0 if report["placeable"] else 1)


def _gang(reading: Reading, found: list[Subject], only: tuple[str, ...], selector: Selector) -> Json | None:
    """Of a workload with several gangs, such as a LeaderWorkerSet, the first that is not running is judged."""
    cluster = reading.cluster
    declared = gangs.of_subjects(cluster, found) if _NEEDED_FOR_VERDICTS.isdisjoint(reading.forbidden) else []
    if not (gang := min(declared, key=lambda gang: all(member.node for member in gang.members), default=None)):
        return None
    nodes = options.chosen_nodes(cluster, only, selector)
    return gangs.judge(Inquiry(cluster, reading.live), gang, nodes, reading.schedulers, reading.live)


def _report(reading: Reading, subject: Subject, only: tuple[str, ...], selector: Selector) -> Json:
    cluster, pod = reading.cluster, subject.pod
    if _NEEDED_FOR_VERDICTS.isdisjoint(reading.forbidden):
        inquiry = Inquiry(cluster, reading.live)
        held = gangs.held_nodes(inquiry, pod)
        (member,) = inquiries.only(inquiry.made_again([pod]))
        preemptions = Preemptions(inquiry, Workload.of(*member), reading.schedulers, reading.live)
        report = explanation.on_nodes(inquiry, member, options.chosen_nodes(cluster, only, selector), preemptions)
        placeable = not subject.refusal and any(map(explanation.takes_the_pod, report["nodes"]))
        nodes = [node["name"] for node in report["nodes"] if node["eligible"] and not subject.refusal]
        # An error on one node stops the pod on all, which filling them one by one would not show.
        nodes = nodes if placeable or not any(node["endsAttempt"] for node in report["nodes"]) else []
        found = room.measure(inquiry, member, nodes)
        report |= {"heldNodes": held}
        report |= {"room": found.pods, "roomLimits": found.limits, "roomComplete": found.complete}
    else:
        report, placeable = explanation.within_namespace(cluster, pod), bool(pod.node)
    stall = stalls.of_claims(cluster, pod)
    first = waiting.Cause(*stall) if stall else waiting.before_verdict(pod, time.time(), placeable)
    report |= {"refusal": subject.refusal or None, "notChecked": subject.unchecked, "template": subject.path or None}
    report |= {"preemptionNode": None} if subject.refusal else {}
    more = {"live": reading.live, "forbidden": reading.forbidden}
    return report | more | {"placeable": placeable, "waiting": first and first._asdict()}
