"""What new claims would get on each node. It does not depend on the pod, so pods of any size share it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from policy.devices import forecast
from policy.devices.allocator import AllocatedDevice, Solution
from policy.devices.forecast import Forecaster
from policy.devices.pools import Expired, OutOfTime
from policy.model.classes import DeviceClass
from policy.model.requests import ClaimSpec, Request
from policy.placement.node_info import NodeInfo

MAX_REMEMBERED = 20_000
_KIND = attrgetter("kind")


class NewClaims(NamedTuple):
    specs: tuple[ClaimSpec, ...]
    backed: tuple[Request, ...]
    """Extended resources that DRA serves where a node does not, each as the request that it would become."""
    has_extended_claim: bool
    """The scheduler has already made their claim."""


@dataclass(frozen=True, slots=True, eq=False)
class NodeForecast:
    served: tuple[Request, ...]
    """Those of the backed resources that this node lacks."""
    specs: tuple[ClaimSpec, ...]
    """The wishes' own, and then the claim that the scheduler will make for those."""
    solutions: tuple[Solution, ...] = ()
    doubt: str = ""
    open: bool = False
    """The allocator may pick something else."""
    fallback: Solution | None = None
    """If open, devices that cost what any pick would. With no solution, what taints or quarantines keep back."""


class ForecastCache:
    """Unless `thorough`, it takes the scheduler's word that devices are free, and searches only where the pick
    could change the verdict. Nodes whose picks cost the same then share a prospect, which names one's devices.
    """

    def __init__(self, wishes: NewClaims, classes: Mapping[str, DeviceClass], minor: int, thorough: bool) -> None:
        self._wishes, self._classes, self._minor, self._thorough = wishes, classes, minor, thorough
        self._by_kind: dict[object, NodeForecast | None] = {}  # None: this kind of room has to be searched.
        self._by_stamp: dict[int, NodeForecast] = {}
        self._stamps: dict[str, int] = {}
        self._by_cost: dict[Hashable, NodeForecast] = {}

    def prospects(self, rooms: Sequence[NodeInfo], expired: Expired) -> list[NodeForecast]:
        alike, searched = self._by_kind.get, self._by_stamp.get
        common = set(map(alike, map(_KIND, rooms)))
        if len(common) == 1 and (everywhere := common.pop()):
            return [everywhere] * len(rooms)
        return [alike(room.kind) or searched(room.stamp) or self._explore(room, expired) for room in rooms]

    def _explore(self, room: NodeInfo, expired: Expired) -> NodeForecast:
        for memo in (self._by_kind, self._by_stamp, self._stamps, self._by_cost):
            if len(memo) > MAX_REMEMBERED:
                memo.clear()
        specs, backed, has_extended_claim = self._wishes
        served = tuple([request for request in backed if not room.node.allocatable.get(request.name)])
        if served and not has_extended_claim:
            specs += (ClaimSpec(tuple((request,) for request in served)),)
        forecaster = Forecaster(specs, self._classes, self._minor, expired)
        try:
            if not self._thorough and room.kind not in self._by_kind:
                stand_ins = forecaster.stand_ins(room.scene.shelves)
                self._by_kind[room.kind] = (
                    None if stand_ins is None else self._share(NodeForecast(served, specs, (stand_ins,)))
                )
            if prospect := self._by_kind.get(room.kind):
                return prospect
            if expired():
                raise OutOfTime
            solutions, doubt, is_open = forecaster.search(room.scene)
            if is_open:
                fallback = forecaster.stand_ins(room.scene.shelves) if self._thorough else None
            else:
                fallback = None if solutions else forecaster.obstacle(room.scene)
        except OutOfTime:
            return self._share(NodeForecast(served, specs, (), forecast.BOUND, open=True))
        prospect = self._share(NodeForecast(served, specs, solutions, doubt, is_open, fallback))
        if room.stamp:
            self._by_stamp.pop(self._stamps.get(room.node.name, 0), None)
            self._by_stamp[room.stamp], self._stamps[room.node.name] = prospect, room.stamp
        return prospect

    def _share(self, prospect: NodeForecast) -> NodeForecast:
        if self._thorough:
            return prospect
        costs = [tuple(map(_cost_of, solution)) for solution in (*prospect.solutions, prospect.fallback or ())]
        return self._by_cost.setdefault((prospect.served, prospect.doubt, prospect.open, *costs), prospect)


def _cost_of(given: tuple[AllocatedDevice, ...]) -> Hashable:
    """All that a verdict depends on, which leaves out the names."""
    return tuple(
        [
            (pick.request, pick.consumed and tuple(pick.consumed.items()), item.terms, item.taints)
            + ((item.health.state, item.fault is None) if item.findings else ())
            for pick, item in given
        ]
    )
