"""Pods that have passed filter and whose bind has not yet been decided.

The scheduler goes on to the next pod without waiting for a bind, and never tells us which node it
chose. So filter can pass a node that a pod in flight is about to fill, and bind must then refuse.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from cachetools import FIFOCache

from policy.model import quantity
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.placement.node_info import NodeInfo, bulk
from policy.placement.verdict import Verdict

WAIT_SECONDS = 0.1
MAX_REMEMBERED = 64


@dataclass
class FilterResult:
    pod: Pod
    names: list[str]
    rooms: Sequence[NodeInfo]
    verdicts: Sequence[Verdict]
    distinct: Collection[Verdict]
    began: float = 0

    @property
    def options(self) -> list[Verdict]:
        return [verdict for verdict in self.distinct if verdict.reason is None]

    @cached_property
    def cost(self) -> Amounts:
        return quantity.largest(option.bill.total for option in self.options)

    @cached_property
    def by_node(self) -> dict[str, Verdict]:
        return {name: verdict for name, verdict in zip(self.names, self.verdicts, strict=True) if not verdict.reason}

    def foreseen(self, node: str) -> Verdict | None:
        return self.verdicts[self.names.index(node)] if node in self.names else None

    def narrowed(self) -> "Flight":
        """To the nodes that passed."""
        passed = [verdict.reason is None for verdict in self.verdicts]
        names, rooms, verdicts = (
            compress(self.names, passed),
            compress(self.rooms, passed),
            compress(self.verdicts, passed),
        )
        return FilterResult(self.pod, list(names), list(rooms), list(verdicts), self.options)


class InFlightPods:
    def __init__(self) -> None:
        self.recent: FIFOCache[str, FilterResult] = FIFOCache(MAX_REMEMBERED)
        self._airborne: dict[str, FilterResult] = {}
        self._landing = asyncio.Event()
        self._last_landing = float("-inf")

    def depart(self, flight: FilterResult) -> None:
        flight.began = time.monotonic()
        self.recent[flight.pod.uid] = flight
        # If binds have stopped coming, as while a gang assembles, waiting for them would be in vain.
        if flight.began - self._last_landing < 10 * WAIT_SECONDS:
            self._airborne[flight.pod.uid] = flight

    def land(self, uid: str) -> None:
        self._last_landing = time.monotonic()
        if self._airborne.pop(uid, None):
            self._landing.set()

    def crowding(self, flight: FilterResult) -> list[str]:
        """The UIDs of the pods in flight that could take the room this one needs on one of its nodes."""
        oldest = time.monotonic() - 10 * WAIT_SECONDS
        self._airborne = {uid: f for uid, f in self._airborne.items() if f.began > oldest and uid != flight.pod.uid}
        if not self._airborne:
            return []
        others = self._airborne.values()
        worst = quantity.total(f.cost for f in (flight, *others))
        worst_bulk = bulk((name, worst[name]) for name in flight.cost)
        tight = [room for room in flight.rooms if room.headroom <= worst_bulk]
        for resource, own in flight.cost.items():
            for room in [room for room in tight if own <= room.free.get(resource, 0) < worst[resource]]:
                rivals = [other for other in others if room.node.name in other.by_node]
                # The scheduler counts requests itself, so only claims can take it by surprise.
                hidden = room.claimed(resource) or any(f.pod.claims for f in (flight, *rivals))
                if hidden and room.free[resource] < own + sum(rival.cost.get(resource, 0) for rival in rivals):
                    return [rival.pod.uid for rival in rivals]
        return []

    async def await_landing(self, uids: Collection[str], until: float) -> None:
        """Until one of these has landed. Those that keep us waiting past `until` are given up on."""
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()):
                while all(uid in self._airborne for uid in uids):
                    self._landing.clear()
                    await self._landing.wait()
                return
        for uid in uids:
            self._airborne.pop(uid, None)
