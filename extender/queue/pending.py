"""The owner of every waiting workload's state."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import structlog

from extender.cache.cluster import EVERY_NAMESPACE, Cluster
from extender.cache.store import Subscribers
from extender.cache.work_queue import WorkQueue
from extender.queue.evaluators import Evaluators
from extender.queue.foreign import ForeignNominations, Replacements
from extender.queue.refusals import Refusals
from extender.queue.signatures import Place, SchedulingSignature, SignatureGroups
from extender.queue.workloads import NodeRule, Workloads
from policy.model.pending import PlanRecord
from policy.model.pods import Pod
from policy.planning.plan import Plan
from policy.planning.workload import Workload, priority_of
from policy.queue import writes
from policy.queue.observed import ObservedPod
from policy.queue.phases import AwaitingVictims, HoldingNodes, Nominated, Phase, Unschedulable
from policy.queue.queued import Nodes, QueuedWorkload, union
from policy.queue.reports import Report
from policy.state.holds import Hold, Holds
from policy.state.node_info import PodInfo

MAX_WORKLOADS = 20_000
"""Further pods are left to the scheduler's own retries. Gangs are always taken, as nobody else would start them."""

log = structlog.get_logger()


class Due(NamedTuple):
    """One turn of one workload."""

    key: Hashable
    searches: bool = True
    """False for a turn that only judges the plan that it has."""


class PendingWorkloads:
    """The workloads that wait for us. Verbs, watches and the controller all change one through `changing`.

    That derives the workload's holds and its timer from its new state, so neither can be left behind. This is also the
    controller's work queue. A lone pod's key is its UID, and a gang's is its GangKey.
    """

    def __init__(
        self, cluster: Cluster, clock: Callable[[], float] = time.monotonic, wall_clock: Callable[[], float] = time.time
    ) -> None:
        self.cluster, self.clock = cluster, clock
        self.holds = Holds(cluster.ledger.pod_infos, self._room_changed)
        self.refusals = Refusals(cluster)
        self.evaluators = Evaluators(cluster, self.holds, self.refusals, clock, wall_clock)
        self.workloads = Workloads(self.evaluators, self.holds)
        self.groups = SignatureGroups()
        self.timers: WorkQueue[Hashable] = WorkQueue(cluster.dirty_nodes.wakeup, clock)
        self.foreign = ForeignNominations(self.evaluators, self.holds, self.timers)
        self.replacements = Replacements(self.evaluators, self.holds, self.timers)
        self.leftovers: dict[Hashable, PlanRecord] = {}
        """By UID, the records on pods that have since been bound. They are to be removed."""
        self.reported: Subscribers[[Hashable, Report]] = Subscribers()
        self.phase_left: Subscribers[[Hashable, Phase]] = Subscribers()
        self.timer_fired: Subscribers[[Hashable]] = Subscribers(self.foreign.update, self.replacements.update)
        """Hears of each due key before the round begins."""
        self.round_begun: Subscribers[[]] = Subscribers()
        self.standing_by = False
        self._queued: dict[Hashable, QueuedWorkload] = {}
        self._keys: dict[str, Hashable] = {}
        """The key of each pod's workload."""
        self._stored: dict[Hashable, tuple[Phase, list[Plan], object]] = {}
        """What the holds and the group of each workload were last derived from."""

    @property
    def queued(self) -> Mapping[Hashable, QueuedWorkload]:
        return self._queued

    def key_of(self, uid: str) -> Hashable | None:
        return self._keys.get(uid)

    def node_rule(self, pod: Pod) -> NodeRule | None:
        if self.standing_by or not (gang := self.cluster.gangs.of(pod)):
            return None
        queued = self._queued.get(gang.key)
        plan = queued.plan if queued and queued.has_room_coming else None
        return self.workloads.node_rule(pod, gang, plan, bool(queued and isinstance(queued.phase, Nominated)))

    def workload(self, key: Hashable) -> Workload | str:
        """Or else why it cannot be planned yet."""
        queued = self._queued[key]
        if isinstance(key, tuple):
            gang = self.cluster.gangs.get(key)
            return self.workloads.together(gang, queued.plan if queued.has_room_coming else None) if gang else ""
        pod = self.cluster.pods.items.get(str(key))
        return (pod and self.workloads.alone(pod)) or ""

    def enlist(self, key: Hashable, uid: str) -> bool:
        """Makes the pod part of this workload, and queues that if need be. False if we cannot take it on."""
        is_gang = key != uid
        if self._keys.get(uid) == key:
            return True
        if self.standing_by or (len(self._queued) >= MAX_WORKLOADS and not is_gang):
            return False
        self.drop_pod(uid)
        self.foreign.observe(uid, None)
        self._hear_of_changes(True)
        self._keys[uid] = key
        queued = self._queued.setdefault(key, QueuedWorkload(self.cluster.state, self.clock(), is_gang))
        queued.pods[uid] = self.observe(self.cluster.pods.items[uid]) if uid in self.cluster.unbound else ObservedPod()
        return True

    @contextmanager
    def changing(self, key: Hashable) -> Iterator[QueuedWorkload]:
        queued = self._queued[key]
        try:
            yield queued
        finally:
            self.store(key)

    def store(self, key: Hashable) -> None:
        """Derives everything from a workload that has changed. For a gang that is quick unless its plan has."""
        if not (queued := self._queued.get(key)):
            return
        needs = None if queued.is_gang else tuple(pod.needs for pod in queued.pods.values())
        phase, plans, needed = self._stored.get(key, (None, [], None))
        self._stored[key] = queued.phase, queued.plans, needs
        if plans != queued.plans or phase is not queued.phase:
            self._hold(key, queued)
        if phase is not queued.phase or needs != needed:
            self.regroup(key)
        if phase and phase is not queued.phase:
            log.debug("phase changed", workload=str(key), phase=type(queued.phase).__name__)
            self.phase_left(key, phase)
            if queued.is_gang:  # Its next turn finds the writes that are due.
                self.timers.add(key)
        now = self.clock()
        has_writes = not queued.is_gang and writes.due(queued)
        self.timers.set_timer(key, max(now, queued.paused_until) if has_writes else queued.due_at(now))
        while queued.reports:
            self.reported(key, queued.reports.pop(0))

    def regroup(self, key: Hashable) -> None:
        """One whose own refusals or held nodes set it apart is in a group of its own."""
        queued = self._queued[key]
        searches = isinstance(queued.phase, Unschedulable | HoldingNodes | AwaitingVictims)
        if not (searches and isinstance(workload := self.workload(key), Workload)):
            self.groups.discard(key)
            return
        signature = SchedulingSignature.of(workload, evicts=not queued.has_room_coming)
        if key in self.refusals or isinstance(queued.phase, HoldingNodes):
            signature = signature._replace(parts=(key, id(queued.phase)))
        self.groups.put(self._place(key), signature)

    def drop_pod(self, uid: str) -> None:
        """The pod waits no more, or not as part of the same workload. A workload ends with its last pod."""
        if (key := self._keys.pop(uid, None)) is None:
            return
        queued, pod = self._queued[key], self.cluster.pods.items.get(uid)
        if pod and pod.node:
            queued.bound(uid, pod.node, self.clock())
        if (record := queued.pods.pop(uid).record) and pod and pod.node:
            self.leftovers[uid] = record
        self.store(key)
        if not queued.pods:
            del self._queued[key], self._stored[key]
            self.groups.discard(key)
            self.timers.discard(key)
            self.holds.replace(key, ())
            self.phase_left(key, queued.phase)
            self._hear_of_changes(bool(self._queued))
        if uid in self.leftovers:
            self.timers.add(uid)

    def stand_by(self) -> None:
        """Forgets every workload, and takes on none while `standing_by`. They are the leader's."""
        self.standing_by = True
        self.foreign.clear()
        self.replacements.clear()
        for uid in list(self._keys):
            self.refusals.forget(uid)
            self.drop_pod(uid)
        self.leftovers.clear()
        self._hear_of_changes(False)

    def observe(self, pod: Pod) -> ObservedPod:
        if not (status := pod.pending):
            return ObservedPod(pod.version)
        claims = list(map(self.cluster.claims.items.get, pod.claim_keys()))
        needs = (pod.constraints, pod.resources, pod.claims, status.gates, *(c and (c.uid, c.results) for c in claims))
        reserved = any(consumer.uid == pod.uid for claim in claims if claim for consumer in claim.consumers)
        return ObservedPod(pod.version, status.nominated, status.plan, status.failure, needs, reserved)

    # The controller's queue.

    async def wait(self) -> None:
        """Until a timer is up or a node has changed."""
        await self.timers.wait()

    def take(self) -> Iterator[Due]:
        """Plans are judged first, so that no search counts on a hold that is out of date. Then come the searches.

        Both go by priority and age. Which searches come later depends on the ones before.
        """
        self.round_begun()
        due = self.timers.take()
        for key in due:
            self.timer_fired(key)
        nodes, namespaces = frozenset(self.cluster.dirty_nodes.take()), self.cluster.dirty_namespaces.take()
        for owner in {owner for node in nodes for owner in self.holds.owners_on(node) if owner in self._queued}:
            self._queued[owner].unreviewed = union(self._queued[owner].unreviewed, nodes)
            due.add(owner)
        places = sorted(map(self._place, due.intersection(self._queued)))
        yield from (Due(place.key, False) for place in places if (q := self._queued.get(place.key)) and q.wants_review)

        def changed(namespace: str) -> Nodes:
            return None if EVERY_NAMESPACE in namespaces or namespace in namespaces else nodes

        yield from map(Due, self.groups.round(places, changed))
        yield from map(Due, due.intersection(self.leftovers))

    def add_after(self, due: Due, seconds: float) -> None:
        self.timers.add_after(due.key, seconds)

    def _place(self, key: Hashable) -> Place:
        """A gang that is partly bound goes before everything else."""
        queued = self._queued[key]
        if not (pods := list(filter(None, map(self.cluster.pods.items.get, queued.pods)))):
            return Place(0, "", str(key), key)
        gang = self.cluster.gangs.of(pods[0])
        is_begun = queued.is_gang and gang and any(member.node for member in gang.members)
        priority = 2**31 if is_begun and queued.plan else min([priority_of(pod, gang) for pod in pods])
        return Place(-priority, min([pod.created for pod in pods]), str(key), key)

    def _hold(self, key: Hashable, queued: QueuedWorkload) -> None:
        placements = [(plan, placement) for plan in queued.plans[::-1] for placement in plan.placements]
        pods = [placement.pod_info.pod for _, placement in placements]
        gang = self.cluster.gangs.of(pods[0]) if pods else None
        priority = min([priority_of(pod, gang) for pod in pods], default=0)
        holds = [
            Hold(
                _held(p.pod_info),
                priority,
                p.awaited,
                p.victims,
                plan.whole_nodes,
                queued.is_gang or bool(plan.victims),
            )
            for plan, p in placements
            if p.uid in queued.pods
        ]
        self.holds.replace(key, holds, [uid for plan in queued.plans for uid in plan.victims])

    def _room_changed(self, pod_info: PodInfo) -> None:
        self.cluster.dirty_nodes.add(pod_info.node)
        if self.cluster.quotas.limit(namespace := pod_info.pod.namespace):
            self.cluster.dirty_namespaces.add(namespace)

    def _hear_of_changes(self, wanted: bool) -> None:
        """On a busy cluster nodes change all the time, which matters only while a workload waits."""
        self.cluster.dirty_nodes.paused = self.cluster.dirty_namespaces.paused = not wanted


def _held(pod_info: PodInfo) -> PodInfo:
    return replace(pod_info, state="held")
