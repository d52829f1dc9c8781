"""Pods."""

import re
from dataclasses import dataclass
from datetime import datetime
from sys import intern
from typing import NamedTuple

from policy.model import claim_statuses, fields, gang_declarations, pending, pod_resources, topology
from policy.model.claim_statuses import ClaimStatus
from policy.model.claims import Claim, ClaimKey, Consumer
from policy.model.fields import Json
from policy.model.gang_declarations import Declaration
from policy.model.pending import Constraints, Pending, VolumeRef
from policy.model.pod_resources import PodResources, StatusResources
from policy.model.topology import HostPort, PodTerm

LOWEST_PRIORITY = -(2**31)
EXTENDED = ""
"""The alias of the claim that the scheduler makes for extended resources: no container can name it."""


_JOB = ("batch/v1", "Job")
"""Other API groups have a kind of this name too, as Volcano does."""


class ClaimRef(NamedTuple):
    """One entry of `spec.resourceClaims`, resolved to its ResourceClaim."""

    alias: str
    name: str
    """Empty until the claim has been made from its template."""
    template: str


class HealthReport(NamedTuple):
    """The kubelet's report on one device, from a container's `allocatedResourcesStatus`."""

    alias: str
    request: str
    resource_id: str
    health: str
    message: str


@dataclass(frozen=True, slots=True, eq=False)
class PodAttributes:
    """What preemption, quota, the reserve and other pods' placement ask about a pod. Replicas share them."""

    labels: dict[str, str]
    scheduler: str
    priority: int
    priority_class: str
    preempts: bool
    daemon: bool
    mirror: bool
    has_deadline: bool
    crosses_namespaces: bool
    group: str = ""
    """The name of its PodGroup."""
    ports: tuple[HostPort, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    controller: str = ""
    """The UID of the object that would make the pod again."""
    job: str = ""
    """The name of that object, if it is a Job."""
    index_failures: int = 0
    """How often its index has failed before, in a Job with `backoffLimitPerIndex`."""
    gang: Declaration | None = None
    """What it says about a gang. Whether it is in one may also depend on its owner."""


@dataclass(slots=True)
class Pod:
    """A Pod, with only the fields that we read."""

    uid: str
    namespace: str
    name: str
    version: int
    node: str
    phase: str
    terminating: bool
    created: str
    resources: PodResources
    attributes: PodAttributes
    constraints: Constraints
    """A bound pod keeps them, as a plan may have to place it again."""
    volumes: tuple[VolumeRef, ...] = ()
    grace_ends: float = 0
    """For a terminating pod, when its grace period is over, in seconds since 1970."""
    ready: bool = False
    status_resources: StatusResources | None = None
    pending: Pending | None = None
    claims: tuple[ClaimRef, ...] = ()
    recorded: tuple[ClaimStatus, ...] = ()
    annotation: str | None = None
    reports: tuple[HealthReport, ...] = ()
    resize_deferred: bool = False
    started: str = ""
    """When the kubelet took it up."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def claim_keys(self) -> list[ClaimKey]:
        """Each distinct claim that exists, in pod order."""
        return list({(self.namespace, ref.name): None for ref in self.claims if ref.name})

    def may_use(self, ref: ClaimRef, claim: Claim) -> bool:
        """A claim made from a template serves only the pod, or the PodGroup, that owns it."""
        if ref.template and claim.group:
            return claim.group == self.attributes.group
        return not (ref.template and claim.owner) or self.uid in (claim.owner, str(self))

    def is_consumer(self, consumer: Consumer) -> bool:
        """Manifests written by hand often have no UIDs. A pod does not know its PodGroup's."""
        if consumer.is_group:
            return consumer.name == self.attributes.group
        return consumer.uid == self.uid if consumer.uid and self.uid != str(self) else consumer.name == self.name


def pod_key(metadata: Json) -> str:
    return fields.text(metadata, "uid") or f"{fields.namespace(metadata)}/{fields.required(metadata, 'name')}"


def parse_pod(raw: Json) -> Pod:
    metadata = fields.section(raw, "metadata")
    spec = fields.section(raw, "spec")
    status = fields.section(raw, "status")
    annotations = fields.section(metadata, "annotations")
    pod = Pod(
        pod_key(metadata),
        fields.namespace(metadata),
        fields.required(metadata, "name"),
        fields.integer(metadata, "resourceVersion"),
        intern(fields.text(spec, "nodeName")),
        intern(fields.text(status, "phase") or "Pending"),
        metadata.get("deletionTimestamp") is not None,
        intern(fields.text(metadata, "creationTimestamp")),
        pod_resources.parse_resources(spec, pod_resources.MARK in annotations),
        _attributes(metadata, spec, annotations),
        pending.parse_constraints(spec),
    )
    if "volumes" in spec:
        pod.volumes = pending.parse_volumes(spec, pod.name)
    if pod.terminating:
        pod.grace_ends = seconds(fields.text(metadata, "deletionTimestamp"))
    containers = fields.sections(status, "containerStatuses") + fields.sections(status, "initContainerStatuses")
    if pod.node:
        _read_progress(pod, status, containers)
    else:
        pod.pending = pending.parse_pending(spec, status)
    if "resourceClaims" in spec or "extendedResourceClaimStatus" in status:
        pod.claims = _claim_refs(spec, status)
        pod.recorded = claim_statuses.parse_entries(status)
        pod.reports = _health_reports([c for c in containers if not _is_finished_init(c, pod)])
        if claim_statuses.ANNOTATION in annotations:
            pod.annotation = fields.text(annotations, claim_statuses.ANNOTATION)
    return pod


def seconds(timestamp: str) -> float:
    """Since 1970. A missing timestamp counts as that moment."""
    try:
        return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0
    except ValueError:
        raise fields.unexpected("timestamp", "a time such as 2025-01-31T12:00:00Z", timestamp) from None


def _read_progress(pod: Pod, status: Json, containers: list[Json]) -> None:
    infeasible, pod.started = False, intern(fields.text(status, "startTime"))
    for condition in fields.sections(status, "conditions"):
        kind = condition.get("type")
        if kind == "Ready":
            pod.ready = condition.get("status") == "True"
        elif kind == "PodResizePending":
            infeasible = condition.get("reason") == "Infeasible"
            pod.resize_deferred = condition.get("reason") == "Deferred"
    pod.status_resources = pod_resources.parse_status_resources(status, containers, infeasible)


def _attributes(metadata: Json, spec: Json, annotations: Json) -> PodAttributes:
    owners = fields.sections(metadata, "ownerReferences")
    return _parse_attributes(
        {
            "labels": metadata.get("labels"),
            "schedulerName": spec.get("schedulerName"),
            "priority": spec.get("priority"),
            "priorityClassName": spec.get("priorityClassName"),
            "preemptionPolicy": spec.get("preemptionPolicy"),
            "daemon": bool(owners) and any(owner.get("kind") == "DaemonSet" for owner in owners),
            "mirror": "kubernetes.io/config.mirror" in annotations,
            "deadline": spec.get("activeDeadlineSeconds") is not None,
            "crosses": "affinity" in spec and _crosses_namespaces(fields.section(spec, "affinity")),
            "schedulingGroup": spec.get("schedulingGroup"),
            "workloadRef": spec.get("workloadRef"),
            "annotations": gang_declarations.relevant_annotations(annotations) if annotations else None,
            "controller": next((owner for owner in owners if owner.get("controller")), None),
            "indexFailures": annotations.get("batch.kubernetes.io/job-index-failure-count"),
            "ports": topology.container_ports(spec),
            "repels": fields.section(spec, "affinity").get("podAntiAffinity"),
        }
    )


@fields.shared(8192)
def _parse_attributes(raw: Json) -> PodAttributes:
    return PodAttributes(
        labels := fields.labels(fields.section(raw, "labels")),
        intern(fields.text(raw, "schedulerName") or "default-scheduler"),
        fields.integer(raw, "priority"),
        intern(fields.text(raw, "priorityClassName")),
        fields.text(raw, "preemptionPolicy") != "Never",
        raw["daemon"],
        raw["mirror"],
        raw["deadline"],
        raw["crosses"],
        fields.text(fields.section(raw, "schedulingGroup"), "podGroupName"),
        topology.parse_ports(raw),
        topology.parse_terms(fields.section(raw, "repels")),
        fields.text(owner := fields.section(raw, "controller"), "uid") or fields.text(owner, "name"),
        fields.text(owner, "name") if (owner.get("apiVersion", "batch/v1"), owner.get("kind")) == _JOB else "",
        int(failures) if re.fullmatch("[0-9]{1,9}", failures := str(raw["indexFailures"])) else 0,
        gang_declarations.parse_declaration(labels, raw["annotations"] or {}, raw, owner),
    )


def _crosses_namespaces(affinity: Json) -> bool:
    terms = []
    for kind in ("podAffinity", "podAntiAffinity"):
        rules = fields.section(affinity, kind)
        terms += fields.sections(rules, "requiredDuringSchedulingIgnoredDuringExecution")
        preferred = fields.sections(rules, "preferredDuringSchedulingIgnoredDuringExecution")
        terms += [fields.section(weighted, "podAffinityTerm") for weighted in preferred]
    return any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in terms)


def _claim_refs(spec: Json, status: Json) -> tuple[ClaimRef, ...]:
    generated = {
        fields.text(item, "name"): fields.text(item, "resourceClaimName")
        for item in fields.sections(status, "resourceClaimStatuses")
    }
    refs = []
    for item in fields.sections(spec, "resourceClaims"):
        alias = intern(fields.required(item, "name"))
        if name := fields.text(item, "resourceClaimName"):
            refs.append(ClaimRef(alias, name, ""))
        elif generated.get(alias) != "":  # A status item without a name says that no claim is needed.
            template = intern(fields.required(item, "resourceClaimTemplateName"))
            refs.append(ClaimRef(alias, generated.get(alias, ""), template))
    if name := fields.text(fields.section(status, "extendedResourceClaimStatus"), "resourceClaimName"):
        refs.append(ClaimRef(EXTENDED, name, ""))
    return tuple(refs)


def _is_finished_init(status: Json, pod: Pod) -> bool:
    """Its status is frozen, unlike a sidecar's."""
    ended = "allocatedResourcesStatus" in status and fields.section(status, "state").get("terminated")
    return bool(ended) and any(c.name == status.get("name") and c.role == "init" for c in pod.resources.containers)


def _health_reports(containers: list[Json]) -> tuple[HealthReport, ...]:
    reports = []
    for container in containers:
        for status in fields.sections(container, "allocatedResourcesStatus"):
            kind, _, subject = fields.text(status, "name").partition(":")
            alias, _, request = subject.partition("/")
            for item in fields.sections(status, "resources") if kind == "claim" else ():
                facts = (fields.text(item, key) for key in ("resourceID", "health", "message"))
                reports.append(HealthReport(alias, request, *facts))
    return tuple(dict.fromkeys(reports))
