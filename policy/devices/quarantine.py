"""When a quarantine starts, goes on and ends."""

import math
from dataclasses import replace

from policy.devices import health
from policy.devices.health import Finding
from policy.devices.pools import DeviceInfo
from policy.model.quarantines import NEVER, Record
from policy.model.slices import DeviceId

_REPORTERS = (health.POD, health.CONDITION, health.SELECTOR)
_MAX_MESSAGE = 500
BY_HAND = (health.MAINTENANCE, health.FAULT)
"""The sources of the quarantines that only `release`, or their own time, can end."""


def standing_report(device_info: DeviceInfo) -> Finding | None:
    found = health.verdict(f for f in device_info.findings if f.source in _REPORTERS)
    return found if found.state == health.UNHEALTHY else None


def review(
    record: Record | None, device: DeviceId, device_info: DeviceInfo, until_release: bool = False
) -> Record | None:
    """What the device's quarantine should say, or None if it should have none.

    A taint keeps the allocator away by itself, and goes when the device recovers, so starts nothing.
    """
    active = record if record and not record.ended else None
    if active and active.source in BY_HAND:
        return active
    if report := standing_report(device_info):
        if not active and any(taint.blocks for taint in device_info.taints):
            return None
        # A selector can only take back its own finding, so it must not take over from another source.
        if active and (report.source in (active.source, health.SELECTOR)):
            return replace(active, expires=None)
        return Record(device, report.source, report.message[:_MAX_MESSAGE])
    if not active:
        return None
    witnesses = {health.POD, health.CONDITION, active.source}
    recovered = any(f.state == health.HEALTHY and f.source in witnesses for f in device_info.findings)
    return None if recovered and not until_release else active


def by_hand(asked: Record, standing: Record | None) -> Record:
    """What `quarantine` writes. Maintenance outranks a declared fault, but must not end before the fault would."""
    if not (asked.source == health.FAULT and standing and standing.source == health.MAINTENANCE):
        return asked
    return replace(standing, expires=max(standing.expires, asked.expires, key=lambda end: end or math.inf))


def count_down(record: Record | None, device_info: DeviceInfo, now: float, seconds: float) -> Record | None:
    """Once no report stands, a quarantine lasts `seconds` more. One made by hand ends only when its own time is up."""
    if record and record.source in BY_HAND:
        if record.expires is None or now < record.expires:
            return record
        return review(None, record.device, device_info)
    if not record or standing_report(device_info):
        return record
    if record.expires is None:
        return replace(record, expires=math.ceil(min(now + seconds, NEVER)))
    return record if now < record.expires else None
