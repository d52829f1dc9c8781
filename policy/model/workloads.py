"""The pod that a workload would make, and what admission would add to it."""

from collections.abc import Iterable, Iterator, Mapping

from policy.model import fields, kinds, pod_resources, topology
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


def as_custom(raw: Json) -> Json | None:
    """An operator's object, if it has pod templates. Its kind gains its group, so that it passes for none of ours."""
    group = str(raw.get("apiVersion")).rpartition("/")[0]
    named = isinstance(raw.get("metadata"), dict) and any(_templates(raw.get("spec"), ()))
    return raw | {"kind": f"{raw['kind']}.{group}"} if named else None


def is_called(custom: Json, spelling: str) -> bool:
    """By its kind or that and an `s`, with or without the group. One from a cluster knows what it was asked as."""
    (kind, dot, group), (name, _, wanted) = custom["kind"].lower().partition("."), spelling.lower().partition(".")
    spelled = name in (kind, f"{kind}s") and wanted in ("", group)
    return bool(dot) and (spelled or custom.get("askedAs") == spelling)


def pods_of(workload: Json) -> dict[str, Json]:
    """By the path of their template, which is empty for Kubernetes' own kinds."""
    kind, dot, _ = workload["kind"].partition(".")
    if not dot:
        return {"": pod_of(workload)}
    found = _templates(workload.get("spec"), ())
    return {".".join(path): pod_of(workload | {"kind": kind, "spec": {"template": t}}) for path, t in found}


def _templates(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Json]]:
    """Whatever has a list of `containers` is a pod's spec. An item of a list goes by its name, if it has one."""
    if isinstance(value, list):
        names = [(i.get("name") or i.get("groupName")) if isinstance(i, dict) else None for i in value]
        for index, (name, item) in enumerate(zip(names, value, strict=True)):
            yield from _templates(item, (*path, str(name if name and names.count(name) == 1 else index)))
    elif isinstance(value, dict) and _is_pod_spec(value.get("spec")):
        yield path, value
    elif _is_pod_spec(value):
        yield path, {"spec": value}
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _templates(item, (*path, str(key)))


def _is_pod_spec(value: object) -> bool:
    containers = value.get("containers") if isinstance(value, dict) else None
    return isinstance(containers, list) and bool(containers) and all(isinstance(c, dict) for c in containers)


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
    _check_claims(spec)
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


def _check_claims(spec: Json) -> None:
    declared = [fields.required(item, "name") for item in fields.sections(spec, "resourceClaims")]
    for item in fields.sections(spec, "resourceClaims"):
        if declared.count(fields.required(item, "name")) > 1:
            raise Malformed(f"spec.resourceClaims has the name {item['name']} twice")
        if item.get("resourceClaimName") and item.get("resourceClaimTemplateName"):
            raise Malformed(f"spec.resourceClaims: {item['name']} names both a claim and a template")
    for container in pod_resources.parse_resources(spec).containers:
        if unknown := [name for name in container.claims if name not in declared]:
            raise Malformed(
                f"container {container.name} names the claim {unknown[0]}, which is not in spec.resourceClaims"
            )


def index_classes(objects: Iterable[Json]) -> dict[tuple[str, str], Json]:
    """For `admit`. The default PriorityClass is also under the empty name."""
    classes = {}
    for raw in objects:
        if raw["kind"] in (PRIORITY_CLASS.name, RUNTIME_CLASS.name):
            classes[raw["kind"], fields.text(fields.section(raw, "metadata"), "name")] = raw
            classes |= {(raw["kind"], ""): raw} if fields.flag(raw, "globalDefault") else {}
    return classes
