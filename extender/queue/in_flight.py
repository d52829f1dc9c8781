"""Pods that have passed filter and whose bind has not yet been decided.

The scheduler goes on to the next pod without waiting for a bind, and never tells us which node it
chose. So filter can pass a node that a pod in flight is about to fill, and bind must then refuse.
"""

import asyncio
import time
from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

from cachetools import FIFOCache

from policy.accounting import footprint
from policy.model import quantity
from policy.model.caches import BoundedDict
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.placement.verdict import Reason, Verdict
from policy.state.node_info import NodeInfo, Scoring

WAIT_SECONDS = 0.1
MAX_REMEMBERED = 64
MANY_NODES = 50
"""Among so many, two pods in flight seldom choose the same one."""
CAREFUL_BINDS = 1000
"""After a refusal for lack of room, filter waits among many nodes too, for so many binds. That bounds their share."""
_USUAL_REQUEST_BYTES = 2**17
_MAX_TRIED = 20_000


@dataclass
class FilterResult:
    """One filter call's verdicts. `names`, `node_infos` and `verdicts` run in parallel."""

    pod: Pod
    names: list[str]
    node_infos: Sequence[NodeInfo]
    verdicts: Sequence[Verdict]
    distinct: Collection[Verdict]
    began: float = 0
    spent: float = 0
    """The seconds that the verdicts took."""
    request_bytes: int = 0
    first_attempt: bool = False
    """No attempt to place the pod came before, and its claims had no allocation."""
    options: list[Verdict] = field(init=False)
    """The distinct verdicts that pass."""

    def __post_init__(self) -> None:
        self.options = [verdict for verdict in self.distinct if verdict.reason is None]

    @cached_property
    def largest_total(self) -> Amounts:
        return quantity.largest(option.cost.total for option in self.options)

    @cached_property
    def hidden(self) -> set[str]:
        """The resources of which the pod may take more than the scheduler counts."""
        costs = [option.cost for option in self.options]
        return {name for cost in costs for name in footprint.hidden(self.pod.resources, cost.total, cost.requested)}

    @cached_property
    def by_node(self) -> dict[str, Verdict]:
        return {name: verdict for name, verdict in zip(self.names, self.verdicts, strict=True) if not verdict.reason}

    def foreseen(self, node: str) -> Verdict | None:
        return self.verdicts[self.names.index(node)] if node in self.names else None

    def narrowed(self) -> "FilterResult":
        """To the nodes that passed."""
        if len(self.options) == len(self.distinct):
            return self
        return self._only([verdict.reason is None for verdict in self.verdicts])

    def without(self, nodes: Container[str]) -> "FilterResult":
        return self._only([name not in nodes for name in self.names])

    def _only(self, kept: list[bool]) -> "FilterResult":
        names, node_infos = list(compress(self.names, kept)), list(compress(self.node_infos, kept))
        verdicts = list(compress(self.verdicts, kept))
        return FilterResult(
            self.pod, names, node_infos, verdicts, self.options, self.began, self.spent, self.request_bytes
        )


def _weight(result: FilterResult) -> int:
    """The result of a large request keeps much alive, so it takes the place of several."""
    return min(1 + result.request_bytes // _USUAL_REQUEST_BYTES, MAX_REMEMBERED)


class InFlightPods:
    """The recent filter results, and which of their pods bind has yet to decide on."""

    def __init__(self) -> None:
        self.recent: FIFOCache[str, FilterResult] = FIFOCache(MAX_REMEMBERED, _weight)
        self._undecided: dict[str, FilterResult] = {}
        self._decided = asyncio.Event()
        self._last_decision = float("-inf")
        self._careful_for = 0
        self._tried: BoundedDict[str, None] = BoundedDict(_MAX_TRIED)

    def add(self, result: FilterResult) -> None:
        result.began = time.monotonic()
        self.recent[result.pod.uid] = result
        result.first_attempt &= result.pod.uid not in self._tried
        self._tried[result.pod.uid] = None
        if len(self._undecided) > MAX_REMEMBERED:
            self._prune(result)
        # If binds have stopped coming, as while a gang assembles, waiting for them would be in vain.
        if result.began - self._last_decision < 10 * WAIT_SECONDS:
            self._undecided[result.pod.uid] = result

    def remove(self, uid: str) -> None:
        self._last_decision, self._tried[uid] = time.monotonic(), None
        if self._undecided.pop(uid, None):
            self._decided.set()

    def note_verdict(self, verdict: Verdict) -> None:
        """Bind's, on a pod that passed filter."""
        self._careful_for = CAREFUL_BINDS if verdict.reason is Reason.INSUFFICIENT else max(self._careful_for - 1, 0)

    def is_race_unlikely(self, passing: FilterResult, scoring: Scoring) -> bool:
        """True if waiting would cost more than the odd refusal. MostAllocated sends pod after pod to one node."""
        return not (self._careful_for or scoring.most_allocated) and len(passing.names) >= MANY_NODES

    def contested(self, result: FilterResult) -> dict[str, list[str]]:
        """By node, the UIDs of the pods in flight that could take the room which this one needs there.

        The scheduler counts requests itself, so only hidden claims can surprise it.
        """
        self._prune(result)
        others, found = self._undecided.values(), {}
        hides = set[str]().union(result.hidden, *(other.hidden for other in others))
        suspects = [node_info for node_info in result.node_infos if hides or any(node_info.hidden.values())]
        worst = quantity.total(f.largest_total for f in (result, *others)) if others and suspects else {}
        for resource, own in result.largest_total.items() if worst else ():
            for node_info in suspects:
                free, name = node_info.free.get(resource, 0), node_info.node.name
                if own <= free < worst[resource] and (resource in hides or node_info.hidden.get(resource)):
                    rivals = [other for other in others if name in other.by_node]
                    if free < own + sum(rival.largest_total.get(resource, 0) for rival in rivals):
                        found[name] = [rival.pod.uid for rival in rivals]
        return found

    async def wait_for_bind(self, uids: Collection[str], until: float) -> None:
        """Until one of these has been decided. Those that keep us waiting past `until` are given up on."""
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()):
                while all(uid in self._undecided for uid in uids):
                    self._decided.clear()
                    await self._decided.wait()
                return
        for uid in uids:
            self._undecided.pop(uid, None)

    def _prune(self, result: FilterResult) -> None:
        """Forgets the pod's last attempt, and the pods for which no bind has come."""
        oldest = time.monotonic() - 10 * WAIT_SECONDS
        self._undecided = {uid: f for uid, f in self._undecided.items() if f.began > oldest and uid != result.pod.uid}
