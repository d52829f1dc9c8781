"""What a device takes from its node's allocatable, in the 1.36 and the 1.37 spelling."""

from typing import NamedTuple

from policy.model import fields, quantity
from policy.model.fields import Json, Malformed
from policy.model.quantity import NANO


class ResourceMapping(NamedTuple):
    """What a device takes of one node resource.

    `multiplier` applies to each consumed unit of `capacity_key` or, without a key, to the device.
    """

    resource: str
    multiplier: int = 0
    capacity_key: str = ""
    per_pod: int = 0
    per_container: int = 0


ResourceMappings = tuple[ResourceMapping, ...]


def parse_published(device: Json) -> ResourceMappings:
    """The mappings that a slice gives one of its devices."""
    if resources := fields.section(device, "nodeAllocatableResources"):
        return parse_mappings(resources)
    mappings = fields.section(device, "nodeAllocatableResourceMappings")
    return tuple(_mapping_136(name, fields.section(mappings, name)) for name in sorted(mappings))


def parse_mappings(resources: Json) -> ResourceMappings:
    mappings = []
    for name in sorted(resources):
        try:
            mappings.append(_mapping_137(name, fields.section(resources, name)))
        except Malformed as error:
            raise Malformed(f"{name}: {error}") from None
    return tuple(mappings)


def describe(mappings: ResourceMappings) -> dict[str, str]:
    return {mapping.resource: _describe_one(mapping) for mapping in mappings}


def _describe_one(mapping: ResourceMapping) -> str:
    unit = f"per {mapping.capacity_key or 'device'}"
    parts = ((mapping.multiplier, unit), (mapping.per_pod, "per pod"), (mapping.per_container, "per container"))
    return " + ".join(f"{quantity.format_amount(mapping.resource, amount)} {per}" for amount, per in parts if amount)


def _mapping_136(resource: str, raw: Json) -> ResourceMapping:
    key = fields.text(raw, "capacityKey")
    by_default = key and raw.get("allocationMultiplier") is None
    return ResourceMapping(resource, NANO if by_default else _multiplier(raw, "allocationMultiplier"), key)


def _mapping_137(resource: str, raw: Json) -> ResourceMapping:
    if not quantity.is_compute(resource):
        raise Malformed("only cpu, memory and hugepages-* can be mapped")
    raw_mapping, overhead = fields.section(raw, "mapping"), fields.section(raw, "overhead")
    per_pod, per_container = (quantity.read_optional(overhead, key) for key in ("perPod", "perContainer"))
    if not raw_mapping and per_pod is None and per_container is None:
        raise Malformed("needs a mapping, or an overhead with perPod or perContainer")
    key = fields.text(raw_mapping, "capacityKey")
    wanted = {"capacityKey", "capacityMultiplier"} if key else {"deviceMultiplier"}
    if raw_mapping and {name for name, value in raw_mapping.items() if value is not None} != wanted:
        raise Malformed("mapping: needs deviceMultiplier alone, or capacityKey with capacityMultiplier")
    multiplier = _multiplier(raw_mapping, "capacityMultiplier" if key else "deviceMultiplier") if raw_mapping else 0
    return ResourceMapping(resource, multiplier, key, per_pod or 0, per_container or 0)


def _multiplier(raw: Json, key: str) -> int:
    multiplier = quantity.read(raw, key)
    if not multiplier:
        raise Malformed(f"{key}: must be positive")
    return multiplier
