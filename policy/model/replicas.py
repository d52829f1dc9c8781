"""The pods that a workload's controller makes, with the names, owners, labels and volumes that it gives them."""

import hashlib
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from policy.model import fields, workloads
from policy.model.fields import Json, Malformed
from policy.model.pods import Pod

_TEMPLATE_HASH = "pod-template-hash"
_REVISION_HASH = "controller-revision-hash"
_JOB_SET = "jobset.sigs.k8s.io/"
_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/"
_KUBEFLOW = "training.kubeflow.org/"
_DAEMON_TOLERATES = {
    "NoExecute": ("not-ready", "unreachable"),
    "NoSchedule": ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"),
}


class PodSet(NamedTuple):
    """The pods that come from one template."""

    path: str
    """Where the template is in an operator's workload. It is empty for Kubernetes' own kinds."""
    replicas: int
    """How many of them run at once."""
    pod: Callable[[int], Json]
    """Makes the pod with this index."""
    upcoming: int = 0
    """The index of the pod that the controller would make next."""


class Existing(NamedTuple):
    """What the workload's namespace has already."""

    pods: Sequence[Pod] = ()
    replica_sets: Sequence[Json] = ()
    volume_claims: Collection[str] = ()


class _Owner(NamedTuple):
    """An object that makes pods, or makes the objects that do."""

    version: str
    kind: str
    namespace: str
    name: str
    uid: str = ""
    """Empty if the object has yet to be stored."""

    @property
    def identity(self) -> str:
        return self.uid or str(uuid.uuid5(uuid.NAMESPACE_URL, f"{self.kind}/{self.namespace}/{self.name}"))

    def child(self, version: str, kind: str, name: str) -> "_Owner":
        return _Owner(version, kind, self.namespace, name)

    def pod(self, template: Json, name: str) -> Json:
        reference = {"apiVersion": self.version, "kind": self.kind, "name": self.name, "uid": self.identity}
        metadata = {key: fields.section(template, "metadata").get(key) for key in ("labels", "annotations")}
        metadata |= {"name": name, "namespace": self.namespace, "ownerReferences": [reference | {"controller": True}]}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": fields.section(template, "spec")}


def pod_sets(workload: Json, existing: Existing) -> list[PodSet]:
    """One for each template. The workload is of one of Kubernetes' own kinds, or from `workloads.as_custom`."""
    (kind, custom, _), metadata = workload["kind"].partition("."), fields.section(workload, "metadata")
    built_in = None if custom else workloads.kind_named(kind)
    version = f"{built_in.group}/v1" if built_in else fields.text(workload, "apiVersion")
    owner = _Owner(version, kind, fields.namespace(metadata), metadata["name"], fields.text(metadata, "uid"))
    make = _OPERATORS.get(workload["kind"], _of_operator) if custom else _BUILT_IN[kind]
    if not (found := list(make(owner, workload, existing))):
        raise Malformed("it has no pod template")
    return found


def _marked(template: Json, labels: Mapping[str, object], annotations: Mapping[str, object] | None = None) -> Json:
    metadata = fields.section(template, "metadata")
    added = {
        part: fields.section(metadata, part) | {key: str(value) for key, value in values.items()}
        for part, values in (("labels", labels), ("annotations", annotations or {}))
    }
    return template | {"metadata": added}


def _extended(template: Json, key: str, items: list[Json]) -> Json:
    spec = fields.section(template, "spec")
    return template | {"spec": spec | {key: [*fields.sections(spec, key), *items]}} if items else template


def _prefixed(prefix: str, values: Mapping[str, object]) -> Json:
    return {prefix + key: value for key, value in values.items()}


def _copied(source: Json, key: str) -> Json:
    """One annotation, if the object has it."""
    annotations = fields.section(fields.section(source, "metadata"), "annotations")
    return {key: annotations[key]} if key in annotations else {}


def _digest(owner: _Owner, name: str) -> str:
    """The key by which JobSet and LeaderWorkerSet mark the pods of one Job or group."""
    return hashlib.sha1(f"{owner.namespace}/{name}".encode(errors="replace"), usedforsecurity=False).hexdigest()


def _count(raw: Json, key: str) -> int:
    if (value := fields.integer(raw, key, 1)) < 0:
        raise fields.unexpected(key, "a number that is not negative", value)
    return value


def _revision(owner: _Owner, template: Json, label: str, existing: Existing) -> str:
    """A stored workload is taken to be at its newest pod's revision. Any other starts a revision of its own."""
    wanted = fields.labels(fields.section(fields.section(template, "metadata"), "labels")).items()
    own = [p for p in existing.pods if p.name.startswith(f"{owner.name}-") and wanted <= p.attributes.labels.items()]
    newest = max(own, key=lambda pod: pod.created, default=None) if owner.uid else None
    return (newest and newest.attributes.labels.get(label)) or "next"


def _has_all_of(stored: object, written: object) -> bool:
    """True if `stored` is what was written, but for the defaults that the API server adds."""
    if isinstance(stored, dict) and isinstance(written, dict):
        return all(_has_all_of(stored.get(key), value) for key, value in written.items())
    if isinstance(stored, list) and isinstance(written, list):
        return len(stored) == len(written) and all(map(_has_all_of, stored, written))
    return written in (None, {}, []) or str(stored).lower() == str(written).lower()


def _template_length(replica_set: Json) -> int:
    return len(str(fields.section(replica_set, "spec").get("template")))


def _of_replica_set(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    spec = fields.section(workload, "spec")
    template = fields.section(spec, "template")
    yield PodSet("", _count(spec, "replicas"), lambda index: owner.pod(template, f"{owner.name}-{index}"))


def _of_deployment(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    """Its pods belong to its ReplicaSet that has the same template, or else to a new one."""
    spec, prefix = fields.section(workload, "spec"), f"{owner.name}-"
    template = fields.section(spec, "template")
    revision, uid = "next" if existing.replica_sets else _revision(owner, template, _TEMPLATE_HASH, existing), ""
    # An earlier template may have had all of this one and more, so the shortest match comes last, and wins.
    for replica_set in sorted(existing.replica_sets, key=_template_length, reverse=True):
        metadata, theirs = fields.section(replica_set, "metadata"), fields.section(replica_set, "spec").get("template")
        name = fields.text(metadata, "name")
        if name.rpartition("-")[0] == owner.name and _has_all_of(theirs, template):
            revision, uid = name.removeprefix(prefix), fields.text(metadata, "uid")
    child = owner.child("apps/v1", "ReplicaSet", prefix + revision)._replace(uid=uid)
    marked = _marked(template, {_TEMPLATE_HASH: revision})
    return _of_replica_set(child, {"spec": spec | {"template": marked}}, existing)


def _of_daemon_set(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    template = fields.section(fields.section(workload, "spec"), "template")
    tolerated = [(key, effect) for effect, keys in _DAEMON_TOLERATES.items() for key in keys]
    if fields.flag(fields.section(template, "spec"), "hostNetwork"):
        tolerated.append(("network-unavailable", "NoSchedule"))
    tolerations = [{"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": e} for key, e in tolerated]
    marked = _marked(template, {_REVISION_HASH: _revision(owner, template, _REVISION_HASH, existing)})
    template = _extended(marked, "tolerations", tolerations)
    yield PodSet("", 1, lambda index: owner.pod(template, f"{owner.name}-{index}"))


def _stateful_pod(owner: _Owner, template: Json, ordinal: int, revision: str) -> Json:
    name = f"{owner.name}-{ordinal}"
    labels = {"statefulset.kubernetes.io/pod-name": name, "apps.kubernetes.io/pod-index": ordinal}
    return owner.pod(_marked(template, labels | {_REVISION_HASH: revision}), name)


def _of_stateful_set(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    """A volume claim that has yet to be made is written as an ephemeral volume, which is also made for one pod."""
    spec, status = fields.section(workload, "spec"), fields.section(workload, "status")
    template, start = fields.section(spec, "template"), fields.integer(fields.section(spec, "ordinals"), "start")
    revision = fields.text(status, "updateRevision") or _revision(owner, template, _REVISION_HASH, existing)
    claims = {
        fields.text(fields.section(c, "metadata"), "name"): c for c in fields.sections(spec, "volumeClaimTemplates")
    }
    own = fields.section(template, "spec")
    kept = [volume for volume in fields.sections(own, "volumes") if fields.text(volume, "name") not in claims]

    def pod(index: int) -> Json:
        volumes = [
            {"name": name, "persistentVolumeClaim": {"claimName": made}}
            if (made := f"{name}-{owner.name}-{start + index}") in existing.volume_claims
            else {"name": name, "ephemeral": {"volumeClaimTemplate": {"spec": claim.get("spec")}}}
            for name, claim in claims.items()
        ]
        return _stateful_pod(owner, template | {"spec": own | {"volumes": kept + volumes}}, start + index, revision)

    taken = {pod.name for pod in existing.pods if pod.node}
    upcoming = next(index for index in count() if f"{owner.name}-{start + index}" not in taken)
    yield PodSet("", _count(spec, "replicas"), pod, upcoming)


def _parallel(spec: Json, succeeded: int = 0) -> int:
    """How many pods a Job runs at once."""
    parallelism = _count(spec, "parallelism")
    return max(min(parallelism, fields.integer(spec, "completions", parallelism + succeeded) - succeeded), 0)


def _job_pod(owner: _Owner, spec: Json, index: int) -> Json:
    template, name = fields.section(spec, "template"), f"{owner.name}-{index}"
    if not fields.flag(spec, "manualSelector"):
        labels = {"job-name": owner.name, "controller-uid": owner.identity}
        template = _marked(template, labels | _prefixed("batch.kubernetes.io/", labels))
    if spec.get("completionMode") == "Indexed":
        position = {"batch.kubernetes.io/job-completion-index": index}
        template = _marked(template, position, position)
    return owner.pod(template, name)


def _of_job(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    spec, succeeded = fields.section(workload, "spec"), fields.integer(fields.section(workload, "status"), "succeeded")
    yield PodSet("", _parallel(spec, succeeded), lambda index: _job_pod(owner, spec, index))


def _of_cron_job(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    job = fields.section(fields.section(workload, "spec"), "jobTemplate")
    return _of_job(owner.child("batch/v1", "Job", f"{owner.name}-next"), job, existing)


def _of_job_set(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    """It follows kubernetes-sigs/jobset, pkg/controllers/jobset_controller.go."""
    replicated = fields.sections(fields.section(workload, "spec"), "replicatedJobs")
    counts, exclusive = [_count(item, "replicas") for item in replicated], f"alpha.{_JOB_SET}exclusive-topology"
    attempt = fields.integer(fields.section(workload, "status"), "restarts")
    common = {"jobset-name": owner.name, "jobset-uid": owner.identity, "restart-attempt": attempt}

    def pod_set(item: Json, jobs: int, before: int) -> PodSet:
        role, job = fields.required(item, "name"), fields.section(item, "template")
        spec = {"completionMode": "Indexed"} | fields.section(job, "spec")

        def pod(index: int) -> Json:
            number, within = divmod(index, _parallel(spec) or 1)
            name = f"{owner.name}-{role}-{number}"
            own = {"replicatedjob-name": role, "replicatedjob-replicas": jobs, "global-replicas": sum(counts)}
            own |= {"job-index": number, "job-global-index": before + number, "job-key": _digest(owner, name)}
            marks = _prefixed(_JOB_SET, common | own)
            topology = _copied(workload, exclusive) | _copied(job, exclusive)
            template = _marked(fields.section(spec, "template"), marks, marks | topology)
            return _job_pod(owner.child("batch/v1", "Job", name), spec | {"template": template}, within)

        return PodSet(f"replicatedJobs.{role}.template.spec.template", jobs * _parallel(spec), pod)

    return (pod_set(item, counts[n], sum(counts[:n])) for n, item in enumerate(replicated))


def _of_leader_worker_set(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    """One StatefulSet makes the leaders, and one for each group makes its workers. A leader may have no template."""
    spec = fields.section(workload, "spec")
    groups, templates = _count(spec, "replicas"), fields.section(spec, "leaderWorkerTemplate")
    size, hashed = _count(templates, "size"), f"{_LEADER_WORKER_SET}template-revision-hash"

    def pod_set(key: str, positions: range) -> PodSet:
        template = fields.section(templates, key)
        revision = _revision(owner, template, hashed, existing)

        def pod(index: int) -> Json:
            group, within = divmod(index, len(positions) or 1)
            position, leader = positions.start + within, f"{owner.name}-{group}"
            labels = {"name": owner.name, "group-index": group, "worker-index": position}
            annotations = {"size": size} | ({"leader-name": leader} if position else {})
            marked = _marked(
                template,
                _prefixed(_LEADER_WORKER_SET, labels | {"group-key": _digest(owner, leader)}) | {hashed: revision},
                _prefixed(_LEADER_WORKER_SET, annotations)
                | _copied(workload, f"{_LEADER_WORKER_SET}exclusive-topology"),
            )
            maker = owner.child("apps/v1", "StatefulSet", leader if position else owner.name)
            return _stateful_pod(maker, marked, position or group, revision)

        return PodSet(f"leaderWorkerTemplate.{key}", groups * len(positions), pod)

    if has_leader := bool(templates.get("leaderTemplate")):
        yield pod_set("leaderTemplate", range(1))
    yield pod_set("workerTemplate", range(has_leader, size))


def _of_train_job(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    raise Malformed(f"its pods come from its runtime, so ask about the JobSet that it makes: jobset/{owner.name}")


def _of_operator(owner: _Owner, workload: Json, existing: Existing) -> Iterator[PodSet]:
    """Each template has as many pods as the `replicas` beside it says. Kubeflow's and Ray's labels are known."""

    def pod_set(path: tuple[str, ...], template: Json, parent: Json) -> PodSet:
        if workloads.is_patch(path, template):
            raise Malformed(f"{'.'.join(path)} is only a part of a pod, so ask about the workload that it goes into")
        steps = (step for step in path if step != "template" and not step.endswith("ReplicaSpecs"))
        role = "-".join(re.findall("[a-z0-9]+", " ".join(steps).lower())) or "pod"

        def pod(index: int) -> Json:
            maker, labels = owner, {}
            if len(path) > 2 and path[-3].endswith("ReplicaSpecs"):
                labels = _kubeflow_labels(owner, role, index)
            elif owner.kind.startswith("Ray") and {"headGroupSpec", "workerGroupSpecs"} & {*path}:
                maker = owner if owner.kind == "RayCluster" else owner.child(owner.version, "RayCluster", owner.name)
                labels = _ray_labels(maker, fields.text(parent, "groupName"))
            return maker.pod(_marked(template, labels), f"{owner.name}-{role}-{index}")

        return PodSet(".".join(path), _count(parent, "replicas") * _count(parent, "numOfHosts"), pod)

    return (pod_set(*found) for found in workloads.templates_in(workload.get("spec")))


def _kubeflow_labels(owner: _Owner, role: str, index: int) -> Json:
    operator = "mpi-operator" if owner.version.endswith("/v2beta1") else f"{owner.kind.lower()}-controller"
    labels = {"job-name": owner.name, "operator-name": operator, "replica-type": role, "replica-index": index}
    return _prefixed(_KUBEFLOW, labels | ({"job-role": role} if operator == "mpi-operator" or role == "master" else {}))


def _ray_labels(cluster: _Owner, group: str) -> Json:
    labels = {"cluster": cluster.name, "node-type": "worker" if group else "head", "group": group or "headgroup"}
    return _prefixed("ray.io/", labels | {"is-ray-node": "yes"})


_BUILT_IN = {
    "Deployment": _of_deployment,
    "ReplicaSet": _of_replica_set,
    "StatefulSet": _of_stateful_set,
    "DaemonSet": _of_daemon_set,
    "Job": _of_job,
    "CronJob": _of_cron_job,
}
_OPERATORS = {
    "JobSet.jobset.x-k8s.io": _of_job_set,
    "LeaderWorkerSet.leaderworkerset.x-k8s.io": _of_leader_worker_set,
    workloads.TRAIN_JOB: _of_train_job,
}
