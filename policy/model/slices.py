"""ResourceSlices and their devices."""

from dataclasses import dataclass
from sys import intern
from typing import NamedTuple

from policy.model import fields, matching, quantity, resource_mappings
from policy.model.fields import Json, Malformed
from policy.model.matching import NodeSelector, Taint
from policy.model.quantity import Amounts
from policy.model.resource_mappings import ResourceMappings

_REACH_FIELDS = {"nodeName", "nodeSelector", "allNodes"}
_SLICE_FIELDS = _REACH_FIELDS | {"driver", "pool", "devices", "perDeviceNodeSelection", "sharedCounters"}
_SLICE_FIELDS |= {"partitionTypeAttribute", "skipNodeOperations"}
_DEVICE_FIELDS = _REACH_FIELDS | {"name", "attributes", "capacity", "consumesCounters", "taints"}
_DEVICE_FIELDS |= {"allowMultipleAllocations", "nodeAllocatableResources", "nodeAllocatableResourceMappings"}
_DEVICE_FIELDS |= {"bindsToNode", "bindingConditions", "bindingFailureConditions"}


class PoolId(NamedTuple):
    """A pool's driver and name."""

    driver: str
    name: str


class DeviceId(NamedTuple):
    """A device's pool and name."""

    pool: PoolId
    name: str

    def __str__(self) -> str:
        return f"{self.pool.driver}/{self.pool.name}/{self.name}"

    def to_json(self) -> Json:
        return {"driver": self.pool.driver, "pool": self.pool.name, "device": self.name}


class Version(str):
    """An attribute that is a semantic version rather than a string."""

    __slots__ = ()


Scalar = bool | int | str
Attribute = Scalar | tuple[Scalar, ...]


class Capacity(NamedTuple):
    """An amount, and the request policy by which a shareable device hands it out."""

    value: int
    default: int | None = None
    valid_values: tuple[int, ...] = ()
    minimum: int | None = None
    maximum: int | None = None
    step: int | None = None

    @property
    def fractional(self) -> bool:
        """True if its range has steps, and is not in whole units."""
        return bool(self.step) and any((n or 0) % quantity.NANO for n in (self.minimum, self.maximum, self.step))


@dataclass(slots=True, eq=False)
class Device:
    """A device as published, less its pool: nodes with the same hardware share one."""

    driver: str
    name: str
    attributes: dict[str, Attribute]
    """By `domain/name`, bare names being in the driver's domain."""
    capacity: dict[str, Capacity]
    """By the name as published."""
    shareable: bool = False
    counters: tuple[tuple[str, Amounts], ...] = ()
    taints: tuple[Taint, ...] = ()
    mappings: ResourceMappings = ()
    mapping_error: str = ""
    """Why the published mapping is unusable."""
    reach: NodeSelector | None = None
    binds_late: bool = False
    groups: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Its compatibility groups, by counter set."""
    understood: bool = True
    """False if it, or its slice, has a field that is newer than we are."""


class Slice(NamedTuple):
    """A ResourceSlice."""

    name: str
    pool: PoolId
    generation: int
    pool_size: int
    node: str
    reach: NodeSelector | None
    devices: tuple[Device, ...]
    counters: dict[str, Amounts]


def parse_device_id(raw: Json) -> DeviceId:
    driver, pool, device = (intern(fields.required(raw, key)) for key in ("driver", "pool", "device"))
    return DeviceId(PoolId(driver, pool), device)


def parse_slice(raw: Json) -> Slice:
    spec = fields.section(raw, "spec")
    pool = fields.section(spec, "pool")
    driver = intern(fields.required(spec, "driver"))
    return Slice(
        fields.required(fields.section(raw, "metadata"), "name"),
        PoolId(driver, intern(fields.required(pool, "name"))),
        fields.integer(pool, "generation"),
        fields.integer(pool, "resourceSliceCount"),
        intern(fields.text(spec, "nodeName")),
        matching.parse_node_selector(fields.section(spec, "nodeSelector")),
        _parse_devices({"driver": driver, "devices": spec.get("devices"), "known": fields.only(spec, _SLICE_FIELDS)}),
        dict(_counters(spec, "sharedCounters", "name")),
    )


@fields.shared(256)
def _parse_devices(raw: Json) -> tuple[Device, ...]:
    return tuple(_device(intern(raw["driver"]), device, raw["known"]) for device in fields.sections(raw, "devices"))


def _device(driver: str, raw: Json, known_slice: bool) -> Device:
    if "basic" in raw:
        raise Malformed("basic: only resource.k8s.io/v1beta1 has this field")
    counters = fields.sections(raw, "consumesCounters")
    attributes = fields.section(raw, "attributes")
    device = Device(
        driver,
        intern(fields.required(raw, "name")),
        {intern(qualify(driver, key)): _attribute(fields.section(attributes, key)) for key in attributes},
        _parse_capacities(fields.section(raw, "capacity")),
        fields.flag(raw, "allowMultipleAllocations"),
        _counters(raw, "consumesCounters", "counterSet"),
        matching.parse_taints(raw),
        binds_late=bool(raw.get("bindingConditions")),
        groups=tuple(
            (fields.text(c, "counterSet"), names) for c in counters if (names := fields.texts(c, "compatibilityGroups"))
        ),
        understood=known_slice and _is_understood(raw, counters),
    )
    if node := fields.text(raw, "nodeName"):
        device.reach = matching.only_node(node)
    elif selector := fields.section(raw, "nodeSelector"):
        device.reach = matching.parse_node_selector(selector)
    try:
        device.mappings = resource_mappings.parse_published(raw)
    except Malformed as error:
        device.mapping_error = str(error)
    return device


def _is_understood(raw: Json, counters: list[Json]) -> bool:
    capacities = fields.section(raw, "capacity")
    policies = [fields.section(fields.section(capacities, name), "requestPolicy") for name in capacities]
    return (
        fields.only(raw, _DEVICE_FIELDS)
        and all(fields.only(item, {"counterSet", "counters", "compatibilityGroups"}) for item in counters)
        and all(fields.only(policy, {"default", "validValues", "validRange"}) for policy in policies)
    )


def qualify(driver: str, name: str) -> str:
    return name if "/" in name else f"{driver}/{name}"


def _attribute(raw: Json) -> Attribute:
    for kind in ("string", "int", "version", "bool"):
        if raw.get(kind) is not None:
            return _scalar(raw, kind)
        if raw.get(f"{kind}s") is not None:
            return tuple(_scalar({kind: value}, kind) for value in fields.sequence(raw, f"{kind}s"))
    return ()


def _scalar(raw: Json, kind: str) -> Scalar:
    match kind:
        case "string":
            return intern(fields.text(raw, kind))
        case "int":
            return fields.integer(raw, kind)
        case "version":
            return _parse_version(raw)
    return fields.flag(raw, kind)


@fields.shared(256)
def _parse_version(raw: Json) -> Version:
    return Version(fields.text(raw, "version"))


@fields.shared(1024)
def _parse_capacities(raw: Json) -> dict[str, Capacity]:
    return {intern(name): _capacity(fields.section(raw, name)) for name in raw}


def _capacity(raw: Json) -> Capacity:
    policy = fields.section(raw, "requestPolicy")
    bounds = fields.section(policy, "validRange")
    values = (quantity.read_clamped({"validValues": v}, "validValues") for v in fields.sequence(policy, "validValues"))
    return Capacity(
        quantity.read_clamped(raw, "value"),
        _optional(policy, "default"),
        tuple(sorted(values)),
        *(_optional(bounds, key) for key in ("min", "max", "step")),
    )


def _optional(raw: Json, key: str) -> int | None:
    return None if raw.get(key) is None else quantity.read_clamped(raw, key)


def _counters(raw: Json, key: str, name_key: str) -> tuple[tuple[str, Amounts], ...]:
    return tuple(
        (intern(fields.required(item, name_key)), _parse_counter_values(fields.section(item, "counters")))
        for item in fields.sections(raw, key)
    )


@fields.shared(1024)
def _parse_counter_values(raw: Json) -> Amounts:
    return {name: quantity.read_clamped(fields.section(raw, name), "value") for name in raw}
