"""The policy file's keys."""

import math
import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from policy.devices import selectors
from policy.model import fields, quantity, resource_mappings

_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h)"
_SHARE = r"([0-9]{1,9}|(100|[0-9]{1,2})%)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
MAX_QUARANTINE_SECONDS = 10 * 365 * 86400
_MAPPING_KEYS = {
    "mapping": ("deviceMultiplier", "capacityKey", "capacityMultiplier"),
    "overhead": ("perPod", "perContainer"),
}


def parse_duration(value: object) -> float:
    if not isinstance(value, str) or not re.fullmatch(f"0|({_DURATION_PART})+", value):
        raise ValueError("expected a duration with a unit, such as 90s, 30m or 1h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, value))


def _duration_or_never(value: object) -> float:
    if value in ("never", "Never"):
        return math.inf
    if (seconds := parse_duration(value)) > MAX_QUARANTINE_SECONDS:
        raise ValueError(f"expected at most {MAX_QUARANTINE_SECONDS} seconds, or never")
    return seconds


def _count_or_percentage(value: object) -> str:
    if not re.fullmatch(_SHARE, str(value)):
        raise ValueError("expected a number of nodes, or a percentage such as 20%")
    return str(value)


def _selector(expression: str) -> str:
    if problem := selectors.compile_selector(expression).problem:
        raise ValueError(f"not a usable CEL selector: {problem}")
    return expression


def _compute_resource(name: str) -> str:
    if not quantity.is_compute(name):
        raise ValueError("expected cpu, memory or hugepages-<size>")
    return name


def _mappings(resources: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    for resource, parts in resources.items():
        for part in parts:
            if part not in _MAPPING_KEYS:
                raise ValueError(f"{resource}.{part}: unknown key")
            if unknown := fields.section(parts, part).keys() - _MAPPING_KEYS[part]:
                raise ValueError(f"{resource}.{part}.{min(unknown)}: unknown key")
    resource_mappings.parse_mappings(resources)
    return resources


def _object(**properties: object) -> dict[str, object]:
    return {"type": "object", "additionalProperties": False, "properties": properties}


# What the validators above accept, for the JSON Schema.
_QUANTITY = {"type": "string", "pattern": r"^\s*\+?[0-9.]+([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?\s*$"}
_BY_RESOURCE = Field(json_schema_extra={"propertyNames": {"pattern": "^(cpu|memory|hugepages-.+)$"}})
_MAPPING = _object(
    **{
        part: _object(**{key: {"type": "string"} if key == "capacityKey" else _QUANTITY for key in keys})
        for part, keys in _MAPPING_KEYS.items()
    }
)

Mappings = Annotated[
    dict[str, Annotated[dict[str, Any], WithJsonSchema(_MAPPING)]], _BY_RESOURCE, AfterValidator(_mappings)
]
Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    Field(le=MAX_QUARANTINE_SECONDS),
    WithJsonSchema({"type": "string", "pattern": f"^(0|({_DURATION_PART})+)$", "maximum": 0}),
]
DurationOrNever = Annotated[
    float,
    BeforeValidator(_duration_or_never),
    WithJsonSchema({"type": "string", "pattern": f"^(0|[Nn]ever|({_DURATION_PART})+)$", "maximum": 0}),
]
Share = Annotated[
    str,
    BeforeValidator(_count_or_percentage),
    WithJsonSchema({"type": "string", "pattern": f"^{_SHARE}$", "minimum": 0, "multipleOf": 1}),
]
Name = Annotated[str, Field(min_length=1)]
Selector = Annotated[str, AfterValidator(_selector)]
Resource = Annotated[str, AfterValidator(_compute_resource)]
Amount = Annotated[
    int, BeforeValidator(lambda value: quantity.read({"amount": value}, "amount")), WithJsonSchema(_QUANTITY)
]
Status = Annotated[
    Literal["True", "False", "Unknown"],
    BeforeValidator(lambda v: str(v).capitalize() if isinstance(v, str | bool) else v),
    WithJsonSchema({"enum": ["True", "False", "Unknown", "true", "false", "unknown", True, False]}),
]


class Section(pydantic.BaseModel):
    """A mapping in the policy file. Unknown keys are refused."""

    model_config = pydantic.ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _empty_means_absent(cls, raw: object) -> object:
        """As when everything under a key is commented out."""
        return {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else raw


class Condition(Section):
    """A device condition in a claim's status that means Unhealthy."""

    type: Name
    status: Status


class Driver(Section):
    """One rule under `drivers`."""

    name: Name
    selector: Selector | None = None
    unlisted_name_prefix: Name | None = None
    node_allocatable_resources: Mappings | None = None
    accounting: Literal["additive", "mirrored"] | None = None
    unhealthy_conditions: list[Condition] | None = None
    unhealthy_selector: Selector | None = None
    taint_health: dict[str, Literal["Healthy", "Unknown"]] | None = None


class Scoring(Section):
    """How nodes are ranked."""

    strategy: Literal["LeastAllocated", "MostAllocated"] = "LeastAllocated"
    resources: Annotated[dict[Resource, Annotated[int, Field(ge=0, le=100)]], _BY_RESOURCE] = {"cpu": 1, "memory": 1}
    pack: list[Name] = []

    @pydantic.field_validator("resources")
    @classmethod
    def _weighs_something(cls, weights: dict[str, int]) -> dict[str, int]:
        if not any(weights.values()):
            raise ValueError("at least one weight must be above 0")
        return weights


class Eviction(Section):
    """Whether pods are moved off broken devices."""

    enabled: bool = False
    after: Duration = 60
    max_nodes: Share = "20%"


class Health(Section):
    """How long a quarantine lasts, and which kind of object keeps it."""

    quarantine_for: DurationOrNever = 3600
    method: Literal["Auto", "TaintRule", "Placeholder"] = "Auto"
    eviction: Eviction = Eviction()


class Preemption(Section):
    """Whether we evict, for what, and whose pods besides those of the preemptor's own scheduler."""

    enabled: bool = True
    devices: bool = False
    victim_schedulers: list[Name] = []


class Queueing(Section):
    """When room is held for a workload that smaller ones keep overtaking."""

    hold_after: DurationOrNever = math.inf


class Consolidation(Section):
    """Whether running pods are moved so that a waiting workload fits."""

    enabled: bool = False
    after: Duration = 300
    min_runtime: Duration = 600
    max_moves: Annotated[int, Field(ge=1, le=1000)] = 8


class Mirroring(Section):
    """Which pods the webhook may give pod-level values."""

    guaranteed: bool = False


class ClassMapping(Section):
    """The quota name for the devices of some classes."""

    name: Name
    device_class_names: Annotated[list[Name], Field(min_length=1)]


class Quota(Section):
    """Whether ResourceQuotas are enforced with claims counted."""

    enforce: bool = True
    device_class_mappings: list[ClassMapping] = []

    @pydantic.model_validator(mode="after")
    def _unambiguous(self) -> Self:
        names = [mapping.name for mapping in self.device_class_mappings]
        classes = [name for mapping in self.device_class_mappings for name in mapping.device_class_names]
        for values in (names, classes):
            if repeated := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"deviceClassMappings has {repeated[0]} twice")
        if taken := next(filter(quantity.is_compute, names), None):
            raise ValueError(f"deviceClassMappings cannot use the name {taken}, which is counted by amount")
        return self


class PolicyFile(Section):
    """The whole file."""

    version: Annotated[Literal["1"], WithJsonSchema({"enum": [1, "1"]})]
    drivers: list[Driver] = []
    scoring: Scoring = Scoring()
    health: Health = Health()
    reserve: Annotated[dict[Resource, Amount], _BY_RESOURCE] = {}
    preemption: Preemption = Preemption()
    queueing: Queueing = Queueing()
    consolidation: Consolidation = Consolidation()
    quota: Quota = Quota()
    mirroring: Mirroring = Mirroring()
