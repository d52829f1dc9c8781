"""What a pod itself says about its gang, by each convention that we know."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from policy.model import fields
from policy.model.fields import Json

LABEL = "dra-extender/gang"
SIZE = "dra-extender/gang-size"
REQUIRED_TOPOLOGY = "dra-extender/required-topology"
PREFERRED_TOPOLOGY = "dra-extender/preferred-topology"

POD_GROUP = "PodGroup.scheduling.k8s.io"
WORKLOAD = "Workload.scheduling.k8s.io"
COSCHEDULING_GROUP = "PodGroup.scheduling.x-k8s.io"
OLD_COSCHEDULING_GROUP = "PodGroup.scheduling.sigs.k8s.io"
LEADER_WORKER_SET = "LeaderWorkerSet.leaderworkerset.x-k8s.io"
PYTORCH_JOB = "PyTorchJob.kubeflow.org"
MPI_JOB = "MPIJob.kubeflow.org"
JOB_SET = "JobSet.jobset.x-k8s.io"
STATEFUL_SET = "StatefulSet.apps"

SPEC_FIELDS = ("schedulingGroup", "workloadRef")
"""How a pod names its PodGroup from 1.36, and in 1.35."""

_KUEUE = "kueue.x-k8s.io/"
_OLD_COSCHEDULING = "pod-group.scheduling.sigs.k8s.io"
_KOORDINATOR = "gang.scheduling.koordinator.sh/"
_LWS = "leaderworkerset.sigs.k8s.io/"
_KUBEFLOW = "training.kubeflow.org/"
_JOB_SET = "jobset.sigs.k8s.io/"
_MIN_AVAILABLE = (f"{_OLD_COSCHEDULING}/min-available", f"{_KOORDINATOR}min-available")
_KUBEFLOW_ROLES = (f"{_KUBEFLOW}replica-type", f"{_KUBEFLOW}job-role")
_OPERATOR_NAME = f"{_KUBEFLOW}operator-name"
_KUEUE_TOPOLOGY = (f"{_KUEUE}podset-required-topology", f"{_KUEUE}podset-preferred-topology")
_POD_SETS = (f"{_KUEUE}podset-group-name", f"{_KUEUE}podset", f"{_KUEUE}role-hash")
_INDEXES = (f"{_LWS}worker-index", "batch.kubernetes.io/job-completion-index")
_MAX_VALUE = 320
"""No label's key is longer, and no object's name."""


@dataclass(frozen=True, slots=True, eq=False)
class Convention:
    """One way in which pods name their gang. A key is that of a label, an annotation or a field of the spec."""

    noun: str
    name: str
    """The key whose value names the gang, and its owner."""
    sizes: tuple[str, ...] = ()
    """The keys that may give its size. Without one, the owner does."""
    owner: str = ""
    """The kind of the object that describes the gang."""
    owner_uid: str = ""
    replica: str = ""
    """The key that tells the gangs of one owner apart."""
    run: tuple[str, ...] = ()
    """The keys that tell a gang from an earlier one of its name."""
    roles: tuple[str, ...] = ()
    """The keys that may say which part of the owner describes this pod."""
    operator_names: tuple[str, ...] = ()
    """Kubeflow's operators share their keys, and each signs its pods with one of these."""
    by_operator: bool = False
    """An operator writes the keys on all its pods, so they alone do not ask for a gang."""
    one_run: bool = False
    """No later run has the same keys, so Succeeded members count whatever their controller."""


OURS = Convention("gang", LABEL)
NATIVE = Convention("podgroup", "schedulingGroup.podGroupName", owner=POD_GROUP)
CONVENTIONS = (
    NATIVE,
    Convention(
        "workload",
        "workloadRef.name",
        owner=WORKLOAD,
        replica="workloadRef.podGroup",
        run=("workloadRef.podGroupReplicaKey",),
        roles=("workloadRef.podGroup",),
    ),
    OURS,
    Convention("pod-group", f"{_KUEUE}pod-group-name", (f"{_KUEUE}pod-group-total-count",), one_run=True),
    Convention("podgroup", "scheduling.x-k8s.io/pod-group", _MIN_AVAILABLE, COSCHEDULING_GROUP),
    Convention("podgroup", _OLD_COSCHEDULING, _MIN_AVAILABLE, OLD_COSCHEDULING_GROUP),
    Convention("podgroup", f"{_OLD_COSCHEDULING}/name", _MIN_AVAILABLE, OLD_COSCHEDULING_GROUP),
    Convention("gang", f"{_KOORDINATOR}name", _MIN_AVAILABLE, OLD_COSCHEDULING_GROUP),
    Convention(
        "leaderworkerset",
        f"{_LWS}name",
        (f"{_LWS}size",),
        LEADER_WORKER_SET,
        replica=f"{_LWS}group-index",
        run=(f"{_LWS}group-key", f"{_LWS}template-revision-hash"),
        by_operator=True,
    ),
    Convention(
        "pytorchjob",
        f"{_KUBEFLOW}job-name",
        owner=PYTORCH_JOB,
        roles=_KUBEFLOW_ROLES,
        operator_names=("pytorchjob-controller",),
        by_operator=True,
    ),
    Convention(
        "mpijob",
        f"{_KUBEFLOW}job-name",
        owner=MPI_JOB,
        roles=_KUBEFLOW_ROLES,
        operator_names=("mpi-operator", "mpijob-controller"),
        by_operator=True,
    ),
    Convention(
        "jobset",
        f"{_JOB_SET}jobset-name",
        owner=JOB_SET,
        owner_uid=f"{_JOB_SET}jobset-uid",
        run=(f"{_JOB_SET}jobset-uid", f"{_JOB_SET}restart-attempt"),
        roles=(f"{_JOB_SET}replicatedjob-name",),
        by_operator=True,
        one_run=True,
    ),
)
"""If a pod follows several, the first that makes it a gang decides."""

DECLARING_KEYS = frozenset((SIZE, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, *(c.name for c in CONVENTIONS)))
"""A pod with none of these is in no gang."""
_KEYS = DECLARING_KEYS.union(
    (_OPERATOR_NAME, *_KUEUE_TOPOLOGY, *_POD_SETS),
    *((*c.sizes, c.owner_uid, c.replica, *c.run, *c.roles) for c in CONVENTIONS),
)


class Reference(NamedTuple):
    """A pod's values for the keys of one convention."""

    convention: Convention
    name: str
    size: str | None
    owner_uid: str
    replica: str
    run: str
    role: str


class PodSet(NamedTuple):
    """The pods that one of Kueue's topology annotations keeps together."""

    required_topology: str = ""
    preferred_topology: str = ""
    name: str = ""


class Declaration(NamedTuple):
    """All that a pod says about its gang, as it was written. Members share it."""

    references: tuple[Reference, ...]
    size: str | None
    required_topology: str
    preferred_topology: str
    pod_set: PodSet | None
    first: bool
    """It is the leader of its group, or index 0 of its Job."""
    controller_kind: str
    controller_name: str

    @property
    def opts_out(self) -> bool:
        """Under our own label, a size of 1 is a size like any other."""
        return self.size == "1" and all(reference.convention is not OURS for reference in self.references)


def relevant_annotations(annotations: Json) -> Json | None:
    """The others often differ from pod to pod, and would keep replicas from sharing what is parsed."""
    if _KEYS.isdisjoint(annotations):
        return None
    return {key: _text(value) for key, value in annotations.items() if key in _KEYS}


def parse_declaration(labels: Json, annotations: Json, spec: Json, controller: Json) -> Declaration | None:
    """Never fails: a value that makes no sense is kept, for the gang's `problem` to name."""
    values = labels | annotations
    for field in SPEC_FIELDS:
        if isinstance(section := spec.get(field), dict):
            values |= {f"{field}.{key}": value for key, value in section.items()}
    if DECLARING_KEYS.isdisjoint(values):
        return None
    return _declaration(
        tuple([(key, _text(value)) for key, value in values.items() if key in _KEYS]),
        any(_text(labels.get(key)) == "0" for key in _INDEXES),
        _text(controller.get("kind")),
        _text(controller.get("name")),
    )


def may_be_member(pod: Json) -> bool:
    """By the pod alone. An operator's pod may be, since only its owner shows whether the other pods claim devices."""
    metadata, spec = fields.section(pod, "metadata"), fields.section(pod, "spec")
    declared = parse_declaration(fields.section(metadata, "labels"), fields.section(metadata, "annotations"), spec, {})
    return any(map(spec.get, SPEC_FIELDS)) or bool(declared and not declared.opts_out)


@lru_cache(4096)
def _declaration(items: tuple[tuple[str, str], ...], first: bool, kind: str, name: str) -> Declaration | None:
    values = dict(items)

    def value(*keys: str) -> str:
        return next(filter(None, map(values.get, keys)), "")

    references = tuple(
        Reference(
            c,
            values[c.name],
            next((values[key] for key in c.sizes if key in values), None),
            value(c.owner_uid),
            value(c.replica),
            "/".join(map(value, c.run)),
            value(*c.roles).lower(),
        )
        for c in CONVENTIONS
        if value(c.name) and (not c.operator_names or value(_OPERATOR_NAME) in c.operator_names)
    )
    required, preferred = value(REQUIRED_TOPOLOGY), value(PREFERRED_TOPOLOGY)
    if not (references or SIZE in values or required or preferred):
        return None
    must, should = map(value, _KUEUE_TOPOLOGY)
    pod_set = PodSet(must, should, value(*_POD_SETS)) if must or should else None
    return Declaration(references, values.get(SIZE), required, preferred, pod_set, first, kind, name)


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()[:_MAX_VALUE]
