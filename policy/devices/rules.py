"""Applies the policy's driver rules, and the presets after them, to one device."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from policy.devices import selectors
from policy.model.resource_mappings import ResourceMappings
from policy.model.slices import Device, DeviceId

T = TypeVar("T")


class Rule(NamedTuple):
    """One driver rule of the policy or a preset. None leaves a key to later rules."""

    driver: str
    selector: str | None = None
    unlisted_prefix: str | None = None
    mappings: ResourceMappings | None = None
    mirrored: bool | None = None
    unhealthy_conditions: tuple[tuple[str, str], ...] | None = None
    unhealthy_selector: str | None = None
    taint_health: tuple[tuple[str, str], ...] | None = None


class DeviceConfig(NamedTuple):
    """Everything that is settled about a device before anyone claims it."""

    mappings: ResourceMappings | None
    """None when nothing says, which differs from a rule saying that it is worth nothing."""
    mirrored: bool = False
    mapping_error: str = ""
    unhealthy_conditions: tuple[tuple[str, str], ...] = ()
    unhealthy_selector: str = ""
    taint_health: tuple[tuple[str, str], ...] = ()

    @property
    def is_compute(self) -> bool:
        """True if the device is some of its node's CPU, memory or hugepages, and does not merely need some."""
        return bool(self.mappings) and any(mapping.multiplier for mapping in self.mappings or ())


def config_of(device: Device, rules: Iterable[Rule]) -> DeviceConfig:
    """A selector that fails on a device, as when it lacks the attribute, does not select it."""
    config = _merge(
        [
            rule
            for rule in rules
            if rule.driver == device.driver and (rule.selector is None or selectors.match_all([rule.selector], device))
        ]
    )
    if device.mappings or device.mapping_error:
        return config._replace(mappings=device.mappings, mirrored=False, mapping_error=device.mapping_error)
    return config


def config_of_unlisted(device: DeviceId, rules: Iterable[Rule]) -> DeviceConfig:
    """A device in no slice has only its name, so a rule that needs more ends the search for its mappings."""
    matching = []
    blind = False
    for rule in rules:
        if rule.driver != device.pool.driver:
            continue
        if rule.selector is None or (rule.unlisted_prefix and device.name.startswith(rule.unlisted_prefix)):
            matching.append(rule._replace(mappings=None) if blind else rule)
        elif not rule.unlisted_prefix and rule.mappings is not None:
            blind = True
    return _merge(matching)


def _merge(rules: list[Rule]) -> DeviceConfig:
    return DeviceConfig(
        _first(rule.mappings for rule in rules),
        _first(rule.mirrored for rule in rules) or False,
        "",
        _first(rule.unhealthy_conditions for rule in rules) or (),
        _first(rule.unhealthy_selector for rule in rules) or "",
        _first(rule.taint_health for rule in rules) or (),
    )


def _first(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)
