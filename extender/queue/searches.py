"""Runs a workload's planning in short steps, and shares what each search shows with the workloads that are like it."""

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

from prometheus_client import Histogram

from extender import pacing
from extender.queue.pending import Due, PendingWorkloads
from extender.queue.signatures import SignatureGroup
from policy.devices.pools import OutOfTime
from policy.planning.plan import Plan, Shortfall
from policy.planning.steps import Steps
from policy.planning.workload import Workload
from policy.queue.queued import NO_NODES, RECHECK_SECONDS, Nodes, QueuedWorkload, union
from policy.queue.turns import Turn

T = TypeVar("T")

_GANG_REST = 4
"""After searching for gangs in vain, we let so many times as long pass before a changed node starts another search."""
_MAX_GANG_REST_SECONDS = 10


class Searches:
    """Each method takes the workload as the cache has it at that moment."""

    def __init__(self, pending: PendingWorkloads, duration: Histogram) -> None:
        self._duration = duration
        self._pending, self._cluster, self._clock = pending, pending.cluster, pending.clock
        self._gangs_rest_until, self._spent_on_gangs = -math.inf, 0.0
        pending.round_begun.add(self._begin_round)

    def hear_of_changes(self, due: Due) -> None:
        if due.searches and (group := self._pending.groups.of(due.key)) and group.fresh != NO_NODES:
            self._pending.queued[due.key].nodes_changed(group.fresh)

    async def review(self, key: Hashable, queued: QueuedWorkload) -> None:
        if not queued.wants_review:
            return
        if isinstance(workload := self._pending.workload(key), Workload):
            await self._run(queued, workload, Turn.review)
        elif self._pending.cluster.unbound.isdisjoint(queued.plan.by_uid if queued.plan else ()):
            queued.unreviewed = NO_NODES
        else:
            queued.give_up(self._clock())
        self._pending.store(key)

    async def search(self, key: Hashable, queued: QueuedWorkload) -> bool:
        """False if a search has run and found nothing."""
        if queued.is_gang and queued.changed:
            queued.search_after = max(queued.search_after, self._gangs_rest_until)
        if not queued.wants_search or self._clock() < queued.search_after:
            return True
        changed, queued.changed, phase, began = queued.changed, NO_NODES, queued.phase, self._clock()
        if not isinstance(workload := self._pending.workload(key), Workload):
            queued.cause.set(workload, began)
            return True
        if not (group := self._pending.groups.of(key)):
            self._pending.regroup(key)
            group = self._pending.groups.of(key)
        try:
            with self._duration.time():
                plan = await self._run(queued, workload, lambda turn: self._find(turn, changed, group))
        except OutOfTime:
            queued.changed = union(queued.changed, changed)
            raise
        if queued.phase is not phase or self._pending.queued.get(key) is not queued:
            return True
        if not plan:
            self._spent_on_gangs += (self._clock() - began) * queued.is_gang
            return False
        self._adopt(queued, workload, plan, changed)
        return True

    def _adopt(self, queued: QueuedWorkload, workload: Workload, plan: Plan, changed: Nodes) -> None:
        """Room that has appeared during this round goes first to the workloads ahead, in the next."""
        is_new = plan.is_ready and not queued.is_gang and any(node in self._cluster.dirty_nodes for node in plan.nodes)
        if is_new and not queued.is_postponed:
            queued.changed, queued.is_postponed = union(queued.changed, changed), True
        elif queued.has_room_coming and queued.plan and plan.nodes == queued.plan.nodes:
            queued.unreviewed = None
        else:
            queued.is_postponed = False
            queued.adopt(plan, self._clock())
            self._pending.replacements.hold(plan, workload.priority)

    def _find(self, turn: Turn, changed: Nodes, group: SignatureGroup | None) -> Steps[Plan | None]:
        queued, every = turn.queued, self._cluster.ledger.node_infos
        wanted = turn.nodes_to_search(changed)
        nodes = every if wanted is None else wanted
        if queued.is_gang:
            found = yield from turn.search_for_gang(sorted(nodes), changed)
            if group and isinstance(found, Shortfall) and not found.excluded and turn.may_evict:
                group.fresh = NO_NODES
        else:
            found = yield from turn.search(group.worth_trying(nodes) if group else sorted(nodes))
            if group and isinstance(found, Shortfall) and (turn.may_evict or queued.has_room_coming):
                group.rule_out(wanted, found.excluded)
        if isinstance(found, Plan):
            return found
        turn.note_shortfall(found)
        if queued.has_room_coming or (wait := turn.seconds_until_overdue()) == math.inf:
            return None
        queued.search_at = min(queued.search_at, turn.now + (wait if wait > 0 else RECHECK_SECONDS))
        if wait > 0 or (group and turn.now < group.rescued_at + RECHECK_SECONDS):
            return None
        if not (plan := (yield from turn.rescue())) and group:
            group.rescued_at = turn.now
        return plan

    async def _run(self, queued: QueuedWorkload, workload: Workload, steps: Callable[[Turn], Steps[T]]) -> T:
        deadline = self._pending.evaluators.deadline(pacing.STEP_SECONDS)
        turn = Turn(queued, workload, self._pending.evaluators.planner(deadline), self._clock())
        return await pacing.take_steps(steps(turn), deadline)

    def _begin_round(self) -> None:
        if self._spent_on_gangs:
            rest = min(self._spent_on_gangs * _GANG_REST, _MAX_GANG_REST_SECONDS)
            self._gangs_rest_until, self._spent_on_gangs = self._clock() + rest, 0
