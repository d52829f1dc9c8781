"""Reads what an install looks like from outside. It only ever sends GET."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from extender.doctor import gang_checks
from extender.doctor.gang_checks import GangKinds
from extender.kube import api as calls
from extender.kube import installation, listing, scales
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.installation import NAME, Installation
from extender.kube.lease import LEASE
from policy.admission import autoscalers
from policy.admission.autoscalers import PodAutoscaler
from policy.model import documents, fields, kinds, label_selectors, workloads
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind
from policy.model.matching import Selector

_WEBHOOK = f"{NAME}-webhook"
_CONFIGURATION = f"/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/zz-{NAME}"
_METRICS_PORT = 8889


@dataclass
class Facts:
    """Raw objects, which are empty where they do not exist or we may not read them."""

    installed: Installation
    now: float
    server_metrics: list[Sample] = field(default_factory=list)
    lease: Json = field(default_factory=dict)
    scheduler: Json = field(default_factory=dict)
    """The pod of the kube-scheduler that leads, or else of any of ours."""
    extender: Json = field(default_factory=dict)
    """The pod of the extender beside the leader."""
    extender_metrics: list[Sample] = field(default_factory=list)
    webhook: Json = field(default_factory=dict)
    """The MutatingWebhookConfiguration."""
    webhook_error: str = ""
    autoscalers: list[Json] = field(default_factory=list)
    """Their containers."""
    webhook_pod: Json = field(default_factory=dict)
    """The template of the webhook's Deployment."""
    version: Json = field(default_factory=dict)
    """The API server's answer to /version."""
    kueue: Json = field(default_factory=dict)
    """Kueue's Configuration."""
    pod_autoscalers: dict[PodAutoscaler, Selector] = field(default_factory=dict)
    """The HPAs and VPAs that read requests, in namespaces with mirrored pods, each with its target's selector."""
    gang_kinds: GangKinds = field(default_factory=GangKinds)


async def gather(api: Api, namespace: str | None, mirrored_namespaces: Collection[str]) -> Facts:
    installed = await installation.find(api, namespace)
    facts = Facts(installed, time.time(), await _metrics(api, "/metrics", "kubernetes_feature_enabled"))
    await _find_leader(api, facts)
    if facts.extender:
        metadata = facts.extender["metadata"]
        where = f"{calls.path(kinds.POD, metadata['namespace'], metadata['name'])}:{_METRICS_PORT}/proxy/metrics"
        facts.extender_metrics = await _metrics(api, where, "dra_extender_")
    facts.webhook = await installation.readable(api, _CONFIGURATION)
    if facts.webhook:
        facts.webhook_error = await _probe_webhook(api, installed.namespace)
        deployment = await installation.readable(api, calls.path(workloads.DEPLOYMENT, installed.namespace, _WEBHOOK))
        facts.webhook_pod = fields.section(fields.section(deployment, "spec"), "template")
    facts.version = await api.get("/version")
    facts.gang_kinds = await gang_checks.gather(api)
    for namespace, spec in await _deployments(api):
        for container in fields.sections(spec, "containers"):
            image = fields.text(container, "image")
            facts.autoscalers += [container] if "cluster-autoscaler" in image or "karpenter" in image else []
            facts.kueue = facts.kueue or (await _kueue_configuration(api, namespace, spec) if "kueue" in image else {})
    for kind in autoscalers.KINDS.values() if mirrored_namespaces else ():
        for found in map(kind.parse, await _items(api, kind)):
            if found.resources and found.namespace in mirrored_namespaces:
                with suppress(Malformed):
                    facts.pod_autoscalers[found] = label_selectors.parse(await scales.selector_of(api, found))
    return facts


async def _find_leader(api: Api, facts: Facts) -> None:
    """A Lease's holder is its host name and a suffix. That is the pod's name, or for a static pod the node's."""
    own = not facts.installed.self_managed
    home, name = (facts.installed.namespace, NAME) if own else ("kube-system", "kube-scheduler")
    facts.lease = await installation.readable(api, calls.path(LEASE, home, name))
    host = fields.text(fields.section(facts.lease, "spec"), "holderIdentity").rpartition("_")[0]
    label = f"app.kubernetes.io/name={NAME}" if own else "component=kube-scheduler"
    listed = await installation.readable(api, calls.path(kinds.POD, home), {"labelSelector": label})
    pods = fields.sections(listed, "items")
    leader = next((pod for pod in pods if pod["metadata"]["name"] == (host if own else f"{name}-{host}")), {})
    facts.scheduler = leader or next(iter(pods), {})
    if own or not host:
        facts.extender = leader
    else:
        facts.extender = await installation.readable(api, calls.path(kinds.POD, home, f"{NAME}-{host}"))


async def _metrics(api: Api, where: str, prefix: str) -> list[Sample]:
    try:
        text = (await api.fetch("GET", where, None, None, calls.JSON, calls.CALL_SECONDS)).decode(errors="replace")
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(prefix))
        return [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ApiError, ValueError):
        return []


async def _probe_webhook(api: Api, namespace: str) -> str:
    """Through the API server and the Service, which is the way that admissions go."""
    services = calls.path(kinds.POD._replace(plural="services"), namespace)
    try:
        await api.fetch(
            "GET", f"{services}/https:{_WEBHOOK}:443/proxy/readyz", None, None, calls.JSON, calls.CALL_SECONDS
        )
    except ApiError as error:
        return "forbidden" if error.status == 403 else str(error)
    return ""


async def _deployments(api: Api) -> list[tuple[str, Json]]:
    """The namespace and the pod spec of each."""
    pods = (workloads.pod_of(raw | {"kind": "Deployment"}) for raw in await _items(api, workloads.DEPLOYMENT))
    return [(pod["metadata"]["namespace"], pod["spec"]) for pod in pods]


async def _items(api: Api, kind: Kind) -> list[Json]:
    """Empty if the kind is not served, or we may not list it."""
    try:
        return [raw async for page in listing.pages(api, calls.path(kind)) for raw in fields.sections(page, "items")]
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return []


async def _kueue_configuration(api: Api, namespace: str, spec: Json) -> Json:
    for name in filter(None, (fields.section(v, "configMap").get("name") for v in fields.sections(spec, "volumes"))):
        found = await installation.readable(api, calls.path(kinds.POD._replace(plural="configmaps"), namespace, name))
        for text in fields.section(found, "data").values():
            with suppress(Malformed):
                for document in documents.load(text.encode()):
                    if isinstance(document, dict) and str(document.get("apiVersion")).startswith("config.kueue."):
                        return document
    return {}
