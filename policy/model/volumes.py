"""PersistentVolumes, their claims and classes, and how many a node can attach."""

from typing import NamedTuple

from policy.model import fields, matching
from policy.model.fields import Json
from policy.model.matching import NodeSelector, NodeTerm, Requirement, Selector

ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
"""Each label by which a volume names its zones or region, and the label that a node may have in its place."""
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_MIGRATED = (
    ("awsElasticBlockStore", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("azureDisk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("gcePersistentDisk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("portworxVolume", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
    ("vsphereVolume", "kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
)
"""The in-tree disks that a CSI driver has taken over: the volume's field, the provisioner, and that driver."""
_DRIVER_OF = {old: driver for *names, driver in _MIGRATED for old in names}
INLINE_DISK_FIELDS = frozenset(["iscsi", "rbd", *(field for field, _, _ in _MIGRATED)])
"""A pod that names such a disk itself is subject to attach limits, or to conflicts with other pods."""


class Volume(NamedTuple):
    """A PersistentVolume."""

    reach: NodeSelector | None
    zones: Selector
    driver: str
    """Its CSI driver, if it has one."""


class VolumeClaim(NamedTuple):
    """A PersistentVolumeClaim."""

    volume: str
    """Empty until it is bound, or asks for one volume by name."""
    storage_class: str
    terminating: bool
    once_pod: bool
    """Its access mode is ReadWriteOncePod."""
    selected_node: str
    """Where a scheduler has asked for its volume to be made."""
    phase: str = ""
    """Empty in a manifest. It is Bound as soon as the scheduler takes it to be, which is before its status says so."""


INLINE_DISK = VolumeClaim("", "", False, False, "", "Inline")
"""Stands for the claim of a disk that has none."""


class StorageClass(NamedTuple):
    """A StorageClass."""

    provisioner: str
    """Empty if its volumes are made by hand."""
    waits_for_consumer: bool
    topologies: NodeSelector | None


def parse_volume(raw: Json) -> Volume:
    spec, labels = fields.section(raw, "spec"), fields.section(fields.section(raw, "metadata"), "labels")
    zones = [
        Requirement(key, "In", tuple(fields.text(labels, key).split("__"))) for key in ZONE_LABELS if key in labels
    ]
    migrated = next((_DRIVER_OF[field] for field in _DRIVER_OF if spec.get(field)), "")
    return Volume(
        matching.parse_node_selector(fields.section(fields.section(spec, "nodeAffinity"), "required")),
        tuple(zone for zone in zones if all(zone.values)),  # The scheduler ignores a label that it cannot parse.
        fields.text(fields.section(spec, "csi"), "driver") or migrated,
    )


def parse_volume_claim(raw: Json) -> VolumeClaim:
    metadata, spec = fields.section(raw, "metadata"), fields.section(raw, "spec")
    annotations = fields.section(metadata, "annotations")
    volume, phase = fields.text(spec, "volumeName"), fields.text(fields.section(raw, "status"), "phase")
    return VolumeClaim(
        volume,
        fields.text(annotations, "volume.beta.kubernetes.io/storage-class") or fields.text(spec, "storageClassName"),
        metadata.get("deletionTimestamp") is not None,
        "ReadWriteOncePod" in fields.texts(spec, "accessModes"),
        fields.text(annotations, "volume.kubernetes.io/selected-node"),
        "Bound" if phase == "Pending" and volume and "pv.kubernetes.io/bind-completed" in annotations else phase,
    )


def parse_storage_class(raw: Json) -> StorageClass:
    def term(raw_term: Json) -> NodeTerm:
        expressions = fields.sections(raw_term, "matchLabelExpressions")
        return NodeTerm(
            tuple(Requirement(fields.text(e, "key"), "In", fields.texts(e, "values")) for e in expressions), ()
        )

    provisioner = fields.text(raw, "provisioner")
    return StorageClass(
        "" if provisioner == _NO_PROVISIONER else _DRIVER_OF.get(provisioner, provisioner),
        fields.text(raw, "volumeBindingMode") == "WaitForFirstConsumer",
        tuple(map(term, fields.sections(raw, "allowedTopologies"))) or None,
    )


def parse_attach_limits(raw: Json) -> dict[str, int]:
    """From a CSINode: by driver, how many volumes the node can attach."""
    return {
        fields.text(driver, "name"): fields.integer(allocatable, "count")
        for driver in fields.sections(fields.section(raw, "spec"), "drivers")
        if (allocatable := fields.section(driver, "allocatable")).get("count") is not None
    }


def parse_tracks_capacity(raw: Json) -> bool:
    """From a CSIDriver: whether the scheduler checks its CSIStorageCapacity objects."""
    return fields.flag(fields.section(raw, "spec"), "storageCapacity")
