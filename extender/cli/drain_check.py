"""`drain-check`: where the pods of some nodes would go."""

from collections import Counter
from typing import Any

import click

from extender.cache.cluster import Cluster
from extender.cli import options, output, what_if
from extender.cli.snapshot import Source, Wanted
from extender.cli.what_if import WhatIf
from policy.model import kinds, quantity
from policy.model.fields import Json
from policy.model.matching import Selector
from policy.model.pods import Pod
from policy.placement import node_info, scoring
from policy.placement.node_info import PodInfo
from policy.placement.other_filters import OtherFilters

_RULED_OUT = "ruled out by the pod's selector, affinity or tolerations"


@click.command("drain-check")
@click.argument("names", metavar="NODE...", nargs=-1)
@options.source
@options.scope
@options.selector("The nodes with these labels.")
@options.output
def command(names: tuple[str, ...], selector: Selector, form: str, **source: Any) -> None:
    """Say where each pod of these nodes would go if it were made again. It changes nothing.

    Exits 1 if any pod would be stranded.
    """
    if not (names or selector):
        raise click.UsageError("name the nodes, or select them with -l")
    reading = Source(**source).read(Wanted([kinds.TAINT_RULE, kinds.TEMPLATE, kinds.QUOTA, *kinds.FOR_OTHER_FILTERS]))
    if not (drained := options.chosen_nodes(reading.cluster, names, selector)):
        raise output.Failure("no node has these labels")
    report = check(reading.cluster, drained) | {"policy": reading.policy}
    output.print_report(report, form, _print)
    raise SystemExit(1 if report["stranded"] else 0)


def check(cluster: Cluster, drained: list[str]) -> Json:
    """Higher priorities and then larger pods go first, each to its best score. Nobody is preempted."""
    listed = cluster.ledger.node_infos
    held = sorted((pod_info for name in drained for pod_info in listed[name].holders.values()), key=_order)
    moving = [p for p in held if not (p.pod.attributes.daemon or p.pod.attributes.mirror or p.pod.terminating)]
    others, moves, stranded = sorted(listed.keys() - set(drained)), [], []
    left_out: dict[str, None] = {}
    with WhatIf(cluster) as trial:
        for pod_info, pod in [(pod_info, trial.remove(pod_info.pod)) for pod_info in moving]:
            entry = {"pod": str(pod), "from": pod_info.node, "requests": quantity.format_amounts(pod_info.total)}
            filters = trial.evaluators.other_filters(pod)
            left_out |= dict.fromkeys(filters.left_out())
            node, causes = _move(trial, pod, others, filters)
            if node:
                moves.append(entry | {"to": node})
            else:
                stranded.append(entry | {"causes": causes})
    skipped = len(held) - len(moving)
    return {"nodes": drained, "moves": moves, "stranded": stranded, "skipped": skipped, "notModelled": list(left_out)}


def _order(pod_info: PodInfo) -> tuple[int, float, str]:
    return -pod_info.pod.attributes.priority, -node_info.dominant_size(pod_info.total.items()), str(pod_info.pod)


def _move(trial: WhatIf, pod: Pod, nodes: list[str], filters: OtherFilters) -> tuple[str | None, dict[str, int]]:
    """The pod's new node or, if it has none, the number of nodes for each cause."""
    eligible = [found for found in trial.node_infos(pod, nodes) if what_if.is_eligible(pod, found)]
    causes, policy = Counter({_RULED_OUT: len(nodes) - len(eligible)}), trial.cluster.policy
    excluded = list(map(filters.excluded_by, eligible))
    causes += Counter(map(what_if.exclusion, filter(None, excluded)))
    eligible = [found for found, name in zip(eligible, excluded, strict=True) if not name]
    verdicts = trial.verdicts(pod, eligible)
    points = scoring.scores(eligible, verdicts, policy.scoring, policy.packed_drivers)
    fitting = [index for index, verdict in enumerate(verdicts) if not verdict.reason]
    if not fitting:
        return None, dict((Counter(map(what_if.cause_of, verdicts)) + causes).most_common())
    best = max(fitting, key=points.__getitem__)
    trial.place(pod, eligible[best].node.name, verdicts[best].cost)
    return eligible[best].node.name, {}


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
    output.note(f"Not checked: {'; '.join([*report['notModelled'], 'disruption budgets', 'preemption'])}.")
