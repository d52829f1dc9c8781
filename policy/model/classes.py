"""DeviceClasses and DeviceTaintRules: the two cluster-wide ways to select devices."""

from typing import NamedTuple

from policy.model import fields, matching, quarantines
from policy.model.fields import Json
from policy.model.matching import Taint
from policy.model.quarantines import Quarantine

IMPLICIT_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"


class DeviceClass(NamedTuple):
    """A DeviceClass: its selectors, and the extended resource that it serves, if any."""

    name: str
    selectors: tuple[str, ...]
    extended_resource: str
    created: str


class TaintRule(NamedTuple):
    """A DeviceTaintRule. An empty `driver`, `pool`, `device` or `device_class` matches any."""

    name: str
    taint: Taint | None
    driver: str
    pool: str
    device: str
    device_class: str
    selectors: tuple[str, ...]
    quarantine: Quarantine | None
    has_selector: bool = True
    """With none it is meant to match nothing, and so says nothing of any device's health."""


def parse_selectors(raw: Json) -> tuple[str, ...]:
    return tuple(fields.text(fields.section(s, "cel"), "expression") for s in fields.sections(raw, "selectors"))


def parse_class(raw: Json) -> DeviceClass:
    metadata, spec = fields.section(raw, "metadata"), fields.section(raw, "spec")
    return DeviceClass(
        fields.required(metadata, "name"),
        parse_selectors(spec),
        fields.text(spec, "extendedResourceName"),
        fields.text(metadata, "creationTimestamp"),
    )


def parse_taint_rule(raw: Json) -> TaintRule:
    metadata, spec = fields.section(raw, "metadata"), fields.section(raw, "spec")
    selector = fields.section(spec, "deviceSelector")
    return TaintRule(
        fields.required(metadata, "name"),
        matching.parse_taint(fields.section(spec, "taint")),
        fields.text(selector, "driver"),
        fields.text(selector, "pool"),
        fields.text(selector, "device"),
        fields.text(selector, "deviceClassName"),
        parse_selectors(selector),
        quarantines.parse_quarantine(metadata, namespace=""),
        spec.get("deviceSelector") is not None,
    )
