"""Prices one set of devices for a pod, and finds what is wrong with it wherever the pod may go."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from policy.accounting import charges, footprint, quota
from policy.devices import health
from policy.devices.allocator import AllocatedDevice
from policy.model import matching
from policy.model.pod_resources import PodResources
from policy.model.quantity import NANO
from policy.placement import verdict
from policy.placement.demand import ClaimUse
from policy.placement.verdict import PodCost, Reason, Verdict
from policy.state import node_info

_UNALLOCATED = ("", "")


class ClaimDevices(NamedTuple):
    """One claim of a pod, and the devices that it has or would get."""

    use: ClaimUse
    allocated: tuple[AllocatedDevice, ...]


def price(
    resources: PodResources,
    lines: Sequence[ClaimDevices],
    served: Collection[str],
    class_names: Mapping[str, str],
    doubt: str = "",
) -> Verdict:
    """`served` names the extended resources that DRA provides in place of the node."""
    priced = [charges.charge(resources, use.claim.key[1], use.aliases, allocated) for use, allocated in lines]
    entries = charges.apply_offsets(priced)
    total = footprint.total(resources, entries)
    devices = tuple([device for line in lines for device in line.allocated])
    counts = [
        # Pods that are alike share a PodCost, so only a claim that has its devices may be named in it.
        (_UNALLOCATED if use.claim.results is None else use.claim.key, counted)
        for use, allocated in lines
        if (counted := quota.count_devices(use.claim.spec, (device.result for device in allocated), class_names))
    ]
    cost = PodCost(
        total,
        footprint.requested(resources),
        (*((name, total[name]) for name in sorted(total) if name not in served), ("pods", NANO)),
        entries,
        devices,
        tuple(counts),
        bool(devices) and all(device.device_info.health.state == health.HEALTHY for device in devices),
        doubt,
        claim_sizes=tuple([len(line.allocated) for line in lines]),
    )
    for (use, _), charge in zip(lines, priced, strict=True):
        name = use.claim.key[1]
        if charge.mapping_error:
            return verdict.refuse(cost, Reason.INVALID_MAPPING, f"claim {name}: {charge.mapping_error}")
        if charge.mapped and use.rival:
            return verdict.refuse(cost, Reason.SHARED_CLAIM, f"claim {name} is reserved for pod {use.rival}")
    if excess := footprint.pod_level_excess(resources, entries):
        return verdict.refuse(cost, Reason.POD_LEVEL_EXCEEDED, excess)
    return _inspect_devices(cost)


def _inspect_devices(cost: PodCost) -> Verdict:
    for result, device_info in cost.allocated:
        if device_info.taints and (taint := matching.untolerated(device_info.taints, result.tolerations)):
            return verdict.refuse(cost, Reason.DEVICE_TAINTED, f"device {result.device} has the taint {taint}")
    for result, device_info in cost.allocated:
        if device_info.findings and not result.admin and (fault := device_info.fault):
            return verdict.refuse(cost, Reason.DEVICE_UNHEALTHY, f"device {result.device}: {fault.message}")
    return Verdict(cost, dominant_size=node_info.dominant_size(cost.needs))
