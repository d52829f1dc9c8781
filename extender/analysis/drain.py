"""Works out where the pods of drained nodes would go, and whose eviction a budget would block."""

from collections import Counter
from collections.abc import Collection, Iterator

from extender.analysis import what_if
from extender.analysis.what_if import ClaimUnavailable, WhatIf
from extender.cache.cluster import Cluster
from policy.model import quantity
from policy.model.fields import Json
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.placement import budgets, node_info, scoring
from policy.placement.node_info import PodInfo
from policy.placement.other_filters import OtherFilters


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
            try:
                node, causes = _move(trial, pod, others, filters)
            except ClaimUnavailable as error:
                node, causes = None, {error.cause: len(others)}
            if node:
                moves.append(entry | {"to": node})
            else:
                stranded.append(entry | {"causes": causes})
    return {
        "nodes": drained,
        "moves": moves,
        "stranded": stranded,
        "blocked": list(_blocked(cluster, [pod_info.pod for pod_info in moving], {str(m["pod"]) for m in moves})),
        "skipped": len(held) - len(moving),
        "notModelled": list(left_out),
    }


def _order(pod_info: PodInfo) -> tuple[int, float, str]:
    return -pod_info.pod.attributes.priority, -node_info.dominant_size(pod_info.total.items()), str(pod_info.pod)


def _move(trial: WhatIf, pod: Pod, nodes: list[str], filters: OtherFilters) -> tuple[str | None, dict[str, int]]:
    """The pod's new node or, if it has none, the number of nodes for each cause."""
    allowed, causes = trial.allowed_nodes(pod, nodes, filters)
    verdicts, policy = trial.verdicts(pod, allowed), trial.cluster.policy
    points = scoring.scores(allowed, verdicts, policy.scoring, trial.cluster.packing.packer())
    fitting = [index for index, verdict in enumerate(verdicts) if not verdict.reason]
    if not fitting:
        return None, dict((Counter(map(what_if.cause_of, verdicts)) + causes).most_common())
    best = max(fitting, key=points.__getitem__)
    trial.place(pod, allowed[best].node.name, verdicts[best].cost)
    return allowed[best].node.name, {}


def _blocked(cluster: Cluster, pods: list[Pod], moved: Collection[str]) -> Iterator[Json]:
    """A drain retries, and a budget fills again as each replacement starts. So only pods with none use it up."""
    known = [_with_status(budget, cluster) for budget in cluster.budgets.items.values()]
    lost = budgets.allowed(known, [pod for pod in pods if not (str(pod) in moved and pod.attributes.controller)])
    uids = {pod.uid for pod in lost}
    for pod in pods:
        own = budgets.covering(known, pod)
        if own and pod.uid not in uids and not budgets.allowed(own, [pod], lost):
            names = [budget.name for budget in own]
            if len(own) > 1:
                message = f"it is under more than one budget: {', '.join(names)}"
            elif own[0].allowed:
                message = f"budget {names[0]} would be used up by pods that do not start again"
            else:
                message = f"budget {names[0]} allows no disruption"
            yield {"pod": str(pod), "from": pod.node, "budgets": names, "message": message}


def _with_status(budget: Budget, cluster: Cluster) -> Budget:
    """One that is written by hand has no status, so its running pods are taken to be all, and healthy."""
    if not budget.unobserved:
        return budget
    key, number, is_percent = budget.unobserved
    running = sum(bool(budgets.covering([budget], p.pod)) for p in cluster.ledger.pod_infos.values())
    number = -(-number * running // 100) if is_percent else number
    return budget._replace(allowed=max(running - number, 0) if key == "minAvailable" else number)
