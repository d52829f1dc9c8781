"""One waiting workload, and how each thing that can happen to it changes its phase.

Two rules keep it from getting stuck. While it holds room, it has a timer or the executor has its plan. And no timer is
restarted by a rejection in filter, because a scheduler may retry a pod without pause.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from policy.planning.plan import Placement, Plan, Shortfall
from policy.queue import backoff, phases, reports
from policy.queue.observed import FeasibleNodes, ObservedPod
from policy.queue.phases import (
    AwaitingVictims,
    Delegated,
    Evicting,
    HoldingNodes,
    Nominated,
    Phase,
    Scheduling,
    Unschedulable,
)
from policy.queue.reports import Report, WaitCause
from policy.queue.setbacks import MAX_STRIKES, Setbacks
from policy.state.cluster_state import ClusterState

Nodes = frozenset[str] | None
"""Node names. None stands for every node."""
NO_NODES: Nodes = frozenset()

SCHEDULER_FIRST_SECONDS = 0.3
"""After a rejection the scheduler runs its own preemption, which may find cheaper victims than we can see."""
DELEGATED_SECONDS = 3
"""How long the scheduler has to evict the victims that our preempt verb agreed to."""
NOMINATED_SECONDS = 20
"""Well over the scheduler's longest backoff, which is 10 s by default."""
RECHECK_SECONDS = 30
"""How long we count on an eviction that the watch has not shown, or on a pod that has passed filter being bound."""
PREBIND_SECONDS = 600
"""So much longer, if the scheduler may be waiting for a device to attach or a volume to be made."""
_RETRIES = 3
"""Of a nomination that victims or a gang depend on. The scheduler's cache can be seconds behind ours."""
_MAX_ERRORS = 6


@dataclass(slots=True)
class QueuedWorkload:
    """A workload that we rejected, that lacks devices, or that is a gang. Times are readings of the queue's clock."""

    state: ClusterState
    since: float
    is_gang: bool = False
    phase: Phase = field(default_factory=Unschedulable)
    pods: dict[str, ObservedPod] = field(default_factory=dict)
    """By UID, its unbound pods, and bound ones that still have our condition."""
    feasible: FeasibleNodes = field(default=FeasibleNodes())
    looks_everywhere: bool = False
    """True if evictions could make a node feasible, so that nodes which the scheduler has not offered matter too."""
    changed: Nodes = None
    """The nodes that the next search has to look at."""
    unreviewed: Nodes = NO_NODES
    """The nodes that have changed since its plan was last judged."""
    search_at: float = math.inf
    """When to look at every node, even if none has changed."""
    search_after: float = -math.inf
    evict_after: float = -math.inf
    paused_until: float = -math.inf
    """Until then it gets no turn at all, after a call that failed."""
    is_postponed: bool = False
    """True if its last search left a node that had just changed to the workloads ahead of it. The next will not."""
    declared: Hashable = None
    """Changes when a gang's size, topology or number of members does."""
    proposed: Mapping[str, Plan] = field(default_factory=dict)
    """By node, the plans among which the scheduler may still choose. An outage can delay its nomination for long."""
    shortfall: Shortfall | None = None
    """The result of a gang's last search."""
    cause: WaitCause = field(default_factory=WaitCause)
    setbacks: Setbacks = field(default_factory=Setbacks)
    reports: list[Report] = field(default_factory=list)
    """Whoever stores the workload passes these on, and empties the list."""

    @property
    def plans(self) -> list[Plan]:
        return phases.plans_of(self.phase)

    @property
    def plan(self) -> Plan | None:
        return next(iter(self.plans), None)

    @property
    def has_room_coming(self) -> bool:
        """True if it holds room that we have not yet found lost, so that further victims would go in vain."""
        return bool(self.plans) and not isinstance(self.phase, HoldingNodes)

    @property
    def is_blocked(self) -> bool:
        """True if the scheduler would have placed it, but for us."""
        return bool(self.feasible.nodes) and not isinstance(self.phase, Scheduling)

    @property
    def trusted(self) -> frozenset[str]:
        """The nodes where we take the scheduler's word for what we cannot check. For a gang it is about one member."""
        return frozenset() if self.is_gang else self.feasible.nodes

    @property
    def wants_search(self) -> bool:
        tried = self.is_gang or any(pod.failure is not None for pod in self.pods.values())
        waits = isinstance(self.phase, AwaitingVictims) or (
            isinstance(self.phase, Unschedulable | HoldingNodes) and tried
        )
        return waits and self.changed != NO_NODES

    @property
    def wants_review(self) -> bool:
        return isinstance(self.phase, AwaitingVictims | Nominated | HoldingNodes) and self.unreviewed != NO_NODES

    def due_at(self, now: float) -> float:
        """When it next needs a turn, writes apart, if nothing happens. Infinite for a workload at rest."""
        work = now if self.wants_review else max(now, self.search_after) if self.wants_search else math.inf
        if isinstance(self.phase, Evicting):
            return max(now, self.paused_until) if not self.phase.is_under_way else math.inf
        return max(
            min(work, getattr(self.phase, "until", math.inf), self.search_at, self.cause.tell_at), self.paused_until
        )

    # What the verbs tell us.

    def passed(self, uid: str, may_wait: bool, now: float) -> None:
        """`may_wait` is true if the scheduler may wait for minutes before it calls bind."""
        phase, self.setbacks.delegations, self.proposed = self.phase, 0, {}
        if not self.is_gang:
            held = iter(self.plans if self.has_room_coming else ())
            self.phase = Scheduling(
                next(held, None), now, now + RECHECK_SECONDS + PREBIND_SECONDS * may_wait, next(held, None)
            )
        elif isinstance(phase, Nominated) and uid not in phase.passed:
            phase.passed.add(uid)
            is_last = len(phase.passed) == len(phase.plan.placements)
            phase.until = now + (RECHECK_SECONDS + PREBIND_SECONDS * may_wait if is_last else NOMINATED_SECONDS)

    def rejected(self, uid: str, nodes: Sequence[str], nominated: str, now: float) -> None:
        """Filter has rejected all these nodes. `nominated` is from the pod as the scheduler sent it."""
        phase, before = self.phase, self.feasible
        self.feasible = before.after(nodes, nominated)
        if self.plan and (own := self.plan.nodes.intersection(nodes)):
            self.unreviewed = union(self.unreviewed, frozenset(own))
        if self.is_gang:  # A PodGroup's members are also offered nodes in trials that mean nothing.
            if isinstance(phase, Nominated) and nominated:
                phase.tried.add(uid)
            elif self.setbacks.was_ignored:  # The scheduler is back.
                self.setbacks.was_ignored, self.search_after = False, now
            return
        if isinstance(phase, Scheduling):
            self._attempt_failed(now)
        elif isinstance(phase, Nominated) and uid in phase.requeued and nominated in phase.plan.nodes:
            if self.feasible.alone or before.alone != nominated:
                self._nomination_failed(phase, uid, 1 if self.feasible.alone else MAX_STRIKES, now)
        else:
            widened = before.complete and not self.feasible.complete
            self.changed = union(self.changed, None if widened else self.feasible.nodes - before.nodes)

    def delegated(self, plans: Mapping[str, Plan], now: float) -> None:
        """The preempt verb has agreed to these plans, by node. The scheduler will choose one, and nominate it."""
        self.setbacks.delegations += 1
        self._enter(Delegated(now + DELEGATED_SECONDS), now)
        self.proposed = plans
        for uid, pod in self.pods.items():
            if pod.nominated in plans:
                self._follow_scheduler(uid, pod.nominated, now)

    def vetoed(self, uid: str, nominated: str, now: float) -> None:
        """The preempt verb has turned the scheduler's victims down, so finding some is up to us."""
        phase = self.phase
        if (
            isinstance(phase, Nominated)
            and uid in phase.requeued
            and nominated in phase.plan.nodes
            and not self.is_gang
        ):
            self._nomination_failed(phase, uid, 1, now)
        elif isinstance(phase, Scheduling):
            self._attempt_failed(now)
        elif isinstance(phase, Delegated):
            self.give_up(now)
        if not (self.has_room_coming or self.is_gang):
            self.looks_everywhere, self.changed, self.evict_after = True, None, now

    # What the watches and the clock tell us.

    def observe(self, uid: str, pod: ObservedPod, now: float) -> None:
        before, phase = self.pods.get(uid, pod), self.phase
        if pod.version < before.version:  # The watch has yet to show our own last write.
            pod = before._replace(needs=pod.needs, reserved=pod.reserved)
        self.pods[uid] = pod
        if pod.needs != before.needs and not (self.is_gang and self.plans):
            self.changed = self.unreviewed = None
        if isinstance(phase, Scheduling) and pod.shows_failure_since(before):
            self._attempt_failed(now)
        elif isinstance(phase, Nominated) and uid not in self.state.pod_infos:
            is_cleared = uid in phase.requeued and uid not in phase.passed and pod.nominated != before.nominated
            if is_cleared and not self.is_gang:  # No call came, so no node passes the scheduler's filters.
                self.feasible = FeasibleNodes(complete=True)
            if is_cleared or (uid in phase.passed and pod.shows_failure_since(before)):
                self._nomination_failed(phase, uid, 1, now)
        elif pod.nominated not in ("", before.nominated) and not self.is_gang:
            self._follow_scheduler(uid, pod.nominated, now)

    def nodes_changed(self, nodes: Nodes) -> None:
        if isinstance(self.phase, Unschedulable | HoldingNodes | AwaitingVictims):  # Entering these looks at all nodes.
            self.changed = union(self.changed, nodes)

    def tick(self, now: float) -> None:
        """Fires the timers that are due."""
        phase = self.phase
        if now >= self.search_at:
            self.changed, self.search_at = None, self.setbacks.next_end(now)
        if now >= self.cause.tell_at:
            self.cause.tell_at, self.cause.told = math.inf, self.cause.told + 1
            self.reports.append(reports.Waits(self.cause.text))
        if now < getattr(phase, "until", math.inf):
            return
        if isinstance(phase, AwaitingVictims | HoldingNodes):
            self.unreviewed = None
        elif isinstance(phase, Nominated):
            self._nomination_timed_out(phase, now)
        elif isinstance(phase, Scheduling) and self._is_in_prebind() and now < phase.since + PREBIND_SECONDS:
            phase.until = now + RECHECK_SECONDS
        else:
            self.setbacks.failed_nominations += isinstance(phase, Scheduling)
            self.give_up(now)

    # What planning and the executor tell us.

    def adopt(self, plan: Plan, now: float) -> None:
        """A search has found this plan. A preemptor that tries a free node keeps its victims' room meanwhile."""
        self.cause.set("", now)
        old = self.plan if self.has_room_coming and not self.is_gang else None
        if plan.whole_nodes:
            self._enter(HoldingNodes(plan), now)
            self.unreviewed = None
            self.reports.append(reports.NodesHeld(plan.nodes))
        elif plan.is_ready:
            self._enter(Nominated(plan, now + NOMINATED_SECONDS, old if old and old.victims else None), now, lost=False)
        elif plan.victims:
            self._enter(Evicting(plan), now)
        else:  # Others see the hold by its nomination. It is written once, as the scheduler will clear it.
            self.await_victims(plan, now, now, nominations=1)

    def replace_plan(self, old: Plan, new: Plan, now: float) -> None:
        """A gang has lost some of its room. It goes straight to a new plan, so that the rest is held throughout."""
        lost = [placement for placement in old.placements if placement.node not in new.nodes]
        self._count_waste(lost, True)
        self._count_loss((lost or old.placements)[0].node, now)
        self.phase = Unschedulable()
        self.adopt(new, now)

    def await_victims(self, plan: Plan, evict_at: float, now: float, nominations: int = 0) -> AwaitingVictims:
        self._enter(phase := AwaitingVictims(plan, evict_at, now + RECHECK_SECONDS, nominations), now, lost=False)
        self.unreviewed = None
        return phase

    def evicted(self, plan: Plan, now: float) -> None:
        self.setbacks.errors = 0
        self.await_victims(plan, now + RECHECK_SECONDS, now, nominations=_RETRIES)

    def eviction_failed(self, plan: Plan, status: int, may_have_begun: bool, now: float) -> None:
        """A plan that has cost somebody their place keeps its room, and is tried again. Any other is made anew."""
        self.failed(status, now)
        is_hopeless = status in (400, 403, 422) or (self.setbacks.errors >= _MAX_ERRORS and status != 0)
        if not is_hopeless and (may_have_begun or any(map(self.state.has_left, plan.victims))):
            self.await_victims(plan, now, now, nominations=_RETRIES)
            return
        if is_hopeless or status == 429:
            until = now + (
                RECHECK_SECONDS if is_hopeless else backoff.seconds(self.setbacks.errors, 1, RECHECK_SECONDS)
            )
            self.setbacks.unevictable |= dict.fromkeys([p.node for p in plan.placements if p.victims], until)
        self.give_up(now)

    def failed(self, status: int, now: float) -> None:
        """A call has failed. A 404 or a 409 says only that our cache is behind."""
        self.setbacks.errors += 1
        self.paused_until = now + backoff.seconds(self.setbacks.errors, 0.05 if status in (404, 409) else 0.5, 5)

    def overran(self, now: float) -> None:
        """Planning has run out of time, as it does for selectors that are very slow. It decides nothing."""
        self.setbacks.errors += 1
        self.paused_until = now + backoff.seconds(self.setbacks.errors, 1, 300)
        self.unreviewed = None
        if self.is_gang and not self.plans:
            self.cause.set("planning takes too long, as for slow selectors or hundreds of unlike members", now)

    def barrier_failed(self, now: float) -> None:
        """Members that were left over by a failed Binding keep their room, as the others are already running."""
        if not self._is_partly_bound():
            self.gang_failed(now)

    def gang_failed(self, now: float) -> None:
        """Its members did not all reach bind. It holds nothing, and is planned again after a pause."""
        self.setbacks.failed_starts += 1
        self.setbacks.was_ignored = isinstance(phase := self.phase, Nominated) and not (phase.tried or phase.passed)
        self.give_up(now)
        self.search_after = now + backoff.seconds(self.setbacks.failed_starts, 2, 300)

    def give_up(self, now: float) -> None:
        """Lets the plan's room go, and returns to the fallback if there is one."""
        if fallback := getattr(self.phase, "fallback", None):
            self.await_victims(fallback, now, now, nominations=_RETRIES)
        else:
            self._enter(Unschedulable(), now)

    def bound(self, uid: str, node: str, now: float) -> None:
        self._count_waste([p for plan in self.plans if (p := plan.by_uid.get(uid)) and p.node != node], False)
        planned = self.plan.by_uid if self.plan and self.is_gang else {}
        if uid in planned and not any(other != uid and other in planned for other in self.pods):
            self.reports.append(reports.GangStarted(now - self.since))

    def _enter(self, phase: Phase, now: float, lost: bool = True) -> None:
        """`lost` is false if the workload leaves its victims' room of its own accord."""
        kept = {node for plan in phases.plans_of(phase) for node in plan.nodes}
        left = [p for plan in self.plans for p in plan.placements if p.node not in kept]
        # Once the scheduler has nominated a node it evicts there, whether or not the watch shows that yet.
        all_go = isinstance(phase, Unschedulable) and isinstance(self.phase, AwaitingVictims) and bool(self.proposed)
        if isinstance(self.phase, AwaitingVictims) or isinstance(phase, AwaitingVictims | Nominated):
            self.proposed = {}
        self.phase, self.changed, self.unreviewed = phase, None, NO_NODES
        if (wasted := self._count_waste(left, lost, all_go)) and lost:
            self._count_loss(wasted[0].node, now)
        self.search_at = min(self.search_at, self.setbacks.next_end(now))

    def _count_loss(self, node: str, now: float) -> None:
        if self.setbacks.lose_room(now):
            self.reports.append(reports.Paused(node, self.setbacks.losses, self.setbacks.no_victims_until - now))

    def _count_waste(self, placements: list[Placement], lost: bool, all_go: bool = False) -> list[Placement]:
        """Returns those of the placements for which somebody has been evicted."""
        counts = [(p, sum(all_go or self.state.has_left(uid) for uid in p.victims)) for p in placements]
        if total := sum(count for _, count in counts):
            self.reports.append(reports.Wasted(total, lost))
        return [placement for placement, count in counts if count]

    def _follow_scheduler(self, uid: str, node: str, now: float) -> None:
        """The scheduler has nominated the pod, as it does just before it evicts."""
        phase = self.phase
        has_begun = isinstance(phase, Evicting) and any(map(self.state.has_left, phase.plan.victims))
        if node in (proposed := self.proposed) and not has_begun:
            self.await_victims(proposed[node], now + DELEGATED_SECONDS, now)
            self.proposed = proposed
        elif isinstance(phase, Unschedulable | Delegated) and (pod := self.state.pods.get(uid)):
            self.await_victims(Plan([Placement.of_whole_node(pod, node)], whole_nodes=True), now, now)

    def _attempt_failed(self, now: float) -> None:
        """The pod passed filter and was not bound. It keeps its room until its plan has been judged afresh."""
        if isinstance(phase := self.phase, Scheduling) and phase.plan and not phase.fallback:
            self.await_victims(phase.plan, now, now)
        else:
            self.give_up(now)
            self.evict_after = now + SCHEDULER_FIRST_SECONDS

    def _nomination_failed(self, phase: Nominated, uid: str, strikes: int, now: float) -> None:
        phase.requeued.discard(uid)
        phase.passed.discard(uid)
        phase.failures[uid] += 1
        phase.tried.add(uid)
        is_partly_bound = self._is_partly_bound()
        if is_partly_bound or ((self.is_gang or phase.plan.victims) and phase.failures[uid] <= _RETRIES):
            phase.until = now + NOMINATED_SECONDS
            self.paused_until = now + backoff.seconds(phase.failures[uid], 0.1, 10) if is_partly_bound else -math.inf
        else:
            self._refused(phase, [p for p in phase.plan.placements if p.uid == uid], strikes, now)

    def _nomination_timed_out(self, phase: Nominated, now: float) -> None:
        if self._is_in_prebind() and not (self.is_gang or self.setbacks.failed_nominations):  # We have taken it over.
            self.phase = Scheduling(phase.plan, now, now + RECHECK_SECONDS, phase.fallback)
            return
        if phase.requeued and not self.is_gang:
            self.feasible = FeasibleNodes(complete=True)
        late = [p for p in phase.plan.placements if p.uid in phase.requeued and p.uid not in phase.passed]
        late = [placement for placement in late if placement.uid in phase.tried or not self.is_gang]
        self._refused(phase, late, 1, now, timed_out=True)

    def _refused(
        self, phase: Nominated, failed: list[Placement], strikes: int, now: float, timed_out: bool = False
    ) -> None:
        """The scheduler will not place these pods where we pointed, so evicting more there would not help either."""
        nodes = self.state.nodes()
        for placement in failed:
            if placement.node in nodes:
                self.setbacks.strike(nodes[placement.node], strikes, now)
            if placement.victims and not timed_out:
                self.setbacks.unevictable[placement.node] = math.inf
        self.reports.append(reports.NominationFailed())
        if self.is_gang:
            self.gang_failed(now)
        else:
            self.give_up(now)

    def _is_in_prebind(self) -> bool:
        return any(pod.reserved for pod in self.pods.values())

    def _is_partly_bound(self) -> bool:
        planned = map(self.state.pods.get, self.plan.by_uid if self.plan and self.is_gang else ())
        return any(pod and pod.node for pod in planned)


def union(some: Nodes, more: Nodes) -> Nodes:
    if some is None or more is None:
        return None
    return some | more if some else more
