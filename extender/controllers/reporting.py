"""Turns what waiting workloads report into Events and metrics."""

from collections.abc import Hashable
from dataclasses import dataclass

import structlog

from extender.queue.pending import PendingWorkloads
from extender.telemetry.events import Events, about_pod
from extender.telemetry.metrics import Metrics
from policy.model.pods import Pod
from policy.queue import reports
from policy.queue.reports import Report

_NODES_NAMED = 5

log = structlog.get_logger()


@dataclass
class Reporter:
    """A gang's Events go on its first unbound member, by name."""

    pending: PendingWorkloads
    events: Events
    metrics: Metrics

    def __call__(self, key: Hashable, report: Report) -> None:
        match report:
            case reports.Wasted(evictions, is_lost):
                self.metrics.wasted_evictions.labels("RoomLost" if is_lost else "FoundOtherRoom").inc(evictions)
            case reports.NominationFailed():
                self.metrics.failed_wakeups.inc()
            case reports.GangStarted(seconds):
                self.metrics.gang_wait.observe(seconds)
            case _:
                pods = filter(None, map(self.pending.cluster.pods.items.get, self.pending.queued[key].pods))
                if pod := min(pods, key=str, default=None):
                    self._tell(pod, report)

    def _tell(self, pod: Pod, report: Report) -> None:
        cluster, subject = self.pending.cluster, about_pod(pod)
        match report:
            case reports.Paused(node, losses, seconds):
                message = (
                    f"This pod evicts nobody for {round(seconds / 60)} minutes, as it has lost its victims' room "
                    f"{losses} times. On node {node}, {self._who_has_the_room(pod, node)}."
                )
                self.metrics.pauses.inc()
                self.events.emit(subject, "PreemptionPaused", message)
                log.warning("preemption paused", pod=str(pod), cause=message)
            case reports.Stuck(uid) if victim := cluster.pods.items.get(uid):
                message = f"Pod {victim} on node {victim.node} has outlasted its grace period by a minute"
                self.events.emit(subject, "VictimStuck", f"{message}, so this pod looks for other room.")
            case reports.Waits(cause) if gang := cluster.gangs.of(pod):
                self.events.emit(subject, "GangWaiting", f"Gang {gang.name} cannot start: {cause}", occasion=cause)
            case reports.NodesHeld(nodes):
                named = ", ".join(sorted(nodes)[:_NODES_NAMED]) + (", and others" if len(nodes) > _NODES_NAMED else "")
                message = f"Having waited for queueing.holdAfter, it keeps its priority and lower off: {named}"
                self.events.emit(subject, "NodesHeld", message, warning=False)

    def _who_has_the_room(self, pod: Pod, node: str) -> str:
        """A pod that outranks this one or has another scheduler, as no other could pass its hold."""
        if not (node_info := self.pending.cluster.ledger.node_infos.get(node)):
            return "the cause is that the node has gone"
        own, (node_info,) = pod.attributes, self.pending.evaluators.as_seen_by(pod, [node_info])
        takers = [
            other
            for other in (pod_info.pod for pod_info in node_info.pods.values())
            if other.attributes.priority > own.priority or other.attributes.scheduler != own.scheduler
        ]
        if not (taker := max(takers, key=lambda other: other.created, default=None)):
            return "the pod could not be placed there"
        if (scheduler := taker.attributes.scheduler) != own.scheduler:
            return f"it went to pod {taker} of the scheduler {scheduler}, which cannot see the room that we hold"
        return f"it went to pod {taker}, which has a higher priority"
