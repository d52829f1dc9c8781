"""What we remember of a device's faults, kept in an annotation on a claim that is never allocated.

This is a stored format: later releases must read what this one wrote. Times are whole seconds since 1970.
"""

from typing import NamedTuple

import orjson

from policy.model import fields, quarantines
from policy.model.fields import Json
from policy.model.slices import DeviceId

KEY = "dra-extender/history"
"""The label on every such claim, and the annotation."""
_NUMBERS = ("faults", "since", "reported", "ended", "first_held", "serial")


class Eviction(NamedTuple):
    """The holders of one claim were evicted from the device for its fault."""

    at: int
    node: str
    controllers: tuple[str, ...]


class History(NamedTuple):
    """It outlives a quarantine, which is how a relapse is known. A time of 0 means "not so"."""

    device: DeviceId
    faults: int = 0
    """How often the device has broken, with no long sound spell in between."""
    since: int = 0
    """When the present fault began."""
    reported: int = 0
    """Since when a source has said so without a break. A quarantine goes on after that."""
    ended: int = 0
    """When the last fault ended."""
    first_held: int = 0
    """When the last fault was first reported while a pod held the device."""
    node: str = ""
    """That pod's."""
    evictions: tuple[Eviction, ...] = ()
    serial: int = 0
    """Counts our writes, so that the watch's copy of an earlier one replaces nothing."""


def object_name(device: DeviceId) -> str:
    return quarantines.object_name(device, "history")


def render(history: History) -> str:
    evictions = [eviction._asdict() for eviction in history.evictions]
    return orjson.dumps(history._asdict() | {"device": str(history.device), "evictions": evictions}).decode()


def parse_history(metadata: Json) -> History | None:
    """None unless the object bears our label, a record that we can read, and the name that we would give it."""
    if KEY not in fields.section(metadata, "labels"):
        return None
    try:
        raw = {"history": orjson.loads(fields.text(fields.section(metadata, "annotations"), KEY))}
        record = fields.section(raw, "history")
        history = History(
            quarantines.parse_device(fields.text(record, "device")),
            node=fields.text(record, "node"),
            evictions=tuple(
                Eviction(fields.integer(item, "at"), fields.text(item, "node"), fields.texts(item, "controllers"))
                for item in fields.sections(record, "evictions")
            ),
            **{key: fields.integer(record, key) for key in _NUMBERS},
        )
    except ValueError:
        return None
    return history if metadata.get("name") == object_name(history.device) else None
