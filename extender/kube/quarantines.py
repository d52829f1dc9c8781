"""Writes the objects that withhold a device from the allocator: placeholder claims and DeviceTaintRules."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from extender.kube import api as calls
from extender.kube.api import Api
from extender.kube.errors import ApiError
from policy.model import histories, kinds, quarantines
from policy.model.fields import Json
from policy.model.histories import History
from policy.model.kinds import Kind
from policy.model.quarantines import Quarantine, Record
from policy.model.slices import DeviceId

_ATTEMPTS = 3
_REQUEST = "quarantine"
_CLAIM_SPEC = {"devices": {"requests": [{"name": _REQUEST, "exactly": {"deviceClassName": "dra-extender-quarantine"}}]}}
"""The class need not exist: no allocator ever reads this request."""
_MANAGED = {"app.kubernetes.io/managed-by": "dra-extender"}


class Location(NamedTuple):
    """Where a quarantine object lives. A DeviceTaintRule has no namespace."""

    kind: Kind
    namespace: str

    def path(self, device: DeviceId, subresource: str = "") -> str:
        return calls.path(self.kind, self.namespace, quarantines.object_name(device), subresource)

    def reference(self, device: DeviceId, uid: str) -> Json:
        return {
            "apiVersion": f"{self.kind.group}/{self.kind.version}",
            "kind": self.kind.name,
            "namespace": self.namespace,
            "name": quarantines.object_name(device),
            "uid": uid,
        }


def location_of(quarantine: Quarantine, taint_rules: Kind | None) -> Location:
    return Location(kinds.CLAIM if quarantine.namespace else taint_rules or kinds.TAINT_RULE, quarantine.namespace)


async def create(api: Api, location: Location, record: Record) -> str | None:
    """Returns the new object's UID, or None if it was there already. A placeholder still needs `allocate`."""
    metadata = {
        "name": quarantines.object_name(record.device),
        "labels": {quarantines.KEY: "true", **_MANAGED},
        "annotations": {key: value for key, value in quarantines.annotations(record).items() if value is not None},
    }
    spec: Json
    if location.namespace:
        spec = _CLAIM_SPEC
    else:
        spec = {
            "deviceSelector": record.device.to_json(),
            "taint": {"key": quarantines.KEY, "effect": "NoSchedule"},
        }
    try:
        created = await api.post(calls.path(location.kind, location.namespace), {"metadata": metadata, "spec": spec})
    except ApiError as error:
        if error.status == 409:
            return None
        raise
    return str(created["metadata"]["uid"])


async def put(api: Api, location: Location, record: Record) -> str:
    """Writes the record whatever the object says now, or makes the object, and returns its UID.

    The running extender makes and deletes the objects of a card's partitions at any moment.
    """
    for _ in range(_ATTEMPTS):
        if uid := await create(api, location, record):
            return uid
        with unless_outdated():
            return str((await update(api, location, record))["metadata"]["uid"])
    raise ApiError(409, "its quarantine keeps changing")


async def allocate(api: Api, location: Location, device: DeviceId, lapsed: Quarantine | None = None) -> None:
    """The scheduler takes note of a device only when an allocation appears, so that of `lapsed` is cleared first.

    It is not if the placeholder has changed since, as that may be somebody's doing the same. Without a shareID the
    result withholds a shareable device too.
    """
    if lapsed and lapsed.allocated:
        with unless_outdated():
            await deallocate(api, location, device, lapsed.version)
    allocation = {"devices": {"results": [{"request": _REQUEST, **device.to_json()}]}}
    await api.patch(location.path(device, "status"), {"status": {"allocation": allocation}})


async def deallocate(api: Api, location: Location, device: DeviceId, version: str) -> str:
    """Returns the new resourceVersion. The scheduler retries waiting pods after this, but not after a deletion."""
    freed = {"metadata": {"resourceVersion": version}, "status": {"allocation": None}}
    return _version(await api.patch(location.path(device, "status"), freed))


async def update(api: Api, location: Location, record: Record, version: str = "") -> Json:
    """Returns the object. With a `version`, it fails if the object has changed since."""
    metadata = {"annotations": quarantines.annotations(record), **({"resourceVersion": version} if version else {})}
    updated: Json = await api.patch(location.path(record.device), {"metadata": metadata})
    return updated


async def delete(api: Api, location: Location, device: DeviceId, version: str) -> None:
    await api.call("DELETE", location.path(device), {"preconditions": {"resourceVersion": version}})


async def end(api: Api, location: Location, record: Record, held: bool) -> None:
    """Marks the quarantine as ended, and removes its object. `held` says that a real claim has the device to itself.

    Removing an allocated placeholder would then make the scheduler forget that claim too, and give the device
    out twice. So such a one stays until the claim lets go.
    """
    with unless_outdated():  # The mark brings the running extender here too.
        marked = await update(api, location, replace(record, ended=True, expires=None))
        version = _version(marked)
        if location.namespace and marked.get("status", {}).get("allocation"):
            if held:
                return
            version = await deallocate(api, location, record.device, version)
        await delete(api, location, record.device, version)


@contextmanager
def unless_outdated() -> Iterator[None]:
    """Leaves the block quietly if the object has changed or gone."""
    try:
        yield
    except ApiError as error:
        if not error.outdated:
            raise


async def write_history(api: Api, namespace: str, device: DeviceId, history: History | None) -> None:
    """None deletes it."""
    where = calls.path(kinds.CLAIM, namespace, name := histories.object_name(device))
    metadata = {"annotations": {histories.KEY: histories.render(history)}} if history else {}
    try:
        await (api.patch(where, {"metadata": metadata}) if history else api.call("DELETE", where))
    except ApiError as error:
        if error.status != 404:
            raise
        if history:
            identity = {"name": name, "labels": {histories.KEY: "true", **_MANAGED}}
            await api.post(calls.path(kinds.CLAIM, namespace), {"metadata": identity | metadata, "spec": _CLAIM_SPEC})


def _version(raw: Json) -> str:
    return str(raw["metadata"]["resourceVersion"])
