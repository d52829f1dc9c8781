"""What new claims would get on each node. It does not depend on the pod, so pods of any size share it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import FIFOCache

from policy.devices import forecast, supply
from policy.devices.allocator import AllocatedDevice, Solution
from policy.devices.forecast import Forecaster
from policy.devices.pools import Expired, Match, OutOfTime, match_in_process
from policy.devices.supply import Supply
from policy.model.caches import BoundedDict
from policy.model.classes import DeviceClass
from policy.model.requests import MAX_ALTERNATIVES, ClaimSpec, Request
from policy.state.node_info import NodeInfo

MAX_REMEMBERED = 20_000


class NewClaims(NamedTuple):
    """What the allocator has yet to find for a pod."""

    specs: tuple[ClaimSpec, ...]
    backed: tuple[Request, ...]
    """Extended resources that DRA serves where a node does not, each as the request that it would become."""
    has_extended_claim: bool
    """The scheduler has already made their claim."""


@dataclass(frozen=True, slots=True, eq=False)
class NodeForecast:
    """What a pod's new claims would get on one node."""

    served: tuple[Request, ...]
    """Those of the backed resources that this node lacks."""
    specs: tuple[ClaimSpec, ...]
    """The pod's unallocated claims, then the extended-resource claim that the scheduler would create on this node."""
    solutions: tuple[Solution, ...] = ()
    doubt: str = ""
    open: bool = False
    """The allocator may pick something else."""
    fallback: Solution | None = None
    """If open, devices that cost what any pick would. With no solution, what taints or quarantines keep back."""
    error: str = ""


class ForecastCache:
    """The forecasts for one set of new claims, each kept until its node's devices change.

    Unless `exact`, it takes the scheduler's word that devices are free, and searches only where the pick could
    change the verdict. Nodes whose picks cost the same then share a forecast, which names the devices of one.
    """

    def __init__(
        self,
        new_claims: NewClaims,
        classes: Mapping[str, DeviceClass],
        minor: int,
        exact: bool,
        match: Match = match_in_process,
    ) -> None:
        self.new_claims, self._classes, self._minor, self._exact = new_claims, classes, minor, exact
        self._match = match
        self._too_large = sum(spec.size for spec in new_claims.specs) + len(new_claims.backed) > MAX_ALTERNATIVES
        self._by_layout: BoundedDict[object, NodeForecast | None] = BoundedDict(MAX_REMEMBERED)
        """None for a layout on which each node has to be searched."""
        self._by_generation: BoundedDict[int, NodeForecast] = BoundedDict(MAX_REMEMBERED)
        self._generations: FIFOCache[str, int] = FIFOCache(MAX_REMEMBERED)
        self._by_cost: FIFOCache[Hashable, NodeForecast] = FIFOCache(MAX_REMEMBERED)

    def node_forecasts(
        self, node_infos: Sequence[NodeInfo], expired: Expired, late_is_open: bool = False
    ) -> list[NodeForecast]:
        """Raises OutOfTime, unless `late_is_open` has each node that there is no time for take any pick."""
        alike, searched = self._by_layout.get, self._by_generation.get
        forecast = self._forecast_or_open if late_is_open else self._forecast
        return [alike(n.layout) or searched(n.generation) or forecast(n, expired) for n in node_infos]

    def supplies(self, node_info: NodeInfo, expired: Expired) -> list[list[Supply]]:
        """For each request, that of each alternative."""
        (slice_infos, released, promised, _), match = node_info.node_devices, self._match
        held = {result.device for result in promised if not result.admin} if promised else ()
        return [
            [supply.count(request, self._classes, slice_infos, expired, match, held, released) for request in options]
            for spec in (() if self._too_large else self._wanted(node_info)[1])
            for options in spec.requests
        ]

    def needs_no_search(self, node_info: NodeInfo) -> bool:
        """False also for a layout that has not been forecast yet."""
        return self._by_layout.get(node_info.layout) is not None

    def _wanted(self, node_info: NodeInfo) -> tuple[tuple[Request, ...], tuple[ClaimSpec, ...]]:
        """A NodeForecast's `served` and `specs`."""
        specs, backed, has_extended_claim = self.new_claims
        served = tuple([request for request in backed if not node_info.node.allocatable.get(request.name)])
        if served and not has_extended_claim:
            specs += (ClaimSpec(tuple((request,) for request in served)),)
        return served, specs

    def _open(self, node_info: NodeInfo) -> NodeForecast:
        return self._share(NodeForecast(*self._wanted(node_info), (), forecast.SEARCH_LIMIT, open=True))

    def _forecast_or_open(self, node_info: NodeInfo, expired: Expired) -> NodeForecast:
        try:
            return self._forecast(node_info, expired)
        except OutOfTime:
            return self._open(node_info)

    def _forecast(self, node_info: NodeInfo, expired: Expired) -> NodeForecast:
        if self._too_large:
            return self._open(node_info)
        if expired():
            raise OutOfTime
        (served, specs), devices = self._wanted(node_info), node_info.node_devices
        forecaster = Forecaster(specs, self._classes, self._minor, expired, self._match, offered=not self._exact)
        if not self._exact and node_info.layout not in self._by_layout:
            alike = forecaster.representatives(devices.slice_infos)
            shared = None if alike is None else self._share(NodeForecast(served, specs, (alike,)))
            self._by_layout[node_info.layout] = shared
        if node_forecast := self._by_layout.get(node_info.layout):
            return node_forecast
        solutions, doubt, is_open, error = forecaster.search(devices)
        if is_open:
            fallback = forecaster.representatives(devices.slice_infos) if self._exact else None
        else:
            fallback = None if solutions or error else forecaster.obstacle(devices)
        node_forecast = self._share(NodeForecast(served, specs, solutions, doubt, is_open, fallback, error))
        if generation := node_info.generation:
            self._by_generation.pop(self._generations.get(node_info.node.name, 0), None)
            self._by_generation[generation], self._generations[node_info.node.name] = node_forecast, generation
        return node_forecast

    def _share(self, node_forecast: NodeForecast) -> NodeForecast:
        if self._exact:
            return node_forecast
        costs = [
            tuple(map(_cost_of, solution)) for solution in (*node_forecast.solutions, node_forecast.fallback or ())
        ]
        return self._by_cost.setdefault(
            (node_forecast.served, node_forecast.doubt, node_forecast.open, node_forecast.error, *costs), node_forecast
        )


def _cost_of(allocated: tuple[AllocatedDevice, ...]) -> Hashable:
    """All that a verdict depends on, which leaves out the names."""
    return tuple(
        [
            (result.request, result.consumed and tuple(result.consumed.items()), device_info.config, device_info.taints)
            + ((device_info.health.state, device_info.fault is None) if device_info.findings else ())
            for result, device_info in allocated
        ]
    )
