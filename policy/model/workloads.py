"""The kinds of workload, where their pod templates are, and what admission adds to a pod."""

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
REPLICA_SET = _BY_SPELLING["replicaset"]
TRAIN_JOB = "TrainJob.trainer.kubeflow.org"


def kind_named(spelling: str) -> Kind | None:
    """By any name that kubectl takes, such as `sts` or `deployments.apps`."""
    return _BY_SPELLING.get(spelling.lower())


def as_custom(raw: Json) -> Json | None:
    """An operator's object, if it makes pods. Its kind gains its group, so that it passes for none of ours."""
    group = str(raw.get("apiVersion")).rpartition("/")[0]
    kind = f"{raw['kind']}.{group}"
    makes_pods = kind == TRAIN_JOB or any(templates_in(raw.get("spec")))
    return raw | {"kind": kind} if makes_pods and isinstance(raw.get("metadata"), dict) else None


def claim_template_of(raw: Json) -> Json | None:
    """The ResourceClaimTemplate that NVIDIA's controller makes for a ComputeDomain, as far as it affects placement."""
    if raw["kind"] != "ComputeDomain" or not fields.text(raw, "apiVersion").startswith("resource.nvidia.com/"):
        return None
    named = fields.section(fields.section(fields.section(raw, "spec"), "channel"), "resourceClaimTemplate")
    request = {"name": "channel", "exactly": {"deviceClassName": "compute-domain-default-channel.nvidia.com"}}
    return {
        "kind": kinds.TEMPLATE.name,
        "metadata": fields.section(raw, "metadata") | {"name": fields.required(named, "name")},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }


def is_called(custom: Json, spelling: str) -> bool:
    """By its kind or that and an `s`, with or without the group. One from a cluster knows what it was asked as."""
    (kind, dot, group), (name, _, wanted) = custom["kind"].lower().partition("."), spelling.lower().partition(".")
    spelled = name in (kind, f"{kind}s") and wanted in ("", group)
    return bool(dot) and (spelled or custom.get("askedAs") == spelling)


def templates_in(
    value: object, path: tuple[str, ...] = (), parent: Json | None = None
) -> Iterator[tuple[tuple[str, ...], Json, Json]]:
    """Each pod template, with its path and the object that holds it.

    Whatever has a list of `containers` is a pod's spec. An item of a list goes by its name, if it has one.
    """
    if isinstance(value, list):
        names = [(i.get("name") or i.get("groupName")) if isinstance(i, dict) else None for i in value]
        for index, (name, item) in enumerate(zip(names, value, strict=True)):
            yield from templates_in(item, (*path, str(name if name and names.count(name) == 1 else index)))
    elif isinstance(value, dict) and _is_pod_spec(value.get("spec")):
        yield path, value, parent or {}
    elif _is_pod_spec(value):
        yield path, {"spec": value}, parent or {}
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from templates_in(item, (*path, str(key)), value)


def is_patch(path: tuple[str, ...], template: Json) -> bool:
    """True if the operator merges this template into a pod that it gets elsewhere."""
    named_so = any(step.lower().endswith(("override", "overrides", "patch", "patches")) for step in path)
    return named_so or not all(container.get("image") for container in template["spec"]["containers"])


def _is_pod_spec(value: object) -> bool:
    containers = value.get("containers") if isinstance(value, dict) else None
    return isinstance(containers, list) and bool(containers) and all(isinstance(c, dict) for c in containers)


def pod_of(deployment: Json) -> Json:
    """Its template, in its namespace."""
    template = fields.section(fields.section(deployment, "spec"), "template")
    return {"metadata": fields.section(deployment, "metadata"), "spec": fields.section(template, "spec")}


def pinned(spec: Json) -> Json:
    """Restates a new pod's `nodeName` as constraints.

    No scheduler sees such a pod. Its kubelet heeds only its selector, its node affinity and NoExecute taints.
    """
    on_node = {"key": "metadata.name", "operator": "In", "values": [spec["nodeName"]]}
    required = fields.section(fields.section(fields.section(spec, "affinity"), "nodeAffinity"), topology.REQUIRED)
    terms = [
        term | {"matchFields": [*fields.sections(term, "matchFields"), on_node]}
        for term in fields.sections(required, "nodeSelectorTerms") or [{}]
    ]
    return spec | {
        "nodeName": None,
        "affinity": {"nodeAffinity": {topology.REQUIRED: {"nodeSelectorTerms": terms}}},
        "tolerations": [*fields.sections(spec, "tolerations"), {"operator": "Exists", "effect": "NoSchedule"}],
        "topologySpreadConstraints": None,
        "preemptionPolicy": "Never",
    }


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
