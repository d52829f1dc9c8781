"""Works out what `explain` reports."""

from collections.abc import Sequence
from dataclasses import replace

from extender.analysis import what_if
from extender.analysis.shortage import Shortage
from extender.analysis.what_if import WhatIf
from extender.cache.cluster import Cluster
from policy.accounting import footprint
from policy.accounting.quota import QuotaLine
from policy.devices import forecast
from policy.model import claim_statuses, features, quantity
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.placement import plans
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.plans import Plan
from policy.placement.verdict import ABOUT_DEVICES, PodCost, Reason, Verdict
from policy.placement.victims import Planner

_DOUBTS = {
    forecast.SELECTOR: "a selector cannot be evaluated",
    forecast.ORDER: "this Kubernetes version walks slices in no fixed order",
    forecast.SEARCH_LIMIT: "the search passed its bound",
    forecast.GATE: "it depends on a feature gate of the scheduler",
    forecast.UNKNOWN_FIELD: "a claim or a device has a field that we do not know",
}


def explain(cluster: Cluster, pod: Pod, only: tuple[str, ...] = ()) -> Json:
    return on_nodes(cluster, pod, sorted(set(only or cluster.ledger.node_infos)))


def on_nodes(cluster: Cluster, pod: Pod, names: Sequence[str]) -> Json:
    with WhatIf(cluster) as trial:
        pod, claims = trial.with_claims(trial.remove(pod))
        filters, planner = trial.evaluators.other_filters(pod), trial.evaluators.planner(pod, claims)
        planner = replace(planner, filters=filters if trial.evaluators.may_preempt_for_devices(pod) else None)
        node_infos = trial.node_infos(pod, names)
        nodes, found, bugs = [], [], set()
        # A node that was not asked about can end the attempt too.
        others = trial.node_infos(pod, sorted(cluster.ledger.node_infos.keys() - set(names)) if claims else ())
        verdicts = trial.verdicts(pod, node_infos + others)[: len(names)]
        shortages = trial.shortages(pod, node_infos, verdicts)
        for node_info, verdict, short in zip(node_infos, verdicts, shortages, strict=True):
            eligible, excluded = what_if.is_eligible(pod, node_info), filters.excluded_by(node_info)
            plan, why_not = _plan(planner, node_info, verdict, excluded) if eligible else (None, None)
            found += [plan] if plan else []
            if eligible and not verdict.reason and _meets_idle_device_bug(cluster, verdict.cost):
                bugs.add(features.IDLE_DEVICE_BUG)
            nodes.append(
                _node(node_info, verdict)
                | _shortage(short)
                | {
                    "eligible": eligible,
                    "excludedBy": excluded or None,
                    "quota": [_quota_line(line, verdict.cost) for line in planner.evaluator.quota_lines],
                    "preemption": _preemption(plan),
                    "noPreemption": why_not,
                }
            )
        left_out = filters.left_out()
    best = None if any(map(takes_the_pod, nodes)) else plans.best(found)
    return {
        "pod": str(pod),
        "nodes": nodes,
        "preemptionNode": best.node if best else None,
        "knownBugs": sorted(bugs),
        "notModelled": left_out,
    }


def takes_the_pod(node: Json) -> bool:
    return bool(node["fits"] and node["eligible"] and not node["excludedBy"])


def _plan(planner: Planner, node_info: NodeInfo, verdict: Verdict, excluded: str) -> tuple[Plan | None, str | None]:
    """The plan, or else why there is none. A node that takes the pod has neither."""
    if verdict.ends_attempt:
        return None, "no eviction would cure that"
    plan = planner.plan(node_info) if verdict.reason else None
    if plan and not plan.is_needless and (plan.for_devices or not excluded):
        return plan, None
    if excluded and not (verdict.reason in ABOUT_DEVICES and planner.filters):
        return None, f"only the scheduler preempts for {excluded}"
    if plan:
        return None, "the devices are held for another pod"
    return None, planner.why_not(node_info, verdict) if verdict.reason else None


def within_namespace(cluster: Cluster, pod: Pod) -> Json:
    """For a user who may not read the rest of the cluster. Claims count as far as our annotations record them."""
    pod_info = cluster.ledger.pod_infos.get(pod.uid)
    cost = PodCost(pod_info.total if pod_info else footprint.total(pod.resources), {}, ())
    claims = [(ref, cluster.claims.items.get((pod.namespace, ref.name))) for ref in pod.claims]
    return {
        "pod": str(pod),
        "nodes": [],
        "preemptionNode": None,
        "room": None,
        "notModelled": [],
        "boundTo": pod.node or None,
        "scheduler": pod.pending and pod.pending.failure,
        "requests": quantity.format_amounts(cost.total),
        "claims": {
            ref.name or ref.alias: [str(result.device) for result in claim.results or ()] if claim else None
            for ref, claim in claims
        },
        "quota": [_quota_line(line, cost) for line in cluster.quotas.quota_lines(pod)],
    }


def _meets_idle_device_bug(cluster: Cluster, cost: PodCost) -> bool:
    if not features.of(cluster.minor).checks_first_device_capacity:
        return False
    pools = cluster.inventory.pools
    return any(
        result.consumed and result.device.name in s.device_set.by_name and device_info.device is not s.source.devices[0]
        for result, device_info in cost.allocated
        if result.device.pool in pools
        for s in pools[result.device.pool].slice_infos
    )


def _node(node_info: NodeInfo, verdict: Verdict) -> Json:
    cost = verdict.cost
    short = verdict.resource if verdict.reason is Reason.INSUFFICIENT else ""
    holders = sorted(node_info.holders.values(), key=lambda h: (-h.total.get(short or "cpu", 0), str(h.pod)))
    return {
        "name": node_info.node.name,
        "fits": verdict.reason is None,
        "reason": verdict.reason,
        "cause": what_if.cause_of(verdict) or None,
        "message": verdict.describe(node_info),
        "resource": short or None,
        "endsAttempt": verdict.ends_attempt,
        "requests": quantity.format_amounts(cost.total),
        "statuses": claim_statuses.render(cost.entries),
        "devices": [allocated.result.device.to_json() for allocated in cost.allocated],
        "uncertain": _DOUBTS.get(cost.doubt),
        "free": quantity.format_amounts(
            {name: node_info.free.get(name, 0) for name, _ in cost.needs if name != "pods"}
        ),
        "holders": [_holder(pod_info) for pod_info in holders],
    }


def _shortage(short: Shortage | None) -> Json:
    if not short:
        return {"shortage": None}
    holders = [{"holder": name, "devices": count} for name, count in short.holders]
    figures = {"cause": short.cause, "needs": short.needs, "free": short.free, "holders": holders}
    return {"message": f"{Reason.NO_DEVICES}: {short.message}", "shortage": figures}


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
