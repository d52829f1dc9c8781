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

from cachetools import FIFOCache

from policy.model import quantity
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.placement.room import Room
from policy.placement.verdict import Verdict

WAIT_SECONDS = 0.1
MAX_REMEMBERED = 1024


@dataclass
class Flight:
    pod: Pod
    rooms: Sequence[Room]
    verdicts: Sequence[Verdict]
    options: Collection[Verdict]
    """The distinct verdicts that passed."""
    began: float = 0

    @cached_property
    def cost(self) -> Amounts:
        return quantity.largest(option.bill.total for option in self.options)

    @cached_property
    def by_node(self) -> dict[str, Verdict]:
        return {room.node.name: v for room, v in zip(self.rooms, self.verdicts, strict=True) if v.reason is None}

    def foreseen(self, node: str) -> Verdict | None:
        return next((v for room, v in zip(self.rooms, self.verdicts, strict=True) if room.node.name == node), None)


class Flights:
    def __init__(self) -> None:
        self.recent: FIFOCache[str, Flight] = FIFOCache(MAX_REMEMBERED)
        self._airborne: dict[str, Flight] = {}
        self._landing = asyncio.Event()
        self._last_landing = float("-inf")

    def depart(self, flight: Flight) -> None:
        flight.began = time.monotonic()
        self.recent[flight.pod.uid] = flight
        # If binds have stopped coming, as while a gang assembles, waiting for them would be in vain.
        if flight.began - self._last_landing < 10 * WAIT_SECONDS:
            self._airborne[flight.pod.uid] = flight

    def land(self, uid: str) -> None:
        self._last_landing = time.monotonic()
        if self._airborne.pop(uid, None):
            self._landing.set()

    def crowding(self, flight: Flight) -> list[str]:
        """The UIDs of the pods in flight that could take the room this one needs on one of its nodes."""
        oldest = time.monotonic() - 10 * WAIT_SECONDS
        self._airborne = {uid: f for uid, f in self._airborne.items() if f.began > oldest and uid != flight.pod.uid}
        if not self._airborne:
            return []
        others = self._airborne.values()
        for resource, own in flight.cost.items():
            worst = own + sum(other.cost.get(resource, 0) for other in others)
            for room in [room for room in flight.rooms if own <= room.free.get(resource, 0) < worst]:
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
