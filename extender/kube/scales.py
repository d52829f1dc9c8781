"""Finds the pods that an autoscaler sizes, as the autoscaler does: by the selector in its target's scale."""

from extender.kube import api as calls
from extender.kube import discovery, installation
from extender.kube.api import Api
from policy.admission.autoscalers import PodAutoscaler
from policy.model import fields, workloads


async def selector_of(api: Api, autoscaler: PodAutoscaler) -> str:
    """As `kubectl -l` takes it. Empty if the target does not exist, has no scale, or may not be read."""
    target = autoscaler.target
    spelling = f"{target.kind}.{target.group}".rstrip(".")
    known = workloads.kind_named(spelling)
    kind = known or next(iter(await discovery.kinds_named(api, spelling) if target.group else ()), None)
    if not (kind and target.name):
        return ""
    scale = await installation.readable(api, calls.path(kind, autoscaler.namespace, target.name, "scale"))
    return fields.text(fields.section(scale, "status"), "selector")
