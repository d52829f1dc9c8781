"""Foresees which devices the scheduler's allocator will give a pod's new claims on one node."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from policy.devices import allocator, capacity, health, pools
from policy.devices.allocator import AllocatedDevice, Allocator, NodeDevices, SearchLimitExceeded, Solution
from policy.devices.pools import DeviceInfo, Expired, Match, SliceInfo
from policy.model import features
from policy.model.classes import DeviceClass
from policy.model.requests import ClaimSpec, Request

MAX_SOLUTIONS = 24
MAX_UNORDERED_SLICES = 4

SELECTOR, ORDER, SEARCH_LIMIT = "selector", "order", "bound"


class Forecast(NamedTuple):
    """The allocations that a pod's new claims may get on one node."""

    solutions: tuple[Solution, ...]
    """The allocator will pick one of these, the first being the likeliest."""
    doubt: str = ""
    """Why we cannot tell which."""
    open: bool = False
    """It may also pick something else."""


class Forecaster(NamedTuple):
    """Runs the Allocator in each order that this Kubernetes version might use."""

    claims: Sequence[ClaimSpec]
    classes: Mapping[str, DeviceClass]
    minor: int
    expired: Expired
    match: Match = pools.match_in_process

    def representatives(self, slice_infos: Sequence[SliceInfo]) -> Solution | None:
        """Devices that cost what the real pick will, when no search could change the verdict.

        That is so when each request's candidates are all usable and alike. The answer does not depend
        on which are taken, so it holds for every node with these DeviceSets, however claims come and go.
        """
        solution = []
        for claim in self.claims:
            allocated: list[AllocatedDevice] = []
            for options in claim.requests:
                if not claim.understood or len(options) != 1 or options[0].amount is None:
                    return None
                sample = self._sample(options[0], slice_infos)
                if not sample or len(allocated) + options[0].amount > allocator.MAX_DEVICES_PER_CLAIM:
                    return None
                allocated += [sample] * options[0].amount
            solution.append(tuple(allocated))
        return tuple(solution)

    def _sample(self, request: Request, slice_infos: Sequence[SliceInfo]) -> AllocatedDevice | None:
        sample = None
        for slice_info in slice_infos:
            for device_info in self._selected(request, slice_info):
                consumed = capacity.consumption(request, device_info.device)
                if consumed is None:
                    continue
                if not slice_info.pool.unaffected or device_info.health.state == health.UNHEALTHY:
                    return None
                sample = sample or allocator.allocate(request, slice_info.pool, device_info, consumed)
                like = sample.device_info
                if (device_info.config, device_info.health.state, consumed or None) != (
                    like.config,
                    like.health.state,
                    sample.result.consumed,
                ):
                    return None
        return sample

    def search(self, node_devices: NodeDevices) -> Forecast:
        if not all(claim.understood for claim in self.claims):
            return Forecast((), SEARCH_LIMIT, open=True)
        forecast = self._search_in_order(node_devices)
        version = features.of(self.minor)
        if version.sorts_slices or forecast.open:
            return forecast
        slice_infos = [slice_info for slice_info in node_devices.slice_infos if self._serves(slice_info)]
        if version.allocates_from_incomplete_pools and not all(slice_info.pool.valid for slice_info in slice_infos):
            return Forecast(forecast.solutions, ORDER, open=True)
        if len(slice_infos) < 2 or not forecast.solutions:
            return forecast
        if len(slice_infos) > MAX_UNORDERED_SLICES:
            return Forecast(forecast.solutions, ORDER, open=True)
        orders = islice(permutations(slice_infos), 1, None)
        outcomes = [forecast, *(self._search_in_order(node_devices._replace(slice_infos=order)) for order in orders)]
        distinct = {_devices(solution): solution for outcome in outcomes for solution in outcome.solutions}
        doubt = forecast.doubt or (ORDER if len(distinct) > 1 else "")
        return Forecast(tuple(distinct.values()), doubt, any(outcome.open for outcome in outcomes))

    def obstacle(self, node_devices: NodeDevices) -> Solution | None:
        """What the claims would get but for taints and quarantines."""
        forecast = self._search_in_order(node_devices._replace(lenient=True))
        return forecast.solutions[0] if forecast.solutions else None

    def _search_in_order(self, node_devices: NodeDevices) -> Forecast:
        """A solution that rests on a doubtful selector may not be one, so the search goes on past it."""
        found: list[Solution] = []
        search = Allocator(self.claims, self.classes, node_devices, self.expired, self.match)
        try:
            for solution, doubtful in search.solutions():
                found.append(solution)
                if not doubtful:
                    return Forecast(tuple(found), SELECTOR if len(found) > 1 else "")
                if len(found) == MAX_SOLUTIONS:
                    return Forecast(tuple(found), SELECTOR, open=True)
        except SearchLimitExceeded:
            return Forecast(tuple(found), SEARCH_LIMIT, open=True)
        return Forecast(tuple(found), SELECTOR if found else "")

    def _serves(self, slice_info: SliceInfo) -> bool:
        return any(self._selected(request, slice_info) for request in self._requests())

    def _requests(self) -> Iterator[Request]:
        return (request for claim in self.claims for options in claim.requests for request in options)

    def _selected(self, request: Request, slice_info: SliceInfo) -> tuple[DeviceInfo, ...]:
        device_class = self.classes.get(request.device_class)
        if not device_class:
            return ()
        return slice_info.device_set.select(device_class.selectors + request.selectors, self.expired, self.match).items


def _devices(solution: Solution) -> tuple[object, ...]:
    return tuple((allocated.result.request, allocated.result.device) for claim in solution for allocated in claim)
