"""The least that a pod's claims can cost, by the ledger's own arithmetic."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from policy.accounting import charges
from policy.admission.candidates import Allocation, Candidates
from policy.admission.doubts import Cause, Doubt
from policy.devices.pools import Expired
from policy.model import quantity
from policy.model.claim_statuses import ClaimStatus
from policy.model.pod_resources import PodResources
from policy.model.quantity import Amounts


class ClaimChoices(NamedTuple):
    """One claim of a pod, and what each of its requests could be given. A real allocation is the only choice."""

    name: str
    aliases: tuple[str, ...]
    requests: tuple[Candidates, ...]
    shared: bool = False
    """Another pod reserves the claim and has paid for its mappings, so this one pays only overhead."""


class ClaimsCost(NamedTuple):
    """What a pod's claims add to its containers, after mirrored requests have offset them."""

    least: Amounts
    inexact: frozenset[str] = frozenset()
    """The resources of which they may take more."""
    proved: bool = True
    """Slices or a real allocation show every cost, and each is exact."""
    maps_cpu: bool = False
    """Some of the CPU is a device's mapping, and not overhead."""


def least_cost(resources: PodResources, claims: Sequence[ClaimChoices], expired: Expired) -> ClaimsCost:
    """Each resource is settled on its own: the cheapest devices for CPU need not be the cheapest for memory."""
    alone: dict[tuple[int, int], list[Amounts]] = {}
    for i, claim in enumerate(claims):
        for j, request in enumerate(claim.requests):
            alone[i, j] = []
            for choice in request.allocations:
                if expired():
                    raise Doubt(Cause.TIMEOUT, "its claims take too long to price")
                alone[i, j].append(_total(_entries(resources, [(claim, choice)])))
    every = [request for claim in claims for request in claim.requests]
    devices = [device for request in every for allocation in request.allocations for device in allocation]
    names = {mapping.resource for device in devices for mapping in device.device_info.config.mappings or ()}
    least: Amounts = {}
    inexact, maps_cpu = set(), False
    for name in filter(quantity.is_compute, names):
        cheapest, dearest = (_entries(resources, _choose(claims, alone, name, sign)) for sign in (1, -1))
        least[name] = _total(cheapest).get(name, 0)
        if least[name] != _total(dearest).get(name, 0) or any(_may_take_more(request, name) for request in every):
            inexact.add(name)
        maps_cpu = maps_cpu or (name == "cpu" and any(entry.mapping.get(name) for entry in cheapest))
    proved = not inexact and all(request.listed and request.complete for request in every)
    return ClaimsCost({name: amount for name, amount in least.items() if amount}, frozenset(inexact), proved, maps_cpu)


def _may_take_more(request: Candidates, resource: str) -> bool:
    mappings = (
        m for allocation in request.allocations for d in allocation for m in d.device_info.config.mappings or ()
    )
    return not request.complete and any(mapping.resource == resource for mapping in mappings)


def _choose(
    claims: Sequence[ClaimChoices], alone: Mapping[tuple[int, int], list[Amounts]], resource: str, sign: int
) -> list[tuple[ClaimChoices, Allocation]]:
    """Among choices that requests offset alike, the one with the fewest devices uses up the least of them."""

    def best(i: int, j: int, request: Candidates) -> Allocation:
        ranks = [
            (sign * cost.get(resource, 0), sign * len(a))
            for cost, a in zip(alone[i, j], request.allocations, strict=True)
        ]
        return request.allocations[ranks.index(min(ranks))]

    return [
        (claim, tuple(device for j, request in enumerate(claim.requests) for device in best(i, j, request)))
        for i, claim in enumerate(claims)
    ]


def _entries(resources: PodResources, chosen: Sequence[tuple[ClaimChoices, Allocation]]) -> tuple[ClaimStatus, ...]:
    priced = []
    for claim, allocation in chosen:
        charge = charges.charge(resources, claim.name, claim.aliases, allocation)
        if charge.mapping_error:
            raise Doubt(Cause.UNCERTAIN, f"the cost of claim {claim.name} cannot be worked out: {charge.mapping_error}")
        priced.append(charge._replace(entry=charge.entry._replace(mapping={}), mirrored={}) if claim.shared else charge)
    return charges.apply_offsets(priced)


def _total(entries: Sequence[ClaimStatus]) -> Amounts:
    return quantity.total(entry.total() for entry in entries)
