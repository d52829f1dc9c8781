"""Turns what each source says of a device into findings, and findings into one verdict."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from policy.devices import selectors
from policy.devices.rules import DeviceConfig
from policy.model.claims import Claim, Condition
from policy.model.classes import DeviceClass, TaintRule
from policy.model.matching import Taint
from policy.model.pods import HealthReport
from policy.model.quarantines import Record
from policy.model.slices import Device, DeviceId

HEALTHY, UNKNOWN, UNHEALTHY = "Healthy", "Unknown", "Unhealthy"
TAINT, POD, CONDITION, SELECTOR, QUARANTINE = "taint", "pod", "condition", "selector", "quarantine"
MAINTENANCE = "maintenance"
"""An operator has taken the device out of service. It is refused like a faulty one, but its health is unchanged."""
FAULT = "fault"
"""The source of a quarantine by which an operator, or their monitoring, has declared the device Unhealthy."""
CARD = "card"
"""The fault is that of another device of the same card, which is in part or in whole the same hardware."""
_SOURCES = (TAINT, POD, CONDITION, SELECTOR, QUARANTINE, CARD, MAINTENANCE)
_STATES = (UNHEALTHY, HEALTHY, UNKNOWN)


class Finding(NamedTuple):
    """What one source says about one device's health."""

    state: str
    source: str
    message: str = ""


NO_SOURCE = Finding(UNKNOWN, "")


def verdict(findings: Iterable[Finding]) -> Finding:
    """Any Unhealthy outweighs any Healthy, and no finding at all is Unknown."""
    return min(
        findings,
        key=lambda f: (_STATES.index(f.state), _SOURCES.index(f.source), f.message),
        default=NO_SOURCE,
    )


def from_taints(taints: Iterable[Taint], config: DeviceConfig) -> list[Finding]:
    meanings = dict(config.taint_health)
    return [
        Finding(UNHEALTHY if taint.blocks else meanings.get(taint.key, UNKNOWN), TAINT, f"tainted {taint}")
        for taint in taints
    ]


def from_selector(device: Device, config: DeviceConfig) -> list[Finding]:
    if not config.unhealthy_selector:
        return []
    broken = selectors.match_all([config.unhealthy_selector], device)
    if broken is None:
        return [Finding(UNKNOWN, SELECTOR, "unhealthySelector cannot be evaluated on this device")]
    if broken:
        return [Finding(UNHEALTHY, SELECTOR, f"matches unhealthySelector {config.unhealthy_selector}")]
    return [Finding(HEALTHY, SELECTOR)]


def from_conditions(conditions: Iterable[Condition], config: DeviceConfig) -> list[Finding]:
    """A missing condition says nothing; one with the opposite status says Healthy."""
    findings = []
    for kind, status, message in conditions:
        if any(kind == watched for watched, _ in config.unhealthy_conditions):
            bad = (kind, status) in config.unhealthy_conditions
            state = UNHEALTHY if bad else UNKNOWN if status == UNKNOWN else HEALTHY
            findings.append(Finding(state, CONDITION, f"{kind}={status}" + (f": {message}" if message else "")))
    return findings


def from_report(report: HealthReport, pod: str) -> Finding:
    state = report.health if report.health in _STATES else UNKNOWN
    return Finding(state, POD, f"reported by pod {pod}" + (f": {report.message}" if report.message else ""))


def from_quarantine(record: Record) -> list[Finding]:
    if record.source == MAINTENANCE and not record.ended:
        return [Finding(UNHEALTHY, MAINTENANCE, f"in maintenance: {record.message}")]
    return [] if record.ended else [Finding(UNHEALTHY, QUARANTINE, f"quarantined: {record.message}")]


def from_overlap(name: str, finding: Finding) -> Finding:
    """What a device inherits from the one of this name. Maintenance stays maintenance."""
    source = MAINTENANCE if finding.source == MAINTENANCE else CARD
    return Finding(UNHEALTHY, source, f"shares hardware with {name}: {finding.message}")


def reported_devices(report: HealthReport, claim: Claim) -> list[DeviceId]:
    """The devices that a report could be about. Its id is the driver's CDI id, which often names none."""
    request = report.request.partition("/")[0]
    held = {p.device: None for p in claim.results or () if request in ("", p.request.partition("/")[0])}
    suffix = report.resource_id.partition("=")[2]
    named = [d for d in held if report.resource_id == str(d) or suffix in (d.name, f"{claim.uid}-{d.name}")]
    return named or list(held)


def rule_selects(rule: TaintRule, where: DeviceId, device: Device, classes: Mapping[str, DeviceClass]) -> bool:
    wanted = ((rule.driver, where.pool.driver), (rule.pool, where.pool.name), (rule.device, where.name))
    if any(want and want != have for want, have in wanted):
        return False
    if not rule.device_class:
        return bool(selectors.match_all(rule.selectors, device))
    device_class = classes.get(rule.device_class)
    return bool(device_class and selectors.match_all(device_class.selectors + rule.selectors, device))
