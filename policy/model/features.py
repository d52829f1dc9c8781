"""How Kubernetes versions differ, in all that matters to us. No other code compares version numbers."""

from functools import cache
from typing import NamedTuple

LATEST_MINOR = 37
"""The version that we assume when there is no cluster to ask."""
IDLE_DEVICE_BUG = (
    "kube-scheduler 1.34 checks a shared device's capacity against the first device of its slice. Once that one "
    'is full, it leaves the others idle and says "cannot allocate all claims". 1.36 does not.'
)


class Features(NamedTuple):
    """The behaviour of one minor version."""

    allocates_from_incomplete_pools: bool
    sorts_slices: bool
    """The allocator walks pools and slices by name, and not in a map's order."""
    authorizes_claim_binding: bool
    """Writing a claim's allocation needs the `resourceclaims/binding` permission."""
    resizes_whole_pods: bool
    """A pod being resized counts at the largest of its totals, and not with each container at its largest."""
    all_includes_used_up: bool
    """`All` fails if a shared device has too little left, where it used to pass that device over."""
    may_step_in_fractions: bool
    """The gate DRAFractionalCapacityRange exists. We cannot see whether it is on."""
    checks_first_device_capacity: bool
    """A bug: the allocator checks a request's nth pick against the slice's nth device."""
    leaks_counters: bool
    """A bug: the allocator spends shared counters on a device that it then does not take."""
    reports_health_by_alias: bool
    """The kubelet reports on a claim whatever name the pod gives it."""
    is_supported: bool
    charges_extended_quota: bool = False
    """A claim also counts against the quota on its class's extended resource."""
    defaults_pod_limits: bool = False
    """After admission, a pod with pod-level requests gets a limit for each resource that all its containers limit."""
    applies_rules_without_selector: bool = False
    """A bug: the scheduler applies a DeviceTaintRule that has no selector to every device."""
    checks_declared_features: bool = False
    """The scheduler keeps a pod off nodes that do not declare the features which it needs."""


@cache
def of(minor: int) -> Features:
    return Features(
        allocates_from_incomplete_pools=minor < 35,
        sorts_slices=minor >= 36,
        authorizes_claim_binding=minor >= 36,
        resizes_whole_pods=minor >= 37,
        all_includes_used_up=minor >= 37,
        may_step_in_fractions=minor >= 37,
        checks_first_device_capacity=minor < 35,
        leaks_counters=minor < 37,
        reports_health_by_alias=minor >= 35,
        is_supported=34 <= minor <= LATEST_MINOR,
        charges_extended_quota=minor >= 35,
        checks_declared_features=minor >= 36,
        defaults_pod_limits=minor >= 37,
        applies_rules_without_selector=minor < 38,
    )
