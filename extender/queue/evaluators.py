"""Brings together all that the verdict on a pod needs: its claims, the room held for others, its refusals."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from extender.cache import selector_worker
from extender.cache.cluster import Cluster
from extender.queue.held_devices import HeldDevices
from extender.queue.nominated import NominatedPods
from extender.queue.refusals import Refusals
from policy.accounting import footprint
from policy.devices.pools import OutOfTime
from policy.model import quantity
from policy.model.claims import Claim, ClaimKey, DeviceResult
from policy.model.pods import EXTENDED, ClaimRef, Pod
from policy.placement import demand
from policy.placement.estimator import CostEstimator, PricingInputs
from policy.placement.evaluator import Evaluator
from policy.placement.forecast_cache import ForecastCache, NewClaims
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.other_filters import OtherFilters
from policy.placement.victims import Planner

MAX_ESTIMATORS = 128
FORECAST_SECONDS = 0.05
"""The most that one call spends on selectors and searches. Past it, nodes pass and bind decides."""
_HOLD_SECONDS = 0.02


class ClaimMissing(Exception):
    """One of a pod's claims does not exist, or not yet."""

    def __init__(self, pod: Pod, ref: ClaimRef) -> None:
        super().__init__(
            f"ResourceClaim {pod.namespace}/{ref.name} does not exist, or belongs to another pod"
            if ref.name
            else f"the ResourceClaim for {ref.alias} has not been made from template {ref.template} yet"
        )


class Deadline:
    """Says, when called, whether the time is up. `missed` remembers that somebody was told so, and stopped early."""

    def __init__(self, clock: Callable[[], float], seconds: float) -> None:
        self.missed = False
        self._clock, self._end = clock, clock() + seconds

    def __call__(self) -> bool:
        self.missed = self._clock() > self._end
        return self.missed


class Evaluators:
    """Makes a pod's Evaluator, reusing the estimates and forecasts of pods like it. It only reads pods' state."""

    def __init__(
        self, cluster: Cluster, nominated: NominatedPods, refusals: Refusals, clock: Callable[[], float]
    ) -> None:
        self.cluster, self.clock = cluster, clock
        self._nominated, self._refusals = nominated, refusals
        self._estimators: LRUCache[Hashable, CostEstimator] = LRUCache(MAX_ESTIMATORS)
        self._forecast_caches: LRUCache[Hashable, ForecastCache] = LRUCache(MAX_ESTIMATORS)

    def deadline(self, seconds: float = FORECAST_SECONDS) -> Deadline:
        return Deadline(self.clock, seconds)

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

    def for_pod(self, pod: Pod, claims: Sequence[Claim], *, exact: bool = False, binding: bool = False) -> Evaluator:
        """Valid until the next `await`. An exact one always searches, and names the real devices."""
        evaluator = self._evaluator(pod, claims, exact, binding)
        if self.cluster.policy.preempts_for_devices and (holds := self._device_holds(pod)):
            own = evaluator if exact else self._evaluator(pod, claims, True, binding)
            listed = self.cluster.ledger.node_infos.get
            evaluator.held_devices = HeldDevices(pod, own, holds, listed, self._holders_planner)
        return evaluator

    def _device_holds(self, pod: Pod) -> list[PodInfo]:
        uses_devices = pod.claims or not self.cluster.extended.keys().isdisjoint(footprint.total(pod.resources))
        return [hold for hold in self._nominated.against(pod) if hold.keeps_devices] if uses_devices else []

    def _holders_planner(self, holder: Pod, besides: Pod) -> Planner | None:
        with suppress(ClaimMissing):
            planner = self.planner(holder, self.claims_of(holder))
            return replace(planner, promised=self._promised(holder, besides.uid))
        return None

    def _evaluator(self, pod: Pod, claims: Sequence[Claim], exact: bool, binding: bool) -> Evaluator:
        cluster = self.cluster
        grouped = [claim.key for claim in claims if pod.attributes.group]
        members = {key: member.name for key in grouped for member in cluster.placed_users(key, pod)[:1]}
        wanted = demand.demand_of(pod, claims, cluster.extended, binding, members)
        exact = exact and bool(wanted.claims or wanted.backed)
        likeness = None if exact else wanted.likeness()
        estimator = self._estimators.get((cluster.generation, likeness)) if likeness else None
        if not estimator:
            inputs = PricingInputs(cluster.classes.items, cluster.inventory.find, cluster.policy.class_names)
            estimator = CostEstimator(wanted, inputs, self._forecast_cache(wanted.new_claims(), exact, pod.namespace))
            if likeness:
                self._estimators[cluster.generation, likeness] = estimator
        quota_lines = []
        if cluster.quotas.limit(pod.namespace):
            promised = {hold.pod.uid: hold for hold in self._nominated.against(pod)}
            quota_lines = cluster.quotas.quota_lines(pod, promised.values())
        return Evaluator(estimator, quota_lines, {} if binding else self._refusals.known(pod))

    def are_picks_alike(self, claims: Sequence[Claim], node: str) -> bool:
        """True if filter has found every device that the claims could get there usable, and worth the same."""
        new_claims = NewClaims(tuple([claim.spec for claim in claims]), (), has_extended_claim=False)
        forecasts = self._forecast_caches.get((self.cluster.generation, new_claims))
        node_info = self.cluster.ledger.node_infos.get(node)
        return bool(forecasts and node_info and forecasts.needs_no_search(node_info))

    def _forecast_cache(self, new_claims: NewClaims, exact: bool, tenant: str) -> ForecastCache:
        key = (self.cluster.generation, new_claims)
        forecasts = None if exact else self._forecast_caches.get(key)
        if not forecasts:
            forecasts = ForecastCache(
                new_claims,
                self.cluster.classes.items,
                self.cluster.minor,
                exact,
                selector_worker.shared().matcher(tenant),
            )
            if not exact:
                self._forecast_caches[key] = forecasts
        return forecasts

    def planner(self, pod: Pod, claims: Sequence[Claim], evicting: Sequence[str] = ()) -> Planner:
        """It evicts only for amounts until it is given `filters`."""
        policy = self.cluster.policy
        return Planner(
            pod,
            self._evaluator(pod, claims, exact=True, binding=False),
            self.cluster.budgets.items.values(),
            {*self._nominated.leaving.uids, *evicting},
            policy.preempts,
            victim_schedulers=policy.victim_schedulers,
            holders_of=partial(self._holders_of, pod),
            promised=self._promised(pod),
        )

    def other_filters(self, pod: Pod) -> OtherFilters:
        return OtherFilters(pod, self.cluster.surroundings, self._nominated.against(pod))

    def may_preempt_for_devices(self, pod: Pod) -> bool:
        """A member of a PodGroup does not, as the rest of its gang may not fit."""
        return self.cluster.policy.preempts_for_devices and not pod.attributes.group

    def _promised(self, pod: Pod, besides: str = "") -> list[DeviceResult]:
        return [result for hold in self._nominated.against(pod) if hold.pod.uid != besides for result in hold.results]

    def _holders_of(self, pod: Pod, key: ClaimKey) -> list[PodInfo] | None:
        """A `HoldersOf`. A claim is freed a moment after its last pod has gone, unless something else reserves it."""
        cluster, placed = self.cluster, self.cluster.ledger.pod_infos
        if not (claim := cluster.claims.items.get(key)) or claim.quarantine:
            return None
        for consumer in claim.consumers:
            other = None if consumer.uid in placed else cluster.pods.items.get(consumer.uid)
            if not consumer.is_pod or (other and not other.finished and not self._gives_way(other, pod)):
                return None
        holders = [placed[uid] for uid in cluster.users.get(key, ()) if uid in placed]
        return holders if holders or (claim.protected and claim.consumers) else None

    def _gives_way(self, unbound: Pod, pod: Pod) -> bool:
        """True if bind will refuse the unbound pod, and free its claims, should they be what this pod holds."""
        outranks = unbound.attributes.priority > pod.attributes.priority
        keeps_devices = any(hold.keeps_devices for hold in self._nominated.of(pod.uid).values())
        return keeps_devices and not (outranks or self._nominated.of(unbound.uid))

    def price_hold(self, pod: Pod, node_info: NodeInfo, keeps_devices: bool = False) -> PodInfo:
        """What the pod may take on the node once those who are leaving have gone.

        If that cannot be worked out in time, the hold is not `priced`, and takes the whole node meanwhile.
        """
        try:
            claims = self.claims_of(pod)
        except ClaimMissing:
            claims = []
        planner, deadline = self.planner(pod, claims), self.deadline(_HOLD_SECONDS)
        node_info = planner.once_left(self.with_nominated_pods(pod, [node_info])[0])
        try:
            outcomes = planner.evaluator.estimates([node_info], deadline)[0]
            cost = planner.evaluator.verdict(node_info, deadline).cost
        except OutOfTime:
            whole = {name: amount for name, amount in node_info.node.allocatable.items() if quantity.is_compute(name)}
            hold = PodInfo(pod, node_info.node.name, whole, footprint.requested(pod.resources), "held", priced=False)
            earlier = self._nominated.of(pod.uid).get(hold.node)
            return earlier if earlier and earlier.pod.resources is pod.resources else hold
        total = quantity.largest((cost.total, *(option.cost.total for option in outcomes if not option.reason)))
        existing = [result for claim in claims for result in claim.results or ()]
        results = tuple(allocated.result for allocated in cost.allocated if allocated.result not in existing)
        hold = PodInfo(pod, node_info.node.name, total, cost.requested, "held", cost.devices, results)
        hold.keeps_devices = keeps_devices and bool(results)
        return hold

    def with_nominated_pods(self, pod: Pod, node_infos: list[NodeInfo]) -> list[NodeInfo]:
        """The nodes as this pod finds them: with others' holds, without itself and, for a daemon, the reserve."""
        changed: dict[str, list[PodInfo]] = {}
        for hold in self._nominated.against(pod):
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
