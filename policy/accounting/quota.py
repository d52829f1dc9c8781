"""ResourceQuota arithmetic that counts claims."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from policy.model import quantity
from policy.model.claims import ClaimKey, DeviceResult
from policy.model.limits import Quota
from policy.model.pods import Pod
from policy.model.quantity import NANO, Amounts
from policy.model.requests import ClaimSpec

DeviceCounts = tuple[tuple[ClaimKey, Amounts], ...]
"""For each claim, its devices by the name that their class is mapped to."""


class QuotaLine(NamedTuple):
    """One limit of one ResourceQuota, and how much of it is used."""

    quota: str
    key: str
    resource: str
    counts_devices: bool
    hard: int
    used: int
    paid: Collection[ClaimKey]
    """Claims already charged to this quota, which a further pod shares for free."""

    def need(self, total: Amounts, devices: DeviceCounts) -> int:
        if self.counts_devices:
            return sum(counts.get(self.resource, 0) for claim, counts in devices if claim not in self.paid)
        return total.get(self.resource, 0)

    def exceeded_by(self, total: Amounts, devices: DeviceCounts) -> bool:
        need = self.need(total, devices)
        return need > 0 and self.used + need > self.hard


def covers(quota: Quota, pod: Pod) -> bool:
    if not quota.scopes:
        return True
    resources, attributes = pod.resources, pod.attributes
    sizes = [
        resources.pod_requests,
        resources.pod_limits,
        *(s for c in resources.containers for s in (c.requests, c.limits)),
    ]
    best_effort = not any(size.get("cpu") or size.get("memory") for size in sizes)
    facts = {
        "Terminating": attributes.has_deadline,
        "NotTerminating": not attributes.has_deadline,
        "BestEffort": best_effort,
        "NotBestEffort": not best_effort,
        "CrossNamespacePodAffinity": attributes.crosses_namespaces,
    }
    return all(
        scope.holds(attributes.priority_class or None) if scope.key == "PriorityClass" else facts.get(scope.key)
        for scope in quota.scopes
    )


def count_devices(spec: ClaimSpec, results: Iterable[DeviceResult], class_names: Mapping[str, str]) -> Amounts:
    counts: Amounts = {}
    for result in results if class_names else ():
        request = spec.request(result.request)
        if request and not result.admin and (name := class_names.get(request.device_class)):
            counts[name] = counts.get(name, 0) + NANO
    return counts


def quota_lines(
    quota: Quota, used: Amounts, devices: Amounts, paid: Collection[ClaimKey], device_names: Collection[str]
) -> list[QuotaLine]:
    """The lines of a quota that we enforce."""
    lines = []
    for key, hard in quota.hard.items():
        resource = key.removeprefix("requests.")
        if quantity.is_compute(resource):
            lines.append(QuotaLine(quota.name, key, resource, False, hard, used.get(resource, 0), paid))
        elif resource != key and resource in device_names:
            lines.append(QuotaLine(quota.name, key, resource, True, hard, devices.get(resource, 0), paid))
    return lines
