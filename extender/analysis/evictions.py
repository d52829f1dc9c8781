"""What `explain` says of evictions: whom a workload would preempt or why nobody, and which moves would let it in."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from extender.analysis.inquiry import Inquiry
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.placement import in_tree_filters
from policy.placement.verdict import ABOUT_DEVICES, OUR_SUMMARY, Reason, Verdict
from policy.planning import consolidation, preemption, steps
from policy.planning.plan import Plan, Shortfall
from policy.planning.solver import Solver
from policy.planning.victims import Victims
from policy.planning.workload import Workload
from policy.state.node_info import NodeInfo

_DEFAULT_SCHEDULER = "default-scheduler"


class Preemptions:
    """Plans one workload's preemption, as the running extender would."""

    def __init__(self, inquiry: Inquiry, workload: Workload, schedulers: Collection[str], live: bool) -> None:
        """`schedulers` are those that are known to call us."""
        self._inquiry, self._planner, self._workload = inquiry, inquiry.planner, workload
        self._victims = preemption.victims_of(self._planner, workload)
        scenario, nodes = inquiry.with_holds(workload, list(self._planner.state.nodes()))
        self._solver, self._open = Solver(self._planner, scenario), set(nodes)
        self._leaving = self._planner.holds.leaving(besides=workload.key)
        self.is_served = self._is_served(workload.pod, schedulers, live)

    def plan(self, nodes: Sequence[str], victims: Victims | None = None) -> Plan | Shortfall:
        victims = victims or (self._victims if self.is_served else None)
        return steps.finish(
            self._solver.solve(self._workload, [n for n in nodes if n in self._open], victims, self._leaving)
        )

    def on_node(self, node_info: NodeInfo, verdict: Verdict) -> tuple[Plan | None, str | None]:
        """For a node that does not take the pod: the plan, or else why there is none."""
        if verdict.ends_attempt:
            return None, "no eviction would cure that"
        if isinstance(found := self.plan([node_info.node.name]), Shortfall):
            return None, self._why_not(node_info, verdict, found)
        return (None, "the devices are held for another pod") if found.is_ready else (found, None)

    def moves(self, nodes: Sequence[str]) -> list[Json]:
        """Whether or not the policy allows them."""
        planner = replace(self._planner, now=time.time())
        may_move = self.is_served and not self._inquiry.scenario.removed
        plan = steps.finish(consolidation.plan(planner, self._workload, nodes)) if may_move else None
        moved = [(planner.state.pod_infos[p.victims[0]], p.node) for p in plan.replacements] if plan else []
        return [{"pod": str(pod_info.pod), "from": pod_info.node, "to": node} for pod_info, node in moved]

    def names(self, plan: Plan) -> Json:
        placed, awaited = self._planner.state.pod_infos, set[str]().union(*(p.awaited for p in plan.placements))
        leaving = awaited.difference(plan.victims, self._inquiry.scenario.removed)
        return {
            "victims": [str(placed[uid].pod) for uid in plan.victims],
            "terminating": sorted(str(placed[uid].pod) for uid in leaving),
        }

    def _is_served(self, pod: Pod, schedulers: Collection[str], live: bool) -> bool:
        """A manifest that names no scheduler is taken to be routed to us. Other names we know by our marks on pods."""
        name = pod.attributes.scheduler
        if name in schedulers or (name == _DEFAULT_SCHEDULER and not (live or pod.created)):
            return True
        waiting = (p.pending for p in self._planner.state.pods.values() if p.pending and p.attributes.scheduler == name)
        return any(status.plan or OUR_SUMMARY.search(status.failure or "") for status in waiting)

    def _why_not(self, node_info: NodeInfo, verdict: Verdict, shortfall: Shortfall) -> str:
        pod, policy, node = self._workload.pod, self._planner.policy, node_info.node.name
        if not self.is_served:
            return f"its scheduler, {pod.attributes.scheduler}, is not known to call dra-extender"
        if not (policy.preempts and self._workload.preempts):
            return "the pod's preemptionPolicy is Never" if policy.preempts else "the policy turns it off"
        if verdict.reason is Reason.INSUFFICIENT and not verdict.resolvable:
            return "the node is too small"
        if verdict.reason in ABOUT_DEVICES and not (policy.preempts_for_devices or shortfall.cause):
            return "preemption.devices is off"
        if shortfall.cause:
            return (
                f"even then {shortfall.cause}"
                if shortfall.cause in in_tree_filters.MEANINGS.values()
                else shortfall.cause
            )
        if node not in self._open:
            return "the node is held for another pod"
        lower = [p.pod for p in node_info.pods.values() if p.pod.attributes.priority < self._victims.below]
        if not all(map(self._victims.may_go, lower)):
            anyone = self._victims._replace(
                may_go=lambda other: not (other.attributes.mirror or other.attributes.daemon)
            )
            if isinstance(plan := self.plan([node], anyone), Plan):
                victims = [self._planner.state.pod_infos[uid].pod for uid in plan.victims]
                others = " and ".join(sorted({v.attributes.scheduler for v in victims if not self._victims.may_go(v)}))
                return f"the victims' scheduler is {others}, which preemption.victimSchedulers does not name"
        if not any(map(self._victims.may_go, lower)):
            return "no pod of lower priority could be evicted"
        return "pods of lower priority hold too little"
