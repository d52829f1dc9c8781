"""Preemption: lower priorities go, so that a workload can start."""

import math
from collections.abc import Sequence

from policy.model.pods import Pod
from policy.planning.plan import Plan, Shortfall
from policy.planning.planner import Planner
from policy.planning.solver import Limits, Solver
from policy.planning.steps import Steps
from policy.planning.victims import Victims
from policy.planning.workload import Workload


def victims_of(planner: Planner, workload: Workload) -> Victims:
    """A mirror pod cannot be evicted, and another scheduler would put its DaemonSet pod straight back."""
    policy, scheduler = planner.policy, workload.pod.attributes.scheduler

    def may_go(pod: Pod) -> bool:
        own = pod.attributes
        is_named = own.scheduler == scheduler or (own.scheduler in policy.victim_schedulers and not own.daemon)
        return is_named and not own.mirror and not (own.daemon and policy.reserve)

    below = workload.priority if policy.preempts and workload.preempts else -math.inf
    return Victims(below, may_go, policy.preempts_for_devices)


def plan(
    planner: Planner,
    workload: Workload,
    nodes: Sequence[str],
    victims: Victims | None,
    limits: Limits | None = None,
    may_displace: bool = True,
) -> Steps[Plan | Shortfall]:
    """Room that is held for a lower priority is the last choice, as taking it wastes the evictions that made it.

    So the workload looks again with those holds counted, and then evicts nobody who outranks their owners.
    """
    leaving = planner.holds.leaving(besides=workload.key)
    scenario, open_nodes = planner.scenario(workload, nodes, with_last_choices=not may_displace)
    # A plan that is displaced evicts nobody more, so those of its victims that still run cannot be counted on.
    below = [hold for hold in planner.holds.besides(workload.key) if may_displace and hold.priority < workload.priority]
    certain = leaving.difference(*(hold.victims for hold in below))
    found = yield from Solver(planner, scenario, limits).solve(workload, open_nodes, victims, certain)
    if isinstance(found, Shortfall) or not may_displace:
        return found
    taken = found.nodes
    lower = [hold.priority for hold in below if hold.last_choice and hold.pod_info.node in taken]
    if not lower:
        return found
    scenario, open_nodes = planner.scenario(workload, nodes, with_last_choices=True)
    victims = victims and victims._replace(below=min(victims.below, *lower))
    elsewhere = yield from Solver(planner, scenario, limits).solve(workload, open_nodes, victims, leaving)
    return elsewhere if isinstance(elsewhere, Plan) else found
