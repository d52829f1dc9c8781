"""`explain`: the verdict on one pod for every node, with its reasons."""

from collections import Counter
from dataclasses import replace
from typing import Any

import click

from extender.cache.cluster import Cluster
from extender.cli import options, output
from extender.cli.snapshot import Source
from extender.queue.pending import PendingPods
from policy.accounting.quota import QuotaLine
from policy.devices import forecast
from policy.model import claim_statuses, kinds, quantity
from policy.model.claims import Claim
from policy.model.fields import Json, Malformed
from policy.model.pods import EXTENDED, Pod
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.verdict import PodCost, Reason, Verdict
from policy.placement.victims import Plan

_HOLDERS_SHOWN = 5
_DOUBTS = {
    forecast.SELECTOR: "a selector cannot be evaluated",
    forecast.ORDER: "this Kubernetes version walks slices in no fixed order",
    forecast.SEARCH_LIMIT: "the search passed its bound",
    forecast.GATE: "it depends on a feature gate of the scheduler",
    forecast.UNKNOWN_FIELD: "a claim or a device has a field that we do not know",
}


@click.command("explain")
@click.argument("name", metavar="[NS/]POD")
@options.source
@click.option("--node", "only", metavar="NAME", multiple=True, help="Only this node.")
@options.output
def command(name: str, only: tuple[str, ...], form: str, **source: Any) -> None:
    """Say where a pod fits, and why not elsewhere.

    Exits 0 if a node fits, 1 if none does, and 2 on bad input. A bound pod is judged as if it were new.
    """
    cluster, namespace, _ = Source(**source).load([kinds.TAINT_RULE, kinds.TEMPLATE, kinds.QUOTA, kinds.BUDGET])
    if unknown := [node for node in only if node not in cluster.ledger.node_infos]:
        raise Malformed(f"there is no node {unknown[0]}")
    report = explain(cluster, find_pod(cluster, name, namespace), only)
    if form == "json":
        output.print_json(report)
    else:
        _print(report)
    raise SystemExit(0 if any(node["fits"] for node in report["nodes"]) else 1)


def find_pod(cluster: Cluster, name: str, namespace: str) -> Pod:
    namesakes = {str(pod): pod for pod in cluster.pods.items.values() if name in (pod.name, str(pod))}
    if len(namesakes) == 1:
        return namesakes.popitem()[1]
    if pod := namesakes.get(f"{namespace}/{name}"):
        return pod
    raise Malformed(f"which pod: {' or '.join(sorted(namesakes))}?" if namesakes else f"there is no pod {name}")


def explain(cluster: Cluster, pod: Pod, only: tuple[str, ...] = ()) -> Json:
    pending = PendingPods(cluster)
    pending.resume()
    evaluators = pending.evaluators
    pod, claims = _with_claims(cluster, pod)
    node_infos = evaluators.with_nominated_pods(
        pod, [cluster.ledger.node_infos[name] for name in sorted(set(only or cluster.ledger.node_infos))]
    )
    planner = evaluators.planner(pod, claims)
    verdicts = planner.evaluator.verdicts(node_infos)
    nodes, plans = [], []
    for node_info, verdict in zip(node_infos, verdicts, strict=True):
        eligible = not pod.pending or pod.pending.constraints.admit(node_info.node)
        plan = planner.plan(node_info) if verdict.reason and eligible else None
        plans += [plan] if plan else []
        quota = [_quota_line(line, verdict.cost) for line in planner.evaluator.quota_lines]
        nodes.append(
            _node(node_info, verdict) | {"eligible": eligible, "quota": quota, "preemption": _preemption(plan)}
        )
    placeable = any(node["fits"] and node["eligible"] for node in nodes)
    best = None if placeable else min(plans, key=Plan.rank, default=None)
    return {"pod": str(pod), "nodes": nodes, "preemptionNode": best.node if best else None}


def _with_claims(cluster: Cluster, pod: Pod) -> tuple[Pod, list[Claim]]:
    """A claim that does not exist yet is taken from its template."""
    refs, claims = [], {}
    for ref in pod.claims:
        claim = cluster.claims.items.get((pod.namespace, ref.name))
        if ref.alias == EXTENDED and not (claim and pod.node):
            continue
        if claim and not pod.may_use(ref, claim):
            raise Malformed(f"ResourceClaim {pod.namespace}/{ref.name} was made for another pod")
        if not claim:
            template = cluster.templates.items.get((pod.namespace, ref.template))
            if not template:
                kind, name = ("ResourceClaimTemplate", ref.template) if ref.template else ("ResourceClaim", ref.name)
                raise Malformed(f"pod {pod} needs the {kind} {pod.namespace}/{name}, which is missing")
            claim = Claim((pod.namespace, ref.name or f"{pod.name}-{ref.alias}"), template.spec)
        refs.append(ref._replace(name=claim.key[1]))
        claims[claim.key] = claim
    return replace(pod, claims=tuple(refs)), list(claims.values())


def _node(node_info: NodeInfo, verdict: Verdict) -> Json:
    cost = verdict.cost
    short = verdict.resource if verdict.reason is Reason.INSUFFICIENT else ""
    holders = sorted(node_info.holders.values(), key=lambda h: (-h.total.get(short or "cpu", 0), str(h.pod)))
    return {
        "name": node_info.node.name,
        "fits": verdict.reason is None,
        "reason": verdict.reason,
        "message": verdict.describe(node_info),
        "resource": short or None,
        "requests": quantity.format_amounts(cost.total),
        "statuses": claim_statuses.render(cost.entries),
        "devices": [allocated.result.device.to_json() for allocated in cost.allocated],
        "uncertain": _DOUBTS.get(cost.doubt),
        "free": quantity.format_amounts(
            {name: node_info.free.get(name, 0) for name, _ in cost.needs if name != "pods"}
        ),
        "holders": [_holder(pod_info) for pod_info in holders],
    }


def _holder(pod_info: PodInfo) -> Json:
    claimed = {name: amount - pod_info.requested.get(name, 0) for name, amount in pod_info.total.items()}
    return {
        "pod": str(pod_info.pod),
        "priority": pod_info.pod.attributes.priority,
        "state": "terminating" if pod_info.pod.terminating else pod_info.state,
        "requests": quantity.format_amounts(pod_info.total),
        "claimed": quantity.format_amounts({name: amount for name, amount in claimed.items() if amount}),
    }


def _quota_line(line: QuotaLine, cost: PodCost) -> Json:
    amounts = {"needs": line.need(cost.total, cost.devices), "used": line.used, "hard": line.hard}
    formatted = {key: quantity.format_amount(line.resource, amount) for key, amount in amounts.items()}
    return {
        "name": line.quota,
        "resource": line.key,
        **formatted,
        "exceeded": line.exceeded_by(cost.total, cost.devices),
    }


def _preemption(plan: Plan | None) -> Json | None:
    return {"victims": list(map(str, plan.victims)), "terminating": list(map(str, plan.leaving))} if plan else None


def _print(report: Json) -> None:
    nodes = report["nodes"]
    output.say(f"Pod {report['pod']} fits {sum(node['fits'] for node in nodes)} of {len(nodes)} nodes.")
    if nodes:
        output.say()
        rows = [(n["name"], "yes" if n["fits"] else "no", output.pairs(n["requests"]), _details(n)) for n in nodes]
        output.print_table(("NODE", "FITS", "NEEDS", "WHY"), rows)
    if report["preemptionNode"]:
        output.say()
        output.say(f"Preemption would choose node {report['preemptionNode']}.")


def _details(node: Json) -> list[str]:
    lines = [node["message"]] if node["message"] else []
    if not node["eligible"]:
        lines.append("the pod's selector, affinity or tolerations rule this node out")
    if node["uncertain"]:
        lines.append(f"the pick is uncertain: {node['uncertain']}")
    by_pool: dict[str, list[str]] = {}
    shares = Counter((f"{device['driver']}/{device['pool']}", device["device"]) for device in node["devices"])
    for (pool, name), count in shares.items():
        by_pool.setdefault(pool, []).append(name if count == 1 else f"{name} ({count} shares)")
    lines += [f"devices of {pool}: {', '.join(names)}" for pool, names in by_pool.items()]
    resource = node["resource"]
    holders = [holder for holder in node["holders"] if resource in holder["requests"]]
    for holder in holders[:_HOLDERS_SHOWN]:
        claimed = f" ({holder['claimed'][resource]} claimed)" if resource in holder["claimed"] else ""
        state = "" if holder["state"] == "bound" else f", {holder['state']}"
        lines.append(f"{holder['pod']} holds {holder['requests'][resource]}{claimed}{state}")
    if len(holders) > _HOLDERS_SHOWN:
        lines.append(f"and {len(holders) - _HOLDERS_SHOWN} more pods, which -o json lists")
    lines += [
        "quota {name}, {resource}: needs {needs}, {used} of {hard} used".format(**q)
        for q in node["quota"]
        if not q["exceeded"]
    ]
    for key, verb in (("victims", "preemption would evict"), ("terminating", "room is coming from")):
        if node["preemption"] and node["preemption"][key]:
            lines.append(f"{verb} {', '.join(node['preemption'][key])}")
    return lines
