"""`explain`: the verdict on one pod for every node, with its reasons."""

from typing import Any

import click

from extender.cache.cluster import Cluster
from extender.cli import explain_table, explanation, files, options, output, room
from extender.cli.explanation import explain
from extender.cli.snapshot import Reading, Source, Wanted
from extender.cli.what_if import WhatIf
from policy.model import fields, kinds, workloads
from policy.model.fields import Json, Malformed
from policy.model.matching import Selector
from policy.model.pods import Pod

__all__ = ["command", "explain", "find_pod"]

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
    extra = [kinds.TAINT_RULE, kinds.TEMPLATE, kinds.QUOTA, kinds.BUDGET, *kinds.FOR_OTHER_FILTERS]
    origin = Source(**source)
    reading = origin.read(Wanted(extra, name, partial=True))
    pod, cluster = _subject(reading, name, origin), reading.cluster
    if _NEEDED_FOR_VERDICTS.isdisjoint(reading.forbidden):
        nodes = options.chosen_nodes(cluster, only, selector)
        report = explanation.on_nodes(cluster, pod, nodes)
        report |= _room(cluster, pod, [node["name"] for node in report["nodes"] if node["eligible"]])
        placeable = any(map(explanation.takes_the_pod, report["nodes"]))
    else:
        report, placeable = explanation.within_namespace(cluster, pod), bool(pod.node)
    report |= {"policy": reading.policy, "live": reading.live, "forbidden": reading.forbidden}
    output.print_report(report, form, explain_table.show)
    raise SystemExit(0 if placeable else 1)


def find_pod(cluster: Cluster, name: str, namespace: str) -> Pod:
    namesakes = {str(pod): pod for pod in cluster.pods.items.values() if name in (pod.name, str(pod))}
    if len(namesakes) == 1:
        return namesakes.popitem()[1]
    if pod := namesakes.get(f"{namespace}/{name}"):
        return pod
    raise Malformed(f"which pod: {' or '.join(sorted(namesakes))}?" if namesakes else f"there is no pod {name}")


def _subject(reading: Reading, name: str, origin: Source) -> Pod:
    """`NS/POD` wins over `KIND/NAME` wherever such a pod exists."""
    cluster, (prefix, _, bare) = reading.cluster, name.rpartition("/")
    pods = set(map(str, cluster.pods.items.values()))
    kind = None if name in pods else workloads.kind_named(prefix)
    # From habit, people give `--namespace` for `-n`.
    namespace = origin.namespace if f"{origin.namespace}/{bare}" in pods else reading.snapshot.namespace
    if kind and kind.name != kinds.POD.name:
        return _pod_of_workload(reading, kind.name, bare, origin.scope)
    name = bare if kind else name
    return find_pod(cluster, f"{origin.scope}/{name}" if origin.scope and "/" not in name else name, namespace or "")


def _pod_of_workload(reading: Reading, kind: str, name: str, scope: str | None) -> Pod:
    found = {}
    for raw in reading.objects:
        metadata = fields.section(raw, "metadata")
        if (raw["kind"], metadata.get("name")) == (kind, name):
            namespace = fields.text(metadata, "namespace") or scope or "default"
            found[namespace] = raw | {"metadata": metadata | {"namespace": namespace}}
    workload = found.get(scope or (min(found) if len(found) == 1 else reading.snapshot.namespace))
    if not workload:
        raise Malformed(f"there is no {kind} {name} that you may read here: name its namespace with -n")
    with files.blaming(f"{kind} {name}"):
        pod: Pod = kinds.POD.parse(
            workloads.admit(workloads.pod_of(workload), workloads.index_classes(reading.objects))
        )
    return pod


def _room(cluster: Cluster, pod: Pod, nodes: list[str]) -> Json:
    with WhatIf(cluster) as trial:
        found = room.measure(trial, trial.with_claims(trial.remove(pod))[0], nodes)
    return {"room": found.pods, "roomLimits": found.limits, "roomComplete": found.complete}
