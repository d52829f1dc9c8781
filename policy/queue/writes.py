"""What a waiting pod's status should say: its nomination, and the record by which a new process resumes its plan."""

from typing import NamedTuple

from policy.model.pending import PlanRecord
from policy.planning.plan import Placement, Plan
from policy.queue.observed import ObservedPod
from policy.queue.phases import AwaitingVictims, Delegated, Evicting, HoldingNodes, Nominated, Scheduling
from policy.queue.queued import NOMINATED_SECONDS, QueuedWorkload


class Write(NamedTuple):
    """One change to a pod's status."""

    uid: str
    before: ObservedPod
    nominated: str
    record: PlanRecord | None


def due(queued: QueuedWorkload) -> list[Write]:
    """The writes that would bring the pods in line with the workload's phase."""
    if isinstance(queued.phase, Delegated | Scheduling):
        return []
    plan = queued.plan
    placements = {placement.uid: placement for placement in plan.placements} if plan else {}
    recorded, found = _records(queued), []
    for uid, pod in queued.pods.items():
        if uid not in queued.state.pod_infos and uid in queued.state.pods and pod.needs is not None:
            write = Write(uid, pod, _nomination(queued, placements.get(uid), pod, recorded.get(uid)), recorded.get(uid))
            found += [write] if (write.nominated, write.record) != (pod.nominated, pod.record) else []
    return found


def succeeded(queued: QueuedWorkload, write: Write, version: int, now: float) -> bool:
    """Notes a write and the pod's new version. True if it has put a nominated pod back in the scheduler's queue."""
    phase, known = queued.phase, queued.pods.get(write.uid)
    if not known:
        return False
    overtaken = known.version > version
    queued.pods[write.uid] = (
        known if overtaken else known._replace(version=version, nominated=write.nominated, record=write.record)
    )
    if isinstance(phase, AwaitingVictims) and write.nominated != write.before.nominated and write.nominated:
        phase.nominations -= 1
    if not (isinstance(phase, Nominated) and write.nominated in phase.plan.nodes) or write.uid in phase.requeued:
        return False
    if overtaken and known.nominated != write.nominated:  # An attempt that began earlier has already cleared it.
        phase.failures[write.uid] += 1
        return False
    phase.requeued.add(write.uid)
    phase.until = max(phase.until, now + NOMINATED_SECONDS)
    return True


def _records(queued: QueuedWorkload) -> dict[str, PlanRecord]:
    """The scheduler's preemptions are recorded too, as it drops its nomination whenever a call to us fails."""
    phase = queued.phase
    plan: Plan | None = phase.fallback if isinstance(phase, Nominated) else queued.plan
    if isinstance(phase, HoldingNodes):
        return {p.uid: PlanRecord(p.node, (), holds_node=True) for p in phase.plan.placements}
    if isinstance(phase, Nominated) and not plan:  # The victims have gone, and their room is kept until the bind.
        has_evicted = any(pod.record and not pod.record.holds_node for pod in queued.pods.values())
        return {p.uid: PlanRecord(p.node, ()) for p in phase.plan.placements} if has_evicted else {}
    return {p.uid: PlanRecord(p.node, p.victims) for p in plan.placements} if plan and plan.victims else {}


def _nomination(
    queued: QueuedWorkload, placement: Placement | None, pod: ObservedPod, record: PlanRecord | None
) -> str:
    """A nomination that we have given up is cleared, as it blocks other pods and autoscalers skip its pod."""
    phase = queued.phase
    if not placement or isinstance(phase, HoldingNodes):
        return ""
    if isinstance(phase, Nominated):
        if placement.uid in phase.requeued or placement.uid in phase.passed:
            return pod.nominated
        # Only a change requeues the pod. Rewriting our condition is one; without that, we clear and set again.
        return "" if (pod.nominated, pod.record) == (placement.node, record) else placement.node
    # The scheduler would clear the nomination of a pod that lacks devices, and each write costs it a further attempt.
    lacks_devices = placement.node not in queued.feasible.nodes and bool(placement.pod_info.results)
    wanted = isinstance(phase, AwaitingVictims) and phase.nominations > 0 and not (lacks_devices or queued.is_gang)
    return (
        placement.node
        if wanted or pod.nominated == placement.node
        else pod.nominated
        if isinstance(phase, Evicting)
        else ""
    )
