"""What a pod would cost on each node, given the node's devices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from policy.accounting.charges import Find
from policy.devices.allocator import AllocatedDevice, Solution
from policy.devices.pools import Expired
from policy.model import matching
from policy.model.claims import Claim
from policy.model.classes import DeviceClass
from policy.model.pods import EXTENDED
from policy.placement import forecast_cache, pricing, verdict
from policy.placement.demand import ClaimUse, Demand
from policy.placement.forecast_cache import ForecastCache, NodeForecast
from policy.placement.node_info import NodeInfo
from policy.placement.pricing import ClaimDevices
from policy.placement.verdict import Outcomes, Reason, Verdict

_NOTHING_NEW = NodeForecast((), (), ((),))


class PricingInputs(NamedTuple):
    """What does not depend on the node."""

    classes: Mapping[str, DeviceClass]
    find: Find
    class_names: Mapping[str, str]
    """Quota's name for each DeviceClass."""


class CostEstimator:
    """Prices each of a scout's prospects once. Alike pods can share one, where claims' names do not matter."""

    def __init__(self, demand: Demand, world: PricingInputs, scout: ForecastCache) -> None:
        self._demand, self._world, self._scout = demand, world, scout
        self._new = [use for use in demand.claims if use.claim.picks is None]
        self._allocated = [
            ClaimDevices(use, tuple(AllocatedDevice(pick, world.find(pick.device)) for pick in use.claim.picks))
            for use in demand.claims
            if use.claim.picks is not None
        ]
        self._known: dict[NodeForecast, Outcomes] = {}

    def quotes(self, rooms: Sequence[NodeInfo], expired: Expired) -> list[Outcomes]:
        prospects = self._scout.prospects(rooms, expired) if self._new or self._demand.backed else [_NOTHING_NEW]
        known = self._known.get
        if prospects and prospects.count(prospects[0]) == len(prospects):
            quotes = [known(prospects[0]) or self._quote(prospects[0])] * len(rooms)
        else:
            quotes = [known(prospect) or self._quote(prospect) for prospect in prospects]
        for (claim, _, _), _ in self._allocated:
            if claim.reach is not None:
                quotes = [self._within_reach(claim, *pair) for pair in zip(rooms, quotes, strict=True)]
        return quotes

    def _within_reach(self, claim: Claim, room: NodeInfo, quote: Outcomes) -> Outcomes:
        if matching.selects_node(claim.reach, room.node.name, room.node.labels):
            return quote
        detail = f"claim {claim.key[1]} is allocated for another node"
        return (verdict.refuse(quote[0].bill, Reason.NO_DEVICES, detail),)

    def _quote(self, prospect: NodeForecast) -> Outcomes:
        options = [self._price(prospect, solution) for solution in prospect.solutions]
        if prospect.open:
            options.append(least := self._price(prospect, prospect.fallback))
            least.bill.given = tuple(device for line in self._allocated for device in line.given)
        if not options:
            obstacle = self._price(prospect, prospect.fallback)
            lack = verdict.refuse(self._price(prospect, None).bill, Reason.NO_DEVICES, self._lack(prospect))
            options.append(obstacle if prospect.fallback and obstacle.reason else lack)
        if len(self._known) > forecast_cache.MAX_REMEMBERED:
            self._known.clear()
        quote = self._known[prospect] = tuple(sorted(options, key=lambda option: option.reason is not None))
        return quote

    def _lack(self, prospect: NodeForecast) -> str:
        claims = [use.claim for use in self._uses(prospect)]
        for claim in claims:
            for options in claim.spec.requests:
                if options and not any(request.device_class in self._world.classes for request in options):
                    return f"claim {claim.key[1]} needs the DeviceClass {options[0].device_class}, which is missing"
        return f"no free devices satisfy claim {' and '.join(claim.key[1] for claim in claims)}"

    def _uses(self, prospect: NodeForecast) -> list[ClaimUse]:
        extended = [Claim(("", "extended-resources"), spec) for spec in prospect.specs[len(self._new) :]]
        return self._new + [ClaimUse(claim, (EXTENDED,), "") for claim in extended]

    def _price(self, prospect: NodeForecast, solution: Solution | None) -> Verdict:
        """With no solution, the new claims cost nothing."""
        new = [ClaimDevices(*pair) for pair in zip(self._uses(prospect), solution, strict=True)] if solution else []
        served = [request.name for request in prospect.served]
        return pricing.price(self._demand.shape, self._allocated + new, served, self._world.class_names, prospect.doubt)
