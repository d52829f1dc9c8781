"""Turns a policy file, and the presets, into the settings that the rest of the code uses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import pydantic

from policy.config import schema
from policy.devices.eviction import EvictionRules
from policy.devices.rules import Rule
from policy.model import documents, resource_mappings
from policy.model.fields import Malformed
from policy.model.quantity import Amounts
from policy.state.node_info import Scoring

MAX_BYTES = 2**20
"""What a ConfigMap holds."""

_MESSAGES = {
    "extra_forbidden": "unknown key",
    "missing": "is required",
    "model_type": "expected keys and values",
}


class Consolidation(NamedTuple):
    """The policy's `consolidation`."""

    enabled: bool = False
    after: float = 300
    min_runtime: float = 600
    max_moves: int = 8


@dataclass(frozen=True)
class Policy:
    """The policy file's settings, with the presets' rules after its own."""

    rules: tuple[Rule, ...]
    scoring: Scoring
    quarantine_seconds: float
    quarantine_method: str
    reserve: Amounts
    preempts: bool
    enforces_quota: bool
    class_names: dict[str, str]
    """Quota's name for each DeviceClass."""
    victim_schedulers: frozenset[str] = frozenset()
    preempts_for_devices: bool = False
    packed_drivers: frozenset[str] = frozenset()
    eviction: EvictionRules = field(default=EvictionRules())
    mirrors_guaranteed: bool = False
    hold_after: float = math.inf
    consolidation: Consolidation = field(default=Consolidation())


def parse_policy(content: bytes = b"version: 1") -> Policy:
    file = _validate(content)
    mappings = file.quota.device_class_mappings if file.quota.enforce else []
    weights = tuple((name, weight) for name, weight in file.scoring.resources.items() if weight)
    return Policy(
        (*map(_rule, file.drivers), *_presets()),
        Scoring(file.scoring.strategy == "MostAllocated", weights),
        file.health.quarantine_for,
        file.health.method,
        file.reserve,
        file.preemption.enabled,
        file.quota.enforce,
        {name: mapping.name for mapping in mappings for name in mapping.device_class_names},
        frozenset(file.preemption.victim_schedulers),
        file.preemption.enabled and file.preemption.devices,
        frozenset(file.scoring.pack),
        EvictionRules(**file.health.eviction.model_dump()),
        file.mirroring.guaranteed,
        file.queueing.hold_after,
        Consolidation(**file.consolidation.model_dump()),
    )


@cache
def _presets() -> tuple[Rule, ...]:
    """Package data, so part of the code rather than input."""
    files = sorted((resources.files(__package__) / "presets").iterdir(), key=lambda file: file.name)
    return tuple(_rule(driver) for file in files for driver in _validate(file.read_bytes()).drivers)


def _validate(content: bytes) -> schema.PolicyFile:
    found = documents.load(content) or [{}]
    if len(found) > 1:
        raise Malformed(f"expected one YAML document, found {len(found)}")
    try:
        return schema.PolicyFile.model_validate(found[0])
    except pydantic.ValidationError as error:
        raise Malformed("; ".join(map(_problem, error.errors()[:5]))) from None


def _problem(error: Mapping[str, Any]) -> str:
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"] if p != "[key]")
    message = _MESSAGES.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    return f"{path[1:] or 'the file'}: {message}"


def _rule(driver: schema.Driver) -> Rule:
    mapped, conditions = driver.node_allocatable_resources, driver.unhealthy_conditions
    return Rule(
        driver.name,
        driver.selector,
        driver.unlisted_name_prefix,
        None if mapped is None else resource_mappings.parse_mappings(mapped),
        None if driver.accounting is None else driver.accounting == "mirrored",
        None if conditions is None else tuple((c.type, c.status) for c in conditions),
        driver.unhealthy_selector,
        None if driver.taint_health is None else tuple(driver.taint_health.items()),
    )
