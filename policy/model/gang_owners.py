"""The objects besides pods that say how large a gang is, and in what order its pods are made."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from policy.model import fields, kinds
from policy.model import gang_declarations as declarations
from policy.model.fields import Json
from policy.model.kinds import Kind

CLAIMS = "resourceClaims"
"""Stands among the extended resources of `Role.devices` for claims."""
ANY_ROLE = ""
_JOB_SET_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_JOB_SET_BY_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
_LWS_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
_MAX_REPLICATED_JOBS = 64
"""A JobSet with more makes no gang, as comparing each with every other would hold up the verbs."""


class Role(NamedTuple):
    """What an owner says about its pods of one template."""

    size: int
    """Of their whole gang."""
    devices: frozenset[str] = frozenset()
    """What the pods of that gang ask for, if that makes them one."""
    limit: int = 0
    """Where some pods are made only after others have started, how many exist by the time that these do."""
    first_limit: int = 0
    """The same for a leader, or for index 0 of a Job, if its followers are made only after it has started."""
    after: str = ""
    """The Jobs of a JobSet that must complete first. They are no part of this gang."""
    per_job: int = 0
    """How many of these pods each Job of a JobSet runs at once."""


class Owner(NamedTuple):
    """A PodGroup, an operator's workload or a StatefulSet. It holds no status, and so seldom changes."""

    namespace: str
    name: str
    uid: str
    roles: Mapping[str, Role]
    """Empty if it makes no gang."""
    noun: str = ""
    """What people know it as, if not as its own kind."""
    required_topology: str = ""
    priority: int | None = None
    ordered: bool = False
    """Each pod is made only once the one before is Ready."""


def _owner(raw: Json, roles: Mapping[str, Role]) -> Owner:
    metadata = fields.section(raw, "metadata")
    return Owner(fields.namespace(metadata), fields.required(metadata, "name"), fields.text(metadata, "uid"), roles)


def _at(raw: Json, *path: str) -> Json:
    for key in path:
        raw = fields.section(raw, key)
    return raw


def _devices(templates: Iterable[Json]) -> frozenset[str]:
    found = set()
    for spec in (fields.section(template, "spec") for template in templates):
        if spec.get(CLAIMS):
            found.add(CLAIMS)
        for container in fields.sections(spec, "containers") + fields.sections(spec, "initContainers"):
            for side in ("requests", "limits"):
                amounts = _at(container, "resources", side)
                found.update(name for name, amount in amounts.items() if "/" in name and str(amount) != "0")
    return frozenset(found)


def _pod_group(raw: Json) -> Owner:
    spec = fields.section(raw, "spec")
    gang = _at(spec, "schedulingPolicy", "gang")
    constraints = fields.sections(_at(spec, "schedulingConstraints"), "topology")
    return _owner(raw, {ANY_ROLE: Role(fields.integer(gang, "minCount"))} if gang else {})._replace(
        required_topology=fields.text(constraints[0], "key") if constraints else "",
        priority=None if spec.get("priority") is None else fields.integer(spec, "priority"),
    )


def _workload(raw: Json) -> Owner:
    gangs = {fields.text(g, "name"): _at(g, "policy", "gang") for g in fields.sections(_at(raw, "spec"), "podGroups")}
    return _owner(raw, {name: Role(fields.integer(gang, "minCount")) for name, gang in gangs.items() if gang})


def _coscheduling_group(raw: Json) -> Owner:
    return _owner(raw, {ANY_ROLE: Role(max(fields.integer(_at(raw, "spec"), "minMember"), 1))})


def _stateful_set(raw: Json) -> Owner:
    return _owner(raw, {})._replace(ordered=_at(raw, "spec").get("podManagementPolicy") != "Parallel")


def _leader_worker_set(raw: Json) -> Owner:
    """It follows pod_controller.go of kubernetes-sigs/lws."""
    group = _at(raw, "spec", "leaderWorkerTemplate")
    devices = _devices(fields.section(group, key) for key in ("leaderTemplate", "workerTemplate"))
    exclusive = _LWS_EXCLUSIVE in _at(raw, "metadata", "annotations")
    leader_first = exclusive or _at(raw, "spec").get("startupPolicy") == "LeaderReady"
    return _owner(raw, {ANY_ROLE: Role(fields.integer(group, "size", 1), devices, first_limit=int(leader_first))})


def _kubeflow_job(raw: Json) -> Owner:
    """A PyTorchJob or an MPIJob. An elastic one starts with its least number of pods."""
    spec = fields.section(raw, "spec")
    by_role = fields.section(spec, "pytorchReplicaSpecs") or fields.section(spec, "mpiReplicaSpecs")
    counts = {role.lower(): fields.integer(_at(by_role, role), "replicas", 1) for role in by_role}
    total = sum(counts.values())
    least = fields.integer(_at(spec, "runPolicy", "schedulingPolicy"), "minAvailable")
    least = least or fields.integer(_at(spec, "elasticPolicy"), "minReplicas") or total
    role = Role(max(min(least, total), 1), _devices(_at(by_role, role, "template") for role in by_role))
    if spec.get("launcherCreationPolicy") != "WaitForWorkersReady":
        return _owner(raw, {ANY_ROLE: role})
    return _owner(raw, {ANY_ROLE: role._replace(limit=counts.get("worker", 0)), "launcher": role._replace(limit=total)})


class _ReplicatedJob(NamedTuple):
    name: str
    replicas: int
    per_job: int
    exclusive: bool
    """Each Job's other pods are made only once index 0 is bound."""
    earlier: frozenset[str]
    """Those that it waits for, directly or not."""
    completed: frozenset[str]
    """Those of them that have ended by then."""
    template: Json


def _replicated_jobs(raw: Json) -> list[_ReplicatedJob]:
    """A replicated job can depend only on those listed before it."""
    listed = fields.sections(_at(raw, "spec"), "replicatedJobs")
    if len(listed) > _MAX_REPLICATED_JOBS:
        return []
    in_order = _at(raw, "spec", "startupPolicy").get("startupPolicyOrder") == "InOrder"
    jobs: dict[str, _ReplicatedJob] = {}
    for item in listed:
        earlier, completed = set(jobs if in_order else ()), set[str]()
        for dependency in fields.sections(item, "dependsOn"):
            if other := jobs.get(fields.text(dependency, "name")):
                earlier |= other.earlier | {other.name}
                completed |= other.completed | ({other.name} if dependency.get("status") == "Complete" else set())
        name, spec = fields.text(item, "name"), _at(item, "template", "spec")
        parallelism = fields.integer(spec, "parallelism", 1)
        annotations = _at(raw, "metadata", "annotations") | _at(item, "template", "metadata", "annotations")
        jobs[name] = _ReplicatedJob(
            name,
            fields.integer(item, "replicas", 1),
            min(parallelism, fields.integer(spec, "completions", parallelism)),
            _JOB_SET_EXCLUSIVE in annotations and _JOB_SET_BY_SELECTOR not in annotations,
            frozenset(earlier),
            frozenset(completed),
            fields.section(spec, "template"),
        )
    return list(jobs.values())


def _job_set(raw: Json) -> Owner:
    """Only one that a TrainJob has made is a gang by its devices."""
    owners = fields.sections(_at(raw, "metadata"), "ownerReferences")
    trains = any(owner.get("kind") == "TrainJob" for owner in owners)
    jobs, roles = _replicated_jobs(raw), {}
    staged = any(job.earlier or job.exclusive for job in jobs)
    devices = {job.name: _devices([job.template] if trains else []) for job in jobs}
    for job in jobs:
        gang = [other for other in jobs if other.completed == job.completed]
        made = [other for other in gang if other.earlier <= job.earlier]
        early = sum(o.replicas * (1 if o.exclusive and o.name not in job.earlier else o.per_job) for o in made)
        limit = sum(other.replicas * other.per_job for other in made) if job.exclusive else early
        roles[job.name] = Role(
            max(sum(other.replicas * other.per_job for other in gang), 1),
            frozenset().union(*(devices[other.name] for other in gang)),
            limit if staged else 0,
            early if job.exclusive else 0,
            ",".join(sorted(job.completed)),
            job.per_job,
        )
    return _owner(raw, roles)._replace(noun="trainjob" if trains else "")


def _kind(name: str, parse: Callable[[Json], Owner], *versions: str) -> tuple[Kind, tuple[str, ...]]:
    kind, _, group = name.partition(".")
    return Kind(name, group, f"{kind.lower()}s", kinds.JOB.key, parse, versions[0]), versions


VERSIONS = dict(
    (
        _kind(declarations.POD_GROUP, _pod_group, "v1", "v1beta1", "v1alpha3", "v1alpha2"),
        _kind(declarations.WORKLOAD, _workload, "v1alpha1"),
        _kind(declarations.COSCHEDULING_GROUP, _coscheduling_group, "v1alpha1"),
        _kind(declarations.OLD_COSCHEDULING_GROUP, _coscheduling_group, "v1alpha1"),
        _kind(declarations.LEADER_WORKER_SET, _leader_worker_set, "v1"),
        _kind(declarations.PYTORCH_JOB, _kubeflow_job, "v1"),
        _kind(declarations.MPI_JOB, _kubeflow_job, "v2beta1", "v1"),
        _kind(declarations.JOB_SET, _job_set, "v1alpha2"),
        _kind(declarations.STATEFUL_SET, _stateful_set, "v1"),
    )
)
"""The versions of each kind that we read, the best first. A kind's name ends in its group, as three are PodGroups."""
KINDS = {kind.name: kind for kind in VERSIONS}


def kind_of(raw: Json) -> Kind | None:
    """Of an object from a file, whose `kind` may have gained its group already. With no group, the first so named."""
    name, group = fields.text(raw, "kind").partition(".")[0], fields.text(raw, "apiVersion").rpartition("/")[0]
    return next((kind for kind in VERSIONS if kind.plural == f"{name.lower()}s" and group in ("", kind.group)), None)
