"""Answers an AdmissionReview for a new pod. It always allows the pod."""

import asyncio
import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson
import structlog
from cachetools import LRUCache

from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.telemetry.metrics import WebhookMetrics
from extender.webhook.cache import NAMESPACE, AdmissionCache
from extender.webhook.pricing import ClaimPricer
from policy.admission import autoscalers, mirroring, routing
from policy.admission.doubts import Cause, Doubt
from policy.admission.routing import Routing
from policy.model import fields, pod_resources, pods
from policy.model.fields import Json, Malformed
from policy.model.pod_resources import MARK
from policy.model.pods import Pod
from policy.model.text import printable

MIRRORING_SECONDS = 2
"""Within the chart's timeout, so that a pod whose claims cannot be priced in time is still routed."""
_MAX_WARNING = 250
_MAX_LOGGED = 4096
_PATCHED = (("spec", "resources"), ("spec", "schedulerName"), ("spec", "tolerations"), ("metadata", "annotations"))

log = structlog.get_logger()


class Options(NamedTuple):
    """What the webhook is to do."""

    routing: Routing = Routing()
    gate: bool = False
    """DRANodeAllocatableResources is on in the scheduler, even if no slice shows it."""
    observe: bool = False


@dataclass
class Mutator:
    """Mirrors and routes. Whatever goes wrong with mirroring costs only the mirroring."""

    cache: AdmissionCache
    readiness: Readiness
    metrics: WebhookMetrics
    options: Options
    scheduler_lives: Callable[[], bool] = lambda: True
    defaults_pod_limits: Callable[[], bool] = lambda: False
    _pricer: ClaimPricer = field(init=False)
    _logged: LRUCache[tuple[str, str], list[str]] = field(default_factory=lambda: LRUCache(_MAX_LOGGED))

    def __post_init__(self) -> None:
        self._pricer = ClaimPricer(self.cache)

    async def review(self, review: Json) -> Json:
        request = fields.section(review, "request")
        response: Json = {"uid": fields.required(request, "uid"), "allowed": True}
        creates_a_pod = (fields.section(request, "kind").get("kind"), request.get("operation")) == ("Pod", "CREATE")
        if creates_a_pod and not request.get("subResource"):
            came = fields.section(request, "object")
            pod, warnings = await self._mutate(came, fields.text(request, "namespace"))
            patch = _patch(came, pod)
            if self.options.observe:
                changes = [_would(operation) for operation in patch if "spec" in operation["path"]]
                warnings += changes
                self._log_once(fields.text(request, "namespace"), came, changes)
            elif patch:
                response |= {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(patch)).decode()}
            if warnings:
                response["warnings"] = [printable(f"dra-extender: {text}")[:_MAX_WARNING] for text in warnings]
        return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}

    def _log_once(self, namespace: str, pod: Json, changes: list[str]) -> None:
        """For each workload, as a controller shows its pods' warnings to nobody."""
        metadata = fields.section(pod, "metadata")
        owners = [f"{o.get('kind')}/{o.get('name')}" for o in fields.sections(metadata, "ownerReferences")]
        workload = next(iter(owners), f"Pod/{metadata.get('generateName') or metadata.get('name')}")[:_MAX_WARNING]
        changes = [text[:_MAX_WARNING] for text in changes]
        if changes and self._logged.get((namespace, workload)) != changes:
            self._logged[namespace, workload] = changes
            log.info("would change pods", namespace=namespace, workload=workload, changes=changes)

    async def _mutate(self, came: Json, namespace: str) -> tuple[Json, list[str]]:
        raw, warnings, result, has_claims = came, [], "unchanged", False
        try:
            has_claims = bool(fields.section(came, "spec").get("resourceClaims"))
            raw = mirroring.unmirrored(came)
            pod = _parse(raw, namespace)
            has_claims = has_claims or bool(self._pricer.backed(pod))
            if has_claims:
                async with asyncio.timeout(MIRRORING_SECONDS):
                    raw = await self._mirror(raw, pod)
                result = (
                    "mirrored" if MARK in fields.section(fields.section(raw, "metadata"), "annotations") else result
                )
        except Exception as error:
            doubt, result = _as_doubt(error), "left"
            self.metrics.left.labels(doubt.cause).inc()
            warnings.append(f"this pod's claims are not mirrored into its requests: {doubt}")
        self.metrics.admissions.labels("observed" if self.options.observe and result == "mirrored" else result).inc()
        try:
            sent = routing.routed(raw, self.options.routing, has_claims, self.scheduler_lives())
        except Malformed as error:
            return raw, [*warnings, f"this pod is not routed: {error}"]
        ours = self.options.routing.scheduler
        if sent is not raw and not self.options.observe and fields.section(raw, "spec").get("schedulerName") != ours:
            if sent["spec"].get("schedulerName") == ours:
                self.metrics.routed.inc()
            else:
                self.metrics.diverted.inc()
                warnings.append(f"the scheduler {ours} is not running, so this pod stays with the default one")
        return sent, warnings

    async def _mirror(self, raw: Json, pod: Pod) -> Json:
        if mirroring.opts_out(pod.attributes.labels):
            return raw
        while self.readiness.reloading:
            await asyncio.sleep(0.01)
        if problem := self.readiness.cache_problem():
            raise Doubt(Cause.STALE, problem)
        if await self.cache.get(NAMESPACE, pod.namespace):
            return raw
        owner = autoscalers.controller_of(raw)
        until = self.cache.autoscalers.expected_until(pod.namespace, owner)
        cost = await self._pricer.cost(pod)
        gate, policy = self.options.gate or self.cache.publishes_mappings, self.cache.cluster.policy
        mirrored = mirroring.mirrored(raw, cost, gate, policy.mirrors_guaranteed, self.defaults_pod_limits())
        if mirrored is raw or mirroring.opts_in(pod.attributes.labels):
            return mirrored
        mirroring.check_quotas(pod, cost, self.cache.quotas_of(pod.namespace))
        resources = pod_resources.parse_resources(mirrored["spec"], mirrored=True)
        if misled := await self.cache.autoscalers.misled(pod, owner, resources, until):
            raise Doubt(Cause.AUTOSCALED, f"the {misled} sizes it by its requests, and would misread them")
        return mirrored


def _parse(raw: Json, namespace: str) -> Pod:
    """A pod with `generateName` has no name yet. A status that its author sent will be discarded."""
    metadata = fields.section(raw, "metadata")
    name = metadata.get("name") or metadata.get("generateName") or "pod"
    identity = {"name": name, "namespace": namespace or metadata.get("namespace")}
    return pods.parse_pod({"metadata": metadata | identity, "spec": raw.get("spec")})


def _as_doubt(error: Exception) -> Doubt:
    if isinstance(error, Doubt):
        return error
    if isinstance(error, TimeoutError):
        return Doubt(Cause.TIMEOUT, "they could not be priced in time")
    expected = isinstance(error, Malformed | ApiError)
    log.warning("could not mirror a pod", cause=str(error), exc_info=not expected)
    return Doubt(Cause.FAULT, str(error) if expected else "the webhook failed: see its log")


def _patch(before: Json, after: Json) -> list[Json]:
    """A JSON patch. `add` also replaces."""
    patch: list[Json] = []
    for section, key in _PATCHED if after is not before else ():
        old, new = (fields.section(pod, section).get(key) for pod in (before, after))
        if new != old:
            patch.append({"op": "remove"} if new is None else {"op": "add", "value": new})
            patch[-1]["path"] = f"/{section}/{key}"
    return patch


def _would(operation: Json) -> str:
    """Ours is the last toleration. The API server gives every pod others, which would fill the warning."""
    where, value = operation["path"][1:].replace("/", "."), operation.get("value")
    if where == "spec.tolerations":
        return f"would add a toleration of {operation['value'][-1]['key']}"
    return f"would set {where} to {orjson.dumps(value).decode()}"
