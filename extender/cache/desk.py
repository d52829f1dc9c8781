"""Brings together all that the verdict on a pod needs: its claims, the holds against it, its refusals."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence

from cachetools import LRUCache, TTLCache

from extender.cache.cluster import Cluster
from extender.cache.holds import NominatedPods
from extender.cache.refusals import Refusals
from extender.cache.waiting import Waiting
from policy.devices.pools import Expired
from policy.model.claims import Claim
from policy.model.pending import PlanRecord
from policy.model.pods import EXTENDED, ClaimRef, Pod
from policy.placement import demand
from policy.placement.estimator import CostEstimator, PricingInputs
from policy.placement.evaluator import Evaluator
from policy.placement.forecast_cache import ForecastCache, NewClaims
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.verdict import OUR_SUMMARY
from policy.placement.victims import Planner

MAX_QUOTERS = 128
FORECAST_SECONDS = 0.05
"""The most that one call spends on selectors and searches. Past it, nodes pass and bind decides."""


class ClaimMissing(Exception):
    def __init__(self, pod: Pod, ref: ClaimRef) -> None:
        super().__init__(
            f"ResourceClaim {pod.namespace}/{ref.name} does not exist, or belongs to another pod"
            if ref.name
            else f"the ResourceClaim for {ref.alias} has not been made from template {ref.template} yet"
        )


class Desk:
    def __init__(self, cluster: Cluster, clock: Callable[[], float] = time.monotonic) -> None:
        self.cluster, self.clock = cluster, clock
        self.holds = NominatedPods(cluster)
        self.refusals = Refusals(cluster)
        self.waiting = Waiting(clock, cluster.grown.bell.set)
        self.doomed: TTLCache[str, bool] = TTLCache(100_000, 30, clock)
        """UIDs of pods that we have just evicted, until the watch has had time to show it."""
        self.busy: set[str] = set()
        """UIDs of pods that are being bound, or whose claims are being freed. Never both at once."""
        self._quoters: LRUCache[Hashable, CostEstimator] = LRUCache(MAX_QUOTERS)
        self._scouts: LRUCache[Hashable, ForecastCache] = LRUCache(MAX_QUOTERS)
        cluster.pending_changed = self._pending_changed

    def _pending_changed(self, uid: str, pod: Pod | None) -> None:
        if pod:
            self.waiting.stir(uid)
        else:
            self.forget(uid)

    def forget(self, uid: str) -> None:
        self.waiting.forget(uid)
        self.refusals.forget(uid)
        self.holds.set(uid, ())

    def deadline(self) -> Expired:
        end = self.clock() + FORECAST_SECONDS
        return lambda: self.clock() > end

    def claims_of(self, pod: Pod) -> list[Claim]:
        """From the cache. The scheduler remakes a pending pod's extended-resource claim on each attempt."""
        claims = {}
        for ref in pod.claims:
            if ref.alias == EXTENDED and not pod.node:
                continue
            claim = self.cluster.claims.items.get((pod.namespace, ref.name))
            if not claim or not pod.may_use(ref, claim):
                raise ClaimMissing(pod, ref)
            claims[claim.key] = claim
        return list(claims.values())

    def judge(self, pod: Pod, claims: Sequence[Claim], *, thorough: bool = False, binding: bool = False) -> Evaluator:
        """Valid until the next `await`. A thorough one always searches, and names the real devices."""
        cluster = self.cluster
        wanted = demand.demand_of(pod, claims, cluster.extended, binding)
        likeness = None if thorough else wanted.likeness()
        quoter = self._quoters.get((cluster.epoch, likeness)) if likeness else None
        if not quoter:
            world = PricingInputs(cluster.classes.items, cluster.inventory.find, cluster.policy.class_names)
            quoter = CostEstimator(wanted, world, self._scout(wanted.wishes(), thorough))
            if likeness:
                self._quoters[cluster.epoch, likeness] = quoter
        promised = {hold.pod.uid: hold for hold in self.holds.against(pod)}
        allowances = cluster.quotas.allowances(pod, promised.values())
        return Evaluator(quoter, allowances, {} if binding else self.refusals.known(pod))

    def _scout(self, wishes: NewClaims, thorough: bool) -> ForecastCache:
        key = (self.cluster.epoch, wishes)
        scout = None if thorough else self._scouts.get(key)
        if not scout:
            scout = ForecastCache(wishes, self.cluster.classes.items, self.cluster.minor, thorough)
            if not thorough:
                self._scouts[key] = scout
        return scout

    def planner(self, pod: Pod, claims: Sequence[Claim], doomed: Sequence[str] = ()) -> Planner:
        budgets = self.cluster.budgets.items.values()
        judge = self.judge(pod, claims, thorough=True)
        return Planner(pod, judge, budgets, {*self.doomed, *doomed}, self.cluster.policy.preempts)

    def plan_of(self, pod: Pod) -> PlanRecord | None:
        """The preemption for this pod whose victims have yet to go, if there is one."""
        waiter = self.waiting.waiters.get(pod.uid)
        for plan in (waiter.plan if waiter else None, pod.pending.plan if pod.pending else None):
            for uid in plan.victims if plan else ():
                victim = self.cluster.ledger.holdings.get(uid)
                if victim and (victim.pod.terminating or uid in self.doomed):
                    return plan
        return None

    def hold(self, pod: Pod, nodes: Iterable[str]) -> None:
        """Holds room for the pod on exactly these nodes."""
        held = self.holds.of(pod.uid)
        rooms = self.cluster.ledger.rooms
        self.holds.set(pod.uid, [held.get(n) or self._price_hold(pod, rooms[n]) for n in nodes if n in rooms])

    def _price_hold(self, pod: Pod, room: NodeInfo) -> PodInfo:
        try:
            claims = self.claims_of(pod)
        except ClaimMissing:
            claims = []
        room = self.as_seen_by(pod, [room])[0]
        planner = self.planner(pod, claims)
        bill = planner.judge.verdict(room.vacated(planner.leaving(room)), self.deadline()).bill
        allocated = [pick for claim in claims for pick in claim.picks or ()]
        picks = tuple(given.pick for given in bill.given if given.pick not in allocated)
        return PodInfo(pod, room.node.name, bill.total, bill.requested, "held", bill.devices, picks)

    def resume(self) -> None:
        """Takes over the pods that an earlier process or leader left waiting, and the room held for them."""
        for uid in list(self.waiting.waiters):
            self.forget(uid)
        for pod in map(self.cluster.pods.items.__getitem__, self.cluster.unbound):
            if pod.pending and (pod.pending.plan or OUR_SUMMARY.search(pod.pending.failure or "")):
                waiter = self.waiting.enlist(pod.uid)
                waiter.heard = float("-inf")
                if plan := pod.pending.plan:
                    self.hold(pod, [plan.node])

    def as_seen_by(self, pod: Pod, rooms: list[NodeInfo]) -> list[NodeInfo]:
        """With others' holds, without the pod's own holding, and for a DaemonSet pod without the reserve."""
        changed: dict[str, list[PodInfo]] = {}
        for hold in self.holds.against(pod):
            changed.setdefault(hold.node, []).append(hold)
        if own := self.cluster.ledger.holdings.get(pod.uid):
            changed.setdefault(own.node, [])
        daemon = pod.traits.daemon and bool(self.cluster.policy.reserve)
        if not (changed or daemon):
            return rooms
        return [
            room.copy(changed.get(room.node.name, ()), room.holders.keys() & {pod.uid}, daemon)
            if daemon or room.node.name in changed
            else room
            for room in rooms
        ]
