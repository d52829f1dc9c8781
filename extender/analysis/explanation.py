"""Works out what `explain` reports."""

from collections.abc import Sequence

from extender.analysis import inquiry as inquiries
from extender.analysis.evictions import Preemptions
from extender.analysis.inquiry import Inquiry
from extender.analysis.shortage import Shortage
from extender.cache.cluster import Cluster
from policy.accounting import footprint
from policy.accounting.quota import QuotaLine
from policy.devices import forecast
from policy.model import claim_statuses, features, quantity
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.placement.verdict import PodCost, Reason, Verdict
from policy.planning.workload import Member
from policy.state.node_info import NodeInfo, PodInfo

_DOUBTS = {
    forecast.SELECTOR: "a selector cannot be evaluated",
    forecast.ORDER: "this Kubernetes version walks slices in no fixed order",
    forecast.SEARCH_LIMIT: "the search passed its bound",
    forecast.GATE: "it depends on a feature gate of the scheduler",
    forecast.UNKNOWN_FIELD: "a claim or a device has a field that we do not know",
}


def on_nodes(inquiry: Inquiry, member: Member, names: Sequence[str], preemptions: Preemptions) -> Json:
    cluster, pod, fit = inquiry.cluster, member.pod, inquiry.fit(member)
    node_infos, nodes, plans, bugs = inquiry.node_infos(pod, names), [], [], set()
    # A node that was not asked about can end the attempt too.
    others = inquiry.node_infos(pod, sorted(cluster.ledger.node_infos.keys() - set(names)) if member.claims else ())
    verdicts = inquiry.verdicts(member, node_infos + others)[: len(names)]
    shortages, quota_lines = inquiry.shortages(member, node_infos, verdicts), inquiry.evaluator(member).quota_lines
    for node_info, verdict, short in zip(node_infos, verdicts, shortages, strict=True):
        eligible, excluded = pod.constraints.admit(node_info.node), fit.excluded_by(node_info)
        plan, why_not = (
            preemptions.on_node(node_info, verdict) if eligible and (verdict.reason or excluded) else (None, None)
        )
        plans += [plan] if plan else []
        if eligible and not verdict.reason and _meets_idle_device_bug(cluster, verdict.cost):
            bugs.add(features.IDLE_DEVICE_BUG)
        nodes.append(
            _node(node_info, verdict)
            | _shortage(short)
            | {
                "eligible": eligible,
                "excludedBy": excluded or None,
                "quota": [_quota_line(line, verdict.cost) for line in quota_lines],
                "preemption": plan and preemptions.names(plan),
                "noPreemption": why_not,
            }
        )
    fits = any(map(takes_the_pod, nodes))
    best = None if fits else min(plans, key=lambda plan: plan.cost, default=None)
    return {
        "pod": str(pod),
        "nodes": nodes,
        "preemptionNode": best.placements[0].node if best else None,
        "moves": [] if fits or best else preemptions.moves(names),
        "knownBugs": sorted(bugs),
        "notModelled": fit.unknown,
    }


def takes_the_pod(node: Json) -> bool:
    return bool(node["fits"] and node["eligible"] and not node["excludedBy"])


def within_namespace(cluster: Cluster, pod: Pod) -> Json:
    """For a user who may not read the rest of the cluster. Claims count as far as our annotations record them."""
    pod_info = cluster.ledger.pod_infos.get(pod.uid)
    cost = PodCost(pod_info.total if pod_info else footprint.total(pod.resources), {}, ())
    claims = [(ref, cluster.claims.items.get((pod.namespace, ref.name))) for ref in pod.claims]
    return {
        "pod": str(pod),
        "nodes": [],
        "preemptionNode": None,
        "moves": [],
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
    holders = sorted(node_info.pods.values(), key=lambda h: (-h.total.get(short or "cpu", 0), str(h.pod)))
    return {
        "name": node_info.node.name,
        "fits": verdict.reason is None,
        "reason": verdict.reason,
        "cause": inquiries.cause_of(verdict) or None,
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
