"""Looks through the ledger for a node that fits a waiting pod, or for victims. It changes nothing."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from extender.pacing import Pacer
from extender.queue.evaluators import ClaimMissing, Evaluators
from policy.devices.pools import Expired, OutOfTime
from policy.model import pods
from policy.model.claims import Claim
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.placement import plans, scoring
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.other_filters import OtherFilters, Surroundings
from policy.placement.plans import Harm, Plan
from policy.placement.verdict import Reason
from policy.placement.victims import Planner
from policy.queue import events
from policy.queue.actions import FindNode, FindVictims
from policy.queue.events import Event
from policy.queue.state import Phase, QueuedPod

T = TypeVar("T")

_NODES_PER_STEP = 500
_STEP_SECONDS = 0.025
_MAX_OVERRUNS = 10
"""A search whose steps keep overrunning gives way to the other pods."""
_COST_OF_PROGRESS = 0.1
"""An overrun in which victims were judged counts as so much of one."""
_BOUNDS_PER_STEP = 100
_MAX_PLANS = 500
"""As many as the scheduler compares among 5,000 nodes."""
_ANY_POD = pods.parse_pod({"metadata": {"name": "-"}})


class NodeSearch:
    """One search for one pod. The `async` methods yield to the verbs between short steps, and return an event."""

    def __init__(self, evaluators: Evaluators, pod: Pod, queued: QueuedPod) -> None:
        self._evaluators, self._pod, self._queued = evaluators, pod, queued
        self._cluster = evaluators.cluster
        self._pacer, self._overruns = Pacer(), 0.0
        self._excluded = False
        """A node would have done, but for one of the scheduler's other filters."""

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
            return events.NothingFound(bool(await self._step(self.stranded_claims)), self._excluded)
        except OutOfTime:
            return events.SearchPostponed(overran=True)

    async def find_victims(self, action: FindVictims) -> Event:
        """The plan is only a candidate, as the cluster moves on while we look."""
        if self._queued.phase is not Phase.AWAITING_VICTIMS and not self.may_preempt():
            return events.NothingFound()
        try:
            if self._queued.for_devices:  # An offered node is no better than any other.
                best = await self._best_plan([*action.preferred, *self._others(action)])
            elif not (best := await self._best_plan(action.preferred)) or best.splits_group:
                other = await self._best_plan(self._others(action))
                best = other if other and not (best and other.splits_group) else best
        except OutOfTime:
            return events.SearchPostponed(overran=True)
        if not best:
            return events.NothingFound(excluded=self._excluded)
        if best.is_needless or best.node not in self._cluster.ledger.node_infos:
            return events.SearchPostponed()  # The node has changed since the first step.
        victims = tuple(victim.uid for victim in best.victims)
        theirs = map(self._cluster.ledger.pod_infos.get, self._queued.proposed.get(best.node, ()))
        unfinished = any(pod_info and not pod_info.pod.terminating for pod_info in theirs)
        return events.VictimsFound(*self._snapshot(best.node), victims, best.for_devices, unfinished)

    async def replan(self, node: str, budgets: Collection[Budget]) -> Plan | None:
        """With these budgets in place of the cached ones. It may raise OutOfTime."""
        return await self._step(lambda expired: self.plan(node, expired, budgets))

    async def from_first_useful(self, nodes: Sequence[str]) -> Sequence[str]:
        """Leaves out the nodes before the first where a pod of this shape fits or could preempt. In doubt, none.

        Labels, ports and volumes are no part of a shape, so the scheduler's other filters play no part.
        """
        self._filters = OtherFilters(_ANY_POD, Surroundings({}, {}, {}, {}, {}))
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
        node_infos, policy = self._node_infos(nodes), self._cluster.policy
        evaluator = self._evaluators.for_pod(self._pod, self._claims)
        if self._queued.for_devices:  # Filter would take the scheduler's word that some are free.
            node_infos = [node_info for node_info in node_infos if not evaluator.estimator.lacks(node_info, expired)]
        verdicts = evaluator.verdicts(node_infos, expired)
        if all(verdict.reason for verdict in set(verdicts)):
            return []
        points = scoring.scores(node_infos, verdicts, policy.scoring, self._cluster.packing.packer())
        passed = {n.node.name: p for p, n, v in zip(points, node_infos, verdicts, strict=True) if not v.reason}
        return sorted(passed, key=lambda node: (node != self._queued.held_node, -passed[node], node))

    def fits(self, node: str, expired: Expired) -> bool:
        """By the exact verdict, as this time the scheduler has not found free devices for us."""
        if not (self._planner and self._claims is not None and self._may_use(node)) or self._is_barred(node):
            return False
        node_info = self._planner.trial(self._node_infos([node])[0]).as_it_is()
        if self._evaluators.for_pod(self._pod, self._claims, exact=True).verdict(node_info, expired).reason:
            return False
        return not self._is_excluded(node_info, (), expired)

    def plan(self, node: str, expired: Expired, budgets: Collection[Budget] | None = None) -> Plan | None:
        """The pod's own remaining victims are chosen afresh. `budgets` replaces the cached ones."""
        if not (self._planner and self._may_use(node)):
            return None
        (node_info,), own = self._node_infos([node]), node == self._queued.held_node
        if own and not all(pod_info.priced for pod_info in node_info.holders.values()):
            raise OutOfTime  # Another pod's hold takes the whole node for now, which is no reason to give it up.
        planner = self._planner if budgets is None else replace(self._planner, budgets=budgets)
        if not (plan := planner.plan(node_info, expired)):
            return None
        paused = self._queued.unevictable.get(node, -math.inf) > self._evaluators.clock()
        if plan.victims and paused:
            return None
        if plan.for_devices:
            return plan
        # Only the scheduler's offer lets us evict for amounts, so the node must pass its filters as it is.
        if not own and (plan.victims and self._queued.for_devices and self._queued.offer.rules_out([node])):
            return None
        going = planner.leaving(node_info) if own else ()
        return None if not (own and plan.victims) and self._is_excluded(node_info, going, expired) else plan

    def stranded_claims(self, expired: Expired) -> list[Claim]:
        """Claims that a failed attempt left allocated, if a node would fit, or a preemptor go on, once freed.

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
        reasons = (evaluator.verdict(node_info, expired).reason for node_info in node_infos)
        return stranded if any(reason in (None, Reason.DEVICES_HELD) for reason in reasons) else []

    @cached_property
    def _planner(self) -> Planner | None:
        if self._claims is None:
            return None
        planner = self._evaluators.planner(self._pod, self._claims)
        evicting = set(planner.evicting).difference(self._queued.preemption.remaining)
        paused = self._evaluators.clock() < self._queued.no_victims_until
        filters = self._filters if self._queued.for_devices and self._cluster.policy.preempts_for_devices else None
        return replace(planner, evicting=evicting, may_evict=planner.may_evict and not paused, filters=filters)

    @cached_property
    def _filters(self) -> OtherFilters:
        return self._evaluators.other_filters(self._pod)

    def _is_excluded(self, node_info: NodeInfo, without: Collection[PodInfo], expired: Expired) -> bool:
        """By the scheduler's other filters. For a node that it has offered, we take its word."""
        if node_info.node.name in self._queued.offer.nodes:
            return False
        excluded = bool(self._filters.excluded_by(node_info, without, expired))
        self._excluded |= excluded
        return excluded

    async def _best_plan(self, nodes: Sequence[str]) -> Plan | None:
        """Plans the most promising nodes first, and stops once no other could do better. A tie goes to its last."""
        bounds: list[tuple[Harm, bool, int, str]] = []
        for start in range(0, len(nodes), _BOUNDS_PER_STEP):
            found = await self._step(partial(self._bounds, nodes[start : start + _BOUNDS_PER_STEP]))
            bounds += [(harm, node != self._queued.node, len(bounds) + n, node) for n, (harm, node) in enumerate(found)]
        best, planned = None, 0
        for bound, _, _, node in sorted(bounds):
            if best and (best.harm <= bound or planned >= _MAX_PLANS):
                break
            plan = await self._step(partial(self.plan, node))
            own = node == self._queued.held_node
            if plan and (own or not plan.is_needless or await self._step(partial(self.fits, node))):
                best, planned = plans.best(filter(None, (best, plan))), planned + 1
            # A node that the other filters keep from a plan for devices may be free of them after a change elsewhere.
            self._excluded |= not plan and self._queued.for_devices and self._filters.applies
        return best

    def _bounds(self, nodes: Sequence[str], expired: Expired) -> list[tuple[Harm, str]]:
        """A barred node counts only if it needs no nomination to confirm it."""
        queued, listed, found = self._queued, self._cluster.ledger.node_infos, []
        for node in nodes:
            if not (self._planner and (node_info := listed.get(node))):
                continue
            if node == queued.held_node:
                found.append((Harm(), node))
            elif queued.bars(node_info) and not queued.is_confirmed(node, self._evaluators.clock()):
                continue
            elif harm := self._planner.least_harm(node_info, expired):
                found.append((harm, node))
        return found

    async def _step(self, compute: Callable[[Expired], T]) -> T:
        """Selector results and judged victims are cached, so a step that ran out of time gets further if repeated."""
        while self._overruns < _MAX_OVERRUNS:
            await self._pacer.yield_if_due()
            judged = self._planner.judged if self._planner else {}
            before = len(judged)
            with suppress(OutOfTime):
                return compute(self._evaluators.deadline(_STEP_SECONDS))
            self._overruns += 1 if len(judged) == before else _COST_OF_PROGRESS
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
        return bool(node_info and self._pod.constraints.admit(node_info.node))

    def _is_barred(self, node: str) -> bool:
        return node != self._queued.held_node and self._queued.bars(self._cluster.ledger.node_infos[node])

    def _snapshot(self, node: str) -> tuple[str, dict[str, int], int]:
        node_info = self._cluster.ledger.node_infos[node]
        return node, node_info.free, node_info.generation
