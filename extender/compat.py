"""Thin wrappers for released names that have no single successor. Only `policy.compat.table` refers to them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from extender.controllers.pending import PendingPodController
from extender.kube.api import Api
from extender.kube.discovery import Discovery, Server
from extender.kube.readiness import Readiness
from extender.queue.in_flight import FilterResult, InFlightPods
from extender.queue.pending import PendingPods
from extender.telemetry.events import Events
from extender.telemetry.metrics import Metrics
from policy.compat import aliases
from policy.model import features
from policy.model.claims import Claim
from policy.model.pending import PlanRecord
from policy.model.pods import Pod
from policy.placement.node_info import NodeInfo
from policy.queue import actions, events, phases, state, transitions
from policy.queue.state import NodeBackoff, Phase, QueuedPod

FIRST_ORDERED_MINOR = next(minor for minor in range(features.LATEST_MINOR + 1) if features.of(minor).sorts_slices)


class Outcome(Enum):
    """How a nomination ended."""

    OPEN = "open"
    OFFERED = "offered"
    RULED_OUT = "ruled_out"
    LAPSED = "lapsed"


@dataclass
class Nomination:
    """A nomination, as a `Waiter` shows it."""

    node: str
    made: float
    version: int | None = None
    outcome: Outcome = Outcome.OPEN


@dataclass
class Setback:
    """A `NodeBackoff`."""

    free: dict[str, int]
    stamp: int
    strikes: int = 0
    unanswered: bool = False

    def stands(self, room: NodeInfo) -> bool:
        return NodeBackoff(self.free, self.stamp).applies_to(room.free, room.generation)


@dataclass
class Waiter:
    """A copy of a `QueuedPod`. Changing it does not change the queue."""

    uid: str
    heard: float
    rejected: bool = True
    offered: tuple[str, ...] = ()
    complete: bool = False
    vetted: str = ""
    fresh: bool = True
    nomination: Nomination | None = None
    plan: PlanRecord | None = None
    setbacks: dict[str, Setback] = field(default_factory=dict)
    failures: int = 0
    explores_from: float = 0
    alarm: float | None = None
    unevictable: dict[str, float] = field(default_factory=dict)
    scheduler_preempts_until: float = 0

    def remind(self, when: float) -> None:
        self.alarm = min(when, self.alarm or when)

    def bars(self, room: NodeInfo) -> bool:
        setback = self.setbacks.get(room.node.name)
        return bool(setback and (setback.strikes >= state.MAX_STRIKES or setback.unanswered) and setback.stands(room))

    def set_back(self, room: NodeInfo, outcome: Outcome, since: float) -> None:
        earlier = self.setbacks.get(room.node.name)
        strikes = earlier.strikes if earlier and earlier.stands(room) else 0
        strikes += state.MAX_STRIKES if outcome is Outcome.RULED_OUT else 1
        self.setbacks[room.node.name] = Setback(room.free, room.generation, strikes, self.heard < since)


def _waiter(uid: str, queued: QueuedPod) -> Waiter:
    offer = queued.offer
    return Waiter(
        uid,
        offer.at,
        queued.phase is not Phase.SCHEDULING,
        offer.nodes,
        offer.complete,
        offer.alone,
        queued.changed is None,
        Nomination(queued.node, queued.deadline - phases.NOMINATED_SECONDS) if queued.nomination else None,
        PlanRecord(queued.node, queued.preemption.victims) if queued.is_preempting else None,
        {node: Setback(*backoff) for node, backoff in queued.backoffs.items()},
        queued.failed_nominations,
        queued.explore_after,
        None if queued.search_at == math.inf else queued.search_at,
        dict(queued.unevictable),
        queued.preempt_after,
    )


class Waiting:
    """The waiting pods of a `PendingPods` or, made directly, a set of its own."""

    def __init__(
        self, clock: Callable[[], float], ring: Callable[[], None], pending: PendingPods | None = None
    ) -> None:
        self._clock, self._ring, self._pending = clock, ring, pending
        self._own: dict[str, QueuedPod] = {}

    @property
    def waiters(self) -> dict[str, Waiter]:
        return {uid: _waiter(uid, q) for uid, q in (self._pending.queued if self._pending else self._own).items()}

    @property
    def last_call(self) -> float:
        return max((waiter.heard for waiter in self.waiters.values()), default=0.0)

    def enlist(self, uid: str) -> Waiter:
        self._apply(uid, events.NodesChanged(None) if uid in self.waiters else events.Rejected(()))
        return self.waiters.get(uid) or Waiter(uid, self._clock())

    def stir(self, uid: str) -> None:
        self._apply(uid, events.NodesChanged(None))

    def passed(self, pod: Pod) -> None:
        self._apply(pod.uid, events.Passed())

    def rejected(self, pod: Pod, names: Sequence[str]) -> None:
        self._apply(pod.uid, events.Rejected(names, nominated(pod)))

    def forget(self, uid: str) -> None:
        self._own.pop(uid, None)
        if self._pending:
            self._pending.forget(uid)

    def _apply(self, uid: str, event: events.Event) -> None:
        if self._pending:
            self._pending.apply(uid, event)
        elif uid in self._own or isinstance(event, events.Rejected):
            self._own[uid] = transitions.transition(self._own.get(uid, QueuedPod()), event, self._clock())
            self._ring()


def nominated(pod: Pod) -> str:
    return pod.pending.nominated if pod.pending else ""


def waiting_of(pending: PendingPods) -> Waiting:
    return Waiting(pending.clock, lambda: None, pending)


def doomed_of(pending: PendingPods) -> dict[str, bool]:
    return dict.fromkeys(pending.nominated.leaving.uids, True)


def plan_method(pending: PendingPods) -> Callable[[Pod], PlanRecord | None]:
    return lambda pod: _waiter(pod.uid, pending.queued.get(pod.uid, QueuedPod())).plan


def hold_method(pending: PendingPods) -> Callable[[Pod, Iterable[str]], None]:
    def hold(pod: Pod, nodes: Iterable[str]) -> None:
        node_infos = filter(None, map(pending.cluster.ledger.node_infos.get, nodes))
        pending.nominated.set(pod.uid, [pending.evaluators.price_hold(pod, node_info) for node_info in node_infos])

    return hold


def follow_method(discovery: Discovery) -> Callable[[Callable[[Server], None]], object]:
    async def follow(changed: Callable[[Server], None]) -> None:
        while True:
            changed(await discovery.refreshed())

    return follow


@dataclass
class Nominator:
    """Nominates through the queue."""

    api: Api
    desk: PendingPods
    metrics: Metrics

    async def nominate(self, waiter: Waiter, pod: Pod, node: str, hold: bool) -> None:
        controller = PendingPodController(self.api, self.desk, Readiness(), Events(self.api.post), self.metrics)
        hold_method(self.desk)(pod, [node] if hold else [])
        await controller.perform(actions.Nominate(node, pod.version), pod, QueuedPod())
        waiter.nomination = Nomination(node, self.desk.clock())
        self.metrics.wakeups.inc()

    async def follow(self, waiter: Waiter, pod: Pod) -> bool:
        self.desk.apply(pod.uid, events.Tick())
        return self.desk.queued.get(pod.uid, QueuedPod()).phase is Phase.NOMINATED


@dataclass
class Preemptor:
    """Gives one pod a turn of the `PendingPodController`."""

    api: Api
    desk: PendingPods
    gate: Readiness
    nominator: Nominator
    events: Events
    metrics: Metrics

    async def attempt(self, waiter: Waiter, pod: Pod, claims: Sequence[Claim], nodes: Sequence[str]) -> None:
        self.desk.apply(pod.uid, events.NodesChanged(frozenset(nodes)))
        await PendingPodController(self.api, self.desk, self.gate, self.events, self.metrics).reconcile(pod.uid)


@dataclass
class Waker:
    """Runs the `PendingPodController`."""

    api: Api
    desk: PendingPods
    gate: Readiness
    nominator: Nominator
    preemptor: Preemptor

    async def run(self) -> None:
        parts = self.preemptor
        await PendingPodController(self.api, self.desk, self.gate, parts.events, parts.metrics).loop().run()


def rivals_method(in_flight: InFlightPods) -> Callable[[FilterResult], list[str]]:
    """Its argument has had two names."""

    def rivals_of(result: FilterResult) -> list[str]:
        return next(iter(in_flight.contested(result).values()), [])

    return aliases.accepting(rivals_of, {"flight": "result"})
