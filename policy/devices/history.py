"""How a device's history goes on, and how much longer a relapse keeps it in quarantine."""

import math

from policy.devices import health, quarantine
from policy.devices.pools import DeviceInfo
from policy.model.histories import History
from policy.model.quarantines import Record

MAX_DOUBLINGS = 5
FORGET_SECONDS = 7 * 86400
"""After so long with no fault, the next is no relapse."""
WINDOW_SECONDS = 3600
"""For so long a report or an eviction counts towards the limits on evictions."""


def is_reported(device_info: DeviceInfo, record: Record | None) -> bool:
    """True if a health source, `quarantine --fault` or the driver's own taint says now that the device is broken."""
    declared = bool(record and record.source == health.FAULT)
    tainted = any(taint.blocks for taint in device_info.device.taints)
    return declared or tainted or bool(quarantine.standing_report(device_info))


def review(
    history: History, device_info: DeviceInfo, record: Record | None, held_on: str, now: float
) -> History | None:
    """None once there is nothing to remember. `record` is its active quarantine, and `held_on` a holder's node.

    A taint on an idle device begins no history, as a driver may put one on thousands.
    """
    second, reported = math.ceil(now), is_reported(device_info, record)
    quarantined = bool(record and record.source != health.MAINTENANCE)
    history = history._replace(evictions=tuple(e for e in history.evictions if now - e.at < WINDOW_SECONDS))
    if not (quarantined or (reported and (held_on or history.since))):
        history = history._replace(since=0, reported=0, ended=second) if history.since else history
        return history if history.faults and now < history.ended + FORGET_SECONDS else None
    if not history.since:
        history = history._replace(faults=history.faults + 1, since=second)
    if reported and held_on and history.first_held < history.since:
        history = history._replace(first_held=second, node=held_on)
    return history._replace(reported=(history.reported or second) if reported else 0)


def quarantine_seconds(history: History | None, first: float) -> float:
    """A kubelet says nothing of an idle device, so one that is still broken would come back as often as it expires."""
    return first * (1 << min(max(history.faults - 1, 0) if history else 0, MAX_DOUBLINGS))
