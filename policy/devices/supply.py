"""Counts the devices that one request could have on a node, with no search."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from policy.devices.pools import Expired, Match, SliceInfo
from policy.model import matching
from policy.model.claims import ClaimKey
from policy.model.classes import DeviceClass
from policy.model.requests import Request
from policy.model.slices import PoolId


@dataclass(slots=True)
class Supply:
    """The devices of one node that one request selects, each under the first of these that is true of it."""

    request: Request
    incomplete: int = 0
    """In a pool that is incomplete or invalid."""
    broken: int = 0
    """Unhealthy, in quarantine, or with a taint that the request does not tolerate."""
    shareable: int = 0
    promised: int = 0
    """Held for a pod that has yet to get it."""
    taken: list[ClaimKey] = field(default_factory=list)
    """The claim that holds each."""
    free: int = 0
    shares: list[ClaimKey] = field(default_factory=list)
    """The claim that has each share of the shareable ones."""
    is_compute: bool = False
    """The taken ones are CPU, memory or hugepages."""
    lacking: int = 0
    """At least so many more would have to be free. Zero proves nothing, and is given wherever counting cannot."""

    @property
    def matching(self) -> int:
        return self.incomplete + self.broken + self.shareable + self.promised + len(self.taken) + self.free

    @property
    def needed(self) -> int:
        return self.matching or 1 if self.request.amount is None else self.request.amount


def count(
    request: Request,
    classes: Mapping[str, DeviceClass],
    slice_infos: Iterable[SliceInfo],
    expired: Expired,
    match: Match,
    promised: Container[tuple[PoolId, str]] = (),
    released: Container[ClaimKey] = (),
) -> Supply:
    supply = Supply(request)
    device_class = classes.get(request.device_class)
    selectors = device_class.selectors + request.selectors if device_class else ()
    for pool, source, device_set, _ in slice_infos if device_class else ():
        is_unusable = source.name in pool.unusable
        for device_info in device_set.select(selectors, expired, match).items:
            name = device_info.device.name
            if pool.overlay:
                device_info = pool.overlay.get(name, device_info)
            uses = pool.uses.get(name)
            if is_unusable:
                supply.incomplete += 1
            elif (device_info.findings and device_info.fault) or (
                device_info.taints and matching.untolerated(device_info.taints, request.tolerations)
            ):
                supply.broken += 1
            elif device_info.device.shareable:
                supply.shareable += 1
                supply.shares += [use.claim for use in uses or ()]
            elif promised and (pool.id, name) in promised:
                supply.promised += 1
            elif uses and uses[0].claim not in released:
                if not supply.taken:
                    supply.is_compute = device_info.config.is_compute
                supply.taken.append(uses[0].claim)
            else:
                supply.free += 1
    narrowed = request.amount is None and request.capacity  # `All` passes over devices too small.
    if not (supply.shareable or supply.incomplete or request.admin or narrowed):
        supply.lacking = max(supply.needed - supply.free, 0)
    return supply
