"""Evicts for a pod when only we know that the nodes are full, as the scheduler then finds no victims."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import structlog

from extender.cache.desk import Desk
from extender.cache.waiting import Waiter
from extender.controllers.nominating import Nominator
from extender.kube import api as calls
from extender.kube import listing
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.pacing import Pacer
from extender.telemetry import events
from extender.telemetry.events import Events
from extender.telemetry.metrics import Metrics
from policy.model import fields, kinds, limits
from policy.model.claims import Claim
from policy.model.limits import Budget
from policy.model.pending import PLAN_CONDITION, PlanRecord
from policy.model.pods import Pod
from policy.placement.victims import Plan

SCHEDULER_FIRST_SECONDS = 0.2
"""After a rejection the scheduler runs its own preemption. We let it."""
OFFER_SECONDS = 5
"""An older offer is confirmed by a nomination before anyone is evicted on the strength of it."""
REFUSED_SECONDS = 30
_MAX_NODES_TRIED = 5

log = structlog.get_logger()


@dataclass
class Preemptor:
    api: Api
    desk: Desk
    readiness: Readiness
    nominator: Nominator
    events: Events
    metrics: Metrics

    async def attempt(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim], nodes: Sequence[str]) -> None:
        """`nodes` are those worth a look, offered or not."""
        cluster, priority = self.desk.cluster, pod.attributes.priority
        if (
            not (cluster.policy.preempts and pod.attributes.preempts)
            or min(cluster.ledger.priorities, default=priority) >= priority
        ):
            return
        earliest = max(waiter.scheduler_preempts_until, waiter.heard + SCHEDULER_FIRST_SECONDS)
        if self.desk.clock() < earliest:
            waiter.remind(earliest)
            return
        recent = self.desk.clock() - waiter.heard < OFFER_SECONDS
        offered = set(waiter.offered)
        plans = await self._plans(waiter, pod, claims, [node for node in nodes if node in offered])
        if plans and recent:
            for plan in plans[:_MAX_NODES_TRIED]:
                if await self._carry_out(waiter, pod, claims, plan):
                    return
            waiter.remind(self.desk.clock())
            return
        plans = plans or await self._plans(waiter, pod, claims, [node for node in nodes if node not in offered])
        node_infos = cluster.ledger.node_infos
        if node := next((p.node for p in plans if p.node in node_infos and not waiter.bars(node_infos[p.node])), None):
            await self.nominator.nominate(waiter, pod, node, hold=False)

    async def _plans(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim], nodes: list[str]) -> list[Plan]:
        """The best first. They are only candidates, as the cluster moves on while we look."""
        pacer, planner, plans = Pacer(), self.desk.planner(pod, claims), []
        for node in nodes:
            await pacer.yield_if_due()
            node_info = self.desk.cluster.ledger.node_infos.get(node)
            if not node_info or (pod.pending and not pod.pending.constraints.admit(node_info.node)):
                continue
            if waiter.unevictable.get(node, 0) > self.desk.clock():
                waiter.remind(waiter.unevictable[node])
            elif (plan := planner.plan(self.desk.with_nominated_pods(pod, [node_info])[0], self.desk.deadline())) and (
                plan.victims or plan.leaving
            ):
                plans.append(plan)
        return sorted(plans, key=Plan.rank)

    async def _carry_out(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim], plan: Plan) -> bool:
        """False if another plan should be tried."""
        desk = self.desk
        try:
            budgets = await self._budgets(plan)
            for victim in plan.victims:
                await kube_pods.evict(self.api, victim, dry_run=True)
        except ApiError as error:
            self._pass_over(waiter, pod, plan, error)
            return False

        # From here until the plan is on the waiter nothing awaits, so the preempt verb cannot cut in.
        node_info = desk.cluster.ledger.node_infos.get(plan.node)
        wanted = waiter.rejected and pod.uid in desk.cluster.unbound and pod.uid not in desk.busy
        planner = replace(desk.planner(pod, claims), budgets=budgets)
        again = planner.plan(desk.with_nominated_pods(pod, [node_info])[0], desk.deadline()) if node_info else None
        if (
            not (again and wanted)
            or self.readiness.problem()
            or desk.clock() < waiter.scheduler_preempts_until
            or {victim.uid for victim in again.victims} != {victim.uid for victim in plan.victims}
        ):
            waiter.remind(desk.clock() + SCHEDULER_FIRST_SECONDS)
            return True
        waiter.plan = record = PlanRecord(plan.node, tuple(going.uid for going in again.victims + again.leaving))
        desk.evicting.update((victim.uid, True) for victim in plan.victims)
        desk.hold(pod, [plan.node])

        if plan.victims:
            await self._evict(waiter, pod, plan, record)
        return True

    async def _budgets(self, plan: Plan) -> list[Budget]:
        """Read afresh: a dry run spends nothing, so it cannot tell that a budget covers only some victims."""
        budgets = self.desk.cluster.budgets.items
        current = {victim.namespace for victim in plan.victims}
        fresh = [budget for budget in budgets.values() if budget.namespace not in current]
        for namespace in current:
            async for page in listing.pages(self.api, calls.path(kinds.BUDGET, namespace)):
                fresh += map(limits.parse_budget, fields.sections(page, "items"))
        return fresh

    async def _evict(self, waiter: Waiter, pod: Pod, plan: Plan, record: PlanRecord) -> None:
        remaining = list(plan.victims)
        message = f"Preempted by pod {pod} ({pod.uid}) on node {plan.node}"
        try:
            await kube_pods.set_condition(self.api, pod, PLAN_CONDITION, "EvictingVictims", str(record))
            while remaining:
                victim = remaining[0]
                await kube_pods.evict(self.api, victim, dry_run=False)
                del remaining[0]
                self.metrics.evictions.inc()
                self.events.emit(events.about_pod(victim), "Preempted", message, warning=False)
                log.info("evicted", victim=str(victim), preemptor=str(pod), node=plan.node)
                # By this reason and the nomination, the scheduler knows not to look for other victims.
                with suppress(ApiError):
                    await kube_pods.set_condition(
                        self.api, victim, "DisruptionTarget", "PreemptionByScheduler", message
                    )
        except ApiError as error:
            for spared in remaining if error.definite else remaining[1:]:
                self.desk.evicting.pop(spared.uid, None)
            self._pass_over(waiter, pod, plan, error)
            return
        with suppress(ApiError):
            await kube_pods.set_condition(
                self.api, pod, PLAN_CONDITION, "EvictingVictims", str(record), nominatedNodeName=plan.node
            )

    def _pass_over(self, waiter: Waiter, pod: Pod, plan: Plan, error: ApiError) -> None:
        """A victim that has gone, or a passing fault, calls only for a new plan."""
        pause = REFUSED_SECONDS if error.status in (400, 403, 422, 500) else 1
        now = self.desk.clock()
        waiter.unevictable = {n: until for n, until in waiter.unevictable.items() if until > now}
        waiter.unevictable[plan.node] = now + pause
        waiter.remind(now + pause)
        log.warning("could not evict", preemptor=str(pod), node=plan.node, cause=str(error))
