"""Wakes waiting pods and preempts for them, by carrying out the actions that `policy.queue` asks for."""

from dataclasses import dataclass
from functools import partial

import structlog

from extender.controllers.evictor import Evictor
from extender.controllers.loop import ControllerLoop
from extender.kube import claims as kube_claims
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.queue.pending import PendingPods
from extender.queue.search import NodeSearch
from extender.telemetry.events import Events, about_pod
from extender.telemetry.metrics import Metrics
from policy.devices.pools import OutOfTime
from policy.model.pending import PLAN_CONDITION
from policy.model.pods import Pod
from policy.queue import actions, events
from policy.queue.actions import Action
from policy.queue.events import Event
from policy.queue.state import Phase, QueuedPod

_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 1
"""How soon to look again at a pod that bind has in hand, or whose victims a relist may have outdated."""

log = structlog.get_logger()


@dataclass
class PendingPodController:
    """Gives each due pod a turn: at most one search, and the API calls that follow from it."""

    api: Api
    pending: PendingPods
    readiness: Readiness
    events: Events
    metrics: Metrics

    def __post_init__(self) -> None:
        self._evictor = Evictor(self.api, self.pending.cluster, self.events, self.metrics)

    def loop(self) -> ControllerLoop[str]:
        return ControllerLoop("could not wake a pod", self.pending, self.readiness, self.reconcile, _GATHER_SECONDS)

    async def reconcile(self, uid: str) -> None:
        pending = self.pending
        await pending.offer_changed_nodes(uid)
        pending.apply(uid, events.Tick())
        while (queued := pending.queued.get(uid)) and (action := actions.next_action(queued, pending.clock())):
            pod = pending.cluster.pods.items.get(uid)
            binding = queued.phase is not Phase.DONE and (
                uid in pending.busy or uid in pending.cluster.ledger.pod_infos
            )
            if not pod:
                return pending.forget(uid)
            outdated = isinstance(action, actions.CheckVictims) and self.readiness.relisting()
            if binding or outdated or self.readiness.problem():
                return pending.add_after(uid, _RETRY_SECONDS)
            try:
                event = await self.perform(action, pod, queued)
            except OutOfTime:
                event = events.Failed(
                    action, 409
                )  # As with an outdated cache: nothing was done, and we soon try again.
            except ApiError as error:
                event = events.Failed(action, error.status, error.definite)
                if not error.outdated:
                    evicting = isinstance(action, actions.CheckVictims | actions.Evict)
                    log.warning(
                        "could not evict" if evicting else "could not wake a pod", pod=str(pod), cause=str(error)
                    )
            pending.apply(uid, event)
        return None

    async def perform(self, action: Action, pod: Pod, queued: QueuedPod) -> Event:
        search, version = NodeSearch(self.pending.evaluators, pod, queued), 0
        match action:
            case actions.FindNode():
                return await search.find_node(action)
            case actions.FindVictims():
                return await search.find_victims(action)
            case actions.FreeClaims():
                with self.pending.occupied(pod.uid):
                    for claim in search.stranded_claims(self.pending.evaluators.deadline()):
                        await self.pending.free(pod, claim, partial(kube_claims.free, self.api))
            case actions.CheckVictims():
                await self._check_victims(action, pod, queued)
            case actions.RecordPlan(None):
                version = await kube_pods.remove_condition(self.api, pod, PLAN_CONDITION)
            case actions.RecordPlan(plan):
                version = await kube_pods.set_condition(self.api, pod, PLAN_CONDITION, "EvictingVictims", str(plan))
            case actions.Evict(uid):
                victim = self._evictor.find(uid)
                await self._evictor.evict(victim, "Preempted", _preempted_by(pod, queued.node))
                log.info("evicted", victim=str(victim), preemptor=str(pod), node=queued.node)
            case actions.MarkVictim(uid):
                message = _preempted_by(pod, queued.node)
                await self._evictor.mark(self._evictor.find(uid), "PreemptionByScheduler", message)
            case actions.Nominate(node, seen):
                version = await kube_pods.nominate(self.api, pod, node or None, seen)
                self.metrics.wakeups.inc(bool(node and queued.nomination))
            case actions.ReportPause(node):
                self._report_pause(pod, node, queued)
        return events.Succeeded(action, version)

    def _report_pause(self, pod: Pod, node: str, queued: QueuedPod) -> None:
        minutes = round((queued.no_victims_until - self.pending.clock()) / 60)
        message = (
            f"This pod evicts nobody for {minutes} minutes, as it has lost its victims' room {queued.losses} times. "
            f"On node {node}, {self._who_has_the_room(pod, node)}."
        )
        self.metrics.pauses.inc()
        self.events.emit(about_pod(pod), "PreemptionPaused", message)
        log.warning("preemption paused", pod=str(pod), cause=message)

    def _who_has_the_room(self, pod: Pod, node: str) -> str:
        """A pod that outranks this one or has another scheduler, as no other could pass its hold."""
        if not (node_info := self.pending.cluster.ledger.node_infos.get(node)):
            return "the cause is that the node has gone"
        own, (node_info,) = pod.attributes, self.pending.evaluators.with_nominated_pods(pod, [node_info])
        takers = [
            other
            for other in (pod_info.pod for pod_info in node_info.holders.values())
            if other.attributes.priority > own.priority or other.attributes.scheduler != own.scheduler
        ]
        if not (taker := max(takers, key=lambda other: other.created, default=None)):
            return "the pod could not be placed although its victims had gone"
        if (scheduler := taker.attributes.scheduler) != own.scheduler:
            return f"it went to pod {taker} of the scheduler {scheduler}, which cannot see the room that we hold"
        return f"it went to pod {taker}, which has a higher priority"

    async def _check_victims(self, action: actions.CheckVictims, pod: Pod, queued: QueuedPod) -> None:
        budgets = await self._evictor.rehearse(list(map(self._evictor.find, action.victims)))
        plan = await NodeSearch(self.pending.evaluators, pod, queued).replan(action.node, budgets)
        if not plan or {victim.uid for victim in plan.victims} != set(action.victims):
            raise ApiError(409, "the node or a budget has changed since the victims were chosen")


def _preempted_by(pod: Pod, node: str) -> str:
    return f"Preempted by pod {pod} ({pod.uid}) on node {node}"
