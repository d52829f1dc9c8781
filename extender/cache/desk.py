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

MAX_ESTIMATORS = 128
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
        self.waiting = Waiting(clock, cluster.dirty_nodes.wakeup.set)
        self.evicting: TTLCache[str, bool] = TTLCache(100_000, 30, clock)
        """UIDs of pods that we have just evicted, until the watch has had time to show it."""
        self.busy: set[str] = set()
        """UIDs of pods that are being bound, or whose claims are being freed. Never both at once."""
        self._estimators: LRUCache[Hashable, CostEstimator] = LRUCache(MAX_ESTIMATORS)
        self._forecast_caches: LRUCache[Hashable, ForecastCache] = LRUCache(MAX_ESTIMATORS)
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

    def evaluator(self, pod: Pod, claims: Sequence[Claim], *, exact: bool = False, binding: bool = False) -> Evaluator:
        """Valid until the next `await`. A thorough one always searches, and names the real devices."""
        cluster = self.cluster
        wanted = demand.demand_of(pod, claims, cluster.extended, binding)
        likeness = None if exact else wanted.likeness()
        estimator = self._estimators.get((cluster.generation, likeness)) if likeness else None
        if not estimator:
            inputs = PricingInputs(cluster.classes.items, cluster.inventory.find, cluster.policy.class_names)
            estimator = CostEstimator(wanted, inputs, self._forecast_cache(wanted.new_claims(), exact))
            if likeness:
                self._estimators[cluster.generation, likeness] = estimator
        promised = {hold.pod.uid: hold for hold in self.holds.against(pod)}
        quota_lines = cluster.quotas.quota_lines(pod, promised.values())
        return Evaluator(estimator, quota_lines, {} if binding else self.refusals.known(pod))

    def _forecast_cache(self, new_claims: NewClaims, exact: bool) -> ForecastCache:
        key = (self.cluster.generation, new_claims)
        forecasts = None if exact else self._forecast_caches.get(key)
        if not forecasts:
            forecasts = ForecastCache(new_claims, self.cluster.classes.items, self.cluster.minor, exact)
            if not exact:
                self._forecast_caches[key] = forecasts
        return forecasts

    def planner(self, pod: Pod, claims: Sequence[Claim], evicting: Sequence[str] = ()) -> Planner:
        budgets = self.cluster.budgets.items.values()
        evaluator = self.evaluator(pod, claims, exact=True)
        return Planner(pod, evaluator, budgets, {*self.evicting, *evicting}, self.cluster.policy.preempts)

    def plan_of(self, pod: Pod) -> PlanRecord | None:
        """The preemption for this pod whose victims have yet to go, if there is one."""
        waiter = self.waiting.waiters.get(pod.uid)
        for plan in (waiter.plan if waiter else None, pod.pending.plan if pod.pending else None):
            for uid in plan.victims if plan else ():
                victim = self.cluster.ledger.pod_infos.get(uid)
                if victim and (victim.pod.terminating or uid in self.evicting):
                    return plan
        return None

    def hold(self, pod: Pod, nodes: Iterable[str]) -> None:
        """Holds room for the pod on exactly these nodes."""
        held = self.holds.of(pod.uid)
        node_infos = self.cluster.ledger.node_infos
        self.holds.set(pod.uid, [held.get(n) or self._price_hold(pod, node_infos[n]) for n in nodes if n in node_infos])

    def _price_hold(self, pod: Pod, node_info: NodeInfo) -> PodInfo:
        try:
            claims = self.claims_of(pod)
        except ClaimMissing:
            claims = []
        node_info = self.with_nominated_pods(pod, [node_info])[0]
        planner = self.planner(pod, claims)
        cost = planner.evaluator.verdict(node_info.after_removing(planner.leaving(node_info)), self.deadline()).cost
        existing = [result for claim in claims for result in claim.results or ()]
        results = tuple(allocated.result for allocated in cost.allocated if allocated.result not in existing)
        return PodInfo(pod, node_info.node.name, cost.total, cost.requested, "held", cost.devices, results)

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

    def with_nominated_pods(self, pod: Pod, node_infos: list[NodeInfo]) -> list[NodeInfo]:
        """With others' holds, without the pod's own holding, and for a DaemonSet pod without the reserve."""
        changed: dict[str, list[PodInfo]] = {}
        for hold in self.holds.against(pod):
            changed.setdefault(hold.node, []).append(hold)
        if own := self.cluster.ledger.pod_infos.get(pod.uid):
            changed.setdefault(own.node, [])
        daemon = pod.attributes.daemon and bool(self.cluster.policy.reserve)
        if not (changed or daemon):
            return node_infos
        return [
            node_info.copy(changed.get(node_info.node.name, ()), node_info.holders.keys() & {pod.uid}, daemon)
            if daemon or node_info.node.name in changed
            else node_info
            for node_info in node_infos
        ]
