"""Holding nodes for a workload that smaller ones keep overtaking. Nobody is evicted: it waits for their pods to end."""

import math
from collections.abc import Collection, Sequence

from policy.planning.plan import Placement, Plan, Shortfall
from policy.planning.planner import Planner
from policy.planning.solver import Solver
from policy.planning.steps import Steps
from policy.planning.survey import Survey
from policy.planning.victims import Victims
from policy.planning.workload import Workload

MAX_SHARE = 0.5
"""Of the nodes that could ever take the workload, at most this share is held, for all workloads together."""
_ENDING = Victims(
    math.inf, lambda pod: not (pod.attributes.daemon or pod.attributes.mirror), by_priority=False, evicted=False
)


def plan(
    planner: Planner, workload: Workload, nodes: Sequence[str], avoided: Collection[str] = ()
) -> Steps[Plan | None]:
    """The whole nodes on which the fewest pods have to end. A namespace holds nodes for one workload at a time."""
    whole = [hold.pod_info for hold in planner.holds.besides(workload.key) if hold.whole_node]
    if any(pod_info.pod.namespace == workload.pod.namespace for pod_info in whole):
        return None
    scenario, open_nodes = planner.scenario(workload, nodes, with_all=True)
    solver = Solver(planner, scenario)
    found = yield from solver.solve(workload, [node for node in open_nodes if node not in avoided], _ENDING)
    if isinstance(found, Shortfall):
        return None
    surveys = [Survey(solver.fits.of(members[0]), ()) for members in workload.by_signature()]
    largest = max(surveys, key=lambda survey: survey.size)
    yield from largest.look_at(nodes, _ENDING)
    suitable = {candidate.node for candidate in (yield from largest.candidates(None, _ENDING))}
    held = found.nodes | {pod_info.node for pod_info in whole}
    if len(held & suitable) > math.ceil(len(suitable) * MAX_SHARE):
        return None
    return Plan([Placement.of_whole_node(p.pod_info.pod, p.node) for p in found.placements], whole_nodes=True)
