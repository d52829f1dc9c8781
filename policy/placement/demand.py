"""What a pod asks of any node."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from policy.accounting import charges, footprint
from policy.model import classes
from policy.model.claims import Claim, ClaimKey
from policy.model.classes import DeviceClass
from policy.model.pod_resources import PodResources
from policy.model.pods import EXTENDED, Pod
from policy.model.quantity import NANO
from policy.model.requests import Request
from policy.placement.forecast_cache import NewClaims


class ClaimUse(NamedTuple):
    """A claim, and the names by which one pod refers to it."""

    claim: Claim
    aliases: tuple[str, ...]
    rival: str
    """Another consumer for which the claim is reserved."""


class Demand(NamedTuple):
    """A pod's resources, its claims, and the extended resources that DRA could serve it."""

    resources: PodResources
    claims: tuple[ClaimUse, ...]
    backed: tuple[Request, ...]

    def new_claims(self) -> NewClaims:
        specs = tuple([use.claim.spec for use in self.claims if use.claim.results is None])
        return NewClaims(specs, self.backed, any(EXTENDED in use.aliases for use in self.claims))

    def likeness(self) -> Hashable | None:
        """Equal for pods that cost the same on every node. None if an allocation sets this one apart."""
        if any(use.claim.results is not None for use in self.claims):
            return None
        by_name = sorted(range(len(self.claims)), key=lambda index: self.claims[index].claim.key)
        return self.resources, self.backed, *by_name, *((use.aliases, use.claim.spec) for use in self.claims)


def demand_of(
    pod: Pod,
    claims: Sequence[Claim],
    extended: Mapping[str, str],
    binding: bool = False,
    members: Mapping[ClaimKey, str] | None = None,
) -> Demand:
    """By the time of binding the pod is a consumer itself, so then any other one is a rival.

    A claim that a PodGroup reserves does not list its pods, so `members` names one that uses it already.
    """
    uses, aliases = [], charges.aliases_by_claim(pod)
    for claim in claims:
        others = [consumer.name or consumer.uid for consumer in claim.consumers if not pod.is_consumer(consumer)]
        contested = others and (binding or len(others) == len(claim.consumers))
        rival = others[0] if contested else (members or {}).get(claim.key, "")
        uses.append(ClaimUse(claim, aliases.get(claim.key[1], ()), rival))
    total = footprint.total(pod.resources)
    backed = tuple([Request(name, extended[name], total[name] // NANO) for name in sorted(total) if name in extended])
    return Demand(pod.resources, tuple(uses), backed)


def extended_resources(device_classes: Iterable[DeviceClass]) -> dict[str, str]:
    """The class behind each extended resource: the newest that names it, then the first by name."""
    by_name = sorted(device_classes, key=lambda c: c.name, reverse=True)
    named = {c.extended_resource: c.name for c in sorted(by_name, key=lambda c: c.created) if c.extended_resource}
    return named | {classes.IMPLICIT_RESOURCE_PREFIX + c.name: c.name for c in by_name}
