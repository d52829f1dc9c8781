"""Looks through the ledger for a node that fits a waiting pod, or for victims. It changes nothing."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from extender.pacing import Pacer
from extender.queue.evaluators import ClaimMissing, Evaluators
from policy.devices.pools import Expired, OutOfTime
from policy.model.claims import Claim
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.placement import scoring
from policy.placement.node_info import NodeInfo
from policy.placement.victims import Plan, Planner
from policy.queue import events
from policy.queue.actions import FindNode, FindVictims
from policy.queue.events import Event
from policy.queue.state import Phase, QueuedPod

T = TypeVar("T")

_NODES_PER_STEP = 500
_STEP_SECONDS = 0.025
_MAX_OVERRUNS = 10
"""A search whose steps keep overrunning gives way to the other pods."""


class NodeSearch:
    """One search for one pod. The `async` methods yield to the verbs between short steps, and return an event."""

    def __init__(self, evaluators: Evaluators, pod: Pod, queued: QueuedPod) -> None:
        self._evaluators, self._pod, self._queued = evaluators, pod, queued
        self._cluster = evaluators.cluster
        self._pacer, self._overruns = Pacer(), 0

    @cached_property
    def _claims(self) -> list[Claim] | None:
        """None while one is missing. Its arrival starts another search."""
        with suppress(ClaimMissing):
            return self._evaluators.claims_of(self._pod)
        return None

    async def find_node(self, action: FindNode) -> Event:
        """The verdict on the node that it names holds until the next `await`."""
        nodes, dirty = [*action.preferred, *self._others(action)], False
        try:
            for start in range(0, len(nodes), _NODES_PER_STEP):
                for node in await self._step(partial(self.passing, nodes[start : start + _NODES_PER_STEP])):
                    if not await self._step(partial(self.fits, node)):
                        continue
                    # Room that has appeared during this round goes first to the pods ahead, in the next.
                    if node not in self._cluster.dirty_nodes or self._queued.deferred or node == self._queued.held_node:
                        return events.NodeFound(*self._snapshot(node))
                    dirty = True
            if dirty:
                return events.SearchPostponed()
            return events.NothingFound(bool(await self._step(self.stranded_claims)))
        except OutOfTime:
            return events.SearchPostponed(overran=True)

    async def find_victims(self, action: FindVictims) -> Event:
        """The plan is only a candidate, as the cluster moves on while we look."""
        if self._queued.phase is not Phase.AWAITING_VICTIMS and not self.may_preempt():
            return events.NothingFound()
        try:
            best = await self._best_plan(action.preferred)
            if not best or best.splits_group:
                other = await self._best_plan(self._others(action))
                best = other if other and not (best and other.splits_group) else best
        except OutOfTime:
            return events.SearchPostponed(overran=True)
        if not best:
            return events.NothingFound()
        if not (best.victims or best.leaving) or best.node not in self._cluster.ledger.node_infos:
            return events.SearchPostponed()  # The node has changed since the first step.
        return events.VictimsFound(*self._snapshot(best.node), tuple(victim.uid for victim in best.victims))

    async def from_first_useful(self, nodes: Sequence[str]) -> Sequence[str]:
        """Leaves out the nodes before the first where the pod fits or could preempt. In doubt, it leaves out none."""
        try:
            for start in range(0, len(nodes), _NODES_PER_STEP):
                some = nodes[start : start + _NODES_PER_STEP]
                passed, preempts = set(await self._step(partial(self.passing, some))), self.may_preempt()
                for index, node in enumerate(some, start):
                    fits = node in passed and await self._step(partial(self.fits, node))
                    if fits or (preempts and await self._best_plan([node])):
                        return nodes[index:]
        except OutOfTime:
            return nodes
        return ()

    def may_preempt(self) -> bool:
        priority = self._pod.attributes.priority
        lowest = min(self._cluster.ledger.priorities, default=priority)
        return self._cluster.policy.preempts and self._pod.attributes.preempts and lowest < priority

    def passing(self, nodes: Sequence[str], expired: Expired) -> list[str]:
        """Those that filter would pass: the one where the pod holds room, and then by score."""
        if self._claims is None:
            return []
        node_infos = self._node_infos(nodes)
        verdicts = self._evaluators.for_pod(self._pod, self._claims).verdicts(node_infos, expired)
        if all(verdict.reason for verdict in set(verdicts)):
            return []
        points = scoring.scores(node_infos, verdicts, self._cluster.policy.scoring)
        passed = {n.node.name: p for p, n, v in zip(points, node_infos, verdicts, strict=True) if not v.reason}
        return sorted(passed, key=lambda node: (node != self._queued.held_node, -passed[node], node))

    def fits(self, node: str, expired: Expired) -> bool:
        """By the exact verdict, as this time the scheduler has not found free devices for us."""
        if self._claims is None or not self._may_use(node) or self._is_barred(node):
            return False
        node_info = self._node_infos([node])[0].after_removing([])
        return not self._evaluators.for_pod(self._pod, self._claims, exact=True).verdict(node_info, expired).reason

    def plan(self, node: str, expired: Expired, budgets: Collection[Budget] | None = None) -> Plan | None:
        """The pod's own remaining victims are chosen afresh. `budgets` replaces the cached ones."""
        if not (self._planner and self._may_use(node)):
            return None
        (node_info,) = self._node_infos([node])
        if node == self._queued.held_node and not all(pod_info.priced for pod_info in node_info.holders.values()):
            raise OutOfTime  # Another pod's hold takes the whole node for now, which is no reason to give it up.
        planner = self._planner if budgets is None else replace(self._planner, budgets=budgets)
        plan = planner.plan(node_info, expired)
        paused = self._queued.unevictable.get(node, float("-inf")) > self._evaluators.clock()
        return None if plan and plan.victims and paused else plan

    def stranded_claims(self, expired: Expired) -> list[Claim]:
        """Claims that a failed attempt left allocated, if an offered node would fit once they were freed.

        The scheduler frees them itself only when its own filters reject a node because of them.
        """
        claims, pod = self._claims or [], self._pod
        stranded = [c for c in claims if c.results and c.protected and all(map(pod.is_consumer, c.consumers))]
        stranded = [c for c in stranded if not (pod.attributes.group and self._cluster.placed_users(c.key, pod))]
        if not stranded or self._queued.phase is not Phase.UNSCHEDULABLE:
            return []
        anew = [replace(claim, results=None, reach=None) if claim in stranded else claim for claim in claims]
        keys = {claim.key for claim in stranded}
        node_infos = [node_info.without_claims(keys) for node_info in self._node_infos(self._queued.offer.nodes)]
        evaluator = self._evaluators.for_pod(pod, anew, exact=True)
        return stranded if any(not evaluator.verdict(node_info, expired).reason for node_info in node_infos) else []

    @cached_property
    def _planner(self) -> Planner | None:
        if self._claims is None:
            return None
        planner = self._evaluators.planner(self._pod, self._claims)
        evicting = set(planner.evicting).difference(self._queued.preemption.remaining)
        paused = self._evaluators.clock() < self._queued.no_victims_until
        return replace(planner, evicting=evicting, may_evict=planner.may_evict and not paused)

    async def _best_plan(self, nodes: Sequence[str]) -> Plan | None:
        """A barred node counts only if it needs no nomination to confirm it. On a tie, the pod's last node wins."""
        queued, plans = self._queued, []
        for node in nodes:
            await self._pacer.yield_if_due()
            node_info = self._cluster.ledger.node_infos.get(node)
            own = node == queued.held_node
            if not (node_info and self._planner and (own or self._planner.could_free(node_info))):
                continue
            barred = not own and queued.bars(node_info)
            if barred and not queued.is_confirmed(node, self._evaluators.clock()):
                continue
            if (plan := await self._step(partial(self.plan, node))) and (plan.victims or plan.leaving or not barred):
                plans.append(plan)
        return min(
            plans,
            key=lambda plan: (plan.splits_group, plan.rank(), plan.foreign, plan.node != queued.node),
            default=None,
        )

    async def _step(self, compute: Callable[[Expired], T]) -> T:
        """Selector results are cached, so a step that ran out of time gets further when it is repeated."""
        while self._overruns < _MAX_OVERRUNS:
            await self._pacer.yield_if_due()
            with suppress(OutOfTime):
                return compute(self._evaluators.deadline(_STEP_SECONDS))
            self._overruns += 1
        raise OutOfTime

    def _others(self, action: FindNode | FindVictims) -> list[str]:
        others = self._cluster.ledger.node_infos if action.others is None else action.others
        preferred = set(action.preferred)
        return [node for node in others if node not in preferred]

    def _node_infos(self, nodes: Sequence[str]) -> list[NodeInfo]:
        listed = self._cluster.ledger.node_infos
        return self._evaluators.with_nominated_pods(self._pod, [listed[node] for node in nodes if node in listed])

    def _may_use(self, node: str) -> bool:
        node_info = self._cluster.ledger.node_infos.get(node)
        return bool(node_info and (not self._pod.pending or self._pod.pending.constraints.admit(node_info.node)))

    def _is_barred(self, node: str) -> bool:
        return node != self._queued.held_node and self._queued.bars(self._cluster.ledger.node_infos[node])

    def _snapshot(self, node: str) -> tuple[str, dict[str, int], int]:
        node_info = self._cluster.ledger.node_infos[node]
        return node, node_info.free, node_info.generation
