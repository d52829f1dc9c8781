"""Writes the objects that withhold a device from the allocator: placeholder claims and DeviceTaintRules."""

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


async def allocate(api: Api, location: Location, device: DeviceId, afresh: bool) -> None:
    """The scheduler takes note of a device only when an allocation appears, so `afresh` first clears it.

    Without a shareID the result withholds a shareable device too.
    """
    if afresh:
        await api.patch(location.path(device, "status"), {"status": {"allocation": None}})
    allocation = {"devices": {"results": [{"request": _REQUEST, **device.to_json()}]}}
    await api.patch(location.path(device, "status"), {"status": {"allocation": allocation}})


async def update(api: Api, location: Location, quarantine: Quarantine, record: Record) -> str:
    """Returns the object's new resourceVersion."""
    metadata = {"resourceVersion": quarantine.version, "annotations": quarantines.annotations(record)}
    return _version(await api.patch(location.path(record.device), {"metadata": metadata}))


async def end(api: Api, location: Location, quarantine: Quarantine, held: bool) -> None:
    """`held` says that a real claim has the device to itself.

    Removing an allocated placeholder would then make the scheduler forget that claim too, and give the device
    out twice. So it is first only marked, and removed once the claim lets go.
    """
    device, version = quarantine.record.device, quarantine.version
    if not (location.namespace and quarantine.allocated):
        return await _delete(api, location.path(device), version)
    if not quarantine.record.ended:
        version = await update(api, location, quarantine, replace(quarantine.record, ended=True, expires=None))
    if held:
        return None
    try:
        # The scheduler retries waiting pods when a claim is deallocated, but not when one is deleted.
        freed = {"metadata": {"resourceVersion": version}, "status": {"allocation": None}}
        await _delete(api, location.path(device), _version(await api.patch(location.path(device, "status"), freed)))
    except ApiError as error:
        if error.status not in (404, 409):  # The mark has brought the running extender here too.
            raise
    return None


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


async def _delete(api: Api, where: str, version: str) -> None:
    await api.call("DELETE", where, {"preconditions": {"resourceVersion": version}})


def _version(raw: Json) -> str:
    return str(raw["metadata"]["resourceVersion"])
