"""What a device takes from its node's allocatable, in the 1.36 and the 1.37 spelling."""

from typing import NamedTuple

from policy.model import fields, quantity
from policy.model.fields import Json, Malformed
from policy.model.quantity import NANO


class ResourceMapping(NamedTuple):
    """`multiplier` applies to each consumed unit of `capacity_key` or, without a key, to the device."""

    resource: str
    multiplier: int = 0
    capacity_key: str = ""
    per_pod: int = 0
    per_container: int = 0


ResourceMappings = tuple[ResourceMapping, ...]


def parse_published(device: Json) -> ResourceMappings:
    """The worth that a slice gives one of its devices."""
    if resources := fields.section(device, "nodeAllocatableResources"):
        return parse_worth(resources)
    mappings = fields.section(device, "nodeAllocatableResourceMappings")
    return tuple(_rate_136(name, fields.section(mappings, name)) for name in sorted(mappings))


def parse_worth(resources: Json) -> ResourceMappings:
    rates = []
    for name in sorted(resources):
        try:
            rates.append(_rate_137(name, fields.section(resources, name)))
        except Malformed as error:
            raise Malformed(f"{name}: {error}") from None
    return tuple(rates)


def describe(worth: ResourceMappings) -> dict[str, str]:
    return {rate.resource: _describe_rate(rate) for rate in worth}


def _describe_rate(rate: ResourceMapping) -> str:
    unit = f"per {rate.capacity_key or 'device'}"
    parts = ((rate.multiplier, unit), (rate.per_pod, "per pod"), (rate.per_container, "per container"))
    return " + ".join(f"{quantity.spell(rate.resource, amount)} {per}" for amount, per in parts if amount)


def _rate_136(resource: str, raw: Json) -> ResourceMapping:
    key = fields.text(raw, "capacityKey")
    by_default = key and raw.get("allocationMultiplier") is None
    return ResourceMapping(resource, NANO if by_default else _multiplier(raw, "allocationMultiplier"), key)


def _rate_137(resource: str, raw: Json) -> ResourceMapping:
    if not quantity.is_compute(resource):
        raise Malformed("only cpu, memory and hugepages-* can be mapped")
    mapping, overhead = fields.section(raw, "mapping"), fields.section(raw, "overhead")
    per_pod, per_container = (quantity.read_optional(overhead, key) for key in ("perPod", "perContainer"))
    if not mapping and per_pod is None and per_container is None:
        raise Malformed("needs a mapping, or an overhead with perPod or perContainer")
    key = fields.text(mapping, "capacityKey")
    wanted = {"capacityKey", "capacityMultiplier"} if key else {"deviceMultiplier"}
    if mapping and {name for name, value in mapping.items() if value is not None} != wanted:
        raise Malformed("mapping: needs deviceMultiplier alone, or capacityKey with capacityMultiplier")
    multiplier = _multiplier(mapping, "capacityMultiplier" if key else "deviceMultiplier") if mapping else 0
    return ResourceMapping(resource, multiplier, key, per_pod or 0, per_container or 0)


def _multiplier(raw: Json, key: str) -> int:
    multiplier = quantity.read(raw, key)
    if not multiplier:
        raise Malformed(f"{key}: must be positive")
    return multiplier
