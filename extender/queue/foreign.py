"""Room that is held for pods outside our queue: other schedulers' nominations, and moved pods' replacements."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from extender.cache.work_queue import WorkQueue
from extender.pacing import STEP_SECONDS
from extender.queue.evaluators import ClaimMissing, Evaluators
from policy.devices.pools import OutOfTime
from policy.model.pods import Pod
from policy.planning import review
from policy.planning.plan import Placement, Plan
from policy.planning.workload import Member
from policy.state.holds import Hold, Holds

LAPSE_SECONDS = 60
"""A hold of either kind lasts only this long once its room is free, as the pod that it waits for may never come."""
_POLL_SECONDS = 5
_REPRICE_SECONDS = 0.05


@dataclass(slots=True)
class _Lapsing:
    """A hold, and when it ends."""

    node: str
    lapses_at: float


class ForeignNominations:
    """Holds room for the pods that another scheduler has nominated. We never write to such a pod.

    Besides the names that we are given for our own scheduler, we learn them from the pods that it asks about.
    """

    def __init__(self, evaluators: Evaluators, holds: Holds, timers: WorkQueue[Hashable]) -> None:
        """Call `update` with each key that comes out of `timers`."""
        self._evaluators, self._cluster, self._holds, self._timers = evaluators, evaluators.cluster, holds, timers
        self.own_schedulers: set[str] = set()
        self._by_pod: dict[Hashable, _Lapsing] = {}
        self._cluster.pods.changed.add(self._pod_changed)

    def is_own(self, pod: Pod) -> bool:
        return pod.attributes.scheduler in self.own_schedulers

    def note_own(self, pod: Pod) -> None:
        """A verb has been called for this pod. If its scheduler is new to us, every waiting pod is looked at again."""
        if not self.is_own(pod):
            self.own_schedulers.add(pod.attributes.scheduler)
            for uid in list(self._cluster.unbound):
                self._cluster.pending_changed(uid, self._cluster.pods.items[uid])

    def observe(self, uid: Hashable, pod: Pod | None) -> None:
        """None stands for a pod that waits no more."""
        node = pod.pending.nominated if pod and pod.pending and not self.is_own(pod) else ""
        known = self._by_pod.pop(uid, None)
        if node:
            same = known if known and known.node == node else None
            self._by_pod[uid] = same or _Lapsing(node, self._evaluators.clock() + LAPSE_SECONDS)
            self.update(uid)
        elif known:
            self._holds.replace(uid, ())

    def clear(self) -> None:
        for uid in list(self._by_pod):
            self.observe(uid, None)

    def update(self, uid: Hashable) -> None:
        """A nomination that is found to have lapsed stays so."""
        if not (nomination := self._by_pod.get(uid)):
            return
        node_info, now = self._cluster.ledger.node_infos.get(nomination.node), self._evaluators.clock()
        clearing = node_info and any(pod_info.pod.terminating for pod_info in node_info.pods.values())
        if now >= nomination.lapses_at and not clearing:
            nomination.lapses_at = -math.inf
        pod = self._cluster.pods.items.get(str(uid)) if node_info and nomination.lapses_at > -math.inf else None
        hold = pod and self._price(pod, nomination.node)
        self._holds.replace(uid, [hold] if hold else [])
        due = now + _REPRICE_SECONDS if hold and hold.whole_node else nomination.lapses_at
        self._timers.set_timer(uid, due if due > now else math.inf)

    def _price(self, pod: Pod, node: str) -> Hold:
        """Until there has been time to work out what the pod takes, the whole node is held."""
        claims, priority = [], pod.attributes.priority
        with suppress(ClaimMissing):
            claims = self._evaluators.claims_of(pod)
        with suppress(OutOfTime):
            planner = self._evaluators.planner(self._evaluators.deadline(STEP_SECONDS))
            placement = review.price(planner, Member(pod, claims), node)
            return Hold(replace(placement.pod_info, state="held"), priority, placement.awaited)
        return Hold(Placement.of_whole_node(pod, node).pod_info, priority, whole_node=True)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        """A terminating pod that ends starts the time afresh, for the nominations that have not lapsed."""
        if self._by_pod and old and old.terminating and not old.finished and (not new or new.finished):
            for uid, nomination in self._by_pod.items():
                if nomination.node == old.node and nomination.lapses_at > -math.inf:
                    nomination.lapses_at = self._evaluators.clock() + LAPSE_SECONDS
                    self.update(uid)


class Replacements:
    """Holds room for the pod that a controller will make in place of each one that consolidation moves."""

    def __init__(self, evaluators: Evaluators, holds: Holds, timers: WorkQueue[Hashable]) -> None:
        """Call `update` with each key that comes out of `timers`."""
        self._state, self._holds, self._timers = evaluators.cluster.state, holds, timers
        self._clock: Callable[[], float] = evaluators.clock
        self._moves: dict[Hashable, tuple[Placement, _Lapsing]] = {}
        evaluators.cluster.pod_bound.add(self._pod_bound)

    def hold(self, plan: Plan, priority: int) -> None:
        for placement in plan.replacements:
            pod_info = replace(placement.pod_info, state="held")
            self._moves[placement.uid] = placement, _Lapsing(placement.node, math.inf)
            hold = Hold(pod_info, priority, last_choice=True, controller=pod_info.pod.attributes.controller)
            self._holds.replace(placement.uid, [hold])
            self._timers.add_after(placement.uid, _POLL_SECONDS)

    def update(self, key: Hashable) -> None:
        if key not in self._moves:
            return
        placement, lapsing = self._moves[key]
        (moved,), now = placement.victims, self._clock()
        if moved not in self._state.pod_infos:
            lapsing.lapses_at = min(lapsing.lapses_at, now + LAPSE_SECONDS)
        is_spared = not (self._state.has_left(moved) or self._holds.is_leaving(moved))
        if is_spared or now >= lapsing.lapses_at:
            self._release(key)
        else:
            self._timers.add_after(key, _POLL_SECONDS)

    def clear(self) -> None:
        for key in list(self._moves):
            self._release(key)

    def _pod_bound(self, pod: Pod, by_us: bool) -> None:
        own = [(p.node != pod.node, p.uid) for p, _ in self._moves.values() if _is_for(p, pod)] if self._moves else ()
        if own:
            self._release(min(own)[1])

    def _release(self, key: Hashable) -> None:
        del self._moves[key]
        self._holds.replace(key, ())


def _is_for(placement: Placement, pod: Pod) -> bool:
    return placement.pod_info.pod.attributes.controller == pod.attributes.controller
