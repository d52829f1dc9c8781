"""Reads and writes pods. Every write names the UID, so none can land on a namesake."""

from extender.kube import api as calls
from extender.kube.api import Api
from policy.model import claim_statuses, fields, kinds, pods
from policy.model.fields import Json
from policy.model.pods import Pod

BINDING_SECONDS = 3
"""The server abandons a Binding after this long, so after this long a read is the last word on it."""


def path(pod: Pod, subresource: str = "") -> str:
    return calls.path(kinds.POD, pod.namespace, pod.name, subresource)


async def read(api: Api, namespace: str, name: str, uid: str) -> Pod | None:
    raw = await api.find(calls.path(kinds.POD, namespace, name))
    with calls.parsing(f"Pod {namespace}/{name}"):
        pod = pods.parse_pod(raw) if raw else None
    return pod if pod and pod.uid == uid else None


async def node_of(api: Api, pod: Pod) -> str | None:
    """Empty if the pod is not bound, and None if it has gone. The rest of it need not be readable."""
    raw = await api.find(path(pod)) or {}
    with calls.parsing(f"Pod {pod}"):
        exists = fields.text(fields.section(raw, "metadata"), "uid") == pod.uid
        return fields.text(fields.section(raw, "spec"), "nodeName") if exists else None


async def bind(api: Api, namespace: str, name: str, uid: str, node: str, annotation: str | None = None) -> None:
    metadata: Json = {"name": name, "namespace": namespace, "uid": uid}
    if annotation is not None:
        metadata["annotations"] = {claim_statuses.ANNOTATION: annotation}
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": metadata,
        "target": {"kind": "Node", "name": node},
    }
    where = calls.path(kinds.POD, namespace, name, "binding")
    await api.call("POST", where, binding, {"timeout": f"{BINDING_SECONDS}s"}, seconds=BINDING_SECONDS + 1)


async def annotate(api: Api, pod: Pod, annotation: str) -> None:
    """The status subresource takes annotations too, and the right to patch it does not reach the pod's spec."""
    metadata = {"uid": pod.uid, "annotations": {claim_statuses.ANNOTATION: annotation}}
    await api.patch(path(pod, "status"), {"metadata": metadata})


async def set_condition(api: Api, pod: Pod, kind: str, reason: str, message: str, **status: str) -> int:
    """Returns the pod's new version."""
    condition = {"type": kind, "status": "True", "reason": reason, "message": message}
    return await _patch_status(api, pod, {"conditions": [condition], **status})


async def remove_condition(api: Api, pod: Pod, kind: str) -> int:
    """Returns the pod's new version."""
    return await _patch_status(api, pod, {"conditions": [{"type": kind, "$patch": "delete"}]})


async def _patch_status(api: Api, pod: Pod, status: Json) -> int:
    patch = {"metadata": {"uid": pod.uid}, "status": status}
    return _version(await api.patch(path(pod, "status"), patch, calls.STRATEGIC))


async def evict(api: Api, pod: Pod, dry_run: bool) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []},
    }
    await api.post(path(pod, "eviction"), eviction)


def _version(raw: Json) -> int:
    return fields.integer(fields.section(raw, "metadata"), "resourceVersion")
