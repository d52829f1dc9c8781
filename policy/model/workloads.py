"""The pod that a workload would make, and what admission would add to it."""

from collections.abc import Iterable, Mapping

from policy.model import fields, kinds, topology
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
PRIORITY_CLASS = kinds.NODE._replace(name="PriorityClass", group="scheduling.k8s.io", plural="priorityclasses")
RUNTIME_CLASS = kinds.NODE._replace(name="RuntimeClass", group="node.k8s.io", plural="runtimeclasses")

_KINDS = (
    ("Deployment", "apps", "deploy"),
    ("StatefulSet", "apps", "sts"),
    ("DaemonSet", "apps", "ds"),
    ("ReplicaSet", "apps", "rs"),
    ("Job", "batch", "job"),
    ("CronJob", "batch", "cj"),
    ("Pod", "", "po"),
)
_BY_SPELLING = {
    spelling + suffix: kinds.POD._replace(name=name, group=group, plural=f"{name.lower()}s")
    for name, group, short in _KINDS
    for spelling in (name.lower(), f"{name.lower()}s", short)
    for suffix in ("", f".{group}", f".v1.{group}")
}
DEPLOYMENT = _BY_SPELLING["deployment"]
_DAEMON_TOLERATIONS = [
    {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": effect}
    for effect, keys in {
        "NoExecute": ("not-ready", "unreachable"),
        "NoSchedule": ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"),
    }.items()
    for key in keys
]


def kind_named(spelling: str) -> Kind | None:
    """By any name that kubectl takes, such as `sts` or `deployments.apps`."""
    return _BY_SPELLING.get(spelling.lower())


def pod_of(workload: Json) -> Json:
    """It is named `KIND/NAME`, as no real pod can be."""
    kind, metadata, spec = workload["kind"], fields.section(workload, "metadata"), fields.section(workload, "spec")
    if kind == "CronJob":
        spec = fields.section(fields.section(spec, "jobTemplate"), "spec")
    template = fields.section(spec, "template")
    pod_spec = fields.section(template, "spec")
    if kind == "DaemonSet":
        pod_spec = pod_spec | {"tolerations": [*fields.sections(pod_spec, "tolerations"), *_DAEMON_TOLERATIONS]}
    identity = {
        "name": f"{kind.lower()}/{fields.required(metadata, 'name')}",
        "namespace": metadata.get("namespace"),
        "uid": None,
        "ownerReferences": [{"kind": kind}],
    }
    return {"kind": "Pod", "metadata": fields.section(template, "metadata") | identity, "spec": pod_spec}


def admit(pod: Json, classes: Mapping[tuple[str, str], Json]) -> Json:
    """What the API server, with its Priority and RuntimeClass plugins, would fill in. `classes` is by kind and name."""
    spec = fields.section(pod, "spec")
    if not spec.get("containers"):
        raise Malformed("spec.containers: is required")
    name = fields.text(spec, "priorityClassName")
    priority = classes.get((PRIORITY_CLASS.name, name), {"value": BUILT_IN_PRIORITIES.get(name)})
    added = {"priority": priority.get("value"), "preemptionPolicy": priority.get("preemptionPolicy")}
    if runtime := classes.get((RUNTIME_CLASS.name, fields.text(spec, "runtimeClassName"))):
        scheduling = fields.section(runtime, "scheduling")
        added["overhead"] = fields.section(runtime, "overhead").get("podFixed")
        spec = spec | {
            "nodeSelector": fields.section(scheduling, "nodeSelector") | fields.section(spec, "nodeSelector"),
            "tolerations": fields.sections(scheduling, "tolerations") + fields.sections(spec, "tolerations"),
        }
    if affinity := fields.section(spec, "affinity"):
        labels = fields.section(fields.section(pod, "metadata"), "labels")
        spec = spec | {"affinity": topology.with_label_keys(affinity, labels)}
    return pod | {"spec": added | spec}


def index_classes(objects: Iterable[Json]) -> dict[tuple[str, str], Json]:
    """For `admit`. The default PriorityClass is also under the empty name."""
    classes = {}
    for raw in objects:
        if raw["kind"] in (PRIORITY_CLASS.name, RUNTIME_CLASS.name):
            classes[raw["kind"], fields.text(fields.section(raw, "metadata"), "name")] = raw
            classes |= {(raw["kind"], ""): raw} if fields.flag(raw, "globalDefault") else {}
    return classes
