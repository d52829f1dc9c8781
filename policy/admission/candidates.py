"""The allocations that one request could get anywhere in the cluster, reduced to those that differ in cost.

Which devices are taken plays no part, as the pod may wait for any of them.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

from policy.accounting import charges
from policy.admission.doubts import Cause, Doubt
from policy.devices import allocator, capacity
from policy.devices.allocator import MAX_DEVICES_PER_CLAIM, AllocatedDevice
from policy.devices.pools import DeviceSet, Expired, Match, Pool
from policy.model.pod_resources import PodResources
from policy.model.quantity import Amounts
from policy.model.requests import Request
from policy.model.slices import PoolId

Allocation = tuple[AllocatedDevice, ...]
_Stock = frozenset[tuple[int, int]]
"""How many matching devices there are at each price, by the price's index."""

_ANY_POOL = Pool(PoolId("", ""))
_NO_CONTAINERS = PodResources((), {}, {}, {})


class Candidates(NamedTuple):
    """The cheapest and dearest allocations for one request."""

    allocations: tuple[Allocation, ...]
    listed: bool = True
    """They come from slices, and not from the policy's rules alone."""
    complete: bool = True
    """No real allocation could cost more than the dearest."""


class Survey:
    """Finds one request's candidates. It remembers each DeviceSet, so a call that ran out of time loses nothing."""

    def __init__(self, request: Request, selectors: tuple[str, ...], match: Match) -> None:
        self._request, self._selectors, self._match = request, selectors, match
        self._samples: list[AllocatedDevice] = []
        self._prices: dict[Hashable, int] = {}
        self._stocks: WeakKeyDictionary[DeviceSet, _Stock] = WeakKeyDictionary()

    def candidates(self, by_node: Mapping[str, Sequence[DeviceSet]], expired: Expired) -> Candidates:
        """Under the empty name are the slices that reach several nodes. Without the nodes we cannot tell which."""
        shared = _counts([self._stock(device_set, expired) for device_set in by_node.get("", ())])
        layouts = dict.fromkeys([tuple(device_sets) for node, device_sets in by_node.items() if node])
        stocks = {tuple([self._stock(device_set, expired) for device_set in layout]) for layout in layouts}
        nodes = [counts for counts in map(_counts, stocks) if counts]
        if self._request.amount is None:
            found = [self._take(counts, counts.total()) for counts in nodes if counts.total() <= MAX_DEVICES_PER_CLAIM]
            return Candidates(self._allocations([*found, *((index,) for index in shared)]), complete=not shared)
        amount, reachable = self._request.amount, [counts + shared for counts in nodes or [Counter()]]
        # If no node has enough, one that has may yet be added, with devices like these.
        enough = [c for c in reachable if c.total() >= amount] or [Counter(dict.fromkeys(c, amount)) for c in reachable]
        found = [choice for counts in enough if counts for choice in self._extremes(counts, amount)]
        return Candidates(self._allocations(found))

    def _stock(self, device_set: DeviceSet, expired: Expired) -> _Stock:
        if (known := self._stocks.get(device_set)) is not None:
            return known
        (matching, doubtful), errors = device_set.select_with_errors(self._selectors, expired, self._match)
        if len(doubtful) > len(errors):
            raise Doubt(Cause.UNCERTAIN, f"a selector of request {self._request.name} cannot be evaluated")
        counts: Counter[int] = Counter()
        usable = [device_info for device_info in matching if device_info.device.name not in errors]
        # We cannot see whether the scheduler steps in fractions, so such a device has two prices.
        for device_info, fractions in product(usable, {False, device_set.has_fractional_steps}):
            if (consumed := capacity.consumption(self._request, device_info.device, fractions)) is not None:
                key = (device_info.config, device_info.device.driver, tuple(consumed.items()))
                if key not in self._prices:
                    self._prices[key] = len(self._samples)
                    self._samples.append(allocator.allocate(self._request, _ANY_POOL, device_info, consumed))
                # Before 1.36 one request may take a shared device several times.
                counts[self._prices[key]] += (self._request.amount or 1) if device_info.device.shareable else 1
        stock = self._stocks[device_set] = frozenset(counts.items())
        return stock

    def _extremes(self, counts: Counter[int], amount: int) -> Iterable[tuple[int, ...]]:
        costs = {index: _cost(self._samples[index]) for index in counts}
        for resource in {name for cost in costs.values() for name in cost} or {"cpu"}:
            ranked = sorted(
                counts, key=lambda i: (costs[i].get(resource, 0), not self._samples[i].device_info.config.mirrored)
            )
            for order in (ranked, ranked[::-1]):
                yield self._take(Counter({index: counts[index] for index in order}), amount)

    def _take(self, counts: Counter[int], amount: int) -> tuple[int, ...]:
        return tuple(sorted(list(counts.elements())[:amount]))

    def _allocations(self, choices: Iterable[tuple[int, ...]]) -> tuple[Allocation, ...]:
        return tuple(tuple(self._samples[index] for index in choice) for choice in sorted(set(choices)))


def _counts(stocks: Iterable[_Stock]) -> Counter[int]:
    return sum((Counter(dict(stock)) for stock in stocks), Counter())


def _cost(device: AllocatedDevice) -> Amounts:
    return charges.charge(_NO_CONTAINERS, "", (), [device]).entry.total(containers=1)
