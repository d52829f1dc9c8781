"""Writes what a pod's claims cost into `spec.resources`, where the rest of the cluster will count it."""

from collections.abc import Iterable

from policy.accounting import quota
from policy.admission.autoscalers import PodAutoscaler
from policy.admission.doubts import Cause, Doubt
from policy.admission.least_cost import ClaimsCost
from policy.model import fields, pod_resources, quantity
from policy.model.fields import Json
from policy.model.limits import Quota
from policy.model.pod_resources import MARK, PodResources
from policy.model.pods import Pod
from policy.model.quantity import MILLI, NANO, Amounts

LABEL = "dra-extender/mirror"
"""Set to "false" on a pod or its namespace, it leaves the pod's resources alone.

Set to "true" on a pod, it has the pod mirrored whatever an autoscaler or a quota then makes of it.
"""
_PARTS = ("requests", "limits")
_QOS_RESOURCES = ("cpu", "memory")
_MAX_AMOUNT = (2**63 - 1) * MILLI
"""The scheduler counts thousandths in an int64."""


def opts_out(labels: Json) -> bool:
    return str(labels.get(LABEL)).lower() == "false"


def opts_in(labels: Json) -> bool:
    return str(labels.get(LABEL)).lower() == "true"


def misleads(pod: Pod, autoscaler: PodAutoscaler) -> bool:
    """True for a live pod whose figure misleads an autoscaler that sizes it, unless its author asked for that."""
    return not (pod.finished or pod.terminating or opts_in(pod.attributes.labels)) and autoscaler.is_misled_by(
        pod.resources
    )


def check_quotas(pod: Pod, cost: ClaimsCost, quotas: Iterable[Quota]) -> None:
    """Raises a Doubt if pod-level values would get the pod past a quota that refuses it.

    A quota on CPU or memory insists that every container states that value, but not once the pod has any pod-level
    value (`Constraints` in quota/v1/evaluator/core/pods.go). Our figure makes up only for a request that claims raise.
    """
    for found in (found for found in quotas if quota.covers(found, pod)):
        for key in found.hard:
            part, _, name = key.rpartition(".")
            if name not in _QOS_RESOURCES or part not in ("", *_PARTS) or (part != "limits" and name in cost.least):
                continue
            if any(name not in (c.limits if part == "limits" else c.requests) for c in pod.resources.containers):
                raise Doubt(Cause.QUOTA, f"the ResourceQuota {found.name} needs every container to state {key}")


def unmirrored(pod: Json) -> Json:
    """The pod without the values that an earlier pass wrote, as on reinvocation or in a copy of a running pod.

    If that leaves any pod-level value, somebody else has written there, and the pod is returned as it is.
    """
    metadata, spec = fields.section(pod, "metadata"), fields.section(pod, "spec")
    annotations = fields.section(metadata, "annotations")
    if MARK not in annotations:
        return pod
    ours = set(fields.text(annotations, MARK).split(","))
    # A sidecar that came after us may have made the server default further hugepages.
    ours |= {
        f"{part}.{name}"
        for name in _peak(pod_resources.parse_resources(spec))
        if _is_hugepages(name)
        for part in _PARTS
    }
    if not ours.issuperset(_keys(fields.section(spec, "resources"))):
        return pod
    return pod | {
        "metadata": metadata | {"annotations": {key: value for key, value in annotations.items() if key != MARK}},
        "spec": {key: value for key, value in spec.items() if key != "resources"},
    }


def mirrored(pod: Json, cost: ClaimsCost, gate: bool, guaranteed_too: bool = False, limited: bool = False) -> Json:
    """The pod with its pod-level values and our mark, or as it is if its claims cost nothing.

    `gate` says that the scheduler counts published costs itself, and refuses a pod-level figure below them.
    `guaranteed_too` says that no node has a static CPU or memory manager, and `limited` that the server will default
    pod-level limits.
    """
    if not cost.least:
        return pod
    metadata, spec = fields.section(pod, "metadata"), fields.section(pod, "spec")
    resources = pod_resources.parse_resources(spec)
    if _covers(resources, cost):
        return pod
    _check_eligible(metadata, spec)
    if gate and not cost.proved:
        raise Doubt(Cause.INEXACT, "DRANodeAllocatableResources is on, and no slices prove their exact cost")
    guaranteed = _is_guaranteed(resources)
    values = _values(resources, cost, guaranteed, guaranteed_too)
    if "resources" in spec and values["limits"].keys() >= set(_QOS_RESOURCES):
        raise Doubt(Cause.POD_LEVEL, "the pod has an empty spec.resources, and values there would change its QoS class")
    if limited and not guaranteed:
        values["limits"] |= _limits(resources, cost, values["requests"])
    written = {part: quantity.format_amounts(amounts) for part, amounts in values.items() if amounts}
    annotations = fields.section(metadata, "annotations") | {MARK: ",".join(_keys(written))}
    return pod | {"metadata": metadata | {"annotations": annotations}, "spec": spec | {"resources": written}}


def _covers(resources: PodResources, cost: ClaimsCost) -> bool:
    """Whether the pod's own pod-level requests have room for its containers and claims."""
    peak = _peak(resources)
    return all(resources.pod_requests.get(name, 0) >= peak.get(name, 0) + amount for name, amount in cost.least.items())


def _limits(resources: PodResources, cost: ClaimsCost, requests: Amounts) -> Amounts:
    """The server's default would leave the claims out, and could equal the requests and so make the pod Guaranteed."""
    peak = pod_resources.peak(resources.containers, lambda container: container.limits)
    limits = {
        name: quantity.round_up(peak[name] + cost.least.get(name, 0), MILLI if name == "cpu" else NANO)
        for name in _QOS_RESOURCES
        if all(container.limits.get(name) for container in resources.containers)
    }
    if all(limits.get(name) == requests[name] for name in _QOS_RESOURCES):
        limits["cpu"] += MILLI
    return limits


def _check_eligible(metadata: Json, spec: Json) -> None:
    if _keys(fields.section(spec, "resources")):
        raise Doubt(Cause.POD_LEVEL, "the pod has pod-level resources of its own, which must cover its claims")
    if "windows" in (
        fields.section(spec, "os").get("name"),
        fields.section(spec, "nodeSelector").get("kubernetes.io/os"),
    ):
        raise Doubt(Cause.UNSUPPORTED, "Windows pods cannot have pod-level resources")
    if "kubernetes.io/config.mirror" in fields.section(metadata, "annotations"):
        raise Doubt(Cause.UNSUPPORTED, "a static pod runs as its file says")


def _values(resources: PodResources, cost: ClaimsCost, guaranteed: bool, guaranteed_too: bool) -> dict[str, Amounts]:
    """CPU and memory always go together: the kubelet ranks a pod with any pod-level value by those values alone."""
    peak = _peak(resources)
    requests = {
        name: quantity.round_up(peak.get(name, 0) + cost.least.get(name, 0), MILLI if name == "cpu" else NANO)
        for name in _QOS_RESOURCES
    }
    # The containers' own hugepages are written too, as the server would default them.
    hugepages = {name: amount for name, amount in peak.items() if _is_hugepages(name)}
    exact = {
        n: a for n, a in cost.least.items() if _is_hugepages(n) and n not in cost.inexact and _is_whole_pages(n, a)
    }
    quantity.add(hugepages, exact)
    if not (exact or cost.least.keys() & set(_QOS_RESOURCES)):
        raise Doubt(Cause.INEXACT, "they cost only hugepages, and not an exact number of whole pages")
    if guaranteed and not (guaranteed_too or (cost.maps_cpu and "cpu" not in cost.inexact)):
        raise Doubt(Cause.GUARANTEED, "pod-level values would take a Guaranteed pod from the static CPU manager")
    if not any(requests.values()) and any(c.limits.get(n) for c in resources.containers for n in _QOS_RESOURCES):
        raise Doubt(Cause.UNSUPPORTED, "pod-level requests of zero would make the pod BestEffort")
    if requests["cpu"] > _MAX_AMOUNT or max((requests | hugepages).values()) > _MAX_AMOUNT * 1000:
        raise Doubt(Cause.UNSUPPORTED, "the amounts are too large for the scheduler to count")
    return {"requests": requests | hugepages, "limits": (requests if guaranteed else {}) | hugepages}


def _is_guaranteed(resources: PodResources) -> bool:
    return all(0 < c.limits.get(name, 0) == c.requests[name] for c in resources.containers for name in _QOS_RESOURCES)


def _is_whole_pages(resource: str, amount: int) -> bool:
    try:
        size = quantity.parse(resource.removeprefix("hugepages-"))
    except fields.Malformed:
        return False
    return size > 0 and size % NANO == 0 and amount % size == 0


def _is_hugepages(resource: str) -> bool:
    return resource.startswith("hugepages-")


def _peak(resources: PodResources) -> Amounts:
    return pod_resources.peak(resources.containers, lambda container: container.requests)


def _keys(values: Json) -> list[str]:
    return [f"{part}.{name}" for part in _PARTS for name in sorted(fields.section(values, part))]
