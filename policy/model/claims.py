"""ResourceClaims and their allocations."""

from dataclasses import dataclass
from sys import intern
from typing import NamedTuple

from policy.model import fields, histories, matching, quantity, quarantines, requests, slices
from policy.model.fields import Json
from policy.model.histories import History
from policy.model.matching import NodeSelector, Toleration
from policy.model.quantity import Amounts
from policy.model.quarantines import Quarantine
from policy.model.requests import ClaimSpec
from policy.model.slices import DeviceId

PROTECTION = "resource.kubernetes.io/delete-protection"

IDENTITY_ATTRIBUTES = {
    "uuid": ("uuid",),
    "model": ("model", "productName"),
    "driverVersion": ("driverVersion",),
}
"""The names under which drivers say which physical device this is."""

ClaimKey = tuple[str, str]
"""Namespace and name."""


class DeviceResult(NamedTuple):
    """One device given, or foreseen, for one request."""

    request: str
    device: DeviceId
    consumed: Amounts | None = None
    exclusive: bool = True
    admin: bool = False
    tolerations: tuple[Toleration, ...] = ()


class Condition(NamedTuple):
    """A condition that a driver has set on a device in a claim's status."""

    type: str
    status: str
    message: str


class DeviceStatus(NamedTuple):
    """What a driver says about one device in a claim's status."""

    device: DeviceId
    conditions: tuple[Condition, ...]
    identity: dict[str, str]


class Consumer(NamedTuple):
    """One entry of a claim's `reservedFor`."""

    name: str
    uid: str
    is_group: bool = False
    is_pod: bool = True


@dataclass(slots=True)
class Claim:
    """A ResourceClaim."""

    key: ClaimKey
    spec: ClaimSpec
    uid: str = ""
    version: int = 0
    owner: str = ""
    results: tuple[DeviceResult, ...] | None = None
    """None until allocated."""
    reach: NodeSelector | None = None
    consumers: tuple[Consumer, ...] = ()
    statuses: tuple[DeviceStatus, ...] = ()
    protected: bool = False
    """It has the finalizer that the scheduler adds to the claims that it allocates."""
    quarantine: Quarantine | None = None
    group: str = ""
    """The PodGroup that owns it."""
    history: History | None = None
    terminating: bool = False
    unmet: tuple[str, ...] = ()
    """The binding conditions of its devices that are not yet True. The scheduler binds no pod before they are."""


def parse_claim(raw: Json) -> Claim:
    metadata, status = fields.section(raw, "metadata"), fields.section(raw, "status")
    namespace = fields.namespace(metadata)
    owner = next((o for o in fields.sections(metadata, "ownerReferences") if fields.flag(o, "controller")), {})
    claim = Claim(
        (namespace, fields.required(metadata, "name")),
        requests.parse_spec(fields.section(raw, "spec")),
        fields.text(metadata, "uid"),
        fields.integer(metadata, "resourceVersion"),
        fields.text(owner, "uid"),
        protected=PROTECTION in fields.sequence(metadata, "finalizers"),
        quarantine=quarantines.parse_quarantine(metadata, namespace),
        group=fields.text(owner, "name") if owner.get("kind") == "PodGroup" else "",
        history=histories.parse_history(metadata),
        terminating=metadata.get("deletionTimestamp") is not None,
    )
    if claim.quarantine:
        claim.quarantine = claim.quarantine._replace(allocated=status.get("allocation") is not None)
    if status.get("allocation") is not None:
        allocation = fields.section(status, "allocation")
        results = fields.sections(fields.section(allocation, "devices"), "results")
        claim.results = tuple([_result(result, claim.spec) for result in results])
        claim.reach = matching.parse_node_selector(fields.section(allocation, "nodeSelector"))
        claim.statuses = tuple(map(_device_status, fields.sections(status, "devices")))
        claim.unmet = _unmet(results, claim.statuses)
    claim.consumers = tuple([_consumer(item) for item in fields.sections(status, "reservedFor")])
    return claim


def _unmet(results: list[Json], statuses: tuple[DeviceStatus, ...]) -> tuple[str, ...]:
    met = {(status.device, c.type) for status in statuses for c in status.conditions if c.status == "True"}
    wanted = [(slices.parse_device_id(r), name) for r in results for name in fields.texts(r, "bindingConditions")]
    return tuple(dict.fromkeys(name for device, name in wanted if (device, name) not in met))


def _consumer(raw: Json) -> Consumer:
    resource = raw.get("resource") or "pods"
    return Consumer(fields.text(raw, "name"), fields.text(raw, "uid"), resource == "podgroups", resource == "pods")


def _result(raw: Json, spec: ClaimSpec) -> DeviceResult:
    name = intern(fields.text(raw, "request"))
    # Early 1.34 allocators leave the result's tolerations empty.
    request = spec.request(name)
    consumed = fields.section(raw, "consumedCapacity")
    return DeviceResult(
        name,
        slices.parse_device_id(raw),
        _parse_consumed({"consumedCapacity": consumed}) if consumed else None,
        not (consumed or raw.get("shareID")),
        fields.flag(raw, "adminAccess"),
        matching.parse_tolerations(raw) or (request.tolerations if request else ()),
    )


@fields.shared(1024)
def _parse_consumed(raw: Json) -> Amounts:
    return quantity.read_all_clamped(raw, "consumedCapacity")


def _device_status(raw: Json) -> DeviceStatus:
    conditions = tuple(
        Condition(
            fields.text(item, "type"),
            fields.text(item, "status"),
            fields.text(item, "message") or fields.text(item, "reason"),
        )
        for item in fields.sections(raw, "conditions")
    )
    return DeviceStatus(slices.parse_device_id(raw), conditions, _identity(raw.get("data")))


def _identity(data: object) -> dict[str, str]:
    """`data` is the driver's own: a value may be plain, or wrapped like an attribute."""
    identity = {}
    for fact, names in IDENTITY_ATTRIBUTES.items():
        for name in names:
            value = data.get(name) if isinstance(data, dict) else None
            if isinstance(value, dict):
                value = value.get("string") or value.get("version")
            if isinstance(value, str):
                identity[fact] = value
    return identity
