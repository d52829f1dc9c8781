"""Volumes, their claims and classes, as a cluster on AWS would have them."""

DRIVER, ZONE = "ebs.csi.aws.com", "topology.kubernetes.io/zone"
_SIZE = {"storage": "1Gi"}


def using(*claims):
    """The part of a pod's spec that names these claims."""
    return {"volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]}


def claim(name, class_name="", mode="ReadWriteOnce", annotations=None, **spec):
    metadata = {"name": name, "namespace": "default", "annotations": annotations or {}}
    spec |= {"accessModes": [mode], "storageClassName": class_name, "resources": {"requests": _SIZE}}
    return _object("v1", "PersistentVolumeClaim", metadata, spec=spec, status={"phase": "Pending"})


def bound(name, labels=None, mode="ReadWriteOnce", **spec):
    """A volume, and the claim of the same name that is bound to it."""
    spec = {"accessModes": [mode], "capacity": _SIZE, "csi": {"driver": DRIVER, "volumeHandle": name}, **spec}
    return [
        _object("v1", "PersistentVolume", {"name": name, "labels": labels or {}}, spec=spec),
        claim(name, "", mode, {"pv.kubernetes.io/bind-completed": "yes"}, volumeName=name),
    ]


def unbound(name, zones=(), **more):
    """A StorageClass, and a claim of the same name that asks for it."""
    topologies = [{"matchLabelExpressions": [{"key": ZONE, "values": zones}]}] if zones else []
    more = {"provisioner": DRIVER, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": topologies, **more}
    return [_object("storage.k8s.io/v1", "StorageClass", {"name": name}, **more), claim(name, name)]


def attach_limit(node, count):
    metadata = {"name": node, "annotations": {"storage.alpha.kubernetes.io/migrated-plugins": "kubernetes.io/aws-ebs"}}
    drivers = [{"name": DRIVER, "nodeID": node, "allocatable": {"count": count}}]
    return _object("storage.k8s.io/v1", "CSINode", metadata, spec={"drivers": drivers})


def _object(api_version, kind, metadata, **more):
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **more}
