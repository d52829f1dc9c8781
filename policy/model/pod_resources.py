"""The parts of a pod that say how large it is. Replicas share them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from policy.model import fields, quantity
from policy.model.fields import Json
from policy.model.quantity import Amounts

MARK = "dra-extender/mirrored"
"""The annotation in which the webhook lists the pod-level values that it wrote, as `requests.cpu,requests.memory`."""


class Container(NamedTuple):
    """One container's requests, limits and claims."""

    name: str
    role: str
    """`init`, `sidecar` or `app`."""
    requests: Amounts
    limits: Amounts
    claims: tuple[str, ...]
    """Names local to the pod."""


@dataclass(frozen=True, slots=True, eq=False)
class PodResources:
    """Everything in a pod's spec that says how large it is."""

    containers: tuple[Container, ...]
    """Init containers first."""
    pod_requests: Amounts
    pod_limits: Amounts
    overhead: Amounts
    mirrored: bool = False
    """The pod bears our mark, so its pod-level values are a floor under its true total, and not a bound on it."""


@dataclass(frozen=True, slots=True, eq=False)
class StatusResources:
    """What the kubelet has admitted and applied, which differs from the spec during a resize."""

    allocated: dict[str, Amounts]
    actuated: dict[str, Amounts]
    pod_allocated: Amounts
    pod_actuated: Amounts
    has_pod_resources: bool
    infeasible: bool


def peak(containers: Iterable[Container], size: Callable[[Container], Amounts]) -> Amounts:
    """The most that the containers use at any one time."""
    running: Amounts = {}
    steps = []
    for container in containers:
        if container.role == "init":
            steps.append(quantity.total((running, size(container))))
        else:
            quantity.add(running, size(container))
    return quantity.largest((running, *steps))


def parse_resources(spec: Json, mirrored: bool = False) -> PodResources:
    containers = [
        (c.get("name"), c.get("restartPolicy") or "", c.get("resources"))
        for c in fields.sections(spec, "initContainers")
    ]
    for c in fields.sections(spec, "containers"):
        containers.append((c.get("name"), None, c.get("resources")))
    return _parse_resources(
        {
            "containers": containers,
            "resources": spec.get("resources"),
            "overhead": spec.get("overhead"),
            "mirrored": mirrored,
        }
    )


@fields.shared(8192)
def _parse_resources(raw: Json) -> PodResources:
    containers = tuple(_container(*parts) for parts in raw["containers"])
    raw_resources = fields.section(raw, "resources")
    requests, limits = (
        {name: amount for name, amount in _read(raw_resources, key).items() if quantity.is_compute(name)}
        for key in ("requests", "limits")
    )
    if limits:
        # The API server's default: what the containers request, else the limit.
        used = peak(containers, lambda container: container.requests)
        requests = limits | {name: used[name] for name in ("cpu", "memory") if name in used} | requests
    return PodResources(containers, requests, limits, _read(raw, "overhead"), raw["mirrored"])


def _container(name: object, restart_policy: object, raw_resources: object) -> Container:
    raw = {"name": name, "resources": raw_resources}
    sizes = fields.section(raw, "resources")
    limits = _read(sizes, "limits")
    return Container(
        fields.text(raw, "name"),
        "app" if restart_policy is None else "sidecar" if restart_policy == "Always" else "init",
        limits | _read(sizes, "requests"),
        limits,
        tuple(fields.required(claim, "name") for claim in fields.sections(sizes, "claims")),
    )


def _read(raw: Json, key: str) -> Amounts:
    """The API server rounds a pod's amounts up to thousandths."""
    amounts = quantity.read_all(raw, key)
    return {name: quantity.round_up(amount, quantity.MILLI) for name, amount in amounts.items()}


def parse_status_resources(status: Json, containers: list[Json], infeasible: bool) -> StatusResources | None:
    if not (containers or infeasible or "resources" in status):
        return None
    sizes = [(c.get("name"), c.get("allocatedResources"), c.get("resources")) for c in containers]
    sizes.append(("", status.get("allocatedResources"), status.get("resources")))
    return _parse_status_resources({"sizes": sizes, "infeasible": infeasible})


@fields.shared(8192)
def _parse_status_resources(raw: Json) -> StatusResources:
    *containers, pod = (
        dict(zip(("name", "allocatedResources", "resources"), parts, strict=True)) for parts in raw["sizes"]
    )
    return StatusResources(
        {fields.text(c, "name"): amounts for c in containers if (amounts := _allocated(c))},
        {fields.text(c, "name"): amounts for c in containers if (amounts := _actuated(c))},
        _allocated(pod),
        _actuated(pod),
        pod["resources"] is not None,
        raw["infeasible"],
    )


def _allocated(status: Json) -> Amounts:
    return quantity.read_all_clamped(status, "allocatedResources")


def _actuated(status: Json) -> Amounts:
    return quantity.read_all_clamped(fields.section(status, "resources"), "requests")
