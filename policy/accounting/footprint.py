"""A pod's total of each resource: its containers and its claims together."""

from collections.abc import Collection, Sequence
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
) -> Amounts:
    """Rounded once, and without zeros. The result is shared between pods: do not change it.

    `recorded` names the claims that have a status entry, which the kubelet's own figures include.
    """
    if not entries:
        return _total(resources, status_resources, (), (), minor)
    seen = quantity.total(entry.total() for entry in entries if entry.claim in recorded)
    unseen = quantity.total(entry.total() for entry in entries if entry.claim not in recorded)
    return _total(resources, status_resources, tuple(seen.items()), tuple(unseen.items()), minor)


@lru_cache(16384)
def _total(
    resources: PodResources,
    status_resources: StatusResources | None,
    seen: tuple[tuple[str, int], ...],
    unseen: tuple[tuple[str, int], ...],
    minor: int,
) -> Amounts:
    if not status_resources:
        amounts = quantity.total((_requested(resources), dict(seen)))
    elif not features.of(minor).resizes_whole_pods:
        amounts = quantity.total(
            (pod_resources.peak(resources.containers, lambda c: _most(c, status_resources)), dict(seen))
        )
    else:
        amounts = _while_resizing(resources, status_resources, dict(seen))
    quantity.add(amounts, dict(unseen))
    for name, requested in resources.pod_requests.items():
        amounts[name] = requested
        if status_resources and status_resources.has_pod_resources:
            held = max(status_resources.pod_allocated.get(name, 0), status_resources.pod_actuated.get(name, 0))
            amounts[name] = held if status_resources.infeasible else max(held, requested)
    quantity.add(amounts, resources.overhead)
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


def _while_resizing(resources: PodResources, status_resources: StatusResources, claimed: Amounts) -> Amounts:
    """From 1.37 the pod counts at the largest of its desired, allocated and actuated totals."""
    totals = [] if status_resources.infeasible else [quantity.total((_requested(resources), claimed))]
    if status_resources.pod_allocated and status_resources.pod_actuated:
        return quantity.largest((*totals, status_resources.pod_allocated, status_resources.pod_actuated))

    def allocated(container: Container) -> Amounts:
        return status_resources.allocated.get(container.name) or (
            {} if status_resources.infeasible else container.requests
        )

    totals.append(quantity.total((pod_resources.peak(resources.containers, allocated), claimed)))
    totals.append(
        pod_resources.peak(resources.containers, lambda c: status_resources.actuated.get(c.name) or allocated(c))
    )
    return quantity.largest(totals)


def pod_level_excess(resources: PodResources, entries: Sequence[ClaimStatus]) -> str:
    """How the containers and claims together pass what the pod as a whole declares, if they do."""
    if not entries or not (resources.pod_requests or resources.pod_limits):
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
