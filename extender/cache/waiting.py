"""The pods that we have rejected, and what we have learned about where each might go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from sys import intern

from policy.model.pending import PlanRecord
from policy.model.pods import Pod
from policy.placement.node_info import NodeInfo

MAX_WAITERS = 20_000
"""Further pods are left to the scheduler's own retries."""
MAX_OFFERED = 500
MAX_SETBACKS = 200
MAX_STRIKES = 3
LEAST_SAMPLE = 100
"""The scheduler stops looking only once it has this many nodes, so a shorter list is complete."""


class Outcome(Enum):
    OPEN = "open"
    OFFERED = "offered"
    """The scheduler offered the node, and we rejected it."""
    RULED_OUT = "ruled_out"
    """The scheduler's own filters rejected the node."""
    LAPSED = "lapsed"
    """The scheduler cleared the nomination, or never called."""


@dataclass(slots=True)
class Nomination:
    node: str
    made: float
    version: int | None = None
    """The pod's resourceVersion once it was written."""
    outcome: Outcome = Outcome.OPEN


@dataclass(slots=True)
class Setback:
    """Failed nominations to one node. They bar it until it has more room or other devices."""

    free: dict[str, int]
    generation: int
    strikes: int = 0
    unanswered: bool = False

    def stands(self, node_info: NodeInfo) -> bool:
        return node_info.generation == self.generation and all(
            amount <= self.free.get(n, 0) for n, amount in node_info.free.items()
        )


@dataclass(slots=True)
class Waiter:
    uid: str
    heard: float
    """When the scheduler last asked about it."""
    rejected: bool = True
    offered: tuple[str, ...] = ()
    """Nodes that passed the scheduler's own filters."""
    complete: bool = False
    """No other node did."""
    vetted: str = ""
    """The nominated node, which the scheduler has just offered on its own."""
    fresh: bool = True
    """Every node needs a look, not only those that changed."""
    nomination: Nomination | None = None
    plan: PlanRecord | None = None
    setbacks: dict[str, Setback] = field(default_factory=dict)
    failures: int = 0
    explores_from: float = 0
    """After a failed nomination, we wait before trying another node that the scheduler has not offered."""
    alarm: float | None = None
    """When to look at it again even if nothing changes."""
    unevictable: dict[str, float] = field(default_factory=dict)
    """Nodes where an eviction was refused, and until when we leave them alone."""
    scheduler_preempts_until: float = 0

    def remind(self, when: float) -> None:
        self.alarm = min(when, self.alarm or when)

    def bars(self, node_info: NodeInfo) -> bool:
        setback = self.setbacks.get(node_info.node.name)
        return bool(setback and (setback.strikes >= MAX_STRIKES or setback.unanswered) and setback.stands(node_info))

    def set_back(self, node_info: NodeInfo, outcome: Outcome, since: float) -> None:
        setback = self.setbacks.pop(node_info.node.name, None)
        if not (setback and setback.stands(node_info)):
            setback = Setback(node_info.free, node_info.generation)
        setback.strikes += MAX_STRIKES if outcome is Outcome.RULED_OUT else 1
        setback.unanswered = self.heard < since
        self.setbacks[node_info.node.name] = setback
        if len(self.setbacks) > MAX_SETBACKS:
            del self.setbacks[next(iter(self.setbacks))]


class Waiting:
    def __init__(self, clock: Callable[[], float], ring: Callable[[], None]) -> None:
        """`ring` is called when a waiter needs a look."""
        self.waiters: dict[str, Waiter] = {}
        self.last_call = 0.0
        """When the scheduler last asked about any pod."""
        self._clock, self._ring = clock, ring

    def enlist(self, uid: str) -> Waiter:
        waiter = self.waiters.get(uid) or Waiter(uid, self._clock())
        if len(self.waiters) < MAX_WAITERS:
            self.waiters[uid] = waiter
        self.stir(uid)
        return waiter

    def stir(self, uid: str) -> None:
        if waiter := self.waiters.get(uid):
            waiter.fresh = True
            self._ring()

    def passed(self, pod: Pod) -> None:
        self.last_call = self._clock()
        if waiter := self.waiters.get(pod.uid):
            waiter.rejected, waiter.heard = False, self.last_call
            self.stir(pod.uid)

    def rejected(self, pod: Pod, names: Sequence[str]) -> None:
        """A nominated pod is first offered its node alone and then, if that fails, the usual sample."""
        waiter = self.enlist(pod.uid)
        self.last_call = waiter.heard = self._clock()
        waiter.rejected = True
        nominated = pod.pending.nominated if pod.pending else ""
        vetted, waiter.vetted = waiter.vetted, ""
        if len(names) == 1 and names[0] == nominated:
            waiter.vetted = vetted = nominated
            names = waiter.offered
        else:
            waiter.complete = len(names) < LEAST_SAMPLE
        if vetted and vetted == nominated:
            names = [vetted, *names]
        waiter.offered = tuple(dict.fromkeys(map(intern, names[:MAX_OFFERED])))
        for setback in waiter.setbacks.values():
            setback.unanswered = False
        if (nomination := waiter.nomination) and nomination.node == nominated:
            nomination.outcome = Outcome.OFFERED if nominated in waiter.offered else Outcome.RULED_OUT

    def forget(self, uid: str) -> None:
        self.waiters.pop(uid, None)
