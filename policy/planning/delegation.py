"""Corrects the victims that the scheduler's own preemption has chosen, for the claims and gangs that it cannot see."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from policy.model.pods import Pod
from policy.planning import preemption, steps
from policy.planning.plan import Plan, PreemptionCost
from policy.planning.planner import Planner
from policy.planning.solver import Limits, Solver
from policy.planning.victims import cost_of_pods, victim_priority
from policy.planning.workload import Workload


class Proposal(NamedTuple):
    """The UIDs of the pods to evict from one node, and how many of them the scheduler found to break a budget."""

    uids: list[str]
    violations: int


def corrected(
    planner: Planner, workload: Workload, proposed: Mapping[str, Proposal]
) -> Iterator[tuple[str, Plan | None]]:
    """For each node, the cheapest first: a plan with the scheduler's victims and any further ones that the claims need.

    The plan is None where the scheduler's choice will not do but another of ours might: it would break a gang,
    overlooks a PodGroup's priority, or counts on a pod that is stuck. A node where the pod would not fit is left out.
    It may raise OutOfTime.
    """
    state, victims, scheduler = (
        planner.state,
        preemption.victims_of(planner, workload),
        workload.pod.attributes.scheduler,
    )
    scenario, nodes = planner.scenario(workload, list(proposed))
    solver, leaving = Solver(planner, scenario, Limits(feasible=proposed)), planner.holds.leaving(workload.key)
    here = {n: [p.pod for uid in proposed[n].uids if (p := state.pod_infos.get(uid)) and p.node == n] for n in nodes}

    def cost(uids: Collection[str]) -> PreemptionCost:
        return cost_of_pods([state.pod_infos[uid].pod for uid in uids], state, scheduler)

    running = {node: [pod.uid for pod in pods if not pod.terminating] for node, pods in here.items()}
    for node in sorted(nodes, key=lambda node: (proposed[node].violations, cost(running[node]))):
        if any(planner.is_stuck(pod) or _is_raised(planner, pod) for pod in here[node]):
            yield node, None
            continue
        going = leaving.union([pod.uid for pod in here[node]])
        if not isinstance(plan := steps.finish(solver.solve(workload, [node], victims, going), planner.expired), Plan):
            continue
        all_victims = (*running[node], *plan.victims)
        if _breaks_a_gang(planner, all_victims) or any(state.pod_infos[uid].node != node for uid in plan.victims):
            yield node, None
        elif here[node] or plan.victims:  # An empty list of victims would be an error.
            placement = plan.placements[0]
            awaited = placement.awaited.union([pod.uid for pod in here[node]])
            placement = placement._replace(victims=all_victims, awaited=awaited, is_ready=False)
            yield node, replace(plan, placements=[placement], cost=cost(all_victims))


def worth_ranking(plans: Mapping[str, Plan], proposed: Mapping[str, Proposal]) -> dict[str, Plan]:
    """Those to leave to the scheduler's order, which knows nothing of who is leaving anyway or is lost for good."""

    def rank(node: str) -> tuple[int, bool]:
        return proposed[node].violations, bool(plans[node].victims)

    least = min(map(rank, plans))
    nodes = [node for node in proposed if node in plans and rank(node) == least]
    top, lost = min(plans[node].cost[:2] for node in nodes)
    return {node: plans[node] for node in nodes if plans[node].cost.top_priority > top or plans[node].cost.lost == lost}


def _is_raised(planner: Planner, pod: Pod) -> bool:
    """True if the pod has a higher priority by its PodGroup, which the scheduler ignores when one pod preempts."""
    return victim_priority(pod, planner.state.gang_of(pod)) > pod.attributes.priority


def _breaks_a_gang(planner: Planner, victims: Collection[str]) -> bool:
    """True if some of a gang would be left running, and too few."""
    gangs = [gang for uid in victims if (gang := planner.state.gang_of(planner.state.pod_infos[uid].pod))]
    by_key = {gang.key: gang for gang in gangs}
    for key, going in Counter(gang.key for gang in gangs).items():
        left = sum(bool(member.node) for member in by_key[key].members) - going
        if left and left + by_key[key].succeeded < by_key[key].size:
            return True
    return False
