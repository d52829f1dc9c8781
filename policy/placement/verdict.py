"""The answer about one pod and one node."""

import math
import re
from dataclasses import dataclass, field
from enum import StrEnum

from policy.accounting.quota import DeviceCounts, QuotaLine
from policy.devices.allocator import AllocatedDevice
from policy.model import quantity
from policy.model.claim_statuses import ClaimStatus
from policy.model.quantity import NANO, Amounts
from policy.state.node_info import NodeInfo, Scale


class Reason(StrEnum):
    """Why a pod does not fit a node."""

    INSUFFICIENT = "Insufficient"
    SHARED_CLAIM = "SharedClaim"
    POD_LEVEL_EXCEEDED = "PodLevelExceeded"
    INVALID_MAPPING = "InvalidMapping"
    DEVICE_TAINTED = "DeviceTainted"
    DEVICE_UNHEALTHY = "DeviceUnhealthy"
    NO_DEVICES = "NoDevices"
    QUOTA_EXCEEDED = "QuotaExceeded"
    UNREADABLE = "Unreadable"
    DEVICES_HELD = "DevicesHeld"
    NODE_HELD = "NodeHeld"
    GANG = "WaitingForGang"


# The scheduler groups nodes by message and requeues the pod whenever the text changes,
# so a summary never holds an amount, a node or a device.
_SUMMARIES = {
    Reason.SHARED_CLAIM: "a claim that maps to node resources is reserved for another pod",
    Reason.POD_LEVEL_EXCEEDED: "containers and claims exceed the pod-level resources",
    Reason.INVALID_MAPPING: "the node resources of a claimed device cannot be worked out",
    Reason.DEVICE_TAINTED: "a claimed device has a taint that the claim does not tolerate",
    Reason.DEVICE_UNHEALTHY: "a claimed device is unhealthy",
    Reason.NO_DEVICES: "the claims cannot be allocated here",
    Reason.UNREADABLE: "the node is closed, as an object on it cannot be read",
    Reason.DEVICES_HELD: "the devices are held for another pod",
    Reason.NODE_HELD: "the node is held for a pod that has waited",
    Reason.GANG: "the pod's gang has no place for it here",
}
ABOUT_DEVICES = (Reason.NO_DEVICES, Reason.DEVICE_TAINTED, Reason.DEVICE_UNHEALTHY)
"""The reasons that other devices coming free could take away."""
UNKNOWN_NODE = "Node not yet in the ledger, counting claims"
OUR_SUMMARY = re.compile("|".join((", counting claims", *(f"{reason}: " for reason in _SUMMARIES))))
"""Finds a summary in the scheduler's account of why a pod is pending."""


@dataclass(slots=True, eq=False)
class PodCost:
    """What the pod costs if it gets these devices."""

    total: Amounts
    requested: Amounts
    needs: tuple[tuple[str, int], ...]
    """What must be free: the total and a pod slot, less the extended resources that DRA serves."""
    entries: tuple[ClaimStatus, ...] = ()
    allocated: tuple[AllocatedDevice, ...] = ()
    devices: DeviceCounts = ()
    healthy: bool = False
    doubt: str = ""
    points: dict[Scale, float] = field(default_factory=dict)
    claim_sizes: tuple[int, ...] = ()
    """How many of `allocated` belong to each claim: the allocated claims first, and then the new ones."""
    is_guess: bool = False
    """The allocator's pick could not be foreseen, so this is only the least that it could cost."""


@dataclass(slots=True, eq=False)
class Verdict:
    """Whether a pod fits a node, what it would cost there, and if it does not fit, why."""

    cost: PodCost
    reason: Reason | None = None
    summary: str = ""
    """The same on every node and call."""
    detail: str = ""
    resource: str = ""
    resolvable: bool = False
    """Evicting pods from the node could help."""
    dominant_size: float = math.inf
    """To compare with a node's `free_size`. Infinite for a refusal."""
    _shortages: dict[tuple[str, bool], "Verdict"] = field(default_factory=dict)
    ends_attempt: bool = False
    """The scheduler gives up on the pod here, and takes no other node either."""
    found_no_devices: bool = False
    """The allocator's search ran, and too few of the devices that the claims select are free."""

    def short_of(self, resource: str, resolvable: bool) -> "Verdict":
        key = (resource, resolvable)
        if key not in self._shortages:
            summary = f"Insufficient {resource}, counting claims"
            self._shortages[key] = Verdict(self.cost, Reason.INSUFFICIENT, summary, "", resource, resolvable)
        return self._shortages[key]

    def over(self, line: QuotaLine) -> "Verdict":
        need = line.need(self.cost.total, self.cost.devices)
        needed, used, hard = (quantity.format_amount(line.resource, amount) for amount in (need, line.used, line.hard))
        subject = f"{line.key} of quota {line.quota}"
        summary = f"QuotaExceeded: {subject}, counting claims"
        detail = f"{subject}: needs {needed}, {used} of {hard} used"
        return Verdict(self.cost, Reason.QUOTA_EXCEEDED, summary, detail, line.resource)

    def describe(self, node_info: NodeInfo) -> str:
        """The cause, with its amounts and names."""
        if self.reason is not Reason.INSUFFICIENT:
            return f"{self.reason}: {self.detail}" if self.reason else ""
        name = self.resource
        total = self.cost.total.get(name, NANO)
        requested = min(self.cost.requested.get(name, 0), total)
        amounts = (total, requested, total - requested, max(node_info.free.get(name, 0), 0), node_info.kept(name))
        need, spec, claimed, free, kept = (quantity.format_amount(name, amount) for amount in amounts)
        split = "" if name == "pods" else f" ({spec} requested + {claimed} claimed)"
        reserve = f" ({kept} more kept for DaemonSets)" if node_info.kept(name) else ""
        return f"Insufficient {name}: needs {need}{split}, {free} free{reserve}"


Outcomes = tuple[Verdict, ...]
"""A verdict for each pick that the allocator may make, before room and quota are considered."""


def summary_of(reason: Reason) -> str:
    return f"{reason}: {_SUMMARIES[reason]}"


def refuse(cost: PodCost, reason: Reason, detail: str) -> Verdict:
    return Verdict(cost, reason, summary_of(reason), detail)
