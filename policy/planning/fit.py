"""Whether one pod fits one node of a scenario: our verdict, and the scheduler's own filters."""

from collections.abc import Collection, Container, Hashable, Iterator
from dataclasses import replace
from enum import StrEnum
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from policy.accounting.quota import DeviceCounts, count_devices
from policy.devices import forecast
from policy.model import matching, quantity
from policy.model.claims import Claim, ClaimKey, Consumer
from policy.model.pods import EXTENDED, Pod
from policy.placement import in_tree_filters
from policy.placement.evaluator import Evaluator
from policy.placement.in_tree_filters import InTreeFilters
from policy.placement.verdict import ABOUT_DEVICES, Outcomes, PodCost, Reason, Verdict
from policy.placement.volume_filters import VolumeFilters
from policy.planning.plan import Placement
from policy.planning.planner import Planner
from policy.planning.workload import Member
from policy.state.node_info import NodeInfo, PodInfo
from policy.state.scenario import Scenario


class Obstacle(StrEnum):
    """The kinds of thing that keep a pod from a node."""

    ROOM = "Room"
    QUOTA = "Quota"
    FILTER = "Filter"
    DOUBT = "Doubt"


class Misfit(NamedTuple):
    """Why a pod does not fit a node."""

    obstacle: Obstacle = Obstacle.ROOM
    detail: str = ""


class Fits:
    """Makes the Fit of any pod in one scenario. Pods that are alike share their count of the cluster's pods."""

    def __init__(
        self, planner: Planner, scenario: Scenario, feasible: Container[str] = (), cordoned: Collection[str] = ()
    ) -> None:
        """`feasible` are the nodes that the scheduler has passed, where we take its word for what we cannot check."""
        self.planner, self.scenario, self.feasible, self._cordoned = planner, scenario, feasible, cordoned
        self._filters: dict[Hashable, InTreeFilters] = {}
        self._label_keys = in_tree_filters.keys_read_by(term for _, term in planner.state.anti_affinity)
        self._followed = 0

    def of(self, member: Member) -> "Fit":
        """It is valid until the next pod is placed, which may allocate one of its claims or use its quota."""
        return Fit(self, member)

    def filters_of(self, pod: Pod) -> InTreeFilters:
        journal = self.scenario.journal
        terms = [term for pod_info, _ in journal[self._followed :] for term in pod_info.pod.attributes.anti_affinity]
        self._label_keys |= in_tree_filters.keys_read_by(terms)
        self._followed = len(journal)
        key = (len(self._label_keys), in_tree_filters.likeness(pod, self._label_keys))
        if key not in self._filters:
            self._filters[key] = InTreeFilters(pod, self.scenario, self._cordoned)
        return self._filters[key]


class Fit:
    """Judges one pod against the nodes of a scenario. Each method may raise OutOfTime."""

    def __init__(self, fits: Fits, member: Member) -> None:
        self.pod, self.planner, self.scenario = member.pod, fits.planner, fits.scenario
        self.claims = [self.scenario.claim(claim) for claim in member.claims]
        self._fits = fits

    @cached_property
    def exact(self) -> Evaluator:
        return self.planner.evaluator(self.pod, self.claims, True, self.scenario.placed.values())

    @cached_property
    def fast(self) -> Evaluator:
        """As filter's, which takes it for granted that some devices are free."""
        return self.planner.evaluator(self.pod, self.claims, False, self.scenario.placed.values())

    @cached_property
    def filters(self) -> InTreeFilters:
        return self._fits.filters_of(self.pod)

    @cached_property
    def _volumes(self) -> VolumeFilters:
        return VolumeFilters(self.pod, self.planner.state.storage, self._is_volume_used)

    @cached_property
    def unknown(self) -> list[str]:
        """What the scheduler will check for this pod, and we cannot."""
        return self._volumes.unknown() + self.filters.unknown()

    @property
    def is_filtered(self) -> bool:
        """True if other pods or volumes have a say in where the pod goes."""
        return self.filters.applies or bool(self.pod.volumes)

    def node(self, name: str) -> NodeInfo | None:
        """The node in the scenario. A DaemonSet pod may use the reserve."""
        node_info = self.scenario.node(name)
        return (
            node_info.copy(daemon=True) if node_info and node_info.reserve and self.pod.attributes.daemon else node_info
        )

    def excluded_by(self, node_info: NodeInfo) -> str:
        """The scheduler's filter that rules the node out, or "". The pod's selector and tolerations play no part."""
        return self.filters.excluded_by(node_info, self.planner.expired) or self._volumes.excluded_by(node_info)

    def judge(self, name: str, surely: bool = False) -> Placement | Misfit:
        """The pod's placement on a node, if one of the allocator's possible picks fits.

        With `surely`, as before an eviction, every possible pick has to fit, and nothing may be in doubt.
        """
        if not (node_info := self.node(name)) or not self.pod.constraints.admit(node_info.node):
            return Misfit()
        outcomes, verdict = self.exact.outcomes(node_info, self.planner.expired)
        if verdict.reason:
            return Misfit(Obstacle.QUOTA, verdict.detail) if verdict.reason is Reason.QUOTA_EXCEEDED else Misfit()
        on_trust = name in self._fits.feasible
        if not (on_trust and self.filters.unknown()) and (excluded := self.excluded_by(node_info)):
            return Misfit(Obstacle.FILTER, in_tree_filters.MEANINGS[excluded])
        if surely and self.unknown and not on_trust:
            return Misfit(Obstacle.DOUBT, f"we cannot check {self.unknown[0]}")
        if surely and (misfit := self._doubt(node_info, outcomes)):
            return misfit
        return self.placement(node_info, verdict, outcomes)

    def placement(self, node_info: NodeInfo, verdict: Verdict, outcomes: Outcomes = ()) -> Placement:
        """It takes the verdict's devices, and the amounts of the dearest pick that the allocator may make."""
        cost = verdict.cost
        total = quantity.largest((cost.total, *(option.cost.total for option in outcomes if not option.reason)))
        existing = sum(len(claim.results or ()) for claim in self.claims)
        results = tuple([allocated.result for allocated in cost.allocated[existing:]])
        claims = list(self._allocated(node_info, cost))
        devices = self._device_counts(claims, cost)
        pod_info = PodInfo(self.pod, node_info.node.name, total, cost.requested, "binding", devices, results)
        return Placement(pod_info, claims)

    def _device_counts(self, claims: list[Claim], cost: PodCost) -> DeviceCounts:
        """Quota charges a shared claim once, by its key, but a PodCost does not name the claims that are new."""
        names = self.planner.policy.class_names
        named = [(c.key, counts) for c in claims if (counts := count_devices(c.spec, c.results or (), names))]
        return *named, *(((self.pod.uid, EXTENDED), counts) for _, counts in cost.devices[len(named) :])

    def _allocated(self, node_info: NodeInfo, cost: PodCost) -> Iterator[Claim]:
        """The pod's claims once it is placed. `cost.allocated` has the devices of those that were allocated first."""
        results = (allocated.result for allocated in cost.allocated)
        local = {s.pool.id for s in node_info.node_devices.slice_infos if s.source.node}
        for claim, size in zip(sorted(self.claims, key=lambda c: c.results is None), cost.claim_sizes, strict=False):
            given, consumers = tuple(islice(results, size)), (*claim.consumers, Consumer(self.pod.name, self.pod.uid))
            if claim.results is not None:
                yield replace(claim, consumers=consumers)
            else:
                reach = matching.only_node(node_info.node.name) if any(r.device.pool in local for r in given) else None
                yield replace(claim, results=given, reach=reach, consumers=consumers)

    def _doubt(self, node_info: NodeInfo, outcomes: Outcomes) -> Misfit | None:
        """An uncertain forecast will do only where the scheduler finds devices for the pod as things are."""
        costs = [option.cost for option in outcomes if not option.reason]
        if any(node_info.free.get(resource, 0) < amount for cost in costs for resource, amount in cost.needs):
            return Misfit()
        if any(cost.is_guess or cost.doubt not in ("", forecast.ORDER) for cost in costs):
            real, expired = self.planner.state.nodes()[node_info.node.name], self.planner.expired
            if self.exact.verdict(real, expired).reason in ABOUT_DEVICES or self.exact.estimator.lacks(real, expired):
                return Misfit(Obstacle.DOUBT, "the allocator's pick would be uncertain")
        return None

    def _is_volume_used(self, key: ClaimKey) -> bool:
        running = [uid for uid in self.planner.volume_users.get(key, ()) if uid not in self.scenario.removed]
        placed = (pod_info.pod for pod_info in self.scenario.placed.values())
        return bool(running) or any((pod.namespace, ref.name) == key for pod in placed for ref in pod.volumes)
