"""Takes pods into the queue, from the verbs' calls and from the watch, and keeps each in the right workload."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from extender import faults
from extender.pacing import STEP_SECONDS
from extender.queue.pending import PendingWorkloads
from policy.devices.pools import Expired, OutOfTime
from policy.model.gangs import Gang, GangKey
from policy.model.pods import Pod, seconds
from policy.placement.verdict import OUR_SUMMARY
from policy.planning import steps
from policy.planning.plan import Placement, Plan
from policy.planning.workload import Workload, priority_of
from policy.queue import turns
from policy.queue.phases import Evicting, HoldingNodes, Nominated
from policy.queue.queued import SCHEDULER_FIRST_SECONDS, QueuedWorkload
from policy.queue.turns import Turn

_FAILED_CALL = re.compile(r'Post "[^"]*/(filter|preempt|bind)"|dra-extender (is|has) ')
_UNSEEN_SECONDS = 10
"""A pod that the watch has not shown by now does not exist."""


class Intake:
    """The scheduler calls us about a pod only when some node passes its own filters. The watch has to tell us of a pod
    that lacks devices, of a gang's members, and of one that has waited long enough for consolidation or a hold.
    """

    def __init__(self, pending: PendingWorkloads) -> None:
        self._pending, self._cluster, self._clock = pending, pending.cluster, pending.clock
        self._outranks_nobody = -math.inf
        """The highest priority of a pod that lacks devices, and that we left alone as no running pod has a lower."""
        self._cluster.pending_changed.add(self._pod_changed)
        self._cluster.pods.changed.add(self._look_for_new_victim)
        self._cluster.policy_changed.add(self._look_at_all)
        self._cluster.gangs.changed.add(self._gang_changed)
        self._cluster.gangs.released.add(self._released)
        pending.timer_fired.add(self._timer_fired)

    def passed(self, pod: Pod, may_wait: bool) -> None:
        if (key := self._pending.key_of(pod.uid)) is not None:
            with self._pending.changing(key) as queued:
                queued.passed(pod.uid, may_wait, self._clock())

    def rejected(self, pod: Pod, nodes: Sequence[str]) -> None:
        if (key := self._enlist(pod)) is not None:
            with self._pending.changing(key) as queued:
                queued.rejected(pod.uid, nodes, pod.pending.nominated if pod.pending else "", self._clock())

    def delegated(self, pod: Pod, plans: Mapping[str, Plan]) -> None:
        if (key := self._enlist(pod)) is not None:
            with self._pending.changing(key) as queued:
                queued.delegated(plans, self._clock())

    def vetoed(self, pod: Pod) -> None:
        if (key := self._enlist(pod)) is not None:
            with self._pending.changing(key) as queued:
                queued.vetoed(pod.uid, pod.pending.nominated if pod.pending else "", self._clock())

    def resume(self, expired: Expired | None = None) -> None:
        """Takes over the workloads that an earlier process or leader left waiting, and the room held for them.

        Their nodes are held whole until their plans have been judged, which there may not be time for at once.
        """
        pending, cluster = self._pending, self._cluster
        pending.stand_by()
        pending.standing_by, lowest = False, min(cluster.ledger.priorities, default=math.inf)
        for pod in map(cluster.pods.items.__getitem__, list(cluster.unbound)):
            with faults.logged("could not take over a waiting pod", pod=str(pod)):
                if pod.pending and pod.pending.plan:
                    pending.foreign.own_schedulers.add(pod.attributes.scheduler)
                if _was_ours(pod, pending.foreign.is_own(pod), lowest):
                    self._enlist(pod, at_once=True)
        for gang in cluster.gangs:
            self._refresh(gang.key)
        self._look_at_all()
        expired = expired or pending.evaluators.deadline(2 * STEP_SECONDS)
        for key in list(pending.queued):
            with faults.logged("could not take over a plan", workload=str(key)), pending.changing(key) as queued:
                self._resume_plan(queued)
        for key in sorted(
            filter(pending.holds.of, pending.queued), key=lambda key: -next(iter(pending.holds.of(key))).priority
        ):
            logged = faults.logged("could not judge a plan that was taken over", workload=str(key))
            with logged, suppress(OutOfTime), pending.changing(key) as queued:
                if isinstance(workload := pending.workload(key), Workload):
                    steps.finish(
                        Turn(queued, workload, pending.evaluators.planner(expired), self._clock()).review(), expired
                    )

    def _resume_plan(self, queued: QueuedWorkload) -> None:
        """A plan under which nobody was evicted is dropped, but its nodes stay the ones to prefer."""
        pods, state, now = self._cluster.pods.items, self._cluster.state, self._clock()
        records = {uid: pod.record for uid, pod in queued.pods.items() if pod.record}
        placements = [
            Placement.of_whole_node(pods[uid], *(record[:2] if (record := records.get(uid)) else (pod.nominated,)))
            for uid, pod in queued.pods.items()
            if pod.record or pod.nominated
        ]
        plan, gang = Plan(placements, whole_nodes=True), self._cluster.gangs.of(pods[next(iter(queued.pods))])
        if (
            len(placements) < (self._pending.workloads.missing_from(gang) if gang and queued.is_gang else 1)
            or not placements
        ):
            return
        if any(record.holds_node for record in records.values()):
            queued.phase, queued.unreviewed = HoldingNodes(plan), None
        elif any(map(state.has_left, plan.victims)) or not plan.victims:
            queued.await_victims(plan, now, now, nominations=3 * bool(plan.victims)).marks_victims = True

    def _enlist(self, pod: Pod, at_once: bool = False) -> Hashable | None:
        """The key of the pod's workload, or None if it is not ours to queue."""
        pending, now = self._pending, self._clock()
        if (key := pending.key_of(pod.uid)) is not None:
            return key
        if (gang := self._cluster.gangs.of(pod)) and self._is_queued_whole(gang):
            self._gang_changed(gang.key)
            return None
        if not pending.enlist(pod.uid, pod.uid):
            return None
        with pending.changing(pod.uid) as queued:
            queued.evict_after = now if at_once else now + SCHEDULER_FIRST_SECONDS
            queued.search_at = math.inf if pod.uid in self._cluster.unbound else now + _UNSEEN_SECONDS
        return pod.uid

    def _is_queued_whole(self, gang: Gang) -> bool:
        queued = self._pending.queued.get(gang.key)
        return bool(queued and queued.has_room_coming) or self._pending.workloads.starts_together(gang)

    def _pod_changed(self, uid: str, pod: Pod | None) -> None:
        pending, key = self._pending, self._pending.key_of(uid)
        if not pod:
            pending.refusals.forget(uid)
            pending.drop_pod(uid)
        elif key is not None:
            with pending.changing(key) as queued:
                queued.observe(uid, pending.observe(pod), self._clock())
            if queued.is_gang:
                pending.timers.add(key)
        if key is None:
            pending.foreign.observe(uid, None if pending.standing_by else pod)
        if pod and not pending.standing_by and (key is not None or pending.foreign.is_own(pod)):
            self._consider(pod)

    def _consider(self, pod: Pod) -> None:
        """Takes on a pod of our scheduler that needs us, although we have not rejected it."""
        pending, policy, own = self._pending, self._cluster.policy, pod.attributes
        queued = pending.queued.get(pending.key_of(pod.uid))
        if not queued and (gang := self._cluster.gangs.of(pod)):
            self._gang_changed(gang.key)
        if not (pod.pending and pod.pending.failure is not None) or (queued and queued.looks_everywhere):
            return
        wait = turns.patience(policy) - (pending.evaluators.wall_clock() - seconds(pod.created))
        if pod.pending.lacks_devices and policy.preempts and own.preempts:
            priority = priority_of(pod, self._cluster.gangs.of(pod))
            if priority > min(self._cluster.ledger.priorities, default=priority):
                wait = 0
            else:
                self._outranks_nobody = max(self._outranks_nobody, priority)
        if wait <= 0:
            self._look_everywhere(pod)
        elif not queued:
            pending.timers.add_after(pod.uid, wait)

    def _look_everywhere(self, pod: Pod) -> None:
        if (key := self._enlist(pod, at_once=True)) is not None:
            with self._pending.changing(key) as queued:
                queued.looks_everywhere, queued.changed = True, None
                if pod.pending and pod.pending.lacks_devices:  # The scheduler's own preemption cannot help.
                    queued.evict_after = -math.inf

    def _look_for_new_victim(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.attributes.priority < self._outranks_nobody and new.uid in self._cluster.ledger.pod_infos:
            self._look_at_all()

    def _look_at_all(self) -> None:
        self._outranks_nobody = -math.inf
        for uid in list(self._cluster.unbound):
            self._pod_changed(uid, self._cluster.pods.items[uid])

    def _timer_fired(self, key: Hashable) -> None:
        if isinstance(key, tuple):
            self._refresh(key)
        elif key in self._cluster.unbound and key not in self._pending.queued:
            self._pod_changed(str(key), self._cluster.pods.items[str(key)])

    def _gang_changed(self, key: GangKey) -> None:
        """A gang is looked at once in a round, however many of its members have changed."""
        if not self._pending.standing_by:
            self._pending.timers.add(key)

    def _released(self, pod: Pod) -> None:
        """Filter may have refused the pod for the gang that it has left, and nothing else would wake it."""
        if self._pending.foreign.is_own(pod):
            self._pending.drop_pod(pod.uid)
            self._look_everywhere(pod)

    def _refresh(self, key: GangKey) -> None:
        """Queues a gang's unbound members together or, once it has started, each alone."""
        pending, cluster, gang = self._pending, self._cluster, self._cluster.gangs.get(key)
        queued = pending.queued.get(key)
        if not (gang and self._is_queued_whole(gang)) or (
            queued and queued.plan and queued.pods.keys().isdisjoint(queued.plan.by_uid) and self._is_bound(queued.plan)
        ):
            for uid in list(queued.pods) if queued else ():
                pending.drop_pod(uid)
                self._look_everywhere(cluster.pods.items[uid])
            return
        unbound = [m for m in gang.members if m.uid in cluster.unbound and pending.foreign.is_own(m)]
        new = [member.uid for member in unbound if pending.key_of(member.uid) != key]
        for uid in new:
            pending.enlist(key, uid)
        if key not in pending.queued:
            return
        with pending.changing(key) as queued:
            queued.looks_everywhere = True
            running = {member.uid for member in gang.members if member.node}
            if queued.plan and not queued.plan.by_uid.keys() <= queued.pods.keys() | running:
                self._lose_member(queued)
            missing = pending.workloads.missing_from(gang)
            if (summary := (gang.size, gang.problem, gang.required_topology, len(unbound), missing)) != queued.declared:
                queued.declared, queued.changed = summary, None
        pending.regroup(key)

    def _is_bound(self, plan: Plan) -> bool:
        return all(uid in self._cluster.ledger.pod_infos for uid in plan.by_uid)

    def _lose_member(self, queued: QueuedWorkload) -> None:
        if isinstance(queued.phase, Nominated):
            queued.gang_failed(self._clock())
        elif not isinstance(queued.phase, Evicting):
            queued.give_up(self._clock())


def _was_ours(pod: Pod, is_own: bool, lowest_priority: float) -> bool:
    """True if an earlier process had the pod in its queue. A failed call costs a preemptor its nomination."""
    if not (status := pod.pending):
        return False
    failure = status.failure or ""
    interrupted = pod.attributes.priority > lowest_priority and _FAILED_CALL.search(failure)
    return bool(status.plan or (status.nominated and is_own) or interrupted or OUR_SUMMARY.search(failure))
