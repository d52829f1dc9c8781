"""Foresees which devices the scheduler's allocator will give a pod's new claims on one node."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations, product
from typing import NamedTuple

from policy.devices import allocator, capacity, health, pools
from policy.devices.allocator import (
    AllocatedDevice,
    Allocator,
    NodeDevices,
    SearchLimitExceeded,
    SelectorFailed,
    Solution,
    Variant,
)
from policy.devices.pools import DeviceInfo, Expired, Match, SliceInfo
from policy.model import features
from policy.model.classes import DeviceClass
from policy.model.requests import ClaimSpec, Request

MAX_SOLUTIONS = 24
MAX_UNORDERED_SLICES = 4

SELECTOR, ORDER, SEARCH_LIMIT = "selector", "order", "bound"
GATE, UNKNOWN_FIELD = "gate", "field"


class Forecast(NamedTuple):
    """The allocations that a pod's new claims may get on one node."""

    solutions: tuple[Solution, ...]
    """The allocator will pick one of these, the first being the likeliest."""
    doubt: str = ""
    """Why we cannot tell which."""
    open: bool = False
    """It may also pick something else."""
    error: str = ""
    """With no solution: the selector on which the allocator would give up."""


class Forecaster(NamedTuple):
    """Runs the Allocator in each order that this Kubernetes version might use."""

    claims: Sequence[ClaimSpec]
    classes: Mapping[str, DeviceClass]
    minor: int
    expired: Expired
    match: Match = pools.match_in_process
    offered: bool = False
    """The scheduler has found devices on the node. It may be a version behind the API server."""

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
            device_set = slice_info.device_set
            for device_info in self._selected(request, slice_info):
                if device_set.has_fractional_steps or not device_info.device.understood:
                    return None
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
            return Forecast((), UNKNOWN_FIELD, open=True)
        slice_infos = node_devices.slice_infos
        forecast = _any_of([self._search(node_devices, variant) for variant in self._variants(slice_infos)], GATE)
        if any(not slice_info.device_set.understood and self._serves(slice_info) for slice_info in slice_infos):
            return Forecast(forecast.solutions, UNKNOWN_FIELD, open=True)
        return forecast

    def _variants(self, slice_infos: Sequence[SliceInfo]) -> list[Variant]:
        """Those that could make a difference here, the likeliest first."""
        version, device_sets = features.of(self.minor), [slice_info.device_set for slice_info in slice_infos]
        fractional = version.may_step_in_fractions and any(s.has_fractional_steps for s in device_sets)
        older = self.offered and version.all_includes_used_up and any(r.amount is None for r in self._requests())
        choices = product(
            (False, True) if fractional else (False,),
            (True, False) if any(s.has_groups for s in device_sets) else (True,),
            (True, False) if older else (version.all_includes_used_up,),
        )
        return [Variant(*choice, faulty_withheld=not self.offered) for choice in choices]

    def _search(self, node_devices: NodeDevices, variant: Variant) -> Forecast:
        forecast = self._search_in_order(node_devices, variant)
        version = features.of(self.minor)
        if forecast.open or (version.sorts_slices and not self._may_pay_for_another_order(node_devices.slice_infos)):
            return forecast
        slice_infos = [slice_info for slice_info in node_devices.slice_infos if self._serves(slice_info)]
        if version.allocates_from_incomplete_pools and not all(slice_info.usable for slice_info in slice_infos):
            return Forecast(forecast.solutions, ORDER, open=True)
        if len(slice_infos) < 2 or not (forecast.solutions or forecast.error):
            return forecast
        if len(slice_infos) > MAX_UNORDERED_SLICES:
            return Forecast(forecast.solutions, ORDER, open=True)
        orders = islice(permutations(slice_infos), 1, None)
        others = (self._search_in_order(node_devices._replace(slice_infos=order), variant) for order in orders)
        return _any_of([forecast, *others], ORDER)

    def _may_pay_for_another_order(self, slice_infos: Sequence[SliceInfo]) -> bool:
        """True if a scheduler that does not sort slices could pick devices of another worth on an offered node.

        With consumable capacity and binding conditions both off, even 1.36 uses an older allocator that does not
        sort. We cannot see its gates, but a device that uses either feature shows that one is on.
        """
        if not self.offered or len(slice_infos) < 2:
            return False
        selected = [info for s in slice_infos for request in self._requests() for info in self._selected(request, s)]
        if any(info.device.shareable or info.device.binds_late for info in selected):
            return False
        return any(not _is_worth_the_same(info, selected[0]) for info in selected)

    def obstacle(self, node_devices: NodeDevices) -> Solution | None:
        """What the claims would get but for taints and quarantines."""
        forecast = self._search_in_order(
            node_devices._replace(lenient=True), self._variants(node_devices.slice_infos)[0]
        )
        return forecast.solutions[0] if forecast.solutions else None

    def _search_in_order(self, node_devices: NodeDevices, variant: Variant) -> Forecast:
        """A solution that rests on a doubtful selector may not be one, so the search goes on past it."""
        found: list[Solution] = []
        search = Allocator(self.claims, self.classes, node_devices, self.expired, self.match, variant)
        try:
            for solution, doubtful in search.solutions():
                found.append(solution)
                if not doubtful:
                    return Forecast(tuple(found), SELECTOR if len(found) > 1 else "")
                if len(found) == MAX_SOLUTIONS:
                    return Forecast(tuple(found), SELECTOR, open=True)
        except SelectorFailed as error:
            return Forecast(tuple(found), SELECTOR) if found else Forecast((), error=str(error))
        except SearchLimitExceeded:
            return Forecast(tuple(found), SEARCH_LIMIT, open=True)
        return Forecast(tuple(found), SELECTOR if found else "")

    def _serves(self, slice_info: SliceInfo) -> bool:
        return any(self._selected(request, slice_info) for request in self._requests())

    def _requests(self) -> Iterator[Request]:
        return (request for claim in self.claims for options in claim.requests for request in options)

    def _selected(self, request: Request, slice_info: SliceInfo) -> tuple[DeviceInfo, ...]:
        if self.expired():
            raise pools.OutOfTime
        device_class = self.classes.get(request.device_class)
        if not device_class:
            return ()
        return slice_info.device_set.select(device_class.selectors + request.selectors, self.expired, self.match).items


def _is_worth_the_same(one: DeviceInfo, other: DeviceInfo) -> bool:
    if not (one.config.mappings or other.config.mappings):
        return True
    return (one.config, one.device.capacity) == (other.config, other.device.capacity)


def _any_of(forecasts: list[Forecast], doubt: str) -> Forecast:
    """For an allocator that may behave in any of several ways. `doubt` applies if they differ."""
    if len(forecasts) == 1:
        return forecasts[0]
    distinct = {_devices(solution): solution for forecast in forecasts for solution in forecast.solutions}
    differ = len(distinct) > 1 or (distinct and not all(forecast.solutions for forecast in forecasts))
    return Forecast(
        tuple(distinct.values()),
        forecasts[0].doubt or (doubt if differ else ""),
        any(forecast.open for forecast in forecasts),
        "" if distinct else forecasts[0].error,
    )


def _devices(solution: Solution) -> tuple[object, ...]:
    results = (allocated.result for claim in solution for allocated in claim)
    return tuple((result.request, result.device, *(result.consumed or {}).items()) for result in results)
