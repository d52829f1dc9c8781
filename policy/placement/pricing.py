"""Prices one set of devices for a pod, and finds what is wrong with it wherever the pod may go."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from policy.accounting import charges, footprint, quota
from policy.devices import health
from policy.devices.allocator import AllocatedDevice
from policy.model import matching
from policy.model.pod_resources import PodResources
from policy.model.quantity import NANO
from policy.placement import node_info, verdict
from policy.placement.demand import ClaimUse
from policy.placement.verdict import PodCost, Reason, Verdict

_UNALLOCATED = ("", "")


class ClaimDevices(NamedTuple):
    use: ClaimUse
    given: tuple[AllocatedDevice, ...]


def price(
    shape: PodResources,
    lines: Sequence[ClaimDevices],
    served: Collection[str],
    class_names: Mapping[str, str],
    doubt: str = "",
) -> Verdict:
    """`served` names the extended resources that DRA provides in place of the node."""
    priced = [charges.charge(shape, use.claim.key[1], use.aliases, given) for use, given in lines]
    entries = charges.settle(priced)
    total = footprint.total(shape, entries)
    devices = tuple([device for line in lines for device in line.given])
    counts = [
        # Pods that are alike share a bill, so only a claim that has its devices may be named in it.
        (_UNALLOCATED if use.claim.picks is None else use.claim.key, counted)
        for use, given in lines
        if (counted := quota.count_devices(use.claim.spec, (device.pick for device in given), class_names))
    ]
    bill = PodCost(
        total,
        footprint.total(shape),
        (*((name, total[name]) for name in sorted(total) if name not in served), ("pods", NANO)),
        entries,
        devices,
        tuple(counts),
        bool(devices) and all(device.item.health.state == health.HEALTHY for device in devices),
        doubt,
    )
    for (use, _), charge in zip(lines, priced, strict=True):
        name = use.claim.key[1]
        if charge.flaw:
            return verdict.refuse(bill, Reason.INVALID_MAPPING, f"claim {name}: {charge.flaw}")
        if charge.mapped and use.rival:
            return verdict.refuse(bill, Reason.SHARED_CLAIM, f"claim {name} is reserved for pod {use.rival}")
    if excess := footprint.pod_level_excess(shape, entries):
        return verdict.refuse(bill, Reason.POD_LEVEL_EXCEEDED, excess)
    return _inspect_devices(bill)


def _inspect_devices(bill: PodCost) -> Verdict:
    for pick, item in bill.given:
        if item.taints and (taint := matching.untolerated(item.taints, pick.tolerations)):
            return verdict.refuse(bill, Reason.DEVICE_TAINTED, f"device {pick.device} has the taint {taint}")
    for pick, item in bill.given:
        if item.findings and not pick.admin and (fault := item.fault):
            return verdict.refuse(bill, Reason.DEVICE_UNHEALTHY, f"device {pick.device}: {fault.message}")
    return Verdict(bill, bulk=node_info.bulk(bill.needs))
