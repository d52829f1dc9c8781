"""Gives waiting workloads their turns: it has them planned, writes their nominations, and starts their evictions."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import structlog

from extender import faults, pacing
from extender.controllers.executor import Cause, Executor
from extender.controllers.loop import ControllerLoop
from extender.kube import claims as kube_claims
from extender.kube import plans as kube_plans
from extender.kube import pods as kube_pods
from extender.kube.batches import call_each
from extender.kube.errors import ApiError
from extender.queue.claim_guard import ClaimGuard
from extender.queue.pending import Due, PendingWorkloads
from extender.queue.searches import Searches
from policy.devices.pools import OutOfTime
from policy.model.pods import Pod
from policy.planning.review import review
from policy.planning.workload import Member, Workload
from policy.queue import writes
from policy.queue.phases import Evicting, Unschedulable
from policy.queue.queued import QueuedWorkload
from policy.queue.writes import Write

_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 1
"""How soon to look again at a pod that bind has in hand."""
_PLANS_AT_ONCE = 32

log = structlog.get_logger()


@dataclass
class PendingController:
    """Takes one turn at a time. Only evictions go on in the background, as a large plan has thousands."""

    pending: PendingWorkloads
    guard: ClaimGuard
    executor: Executor
    evictions: dict[Hashable, asyncio.Task[None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._api, self._searches = self.executor.api, Searches(self.pending, self.executor.metrics.planning)
        self._slots = asyncio.Semaphore(_PLANS_AT_ONCE)

    def loop(self) -> ControllerLoop[Due]:
        readiness = self.executor.readiness
        return ControllerLoop("could not wake a pod", self.pending, readiness, self.reconcile, _GATHER_SECONDS)

    async def reconcile(self, due: Due) -> None:
        pending, key = self.pending, due.key
        if key in pending.leftovers:
            return await self._remove_record(str(key))
        if not (queued := pending.queued.get(key)) or key in self.evictions:
            return None
        self._searches.hear_of_changes(due)
        if not queued.is_gang and (key in self.guard.busy or key in pending.cluster.ledger.pod_infos):
            return pending.add_after(due, _RETRY_SECONDS)
        if pending.clock() < queued.paused_until:
            return pending.store(key)
        if not (queued.is_gang or key in pending.cluster.unbound or pending.clock() < queued.search_at):
            return pending.drop_pod(str(key))  # The watch has never shown it.
        try:
            await self._take_turn(due, queued)
        except OutOfTime:
            queued.overran(pending.clock())
        except ApiError as error:
            queued.failed(error.status, pending.clock())
            if not error.outdated:
                log.warning("could not wake a pod", workload=str(key), cause=str(error))
        finally:
            pending.store(key)
        return None

    async def _take_turn(self, due: Due, queued: QueuedWorkload) -> None:
        queued.tick(self.pending.clock())
        await self._searches.review(due.key, queued)
        if due.searches:
            if queued.is_gang:  # A gang that waits holds nothing, and is planned for claims that can go anywhere.
                await self._free_stranded_claims(due.key, queued)
            if not await self._searches.search(due.key, queued) and not queued.is_gang:
                await self._free_stranded_claims(due.key, queued)
        self.pending.store(due.key)
        if isinstance(queued.phase, Evicting) and isinstance(workload := self.pending.workload(due.key), Workload):
            queued.phase.is_under_way = True
            self.evictions[due.key] = asyncio.create_task(self._evict(workload, queued, queued.phase))
        elif isinstance(queued.phase, Evicting):
            queued.give_up(self.pending.clock())
        else:
            await self._write_all(queued)

    async def _write_all(self, queued: QueuedWorkload) -> None:
        """A write can make a second one due, as when a nomination is cleared and set again."""
        for _ in range(2):
            await call_each(partial(self._write, queued, outdated := list[ApiError]()), writes.due(queued))
            if outdated:
                raise outdated[0]

    async def _write(self, queued: QueuedWorkload, outdated: list[ApiError], write: Write) -> None:
        if not (pod := self.pending.cluster.pods.items.get(write.uid)) or write.uid in self.guard.busy:
            return
        try:
            version = await kube_plans.write(self._api, pod, write)
        except ApiError as error:
            if not error.outdated:
                raise
            outdated.append(error)  # The other members' writes go on.
        else:
            self.executor.metrics.wakeups.inc(writes.succeeded(queued, write, version, self.pending.clock()))

    async def _evict(self, workload: Workload, queued: QueuedWorkload, phase: Evicting) -> None:
        pending, eviction, status = self.pending, _PlanEviction(self, workload, queued, phase), 500
        try:
            with faults.logged("could not evict", workload=str(workload)):
                try:
                    async with self._slots:
                        await self._write_all(queued)
                        present = filter(None, map(pending.cluster.ledger.pod_infos.get, phase.plan.victims))
                        await self.executor.carry_out([pod_info.pod for pod_info in present], eviction)
                    status = 200
                except OutOfTime:
                    status = 409  # As with an outdated cache: nothing was done, and we soon try again.
                except ApiError as error:
                    status = error.status
                    if not error.outdated:
                        log.warning("could not evict", workload=str(workload), cause=str(error))
        finally:
            del self.evictions[workload.key]
        if queued.phase is phase and status == 200:
            queued.evicted(phase.plan, pending.clock())
        elif queued.phase is phase:
            queued.eviction_failed(phase.plan, status, eviction.has_begun, pending.clock())
        pending.store(workload.key)
        pending.timers.add(workload.key)

    async def _free_stranded_claims(self, key: Hashable, queued: QueuedWorkload) -> None:
        """The scheduler frees what a failed attempt has allocated only if its own filters reject a node for that."""
        cluster = self.pending.cluster

        async def free(member: Member) -> None:
            if isinstance(queued.phase, Unschedulable) and member.pod.uid not in self.guard.busy:
                with self.guard.occupied(member.pod.uid):
                    for claim in member.claims:
                        await self.guard.free(member.pod, claim, partial(kube_claims.free, self._api))

        stranded = []
        for pod in filter(
            None, map(cluster.pods.items.get, queued.pods if isinstance(queued.phase, Unschedulable) else ())
        ):
            claims = filter(None, map(cluster.claims.items.get, pod.claim_keys()))
            own = [c for c in claims if c.results and c.protected and all(map(pod.is_consumer, c.consumers))]
            if own := [claim for claim in own if not cluster.placed_users(claim.key, pod)]:
                stranded.append(Member(pod, own))
        await call_each(free, stranded)

    async def _remove_record(self, uid: str) -> None:
        if pod := self.pending.cluster.pods.items.get(uid):
            try:
                await kube_pods.remove_condition(self._api, pod, self.pending.leftovers[uid].condition)
            except ApiError as error:
                if not error.definite or error.status == 429:
                    raise
        self.pending.leftovers.pop(uid, None)


@dataclass
class _PlanEviction:
    """A workload's plan, as the executor sees it."""

    controller: PendingController
    workload: Workload
    queued: QueuedWorkload
    phase: Evicting
    has_begun: bool = False

    def __post_init__(self) -> None:
        self._nodes = {uid: placement.node for placement in self.phase.plan.placements for uid in placement.victims}

    async def is_still_wanted(self) -> bool:
        pending, plan = self.controller.pending, self.phase.plan
        deadline = pending.evaluators.deadline(pacing.STEP_SECONDS)
        steps = review(pending.evaluators.planner(deadline), self.workload, plan, None, self.queued.trusted)
        judged = await pacing.take_steps(steps, deadline)
        if not (judged and self.queued.phase is self.phase and pending.queued.get(self.workload.key) is self.queued):
            return False
        self.phase.plan = judged
        pending.store(self.workload.key)
        is_whole = all(uid in pending.cluster.unbound for uid in plan.by_uid)
        return any(map(pending.cluster.state.has_left, plan.victims)) or (is_whole and not judged.is_ready)

    async def record(self) -> None:
        """That is done before the budgets are read. After any write, the API server's next look at them takes 0.1 s."""

    def cause(self, victim: Pod) -> Cause:
        workload, node = self.workload, self._nodes[victim.uid]
        if self.phase.plan.replacements:
            return Cause("Consolidated", f"Moved so that {workload} can start on node {node}", is_preemption=True)
        who = str(workload) if self.queued.is_gang else f"{workload} ({workload.pod.uid})"
        return Cause("Preempted", f"Preempted by {who} on node {node}", is_preemption=True)

    def evicted(self, victim: Pod, surely: bool) -> None:
        self.has_begun = True
        self.controller.executor.metrics.moves.inc(surely and bool(self.phase.plan.replacements))
