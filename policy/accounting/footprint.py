"""A pod's total of each resource: its containers and its claims together."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

from policy.model import features, pod_resources, quantity
from policy.model.claim_statuses import ClaimStatus
from policy.model.features import LATEST_MINOR
from policy.model.pod_resources import Container, PodResources, StatusResources
from policy.model.quantity import MILLI, NANO, Amounts


def total(
    resources: PodResources,
    entries: Sequence[ClaimStatus] = (),
    status_resources: StatusResources | None = None,
    recorded: Collection[str] = (),
    minor: int = LATEST_MINOR,
    bound: bool = False,
) -> Amounts:
    """Rounded once, and without zeros. The result is shared between pods: do not change it.

    `recorded` names the claims that have a status entry, which the kubelet's own figures include. A pod-level request
    replaces containers and claims. But it never lowers them for a marked pod, nor for a `bound` one, whose owner
    could have removed the mark.
    """
    if not entries:
        return _total(resources, status_resources, (), (), minor, resources.mirrored)
    seen = quantity.total(entry.total() for entry in entries if entry.claim in recorded)
    unseen = quantity.total(entry.total() for entry in entries if entry.claim not in recorded)
    floor = bound or resources.mirrored
    return _total(resources, status_resources, tuple(seen.items()), tuple(unseen.items()), minor, floor)


def requested(
    resources: PodResources, status_resources: StatusResources | None = None, minor: int = LATEST_MINOR
) -> Amounts:
    """The total without claims. For a marked pod, that leaves out the pod-level values that stand for them."""
    if resources.mirrored:
        return _unmirrored(resources, status_resources, minor)
    return _total(resources, status_resources, (), (), minor, False)


def hidden(resources: PodResources, total: Amounts, requested: Amounts) -> Amounts:
    """The part of a pod's total that neither its containers' nor its pod-level requests show."""
    whole, overhead = resources.pod_requests, resources.overhead
    return {
        name: excess
        for name, amount in total.items()
        if (excess := amount - max(requested.get(name, 0), whole.get(name, 0) + overhead.get(name, 0))) > 0
    }


@lru_cache(4096)
def _unmirrored(resources: PodResources, status_resources: StatusResources | None, minor: int) -> Amounts:
    return _with_overhead(resources, _containers(resources, _less_overhead(resources, status_resources), {}, minor))


def as_counted(resources: PodResources, status: StatusResources | None) -> PodResources:
    """With each container's requests as they count during a resize. Only so much can offset a mirrored claim."""
    if not status:
        return resources
    containers = tuple(container._replace(requests=_most(container, status)) for container in resources.containers)
    return replace(resources, containers=containers)


@lru_cache(16384)
def _total(
    resources: PodResources,
    status: StatusResources | None,
    seen: tuple[tuple[str, int], ...],
    unseen: tuple[tuple[str, int], ...],
    minor: int,
    floor: bool,
) -> Amounts:
    status = _less_overhead(resources, status)
    amounts = quantity.total((_containers(resources, status, dict(seen), minor), dict(unseen)))
    for name, figure in resources.pod_requests.items():
        if status and status.has_pod_resources:
            held = max(status.pod_allocated.get(name, 0), status.pod_actuated.get(name, 0))
            figure = held if status.infeasible else max(held, figure)
        amounts[name] = max(figure, amounts.get(name, 0)) if floor else figure
    return _with_overhead(resources, amounts)


def _containers(resources: PodResources, status: StatusResources | None, recorded: Amounts, minor: int) -> Amounts:
    """With the claims that have a status entry."""
    if not status:
        return quantity.total((_requested(resources), recorded))
    if features.of(minor).resizes_whole_pods:
        return _while_resizing(resources, status, recorded)
    return quantity.total((pod_resources.peak(resources.containers, lambda c: _most(c, status)), recorded))


def _less_overhead(resources: PodResources, status: StatusResources | None) -> StatusResources | None:
    """The kubelet's pod-level figures include the overhead, which we add last."""
    if not (status and resources.overhead):
        return status
    allocated, actuated = (
        {name: max(amount - resources.overhead.get(name, 0), 0) for name, amount in figures.items()}
        for figures in (status.pod_allocated, status.pod_actuated)
    )
    return replace(status, pod_allocated=allocated, pod_actuated=actuated)


def _with_overhead(resources: PodResources, amounts: Amounts) -> Amounts:
    amounts = quantity.total((amounts, resources.overhead))
    return {n: quantity.round_up(a, MILLI if n == "cpu" else NANO) for n, a in amounts.items() if a}


def _requested(resources: PodResources) -> Amounts:
    return pod_resources.peak(resources.containers, lambda container: container.requests)


def _most(container: Container, status_resources: StatusResources) -> Amounts:
    """Through 1.36 each container counts at the largest of its sizes."""
    held = [
        sizes[container.name]
        for sizes in (status_resources.allocated, status_resources.actuated)
        if container.name in sizes
    ]
    if container.role == "init" or not held:
        return container.requests
    return quantity.largest(held if status_resources.infeasible else (container.requests, *held))


def _while_resizing(resources: PodResources, status: StatusResources, claimed: Amounts) -> Amounts:
    """From 1.37 the pod counts at the largest of its desired, allocated and actuated totals."""
    totals = [] if status.infeasible else [quantity.total((_requested(resources), claimed))]
    whole = (status.pod_allocated, status.pod_actuated)
    if all(whole) and not resources.pod_requests:
        return quantity.largest((*totals, *whole))

    def allocated(container: Container) -> Amounts:
        return status.allocated.get(container.name) or ({} if status.infeasible else container.requests)

    totals.append(quantity.total((pod_resources.peak(resources.containers, allocated), claimed)))
    totals.append(pod_resources.peak(resources.containers, lambda c: status.actuated.get(c.name) or allocated(c)))
    # Where the pod has a pod-level request, the kubelet's figure is that request, and says nothing of the containers.
    totals += [{n: a for n, a in part.items() if n not in resources.pod_requests} for part in whole if all(whole)]
    return quantity.largest(totals)


def pod_level_excess(resources: PodResources, entries: Sequence[ClaimStatus]) -> str:
    """How the containers and claims together pass what the pod as a whole declares, if they do."""
    if not entries or resources.mirrored or not (resources.pod_requests or resources.pod_limits):
        return ""
    claimed = quantity.total(entry.total() for entry in entries)
    limits = quantity.total((pod_resources.peak(resources.containers, lambda c: c.limits), claimed))
    checks = [
        ("containers and claims request", quantity.total((_requested(resources), claimed)), "request"),
        ("containers and claims may use", {n: a for n, a in limits.items() if _is_hugepages(n)}, "limit"),
    ]
    for container in resources.containers:
        if container.role == "app":
            own = quantity.total(e.total(containers=1) for e in entries if container.name in e.containers)
            used = {n: a + own.get(n, 0) for n, a in container.limits.items() if not _is_hugepages(n)}
            checks.append((f"container {container.name} and its claims may use", used, "limit"))
    for subject, amounts, bound in checks:
        for name, allowed in (resources.pod_requests if bound == "request" else resources.pod_limits).items():
            if amounts.get(name, 0) > allowed:
                have, most = quantity.format_amount(name, amounts[name]), quantity.format_amount(name, allowed)
                return f"{subject} {have} {name}, but the pod-level {bound} is {most}"
    return ""


def _is_hugepages(resource: str) -> bool:
    return resource.startswith("hugepages-")
