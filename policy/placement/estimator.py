"""What a pod would cost on each node, given the node's devices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from policy.accounting.charges import Find
from policy.devices.allocator import AllocatedDevice, Solution
from policy.devices.pools import Expired
from policy.devices.supply import Supply
from policy.model import matching
from policy.model.caches import BoundedDict
from policy.model.claims import Claim
from policy.model.classes import DeviceClass
from policy.model.pods import EXTENDED
from policy.placement import forecast_cache, pricing, verdict
from policy.placement.demand import ClaimUse, Demand
from policy.placement.forecast_cache import ForecastCache, NodeForecast
from policy.placement.pricing import ClaimDevices
from policy.placement.verdict import Outcomes, Reason, Verdict
from policy.state.node_info import NodeInfo

_NOTHING_NEW = NodeForecast((), (), ((),))


class PricingInputs(NamedTuple):
    """What pricing needs to know that does not depend on the node."""

    classes: Mapping[str, DeviceClass]
    find: Find
    class_names: Mapping[str, str]
    """Quota's name for each DeviceClass."""


class CostEstimator:
    """Prices each NodeForecast once for one pod. Pods that differ only in their claims' names can share one."""

    def __init__(self, demand: Demand, inputs: PricingInputs, forecasts: ForecastCache) -> None:
        self._demand, self._inputs, self._forecasts = demand, inputs, forecasts
        self.new_claims = forecasts.new_claims
        self._new = [use for use in demand.claims if use.claim.results is None]
        self._allocated = [
            ClaimDevices(
                use, tuple(AllocatedDevice(result, inputs.find(result.device)) for result in use.claim.results)
            )
            for use in demand.claims
            if use.claim.results is not None
        ]
        self._known: BoundedDict[NodeForecast, Outcomes] = BoundedDict(forecast_cache.MAX_REMEMBERED)

    def estimates(self, node_infos: Sequence[NodeInfo], expired: Expired, late_is_open: bool = False) -> list[Outcomes]:
        known = self._known.get
        if self._new or self._demand.backed:
            forecasts = self._forecasts.node_forecasts(node_infos, expired, late_is_open)
            estimates = [known(f) or self._estimate(f) for f in forecasts]
        else:
            estimates = [known(_NOTHING_NEW) or self._estimate(_NOTHING_NEW)] * len(node_infos)
        for (claim, _, _), _ in self._allocated:
            if claim.reach is not None:
                estimates = [self._within_reach(claim, *pair) for pair in zip(node_infos, estimates, strict=True)]
        return estimates

    def supplies(self, node_info: NodeInfo, expired: Expired) -> list[list[Supply]]:
        return self._forecasts.supplies(node_info, expired)

    def lacks(self, node_info: NodeInfo, expired: Expired) -> bool:
        """True if counting alone shows that the node has too few free devices."""
        return any(all(supply.lacking for supply in options) for options in self.supplies(node_info, expired))

    def _within_reach(self, claim: Claim, node_info: NodeInfo, outcomes: Outcomes) -> Outcomes:
        if outcomes[0].ends_attempt or matching.selects_node(claim.reach, node_info.node.name, node_info.node.labels):
            return outcomes
        detail = f"claim {claim.key[1]} is allocated for another node"
        return (verdict.refuse(outcomes[0].cost, Reason.NO_DEVICES, detail),)

    def _estimate(self, node_forecast: NodeForecast) -> Outcomes:
        options = [self._price(node_forecast, solution) for solution in node_forecast.solutions]
        if node_forecast.open:
            options.append(least := self._price(node_forecast, node_forecast.fallback))
            least.cost.is_guess = True
            least.cost.allocated = tuple(device for line in self._allocated for device in line.allocated)
        if not options:
            obstacle = self._price(node_forecast, node_forecast.fallback)
            options.append(obstacle if node_forecast.fallback and obstacle.reason else self._lack(node_forecast))
        outcomes = self._known[node_forecast] = tuple(sorted(options, key=lambda option: option.reason is not None))
        return outcomes

    def _lack(self, node_forecast: NodeForecast) -> Verdict:
        claims = [use.claim for use in self._uses(node_forecast)]
        fault = node_forecast.error or self._missing_class(claims)
        detail = fault or f"no free devices satisfy claim {' and '.join(claim.key[1] for claim in claims)}"
        lack = verdict.refuse(self._price(node_forecast, None).cost, Reason.NO_DEVICES, detail)
        lack.ends_attempt, lack.found_no_devices = bool(node_forecast.error), not fault
        return lack

    def _missing_class(self, claims: list[Claim]) -> str:
        for claim in claims:
            for options in claim.spec.requests:
                if options and not any(request.device_class in self._inputs.classes for request in options):
                    return f"claim {claim.key[1]} needs the DeviceClass {options[0].device_class}, which is missing"
        return ""

    def _uses(self, node_forecast: NodeForecast) -> list[ClaimUse]:
        extended = [Claim(("", "extended-resources"), spec) for spec in node_forecast.specs[len(self._new) :]]
        return self._new + [ClaimUse(claim, (EXTENDED,), "") for claim in extended]

    def _price(self, node_forecast: NodeForecast, solution: Solution | None) -> Verdict:
        """With no solution, the new claims cost nothing."""
        new = (
            [ClaimDevices(*pair) for pair in zip(self._uses(node_forecast), solution, strict=True)] if solution else []
        )
        served = [request.name for request in node_forecast.served]
        return pricing.price(
            self._demand.resources, self._allocated + new, served, self._inputs.class_names, node_forecast.doubt
        )
