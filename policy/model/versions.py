"""Converts objects in files from older API versions to the one that we parse."""

from policy.model import fields
from policy.model.fields import Json, Malformed

_DRA = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
_APPS = ("apps/v1", "apps/v1beta2", "apps/v1beta1", "extensions/v1beta1")
KNOWN = {
    **dict.fromkeys(
        ("Node", "Pod", "ResourceQuota", "Namespace", "PersistentVolume", "PersistentVolumeClaim"), ("v1",)
    ),
    "ServiceAccount": ("v1",),
    **dict.fromkeys(("DeviceClass", "ResourceSlice", "ResourceClaim", "ResourceClaimTemplate"), _DRA),
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), _APPS),
    "DeviceTaintRule": (*_DRA, "resource.k8s.io/v1alpha3"),
    "PodDisruptionBudget": ("policy/v1", "policy/v1beta1"),
    "PriorityClass": ("scheduling.k8s.io/v1", "scheduling.k8s.io/v1beta1"),
    "RuntimeClass": ("node.k8s.io/v1", "node.k8s.io/v1beta1"),
    **dict.fromkeys(("StorageClass", "CSINode", "CSIDriver"), ("storage.k8s.io/v1", "storage.k8s.io/v1beta1")),
    "Job": ("batch/v1",),
    "CronJob": ("batch/v1", "batch/v1beta1"),
}
"""The versions of each kind that we read."""


def convert(raw: Json) -> Json | None:
    """None for a kind that we do not read, which includes another project's kind of the same name."""
    kind, version = raw["kind"], fields.text(raw, "apiVersion")
    if kind not in KNOWN:
        return None
    if version and version not in KNOWN[kind]:
        group = version.rpartition("/")[0]
        if group == "metrics.k8s.io" or ("." in group and not group.endswith(".k8s.io")):
            return None
        raise Malformed(f"apiVersion: {version:.80} is not one that we read: {', '.join(KNOWN[kind])}")
    spec = fields.section(raw, "spec")
    match kind, version:
        case "ResourceSlice", "resource.k8s.io/v1beta1":
            return raw | {"spec": spec | {"devices": list(map(_device, fields.sections(spec, "devices")))}}
        case "ResourceClaim", "resource.k8s.io/v1beta1":
            return raw | {"spec": _claim_spec(spec)}
        case "ResourceClaimTemplate", "resource.k8s.io/v1beta1":
            return raw | {"spec": spec | {"spec": _claim_spec(fields.section(spec, "spec"))}}
        case "PodDisruptionBudget", "policy/v1beta1" if not any(fields.section(spec, "selector").values()):
            return raw | {"spec": spec | {"selector": None}}  # In v1 an empty selector selects every pod.
    return raw


def _device(raw: Json) -> Json:
    return {key: value for key, value in raw.items() if key != "basic"} | fields.section(raw, "basic")


def _claim_spec(spec: Json) -> Json:
    devices = fields.section(spec, "devices")
    return spec | {"devices": devices | {"requests": list(map(_request, fields.sections(devices, "requests")))}}


def _request(raw: Json) -> Json:
    if raw.get("firstAvailable"):
        return {key: value for key, value in raw.items() if value}
    if "exactly" in raw:
        raise Malformed("exactly: resource.k8s.io/v1beta1 has no such field; it came with v1beta2")
    return {"name": raw.get("name"), "exactly": raw}
