"""HorizontalPodAutoscalers and VerticalPodAutoscalers, and which of them our pod-level requests would mislead."""

from typing import NamedTuple

from policy.model import fields, kinds, matching, quantity
from policy.model.fields import Json
from policy.model.matching import Selector
from policy.model.pod_resources import PodResources

_NEVER_SCALED = ("DaemonSet", "Job", "Node")
"""An HPA cannot scale the pods of these controllers."""
_OWN_GROUPS = ("", "apps", "batch")
_INDIRECT = {"Deployment": "ReplicaSet", "CronJob": "Job"}
"""These make pods through another object, which has their name and one suffix."""


class Controller(NamedTuple):
    """The object that makes a pod, or that an autoscaler sizes."""

    group: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{self.name}"

    @property
    def is_scalable(self) -> bool:
        return self.kind not in _NEVER_SCALED

    def makes(self, owner: "Controller") -> bool:
        """True if the pods of `owner` are this workload's, as far as names tell.

        An operator names what it makes as it likes, but nearly always after its own object.
        """
        if self.group not in _OWN_GROUPS:
            return f"-{self.name}-" in f"-{owner.name}-"
        if self.kind in _INDIRECT:
            return (owner.kind, owner.name.rpartition("-")[0]) == (_INDIRECT[self.kind], self.name)
        return (owner.kind, owner.name) == (self.kind, self.name)


class PodAutoscaler(NamedTuple):
    """An HPA or a VPA."""

    kind: str
    namespace: str
    name: str
    uid: str
    target: Controller
    resources: frozenset[str]
    """For an HPA, those whose use it divides by the whole pod's request. For a VPA, those that it may set."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def sizes(self, owner: Controller | None, labels: dict[str, str], selector: Selector | None) -> bool:
        """`selector` is the target's, if known. An autoscaler goes by that, and the names stand in until we read it."""
        return bool(owner and self.target.makes(owner)) or bool(selector and matching.selects(selector, labels))

    def is_misled_by(self, pod: PodResources) -> bool:
        """True if the pod has pod-level requests of ours, and this autoscaler would act otherwise without them.

        An HPA divides by those and the overhead, in place of the sum of the containers that keep running
        (`calculateRequests` in replica_calculator.go). A VPA cannot raise a container past any of them.
        """
        written = self.resources & pod.pod_requests.keys() if pod.mirrored else frozenset()
        if self.kind == VPA.name:
            return bool(written)
        running = quantity.total(container.requests for container in pod.containers if container.role != "init")
        return any(pod.pod_requests[name] + pod.overhead.get(name, 0) != running.get(name, 0) for name in written)

    @property
    def advice(self) -> str:
        """For the owner of a workload whose pods were mirrored before this autoscaler existed."""
        harm = "it cannot resize them" if self.kind == VPA.name else "it reads their utilisation as too low"
        return (
            f"Pods of {self.target} were made before this autoscaler, and their pod-level requests include their "
            f"claims, so {harm}. Restart them, as with `kubectl rollout restart`: new pods are left as they are."
        )


def controller_of(pod: Json) -> Controller | None:
    owners = fields.sections(fields.section(pod, "metadata"), "ownerReferences")
    return next((_reference(owner) for owner in owners if owner.get("controller")), None)


def _reference(raw: Json) -> Controller:
    group = fields.text(raw, "apiVersion").rpartition("/")[0]
    return Controller(group, fields.text(raw, "kind"), fields.text(raw, "name"))


def _autoscaler(kind: str, raw: Json, target_key: str, resources: set[str]) -> PodAutoscaler:
    metadata, target = fields.section(raw, "metadata"), fields.section(fields.section(raw, "spec"), target_key)
    identity = fields.namespace(metadata), fields.required(metadata, "name"), fields.text(metadata, "uid")
    return PodAutoscaler(kind, *identity, _reference(target), frozenset(resources))


def _parse_hpa(raw: Json) -> PodAutoscaler:
    """A metric on one container, or with an average value for its target, does not read pod-level requests."""
    metrics = (fields.section(item, "resource") for item in fields.sections(fields.section(raw, "spec"), "metrics"))
    by_utilisation = {
        fields.text(metric, "name")
        for metric in metrics
        if fields.section(metric, "target").get("averageUtilization") is not None
    }
    return _autoscaler(HPA.name, raw, "scaleTargetRef", by_utilisation)


def _parse_vpa(raw: Json) -> PodAutoscaler:
    """One that only recommends, or that is off for every container, sets nothing."""
    spec = fields.section(raw, "spec")
    policies = fields.sections(fields.section(spec, "resourcePolicy"), "containerPolicies")
    all_off = any(p.get("containerName") == "*" for p in policies) and all(p.get("mode") == "Off" for p in policies)
    idle = all_off or fields.section(spec, "updatePolicy").get("updateMode") == "Off"
    return _autoscaler(VPA.name, raw, "targetRef", set() if idle else {"cpu", "memory"})


HPA = kinds.Kind(
    "HorizontalPodAutoscaler", "autoscaling", "horizontalpodautoscalers", kinds.QUOTA.key, _parse_hpa, "v2"
)
VPA = kinds.Kind("VerticalPodAutoscaler", "autoscaling.k8s.io", "verticalpodautoscalers", kinds.QUOTA.key, _parse_vpa)
KINDS = {kind.name: kind for kind in (HPA, VPA)}
