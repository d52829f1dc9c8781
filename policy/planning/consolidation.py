"""Consolidation: running pods are moved to other nodes, so that a workload which no preemption serves can start."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from policy.devices import eviction
from policy.model import kinds
from policy.model.pods import Pod, seconds
from policy.planning import preemption
from policy.planning.plan import Placement, Plan, Shortfall
from policy.planning.planner import Planner
from policy.planning.solver import Limits, Solver
from policy.planning.steps import Steps
from policy.planning.victims import Victims
from policy.planning.workload import Workload, made_again, size_of
from policy.state.node_info import PodInfo

_MAX_ATTEMPTS = 16


def plan(
    planner: Planner, workload: Workload, nodes: Sequence[str], limits: Limits | None = None
) -> Steps[Plan | None]:
    """The fewest moves after which the workload fits, and every moved pod fits elsewhere with no further eviction.

    When a pod has nowhere to go, the solver is asked again, and may not move any pod like it.
    """
    rules, state, ours = planner.policy.consolidation, planner.state, preemption.victims_of(planner, workload).may_go
    immovable: set[Hashable] = set()

    def stays(pod: Pod, others: Sequence[PodInfo] = ()) -> bool:
        labels = state.namespaces.get(pod.namespace, None if state.is_listed(kinds.NAMESPACE.name) else {})
        return bool(eviction.why_unmovable(pod, labels, state.jobs, [other.pod for other in others]))

    def may_go(pod: Pod) -> bool:
        is_settled = planner.now - seconds(pod.started or pod.created) >= rules.min_runtime
        return is_settled and ours(pod) and not (stays(pod) or state.gang_of(pod)) and _likeness(pod) not in immovable

    victims = Victims(workload.priority + 1, may_go, by_priority=False)
    scenario, open_nodes = planner.scenario(workload, nodes, with_last_choices=True)
    for _ in range(_MAX_ATTEMPTS):
        found = yield from Solver(planner, scenario, limits).solve(workload, open_nodes, victims)
        if isinstance(found, Shortfall) or not 0 < len(found.victims) <= rules.max_moves:
            return None
        moving = [state.pod_infos[uid] for uid in found.victims if uid in state.pod_infos]
        if failing := next((pod_info.pod for pod_info in moving if stays(pod_info.pod, moving)), None):
            immovable.add(_likeness(failing))  # Its Job has too few retries for all its pods that would move.
        elif isinstance(replacements := (yield from _place_again(planner, workload, found, moving)), Pod):
            immovable.add(_likeness(replacements))
        else:
            return replace(found, replacements=replacements)
    return None


def _place_again(
    planner: Planner, workload: Workload, plan: Plan, moving: list[PodInfo]
) -> Steps[list[Placement] | Pod]:
    """Where each pod would run next, the largest first, or else the one that fits nowhere. Every hold counts."""
    scenario, nodes = planner.scenario(workload, list(planner.state.nodes()), with_all=True)
    members = made_again(scenario, moving)
    for placement in plan.placements:
        scenario.place(placement.pod_info, placement.claims)
    solver, placements, elsewhere = Solver(planner, scenario), [], sorted(set(nodes) - plan.nodes)
    pairs = zip(moving, members, strict=True)
    for pod_info, member in sorted(pairs, key=lambda pair: size_of(pair[1].claims, pair[0].total), reverse=True):
        if isinstance(found := (yield from solver.solve(Workload.of(*member), elsewhere)), Shortfall):
            return pod_info.pod
        (placement,) = found.placements
        scenario.place(placement.pod_info, placement.claims)
        successor = replace(member.pod, uid=f"after-{member.pod.uid}", claims=())
        placements.append(Placement(replace(placement.pod_info, pod=successor), victims=(member.pod.uid,)))
    return placements


def _likeness(pod: Pod) -> Hashable:
    return pod.attributes.controller, pod.resources, pod.volumes
