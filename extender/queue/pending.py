"""The owner of every waiting pod's state."""

import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import structlog

from extender import faults
from extender.cache.cluster import EVERY_NAMESPACE, Cluster
from extender.cache.store import Subscribers
from extender.cache.work_queue import WorkQueue
from extender.queue import shapes
from extender.queue.evaluators import ClaimMissing, Evaluators
from extender.queue.foreign import ForeignNominations
from extender.queue.nominated import NominatedPods
from extender.queue.refusals import Refusals
from extender.queue.search import NodeSearch
from extender.queue.shapes import Place, Shape, ShapeGroups
from policy.devices.pools import OutOfTime
from policy.model.claims import Claim, ClaimKey
from policy.model.pending import PlanRecord
from policy.model.pods import Pod
from policy.placement.verdict import OUR_SUMMARY
from policy.queue import actions, events
from policy.queue.events import Event
from policy.queue.state import ObservedPod, Phase, QueuedPod
from policy.queue.transitions import transition

MAX_PODS = 20_000
"""Further pods are left to the scheduler's own retries."""
_FAILED_CALL = re.compile(r'Post "[^"]*/(filter|preempt|bind)"|dra-extender (is|has) ')
_REPRICE_SECONDS = 0.05
_ENLISTING = (events.Rejected, events.Delegated, events.Vetoed, events.Resumed, events.LacksDevices)

log = structlog.get_logger()


class PendingPods:
    """The pods that we rejected. Verbs, watches and the controller all change them through `apply`.

    It derives the room that a pod holds and its timer from its new state, so neither can be left behind.
    It is also the controller's work queue, and gives out the highest priorities first.
    """

    def __init__(self, cluster: Cluster, clock: Callable[[], float] = time.monotonic) -> None:
        self.cluster, self.clock = cluster, clock
        self.nominated = NominatedPods(cluster)
        self.refusals = Refusals(cluster)
        self.evaluators = Evaluators(cluster, self.nominated, self.refusals, clock)
        self.busy: set[str] = set()
        """UIDs of pods that are being bound, or whose claims are being freed. Never both at once."""
        self.freeing: set[ClaimKey] = set()
        """Claims of PodGroups that are being freed. No member's bind may start meanwhile."""
        self.nomination_failed: Subscribers[[]] = Subscribers()
        self._queued: dict[str, QueuedPod] = {}
        self._shapes = ShapeGroups()
        self._due: WorkQueue[str] = WorkQueue(cluster.dirty_nodes.wakeup, clock)
        self.foreign = ForeignNominations(cluster, clock, self._update_foreign_hold)
        self._standing_by = False
        self._outranks_nobody = -math.inf
        """The highest priority of a pod that lacks devices, and that we left alone as no running pod has a lower."""
        cluster.pending_changed.add(self._pod_changed)
        cluster.pods.changed.add(self._look_for_new_victim)
        cluster.policy_changed.add(self._enlist_for_devices)

    @property
    def queued(self) -> Mapping[str, QueuedPod]:
        return self._queued

    def apply(self, uid: str, event: Event) -> None:
        old, now = self._queued.get(uid), self.clock()
        if not old:
            if not isinstance(event, _ENLISTING) or len(self._queued) >= MAX_PODS or self._standing_by:
                return
            self.foreign.observe(uid, None)
            self._hear_of_changes(True)
            pod = self.cluster.pods.items[uid] if uid in self.cluster.unbound else None
            old = QueuedPod(observed=self._observe(pod)) if pod else QueuedPod()
        new = transition(old, event, now)
        if (new.phase, new.node) != (old.phase, old.node):
            name = str(self.cluster.pods.items.get(uid, uid))
            log.debug("phase changed", pod=name, phase=new.phase, node=new.node, after=type(event).__name__)
        if new.failed_nominations > old.failed_nominations:
            self.nomination_failed()
        if actions.is_finished(new):
            self._remove(uid)
        elif new is not old or isinstance(event, events.Tick):
            self._queued[uid] = new
            self._due.set_timer(uid, actions.due_at(new, now))
            self._update_hold(uid, old, new)
            if (new.phase, new.observed.needs, new.for_devices) != (old.phase, old.observed.needs, old.for_devices):
                self._shapes.set(self._order(uid), self._shape(uid, new))
            newly_held = new.held_node and new.held_node not in old.held_nodes
            if newly_held and not isinstance(event, events.NodeFound):  # Its room is not free yet.
                self._share_room(uid)
            if new.victims_room and not new.held_nodes:
                self._lose_room(uid, old, new.victims_room)

    def forget(self, uid: str) -> None:
        self.refusals.forget(uid)
        self._remove(uid)

    def stand_by(self) -> None:
        """Forgets every pod, and takes on none until `resume`. They are the leader's."""
        self._standing_by = True
        self.foreign.clear()
        for uid in list(self._queued):
            self.forget(uid)
        self._hear_of_changes(False)

    def resume(self) -> None:
        """Takes over the pods that an earlier process or leader left waiting, and the room held for them."""
        self.stand_by()
        self._standing_by, self._outranks_nobody = False, -math.inf
        lowest = min(self.cluster.ledger.priorities, default=math.inf)
        for uid in sorted(self.cluster.unbound, key=self._order):
            pod = self.cluster.pods.items[uid]
            failure = (pod.pending.failure or "") if pod.pending else ""
            # A failed call costs a preemptor its nomination, and lesser pods would take its victims' room.
            interrupted = pod.attributes.priority > lowest and _FAILED_CALL.search(failure)
            with faults.logged("could not take over a waiting pod", pod=str(pod)):
                status = pod.pending
                nominated = status and status.nominated and self.foreign.is_own(pod)
                if status and (status.plan or nominated or interrupted or OUR_SUMMARY.search(failure)):
                    self._resume(pod, status.plan.victims if status.plan else ())
                else:
                    self._pod_changed(uid, pod)

    @contextmanager
    def occupied(self, uid: str) -> Iterator[None]:
        """Keeps bind from starting on the pod."""
        self.busy.add(uid)
        try:
            yield
        finally:
            self.busy.discard(uid)

    async def free(self, pod: Pod, claim: Claim, deallocate: Callable[[Pod, Claim], Awaitable[bool]]) -> bool:
        """A PodGroup's reservation does not say which members use the claim, so only we can protect them."""
        if not pod.attributes.group:
            return await deallocate(pod, claim)
        binding = self.busy.intersection(self.cluster.users.get(claim.key, ())) - {pod.uid}
        if binding or claim.key in self.freeing or self.cluster.placed_users(claim.key, pod):
            return False
        self.freeing.add(claim.key)
        try:
            return await deallocate(pod, claim)
        finally:
            self.freeing.remove(claim.key)

    async def wait(self) -> None:
        """Until a pod's timer is up, a node has changed, or a hold is to be priced again."""
        await self._due.wait(_REPRICE_SECONDS if self.nominated.unpriced() else None)

    def take(self) -> Iterator[str]:
        """The pods that need a turn, in the scheduler's order. Which come later depends on the turns before."""
        due = self._due.take()
        for uid in due.difference(self._queued):
            self._update_foreign_hold(uid)
        for hold in self.nominated.unpriced()[:1]:  # Each can take a while. Pricing puts it last in the line.
            self._hold(hold.pod.uid, list(self.nominated.of(hold.pod.uid)))
        nodes, namespaces = sorted(self.cluster.dirty_nodes.take()), self.cluster.dirty_namespaces.take()
        every = list(self.cluster.ledger.node_infos) if namespaces else []

        def changed(namespace: str) -> list[str]:
            return every if EVERY_NAMESPACE in namespaces or namespace in namespaces else nodes

        some = events.NodesChanged(frozenset(nodes))
        for uid in list(self._shapes.alone) if nodes or namespaces else ():
            pod = self.cluster.pods.items.get(uid)
            if changed(pod.namespace if pod else "") is every:
                self.apply(uid, events.NodesChanged(None))
            elif nodes:
                self.apply(uid, some)
        due = due.intersection(self._queued) | self._due.take()
        return self._shapes.round(map(self._order, due), changed)

    async def offer_changed_nodes(self, uid: str) -> None:
        """Tells the pod of those nodes changed in this round that could still serve a pod of its shape."""
        group, pod = self._shapes.of(uid), self.cluster.pods.items.get(uid)
        if not (group and pod):
            return
        queued, ahead = self._queued[uid], self._queued.get(group.before(self._order(uid)))
        if queued.for_devices and queued.changed is None and ahead and ahead.has_searched_in_vain:
            self.apply(uid, events.LikeAnother())
        if not group.nodes or queued.ignores(group.nodes):
            return
        # A node that has changed again comes back in the next round, where the first member gets it first.
        nodes = [node for node in group.nodes if not (group.woken and node in self.cluster.dirty_nodes)]
        useful = await NodeSearch(self.evaluators, pod, QueuedPod(for_devices=queued.for_devices)).from_first_useful(
            nodes
        )
        if self._shapes.of(uid) is group:  # Otherwise it has changed meanwhile, and no longer speaks for the others.
            group.nodes, group.woken = useful, True
            self.apply(uid, events.NodesChanged(frozenset(useful)))

    def add_after(self, uid: str, seconds: float) -> None:
        if uid in self._queued:
            self._due.add_after(uid, seconds)

    def due_at(self, uid: str) -> float:
        return self._due.due_at(uid)

    def _order(self, uid: str) -> Place:
        pod = self.cluster.pods.items.get(uid)
        return Place(-pod.attributes.priority, pod.created, uid) if pod else Place(0, "", uid)

    def _shape(self, uid: str, queued: QueuedPod) -> Shape | None:
        pod = self.cluster.pods.items.get(uid)
        with suppress(ClaimMissing):
            if pod and queued.phase is Phase.UNSCHEDULABLE and uid not in self.refusals:
                shape = shapes.shape_of(pod, self.evaluators.claims_of(pod))
                return shape and shape._replace(parts=(shape.parts, queued.for_devices))
        return None

    def _pod_changed(self, uid: str, pod: Pod | None) -> None:
        if not pod:
            self.refusals.forget(uid)
        if uid not in self._queued:
            self.foreign.observe(uid, None if self._standing_by else pod)
        elif pod:
            self.apply(uid, events.Observed(self._observe(pod)))
        elif uid in self.cluster.pods.items:
            self.apply(uid, events.Bound())
        else:
            self._remove(uid)
        if pod and pod.pending and pod.pending.lacks_devices:
            self._consider_devices(pod)

    def _consider_devices(self, pod: Pod) -> None:
        """The scheduler never calls us about a pod for which it finds no free devices, so the watch has to do."""
        queued, priority = self._queued.get(pod.uid), pod.attributes.priority
        if (queued and queued.for_devices) or not (queued or self.foreign.is_own(pod)):
            return
        if pod.attributes.preempts and self.evaluators.may_preempt_for_devices(pod):
            if priority > min(self.cluster.ledger.priorities, default=priority):
                self.apply(pod.uid, events.LacksDevices())
            else:
                self._outranks_nobody = max(self._outranks_nobody, priority)

    def _look_for_new_victim(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.attributes.priority < self._outranks_nobody and new.uid in self.cluster.ledger.pod_infos:
            self._enlist_for_devices()

    def _enlist_for_devices(self) -> None:
        self._outranks_nobody = -math.inf
        for pod in map(self.cluster.pods.items.__getitem__, list(self.cluster.unbound)):
            if pod.pending and pod.pending.lacks_devices:
                self._consider_devices(pod)

    def _observe(self, pod: Pod) -> ObservedPod:
        if not (status := pod.pending):
            return ObservedPod(pod.version)
        claims = list(map(self.cluster.claims.items.get, pod.claim_keys()))
        needs = (pod.constraints, pod.resources, pod.claims, *(claim and claim.version for claim in claims))
        reserved = any(consumer.uid == pod.uid for claim in claims if claim for consumer in claim.consumers)
        failed = status.failure is not None
        return ObservedPod(pod.version, status.nominated, failed, status.plan, needs, status.failure or "", reserved)

    def _resume(self, pod: Pod, victims: tuple[str, ...]) -> None:
        """A plan or nomination is checked at once, so that no verdict counts a hold that the plan no longer merits."""
        present = self.cluster.ledger.pod_infos
        terminating = tuple(uid for uid in victims if uid in present and present[uid].pod.terminating)
        gone = tuple(uid for uid in victims if uid not in present)
        self.apply(pod.uid, events.Resumed(self._observe(pod), terminating, gone))
        if pod.pending and (pod.pending.lacks_devices or victims) and self.evaluators.may_preempt_for_devices(pod):
            self.apply(pod.uid, events.LacksDevices())
        if (queued := self._queued.get(pod.uid)) and queued.holds_room:
            with suppress(OutOfTime):  # The room stays held until the pod's first search.
                plan = NodeSearch(self.evaluators, pod, queued).plan(queued.node, self.evaluators.deadline())
                if not plan or not {victim.uid for victim in plan.victims} <= set(queued.preemption.victims):
                    self.apply(pod.uid, events.PlanInvalid())

    def _lose_room(self, uid: str, old: QueuedPod, room: PlanRecord) -> None:
        placed, pod, refused = self.cluster.ledger.pod_infos, self.cluster.pods.items.get(uid), False
        if pod and old.for_devices and old.nomination and self.clock() < old.deadline:
            with suppress(OutOfTime):
                refused = NodeSearch(self.evaluators, pod, old).fits(room.node, self.evaluators.deadline())
        evicted = any(victim not in placed or placed[victim].pod.terminating for victim in room.victims)
        self.apply(uid, events.RoomLost(evicted, refused))

    def _hear_of_changes(self, wanted: bool) -> None:
        """On a busy cluster nodes change all the time, which matters only while a pod waits."""
        self.cluster.dirty_nodes.paused = self.cluster.dirty_namespaces.paused = not wanted

    def _remove(self, uid: str) -> None:
        if self._queued.pop(uid, None):
            self._due.discard(uid)
            self._shapes.discard(uid)
            self.nominated.leaving.set(uid, ())
            self.nominated.set(uid, ())
            self._hear_of_changes(bool(self._queued))

    def _update_hold(self, uid: str, old: QueuedPod, new: QueuedPod) -> None:
        if new.evicting != old.evicting:
            self.nominated.leaving.set(uid, new.evicting)
        # Once its victims have gone, the pod may get other devices than we foresaw.
        nominated = new.phase is Phase.NOMINATED and old.phase is not Phase.NOMINATED
        changed = new.observed.needs != old.observed.needs or (new.search and not old.search)
        if new.held_nodes != old.held_nodes or nominated or changed:
            self._hold(uid, new.held_nodes)

    def _update_foreign_hold(self, uid: str) -> None:
        node, before = self.foreign.held_node(uid), self.nominated.of(uid)
        self._hold(uid, [node])
        self._due.set_timer(uid, self.foreign.due_at(uid))
        if node and node not in before:
            self._share_room(uid)

    def _hold(self, uid: str, nodes: Iterable[str]) -> None:
        pod = self.cluster.pods.items.get(uid)
        node_infos = filter(None, map(self.cluster.ledger.node_infos.get, nodes))
        keeps_devices = uid in self._queued and self.cluster.policy.preempts_for_devices
        self.nominated.set(uid, [self.evaluators.price_hold(pod, n, keeps_devices) for n in node_infos] if pod else [])
        if not all(hold.priced for hold in self.nominated.of(uid).values()):
            self._due.wakeup.set()

    def _share_room(self, uid: str) -> None:
        for other in self.nominated.equals_on_node(uid):
            self.apply(other, events.RoomShared())
