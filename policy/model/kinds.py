"""The kinds of object that we read: where each is served, and how it is keyed and parsed."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from policy.model import claims, classes, fields, jobs, limits, nodes, pods, requests, slices, topology, volumes
from policy.model.fields import Json

RESOURCE_GROUP = "resource.k8s.io"
_STORAGE_GROUP = "storage.k8s.io"


class Kind(NamedTuple):
    """A kind of API object, and how we read it."""

    name: str
    group: str
    plural: str
    key: Callable[[Json], Hashable]
    """From an object's metadata."""
    parse: Callable[[Json], Any]
    version: str = "v1"


def _name(metadata: Json) -> str:
    return fields.required(metadata, "name")


def _full_name(metadata: Json) -> tuple[str, str]:
    return fields.namespace(metadata), _name(metadata)


NODE = Kind("Node", "", "nodes", _name, nodes.parse_node)
POD = Kind("Pod", "", "pods", pods.pod_key, pods.parse_pod)
QUOTA = Kind("ResourceQuota", "", "resourcequotas", _full_name, limits.parse_quota)
BUDGET = Kind("PodDisruptionBudget", "policy", "poddisruptionbudgets", _full_name, limits.parse_budget)
CLASS = Kind("DeviceClass", RESOURCE_GROUP, "deviceclasses", _name, classes.parse_class)
TAINT_RULE = Kind("DeviceTaintRule", RESOURCE_GROUP, "devicetaintrules", _name, classes.parse_taint_rule)
SLICE = Kind("ResourceSlice", RESOURCE_GROUP, "resourceslices", _name, slices.parse_slice)
CLAIM = Kind("ResourceClaim", RESOURCE_GROUP, "resourceclaims", _full_name, claims.parse_claim)
TEMPLATE = Kind("ResourceClaimTemplate", RESOURCE_GROUP, "resourceclaimtemplates", _full_name, requests.parse_template)

NAMESPACE = Kind("Namespace", "", "namespaces", _name, topology.parse_namespace)
VOLUME = Kind("PersistentVolume", "", "persistentvolumes", _name, volumes.parse_volume)
VOLUME_CLAIM = Kind("PersistentVolumeClaim", "", "persistentvolumeclaims", _full_name, volumes.parse_volume_claim)
STORAGE_CLASS = Kind("StorageClass", _STORAGE_GROUP, "storageclasses", _name, volumes.parse_storage_class)
CSI_NODE = Kind("CSINode", _STORAGE_GROUP, "csinodes", _name, volumes.parse_attach_limits)
CSI_DRIVER = Kind("CSIDriver", _STORAGE_GROUP, "csidrivers", _name, volumes.parse_tracks_capacity)
JOB = Kind("Job", "batch", "jobs", _full_name, jobs.parse_job)

OPTIONAL = (NAMESPACE, VOLUME, VOLUME_CLAIM, STORAGE_CLASS, CSI_NODE, CSI_DRIVER, JOB)
"""The ledger is whole without these, so we do without any that we may not read."""

BY_NAME = {k.name: k for k in (*OPTIONAL, NODE, CLASS, TAINT_RULE, SLICE, TEMPLATE, CLAIM, QUOTA, BUDGET, POD)}
"""Any order gives the same ledger; this one charges each pod only once."""
