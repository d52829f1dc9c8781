"""Builds the objects that stand in for nodes, drivers and workloads."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

from policy.model.fields import Json

DRA = "resource.k8s.io/v1"
IMAGE = "registry.k8s.io/pause:3.10"


def node(name: str, cpu: int | str = 16, memory: str = "64Gi", labels: Json | None = None, **more: str) -> Json:
    amounts = {"cpu": str(cpu), "memory": memory, "pods": "110", **more}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "status": {
            "capacity": amounts,
            "allocatable": amounts,
            "declaredFeatures": ["DRANodeAllocatableResources"],
        },
    }


def device_class(driver: str, **spec: Any) -> Json:
    """The class of the same name that selects all of a driver's devices."""
    return {
        "apiVersion": DRA,
        "kind": "DeviceClass",
        "metadata": {"name": driver},
        "spec": {"selectors": selectors(f'device.driver == "{driver}"'), **spec},
    }


def selectors(*expressions: str) -> list[Json]:
    return [{"cel": {"expression": expression}} for expression in expressions]


def device(name: str, attributes: Mapping[str, object] | None = None, **more: Any) -> Json:
    kinds = {str: "string", int: "int", bool: "bool"}
    typed = {k: v if isinstance(v, dict) else {kinds[type(v)]: v} for k, v in (attributes or {}).items()}
    return {"name": name, "attributes": typed, **more}


def resource_slice(node_name: str, driver: str, devices: Iterable[Json], **spec: Any) -> Json:
    pool = {"name": node_name, "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": DRA,
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node_name}-{driver}"},
        "spec": {"driver": driver, "nodeName": node_name, "pool": pool, "devices": list(devices), **spec},
    }


def request(class_name: str, count: int = 1, name: str = "r", **exactly: Any) -> Json:
    counted = {} if exactly.get("allocationMode") == "All" else {"count": count}
    return {"name": name, "exactly": {"deviceClassName": class_name, **counted, **exactly}}


def claim(name: str, *requests: Json, namespace: str = "default", **devices: Any) -> Json:
    return {
        "apiVersion": DRA,
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"devices": {"requests": list(requests), **devices}},
    }


def template(name: str, *requests: Json, namespace: str = "default") -> Json:
    made = claim(name, *requests, namespace=namespace)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def pod(
    name: str,
    cpu: int | str = 0,
    *,
    claims: Iterable[str] = (),
    templates: Iterable[str] = (),
    scheduler: str = "dra-extender",
    namespace: str = "default",
    labels: Json | None = None,
    requests: Json | None = None,
    **spec: Any,
) -> Json:
    """One container, `app`, which names each claim by the claim's or template's own name."""
    refs = [{"name": n, "resourceClaimName": n} for n in claims]
    refs += [{"name": n, "resourceClaimTemplateName": n} for n in templates]
    amounts = ({"cpu": str(cpu)} if cpu else {}) | (requests or {})
    resources = {"requests": amounts, "claims": [{"name": ref["name"]} for ref in refs]}
    if limits := {k: v for k, v in amounts.items() if k not in ("cpu", "memory")}:
        resources["limits"] = limits
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {
            "schedulerName": scheduler,
            "containers": [{"name": "app", "image": IMAGE, "resources": resources}],
            **({"resourceClaims": refs} if refs else {}),
            **spec,
        },
    }


def health_status(alias: str, resource_id: str, health: str) -> Json:
    """The pod status in which a kubelet reports on a device."""
    report = {"name": f"claim:{alias}", "resources": [{"resourceID": resource_id, "health": health}]}
    container = {"name": "app", "image": IMAGE, "imageID": "", "ready": True, "restartCount": 0}
    return {"phase": "Running", "containerStatuses": [container | {"allocatedResourcesStatus": [report]}]}


def webhook_configuration(name: str, url: str, ca: bytes, namespace: str) -> Json:
    """Sends the new pods of one namespace to a webhook."""
    hook = {
        "name": "pods.dra-extender.webhook",
        "clientConfig": {"url": f"{url}/mutate", "caBundle": base64.b64encode(ca).decode()},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
        "reinvocationPolicy": "IfNeeded",
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    return kind | {"metadata": {"name": name}, "webhooks": [hook]}
