"""A first, quick look at every node for one kind of pod, which finds the order in which they are worth trying."""

from collections.abc import Collection, Container, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from policy.accounting import footprint
from policy.devices.supply import Supply
from policy.placement.verdict import ABOUT_DEVICES, Reason, Verdict
from policy.planning.fit import Fit
from policy.planning.plan import FREE, PreemptionCost
from policy.planning.steps import Steps, each, step
from policy.planning.victims import Victims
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
        self._full: dict[str, Supply | None] = {}
        """For each of the others, the request that lacks the most devices, if one lacks any."""
        self._short_of_amounts: set[str] = set()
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
        supplies = fit.fast.estimator.supplies(node_info, fit.planner.expired)
        short = [options for options in supplies if 0 not in [supply.lacking for supply in options]]
        if not short:
            return node_info, sum([supply.free for options in supplies for supply in options])
        if victims and (all(_could_be_met(options, victims) for options in short) or fit.planner.state.unlisted(name)):
            certain = [options[0] for options in short if len(options) == 1]
            self._full[name] = max(certain, key=attrgetter("lacking"), default=None)
        return None

    def _verdicts(self, some: list[NodeInfo]) -> list[Verdict]:
        return self._fit.fast.verdicts(some, self._fit.planner.expired)

    def _floor(self, victims: Victims, name: str) -> tuple[PreemptionCost | None, str]:
        """The cost of as few victims as could be enough, each as cheap as the cheapest pod that is in the way."""
        scenario, supply, fewest = self._fit.scenario, self._full[name], 1
        placed, users = scenario.state.pod_infos, scenario.state.users
        if supply and len(supply.taken) >= supply.lacking:
            claims = set(supply.taken)
            holders = [[placed[uid].pod for uid in users.get(key, ()) if uid in placed] for key in claims]
            if not all(holders):  # A claim with no pod may be about to be freed.
                return FREE, name
            pods = [pod for some in holders for pod in some]
            most = max(map(supply.taken.count, claims)) * max([len(pod.claims) for pod in pods])
            fewest = -(-supply.lacking // most)
        elif supply or name not in self._short_of_amounts:  # Counting cannot say who it is.
            return FREE, name
        else:
            node_info = scenario.state.nodes().get(name)
            pods = [pod_info.pod for pod_info in node_info.pods.values()] if node_info else []
        if scenario.removed and any(pod.uid in scenario.removed for pod in pods):
            return FREE, name
        return victims.least_cost(pods, fewest), name


def _could_be_met(options: list[Supply], victims: Victims) -> bool:
    return any(len(s.taken) >= s.lacking and (victims.frees_all_devices or s.is_compute) for s in options)
