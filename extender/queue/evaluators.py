"""Brings together all that the verdict on a pod needs: its claims, the room held for others, its refusals."""

import time
from collections.abc import Callable, Collection, Hashable, Sequence

from cachetools import LRUCache

from extender.cache import selector_worker
from extender.cache.cluster import Cluster
from extender.pacing import Deadline
from extender.queue.refusals import Refusals
from policy.accounting import footprint
from policy.devices.pools import Expired
from policy.model.claims import Claim
from policy.model.pods import EXTENDED, ClaimRef, Pod
from policy.placement import demand, scoring
from policy.placement.estimator import CostEstimator, PricingInputs
from policy.placement.evaluator import Evaluator, never
from policy.placement.forecast_cache import ForecastCache, NewClaims
from policy.placement.verdict import Verdict
from policy.planning.device_count import DeviceCount
from policy.planning.held_room import HeldRoom
from policy.planning.planner import Planner
from policy.state.holds import Holds
from policy.state.node_info import NodeInfo, PodInfo

MAX_ESTIMATORS = 128
_MAX_COUNTED_CLAIMS = 8
FORECAST_SECONDS = 0.05
"""The most that one call spends on selectors and searches. Past it, nodes pass and bind decides."""


class ClaimMissing(Exception):
    """One of a pod's claims does not exist, or not yet."""

    def __init__(self, pod: Pod, ref: ClaimRef) -> None:
        super().__init__(
            f"ResourceClaim {pod.namespace}/{ref.name} does not exist, or belongs to another pod"
            if ref.name
            else f"the ResourceClaim for {ref.alias} has not been made from template {ref.template} yet"
        )


class Evaluators:
    """Makes a pod's Evaluator, reusing the estimates and forecasts of pods like it, and makes Planners."""

    def __init__(
        self,
        cluster: Cluster,
        holds: Holds,
        refusals: Refusals,
        clock: Callable[[], float],
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.cluster, self.clock, self.wall_clock = cluster, clock, wall_clock
        self._holds, self._refusals = holds, refusals
        self._estimators: LRUCache[Hashable, CostEstimator] = LRUCache(MAX_ESTIMATORS)
        self._forecast_caches: LRUCache[Hashable, ForecastCache] = LRUCache(MAX_ESTIMATORS)
        self._counts: LRUCache[Hashable, dict[str, DeviceCount]] = LRUCache(_MAX_COUNTED_CLAIMS)

    def deadline(self, seconds: float = FORECAST_SECONDS) -> Deadline:
        return Deadline(self.clock, seconds)

    def planner(self, expired: Expired = never) -> Planner:
        cluster = self.cluster
        return Planner(
            cluster.state,
            self._holds,
            cluster.policy,
            self._evaluator,
            self._ranks,
            self._device_counts,
            self.wall_clock(),
            expired,
        )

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

    def for_pod(
        self,
        pod: Pod,
        claims: Sequence[Claim],
        *,
        exact: bool = False,
        binding: bool = False,
        last_choices: bool = False,
        placed: Collection[PodInfo] = (),
    ) -> Evaluator:
        """For the nodes that `as_seen_by` gives, and valid until the next `await`.

        An exact one always searches, and names the real devices. With `last_choices`, the room that a lower priority
        has evicted for is held against the pod too. `placed` are the pods that a scenario has added.
        """
        if not self._holds:
            return self._evaluator(pod, claims, exact, placed, binding)
        limited = self.cluster.quotas.limit(pod.namespace)
        holds = [h for h in self._holds.besides(pod.uid) if h.priority >= pod.attributes.priority] if limited else ()
        evaluator = self._evaluator(pod, claims, exact, [*placed, *(hold.pod_info for hold in holds)], binding)
        uses_devices = bool(claims) or not self.cluster.extended.keys().isdisjoint(footprint.total(pod.resources))
        evaluator.held_room = HeldRoom(self.planner(), pod, claims, uses_devices, last_choices)
        return evaluator

    def as_seen_by(self, pod: Pod, node_infos: list[NodeInfo], last_choices: bool = False) -> list[NodeInfo]:
        """The nodes as this pod finds them: with others' holds, without itself and, for a daemon, the reserve."""
        daemon = pod.attributes.daemon and bool(self.cluster.policy.reserve)
        if daemon or pod.uid in self.cluster.ledger.pod_infos:
            node_infos = [n.copy((), n.pods.keys() & {pod.uid}, daemon) for n in node_infos]
        return [self._holds.as_seen_by(pod, n, last_choices) for n in node_infos] if self._holds else node_infos

    def are_picks_alike(self, claims: Sequence[Claim], node: str) -> bool:
        """True if filter has found every device that the claims could get there usable, and worth the same."""
        new_claims = NewClaims(tuple([claim.spec for claim in claims]), (), has_extended_claim=False)
        forecasts = self._forecast_caches.get((self.cluster.generation, new_claims))
        node_info = self.cluster.ledger.node_infos.get(node)
        return bool(forecasts and node_info and forecasts.needs_no_search(node_info))

    def _evaluator(
        self, pod: Pod, claims: Sequence[Claim], exact: bool, promised: Collection[PodInfo], binding: bool = False
    ) -> Evaluator:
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
            counted = cluster.ledger.pod_infos
            ahead = {p.pod.uid: p for p in promised if p.pod.uid != pod.uid and p.pod.uid not in counted}
            quota_lines = cluster.quotas.quota_lines(pod, ahead.values())
        return Evaluator(estimator, quota_lines, {} if binding else self._refusals.known(pod))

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

    def _device_counts(self, new_claims: NewClaims) -> dict[str, DeviceCount]:
        """They are dropped once most of their nodes have gone."""
        key = self.cluster.generation, new_claims
        if len(self._counts.setdefault(key, {})) > 2 * len(self.cluster.nodes.items):
            self._counts[key] = {}
        return self._counts[key]

    def _ranks(self, node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict]) -> list[int]:
        return scoring.ranks(node_infos, verdicts, self.cluster.policy.scoring, self.cluster.packing.packer())
