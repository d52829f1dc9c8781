"""What planning does for a waiting workload in one turn: it judges the plan that there is, or looks for one."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from policy.config.settings import Policy
from policy.model.pods import seconds
from policy.planning import consolidation, preemption, starvation
from policy.planning.plan import Plan, Shortfall
from policy.planning.planner import STUCK_SECONDS, Planner
from policy.planning.review import review
from policy.planning.solver import Limits
from policy.planning.steps import Steps
from policy.planning.workload import Workload
from policy.queue import reports, setbacks
from policy.queue.phases import AwaitingVictims, Evicting, HoldingNodes, Nominated, Unschedulable
from policy.queue.queued import NO_NODES, NOMINATED_SECONDS, RECHECK_SECONDS, Nodes, QueuedWorkload
from policy.state.node_info import NodeInfo

_LEAST_HOLD_SECONDS = 60
"""A hold on whole nodes gets at least this long to show progress."""

_MAX_DELEGATIONS = 3


def patience(policy: Policy) -> float:
    """How long a workload waits before consolidation, or a hold on whole nodes, is tried for it."""
    return min(policy.hold_after, policy.consolidation.after if policy.consolidation.enabled else math.inf)


@dataclass
class Turn:
    """Only `review` changes the workload's phase, and not if an event has changed it meanwhile."""

    queued: QueuedWorkload
    workload: Workload
    planner: Planner
    now: float
    """By the queue's clock."""

    @property
    def may_evict(self) -> bool:
        queued = self.queued
        paused = self.now < max(queued.evict_after, queued.setbacks.no_victims_until)
        return not (paused or queued.has_room_coming)

    def review(self) -> Steps[None]:
        queued, phase, nodes = self.queued, self.queued.phase, self.queued.unreviewed
        if not isinstance(phase, AwaitingVictims | Nominated | HoldingNodes):
            return
        queued.unreviewed = NO_NODES
        try:
            if isinstance(phase, HoldingNodes):
                yield from self._review_held_nodes(phase)
                return
            plan = yield from review(self.planner, self.workload, phase.plan, nodes, queued.trusted)
            other = None if plan else (yield from self._another_plan(phase))
        except GeneratorExit:  # Time has run out, so it is judged again.
            queued.unreviewed = None
            raise
        if queued.phase is not phase:
            return
        if not plan:
            queued.reports += map(reports.Stuck, self._stuck(phase.plan))
        if other:
            queued.replace_plan(phase.plan, other, self.now)
        elif isinstance(phase, AwaitingVictims):
            self._go_on_waiting(phase, plan)
        elif plan and plan.is_ready:
            phase.plan = plan
        elif phase.passed and queued.is_gang:
            queued.gang_failed(self.now)
        elif plan and not phase.fallback:
            queued.await_victims(plan, self.now, self.now)
        else:
            queued.give_up(self.now)

    def search(self, nodes: Sequence[str]) -> Steps[Plan | Shortfall]:
        """Free room comes first. Victims are sought on the nodes that the scheduler has offered, and then elsewhere."""
        queued, planner, workload = self.queued, self.planner, self.workload
        victims, limits = preemption.victims_of(planner, workload), self._limits()
        outranks = min(planner.state.priorities, default=math.inf) < workload.priority
        if not (self.may_evict and outranks):
            may_displace = self.now >= queued.evict_after and not queued.has_room_coming
            return (yield from preemption.plan(planner, workload, nodes, None, limits, may_displace))
        if queued.feasible.nodes and not (queued.looks_everywhere or queued.feasible.complete):
            offered = limits._replace(may_evict_on=lambda n: n in queued.feasible.nodes and limits.may_evict_on(n))
            if isinstance(found := (yield from preemption.plan(planner, workload, nodes, victims, offered)), Plan):
                return found
        return (yield from preemption.plan(planner, workload, nodes, victims, limits))

    def search_for_gang(self, nodes: Sequence[str], changed: Nodes) -> Steps[Plan | Shortfall]:
        """Changed nodes are worth a whole search only if one could take a member of a kind that lacked room."""
        last, planner = self.queued.shortfall, self.planner
        if last and last.members and changed is not None and not self.queued.has_room_coming:
            victims = preemption.victims_of(planner, self.workload) if self.may_evict else None
            for member in last.members:
                alone = Workload(self.workload.key, [member])
                if isinstance((yield from preemption.plan(planner, alone, sorted(changed), victims)), Plan):
                    break
            else:
                return last
        return (yield from self.search(nodes))

    def note_shortfall(self, shortfall: Shortfall) -> None:
        """A change on another node may satisfy one of the scheduler's filters, so what those ruled out is retried."""
        queued, gang = self.queued, self.workload.gang
        queued.setbacks.errors = 0
        if shortfall.excluded:
            queued.search_at = min(queued.search_at, self.now + RECHECK_SECONDS)
        if self.now < queued.evict_after:
            queued.search_at = min(queued.search_at, queued.evict_after)
        if gang and queued.is_gang and not queued.has_room_coming:
            queued.shortfall = shortfall
            queued.cause.set(shortfall.describe(self.workload), self.now)

    def does_better_than(self, theirs: Plan, nodes: Collection[str]) -> Steps[bool]:
        """True if a node outside the scheduler's sample is free, or we know of victims that matter less than its own.

        `nodes` are those that it has proposed. Once its evictions keep coming to nothing, any plan of ours is better.
        """
        queued, planner, workload = self.queued, self.planner, self.workload
        limits, feasible = self._limits()._replace(may_use=lambda n: not queued.setbacks.bars(n)), queued.feasible
        if feasible.nodes and not feasible.complete and queued.setbacks.failed_nominations < setbacks.FREE_NOMINATIONS:
            free = yield from preemption.plan(planner, workload, list(planner.state.nodes()), None, limits, False)
            if isinstance(free, Plan):
                return True
        victims = preemption.victims_of(planner, workload)
        is_idle = queued.setbacks.delegations >= _MAX_DELEGATIONS
        is_lowest = theirs.cost.top_priority <= victims.weight(min(planner.state.priorities, default=0))
        if not theirs.victims or (is_lowest and not (theirs.cost.lost or is_idle or planner.state.terminating)):
            return False
        ours = yield from preemption.plan(planner, workload, sorted(feasible.nodes.union(nodes)), victims, limits)
        is_needless = isinstance(ours, Plan) and ours.is_ready and not ours.nodes <= feasible.nodes
        return isinstance(ours, Plan) and not is_needless and (is_idle or ours.cost[:2] < theirs.cost[:2])

    def nodes_to_search(self, changed: Nodes) -> Collection[str] | None:
        """None stands for every node. A gang's members may go anywhere, whichever node has changed."""
        queued = self.queued
        if queued.is_gang:
            return None
        only_offered = (queued.feasible.complete and not queued.looks_everywhere) or queued.setbacks.has_tried_enough
        return queued.feasible.nodes if changed is None and only_offered else changed

    def seconds_until_overdue(self) -> float:
        """How long until the workload has waited long enough for `rescue`, by one policy or the other."""
        return patience(self.planner.policy) - self._waited()

    def rescue(self) -> Steps[Plan | None]:
        """For a workload that no preemption serves: moves if the policy allows them, or else whole nodes to wait on."""
        policy, nodes, waited = self.planner.policy, sorted(self.planner.state.nodes()), self._waited()
        moves = policy.consolidation.enabled and waited >= policy.consolidation.after
        if moves and self.may_evict and self.workload.preempts:
            limits = self._limits()._replace(may_use=lambda node_info: not self.queued.setbacks.bars(node_info))
            if plan := (yield from consolidation.plan(self.planner, self.workload, nodes, limits)):
                return plan
        if waited >= policy.hold_after and isinstance(self.queued.phase, Unschedulable):
            return (yield from starvation.plan(self.planner, self.workload, nodes))
        return None

    def _waited(self) -> float:
        return self.planner.now - max(seconds(member.pod.created) for member in self.workload.members)

    def _limits(self) -> Limits:
        queued, setbacks, feasible = self.queued, self.queued.setbacks, self.queued.feasible
        is_paused = self.now < setbacks.explore_after and not queued.is_gang
        only_offered = is_paused or (feasible.complete and not queued.looks_everywhere)

        def may_use(node_info: NodeInfo) -> bool:
            return not setbacks.bars(node_info) and (node_info.node.name in feasible.nodes or not only_offered)

        held = {node for plan in queued.plans for node in plan.nodes}
        held.update(pod.record.node for pod in queued.pods.values() if pod.record)
        return Limits(queued.trusted, held, may_use, lambda node: setbacks.unevictable.get(node, -math.inf) <= self.now)

    def _another_plan(self, phase: AwaitingVictims | Nominated) -> Steps[Plan | None]:
        """For a gang that has evicted, and then lost a node. After one such loss it evicts nobody more."""
        queued, planner, lost = self.queued, self.planner, phase.plan
        has_evicted = any(map(planner.state.has_left, lost.victims))
        if not (queued.is_gang and has_evicted) or lost.replacements or getattr(phase, "passed", None):
            return None
        victims = preemption.victims_of(planner, self.workload)
        if queued.setbacks.losses + 1 >= setbacks.MAX_LOSSES:
            victims = victims._replace(below=-math.inf)
        found = yield from preemption.plan(
            planner, self.workload, sorted(planner.state.nodes()), victims, self._limits()
        )
        return found if isinstance(found, Plan) else None

    def _go_on_waiting(self, phase: AwaitingVictims, plan: Plan | None) -> None:
        queued, state, now = self.queued, self.planner.state, self.now
        if not plan or (phase.emptied_at is not None and now >= phase.emptied_at + STUCK_SECONDS and not plan.is_ready):
            if plan:
                queued.setbacks.unevictable |= dict.fromkeys(plan.nodes, now + STUCK_SECONDS)
            queued.give_up(now)
            return
        running = {uid for uid in plan.victims if not state.has_left(uid)}
        # A gang that has begun to go has to go whole, even if its room is no longer needed.
        is_parted = len(running) < len(plan.victims) and any(state.gang_of(state.pod_infos[uid].pod) for uid in running)
        is_unmarked = phase.marks_victims and any(uid in state.terminating for uid in plan.victims)
        if (running or is_unmarked) and now >= phase.evict_at and (is_parted or not plan.is_ready):
            queued.phase = Evicting(plan)
        elif plan.is_ready and not is_parted:
            spared = [
                p._replace(victims=tuple(uid for uid in p.victims if uid not in running)) for p in plan.placements
            ]
            queued.phase = Nominated(replace(plan, placements=spared), now + NOMINATED_SECONDS)
        else:
            awaited = [state.pod_infos[uid].pod for p in plan.placements for uid in p.awaited if uid in state.pod_infos]
            stuck_in = [pod.grace_ends + STUCK_SECONDS - self.planner.now for pod in awaited if pod.terminating]
            phase.plan, phase.until = plan, now + max(min([RECHECK_SECONDS, *stuck_in]), 0)
            phase.until = min(phase.until, phase.evict_at) if running else phase.until
            phase.emptied_at = None if awaited else now if phase.emptied_at is None else phase.emptied_at

    def _stuck(self, plan: Plan) -> list[str]:
        terminating = self.planner.state.terminating
        awaited = sorted({uid for placement in plan.placements for uid in placement.awaited if uid in terminating})
        return [uid for uid in awaited if self.planner.is_stuck(terminating[uid].pod)]

    def _review_held_nodes(self, phase: HoldingNodes) -> Steps[None]:
        """A hold that has made no progress moves to other nodes, if there are any."""
        queued, nodes, patience = self.queued, self.planner.state.nodes(), self.planner.policy.hold_after
        placements = phase.plan.placements
        if patience == math.inf or not all(
            p.node in nodes and p.pod_info.pod.constraints.admit(nodes[p.node].node) for p in placements
        ):
            queued.give_up(self.now)
            return
        left = sum(len(nodes[node].pods) for node in phase.plan.nodes)
        if phase.pods_left is not None and left >= phase.pods_left:
            if self.now < phase.until:
                return
            moved = yield from starvation.plan(self.planner, self.workload, sorted(nodes), avoided=phase.plan.nodes)
            if moved and queued.phase is phase:
                queued.adopt(moved, self.now)
        phase.pods_left, phase.until = left, self.now + max(patience, _LEAST_HOLD_SECONDS)
