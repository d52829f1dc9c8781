"""A first, quick look at every node for one kind of pod, which finds the order in which they are worth trying."""

from collections.abc import Collection, Container, Sequence
from functools import partial
from typing import NamedTuple

from policy.accounting import footprint
from policy.placement.verdict import ABOUT_DEVICES, Reason, Verdict
from policy.planning.device_count import count_devices
from policy.planning.fit import Fit
from policy.planning.plan import FREE, PreemptionCost
from policy.planning.steps import Steps, each, step
from policy.planning.victims import Holders, Victims
from policy.planning.workload import size_of
from policy.state.node_info import NodeInfo

_NODES_PER_STEP = 200


class Candidate(NamedTuple):
    """A node to try, in the order of these fields."""

    cost: PreemptionCost
    """No victims there cost less."""
    rank: int
    node: str


class Survey:
    """Sorts nodes into those that may have room now, those where evictions might make room, and the hopeless rest.

    It only counts devices and asks for filter's fast verdict, so it may be too hopeful, but never misses a node.
    """

    def __init__(self, fit: Fit, held: Container[str]) -> None:
        self._fit, self._held = fit, held
        self.cause = ""
        """The quota that holds the pod back, if one does."""
        self._free: dict[str, int] = {}
        """The rank of each node that may have room now."""
        self._full: dict[str, Holders | None] = {}
        """Who is in the way on each of the others, or None if counting cannot say."""
        self._short_of_amounts: set[str] = set()
        self._counts = fit.planner.device_counts(fit.fast.estimator.new_claims)
        self._floors: dict[str, Candidate] | None = None

    @property
    def size(self) -> tuple[int, float]:
        return size_of(self._fit.claims, footprint.total(self._fit.pod.resources))

    def look_at(self, nodes: Sequence[str], victims: Victims | None) -> Steps[None]:
        counted = [found for found in (yield from each(partial(self._count, victims), nodes)) if found]
        passed: list[tuple[NodeInfo, Verdict, int]] = []
        for start in range(0, len(counted), _NODES_PER_STEP):
            some = counted[start : start + _NODES_PER_STEP]
            verdicts = yield from step(partial(self._verdicts, [node_info for node_info, _ in some]))
            for (node_info, free), verdict in zip(some, verdicts, strict=True):
                if not verdict.reason:
                    passed.append((node_info, verdict, free))
                elif verdict.reason is Reason.QUOTA_EXCEEDED:
                    self.cause = verdict.detail
                elif verdict.resolvable or verdict.reason in ABOUT_DEVICES:
                    self._full[node_info.node.name] = None
                    self._short_of_amounts.update([node_info.node.name] if verdict.resolvable else [])
        keys = []
        for start in range(0, len(passed), _NODES_PER_STEP):
            fitting = passed[start : start + _NODES_PER_STEP]
            ranks = yield from step(partial(self._fit.planner.ranks, [p[0] for p in fitting], [p[1] for p in fitting]))
            for (node_info, _, free), rank in zip(fitting, ranks, strict=True):
                keys.append((node_info.node.name not in self._held, rank, free, node_info.node.name))
        self._free = {key[-1]: rank for rank, key in enumerate(sorted(keys))}

    def candidates(self, domain: Collection[str] | None, victims: Victims | None) -> Steps[list[Candidate]]:
        """Those of a domain, or all, in order. Ties go to the better score, and then to the fewer free devices."""
        found = [
            Candidate(FREE, self._free[n], n) for n in (self._free if domain is None else domain) if n in self._free
        ]
        if victims:
            if self._floors is None:
                floors = yield from each(
                    partial(self._floor, victims), sorted(self._full, key=lambda n: (n not in self._held, n))
                )
                first = len(self._free)
                self._floors = {node: Candidate(cost, first + n, node) for n, (cost, node) in enumerate(floors) if cost}
            names = self._floors if domain is None else domain
            found += [c for n in names if (c := self._floors.get(n))]
        return sorted(found)

    def _count(self, victims: Victims | None, name: str) -> tuple[NodeInfo, int] | None:
        """The node and its number of free devices, unless counting shows that it has too few."""
        fit = self._fit
        if not (node_info := fit.node(name)) or not fit.pod.constraints.admit(node_info.node):
            return None
        if not ((count := self._counts.get(name)) and count.is_of(node_info)):
            supplies = fit.fast.estimator.supplies(node_info, fit.planner.expired)
            count = count_devices(node_info, supplies, fit.planner.state)
            if node_info.generation:
                self._counts[name] = count
        if count.free is not None:
            return node_info, count.free
        if victims and (
            (count.could_be_met and (victims.frees_all_devices or count.is_compute)) or fit.planner.state.unlisted(name)
        ):
            self._full[name] = count.holders
        return None

    def _verdicts(self, some: list[NodeInfo]) -> list[Verdict]:
        return self._fit.fast.verdicts(some, self._fit.planner.expired)

    def _floor(self, victims: Victims, name: str) -> tuple[PreemptionCost | None, str]:
        """The cost of as few victims as could be enough, each as cheap as the cheapest pod that is in the way."""
        scenario, holders = self._fit.scenario, self._full[name]
        if name in self._short_of_amounts:
            if not (node_info := scenario.state.nodes().get(name)) or not node_info.pods:
                return None, name
            holders = Holders.of([pod_info.pod for pod_info in node_info.pods.values()], 1)
        if not holders or not scenario.removed.keys().isdisjoint(holders.uids):
            return FREE, name
        return victims.least_cost(holders), name
