"""The record of a quarantine, kept in the metadata of a placeholder claim or a DeviceTaintRule.

This is a stored format: later releases must read what this one wrote.
"""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from policy.model import fields
from policy.model.fields import Json, Malformed
from policy.model.slices import DeviceId, PoolId

KEY = "dra-extender/quarantine"
"""The label on every quarantine object, and the key of a rule's taint."""
NEVER = 253402300799.0
"""The end of a quarantine that only `release` ends: the last second of the year 9999."""


@dataclass(frozen=True)
class Record:
    """Why a device is in quarantine, and until when."""

    device: DeviceId
    source: str
    message: str
    expires: float | None = None
    """Set once no Unhealthy report stands."""
    ended: bool = False
    """The device is usable again, but its placeholder must outlive the claim that holds it."""
    evict: bool = False
    """An operator has asked for the device's holders to be moved."""


class Quarantine(NamedTuple):
    """A placeholder claim or DeviceTaintRule of ours, and the record on it."""

    record: Record
    namespace: str
    """Empty for a DeviceTaintRule."""
    uid: str
    version: str
    since: str
    allocated: bool = True
    """False for a placeholder that has no allocation. Anyone may delete such a one at any time."""

    @property
    def name(self) -> str:
        return object_name(self.record.device)


def object_name(device: DeviceId, prefix: str = "quarantine") -> str:
    return f"{prefix}-{hashlib.sha256(str(device).encode()).hexdigest()[:20]}"


def parse_device(spelling: str) -> DeviceId:
    """Reads `DRIVER/POOL/DEVICE`, where only the pool may hold slashes."""
    driver, _, rest = spelling.partition("/")
    pool, _, name = rest.rpartition("/")
    if not (driver and pool and name):
        raise fields.unexpected("device", "DRIVER/POOL/DEVICE", spelling)
    return DeviceId(PoolId(driver, pool), name)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def annotations(record: Record) -> Json:
    """As a merge patch: None removes."""
    return {
        "dra-extender/device": str(record.device),
        "dra-extender/source": record.source,
        "dra-extender/message": record.message,
        "dra-extender/expires": None if record.expires is None else timestamp(record.expires),
        "dra-extender/ended": "true" if record.ended else None,
        "dra-extender/evict": "true" if record.evict else None,
    }


def parse_quarantine(metadata: Json, namespace: str) -> Quarantine | None:
    """None unless the object bears our label, and the name that we would give it."""
    if KEY not in fields.section(metadata, "labels"):
        return None
    notes = fields.section(metadata, "annotations")
    try:
        device = parse_device(fields.text(notes, "dra-extender/device"))
    except Malformed:
        return None
    if metadata.get("name") != object_name(device):
        return None
    record = Record(
        device,
        fields.text(notes, "dra-extender/source"),
        fields.text(notes, "dra-extender/message"),
        _seconds(fields.text(notes, "dra-extender/expires")),
        fields.text(notes, "dra-extender/ended") == "true",
        fields.text(notes, "dra-extender/evict") == "true",
    )
    uid, version, since = (fields.text(metadata, k) for k in ("uid", "resourceVersion", "creationTimestamp"))
    return Quarantine(record, namespace, uid, version, since)


def _seconds(spelling: str) -> float | None:
    try:
        return datetime.fromisoformat(spelling).timestamp()
    except ValueError:
        return None
