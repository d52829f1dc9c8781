"""A pod's total of each resource: its containers and its claims together."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from policy.model import pod_resources, quantity
from policy.model.claim_statuses import ClaimStatus
from policy.model.pod_resources import Container, PodResources, StatusResources
from policy.model.quantity import MILLI, NANO, Amounts

LATEST_MINOR = 37


def total(
    shape: PodResources,
    entries: Sequence[ClaimStatus] = (),
    granted: StatusResources | None = None,
    recorded: Collection[str] = (),
    minor: int = LATEST_MINOR,
) -> Amounts:
    """Rounded once, and without zeros. The result is shared between pods: do not change it.

    `recorded` names the claims that have a status entry, which the kubelet's own figures include.
    """
    if not entries:
        return _total(shape, granted, (), (), minor)
    seen = quantity.total(entry.total() for entry in entries if entry.claim in recorded)
    unseen = quantity.total(entry.total() for entry in entries if entry.claim not in recorded)
    return _total(shape, granted, tuple(seen.items()), tuple(unseen.items()), minor)


@lru_cache(16384)
def _total(
    shape: PodResources,
    granted: StatusResources | None,
    seen: tuple[tuple[str, int], ...],
    unseen: tuple[tuple[str, int], ...],
    minor: int,
) -> Amounts:
    if not granted:
        amounts = quantity.total((_requested(shape), dict(seen)))
    elif minor < LATEST_MINOR:
        amounts = quantity.total((pod_resources.peak(shape.containers, lambda c: _most(c, granted)), dict(seen)))
    else:
        amounts = _while_resizing(shape, granted, dict(seen))
    quantity.add(amounts, dict(unseen))
    for name, requested in shape.pod_requests.items():
        amounts[name] = requested
        if granted and granted.has_pod_resources:
            held = max(granted.pod_allocated.get(name, 0), granted.pod_actuated.get(name, 0))
            amounts[name] = held if granted.infeasible else max(held, requested)
    quantity.add(amounts, shape.overhead)
    return {n: quantity.round_up(a, MILLI if n == "cpu" else NANO) for n, a in amounts.items() if a}


def _requested(shape: PodResources) -> Amounts:
    return pod_resources.peak(shape.containers, lambda container: container.requests)


def _most(container: Container, granted: StatusResources) -> Amounts:
    """Through 1.36 each container counts at the largest of its sizes."""
    held = [sizes[container.name] for sizes in (granted.allocated, granted.actuated) if container.name in sizes]
    if container.role == "init" or not held:
        return container.requests
    return quantity.largest(held if granted.infeasible else (container.requests, *held))


def _while_resizing(shape: PodResources, granted: StatusResources, claimed: Amounts) -> Amounts:
    """From 1.37 the pod counts at the largest of its desired, allocated and actuated totals."""
    totals = [] if granted.infeasible else [quantity.total((_requested(shape), claimed))]
    if granted.pod_allocated and granted.pod_actuated:
        return quantity.largest((*totals, granted.pod_allocated, granted.pod_actuated))

    def allocated(container: Container) -> Amounts:
        return granted.allocated.get(container.name) or ({} if granted.infeasible else container.requests)

    totals.append(quantity.total((pod_resources.peak(shape.containers, allocated), claimed)))
    totals.append(pod_resources.peak(shape.containers, lambda c: granted.actuated.get(c.name) or allocated(c)))
    return quantity.largest(totals)


def pod_level_excess(shape: PodResources, entries: Sequence[ClaimStatus]) -> str:
    """How the containers and claims together pass what the pod as a whole declares, if they do."""
    if not entries or not (shape.pod_requests or shape.pod_limits):
        return ""
    claimed = quantity.total(entry.total() for entry in entries)
    limits = quantity.total((pod_resources.peak(shape.containers, lambda c: c.limits), claimed))
    checks = [
        ("containers and claims request", quantity.total((_requested(shape), claimed)), "request"),
        ("containers and claims may use", {n: a for n, a in limits.items() if _is_hugepages(n)}, "limit"),
    ]
    for container in shape.containers:
        if container.role == "app":
            own = quantity.total(e.total(containers=1) for e in entries if container.name in e.containers)
            used = {n: a + own.get(n, 0) for n, a in container.limits.items() if not _is_hugepages(n)}
            checks.append((f"container {container.name} and its claims may use", used, "limit"))
    for subject, amounts, bound in checks:
        for name, allowed in (shape.pod_requests if bound == "request" else shape.pod_limits).items():
            if amounts.get(name, 0) > allowed:
                have, most = quantity.spell(name, amounts[name]), quantity.spell(name, allowed)
                return f"{subject} {have} {name}, but the pod-level {bound} is {most}"
    return ""


def _is_hugepages(resource: str) -> bool:
    return resource.startswith("hugepages-")
