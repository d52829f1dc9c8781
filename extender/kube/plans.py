"""Writes a waiting pod's nomination, and the condition that records its plan."""

from extender.kube import api as calls
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from policy.model import fields
from policy.model.fields import Json
from policy.model.pending import PlanRecord
from policy.model.pods import Pod
from policy.queue.writes import Write


async def write(api: Api, pod: Pod, change: Write) -> int:
    """Fails with 409 if the pod has changed since we saw it. Returns its new version."""
    before, status = change.before, Json()
    if change.nominated != before.nominated:
        status["nominatedNodeName"] = change.nominated or None
    if (record := change.record) != before.record:
        replaced = (
            [before.record] if before.record and not (record and record.condition == before.record.condition) else []
        )
        status["conditions"] = [*map(_removal, replaced), *map(_condition, [record] if record else [])]
    patch = {"metadata": {"resourceVersion": str(before.version)}, "status": status}
    raw = await api.patch(kube_pods.path(pod, "status"), patch, calls.STRATEGIC)
    return fields.integer(fields.section(raw, "metadata"), "resourceVersion")


def _condition(record: PlanRecord) -> Json:
    reason = "WaitedTooLong" if record.holds_node else "EvictingVictims"
    return {"type": record.condition, "status": "True", "reason": reason, "message": str(record)}


def _removal(record: PlanRecord) -> Json:
    return {"type": record.condition, "$patch": "delete"}
