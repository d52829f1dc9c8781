"""What a pod would cost on each node, given the node's devices."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from policy.accounting import footprint
from policy.accounting.charges import Find
from policy.devices import forecast
from policy.devices.forecast import Forecaster
from policy.devices.search import Given, Solution
from policy.devices.stock import Expired, OutOfTime
from policy.model import matching
from policy.model.claims import Claim
from policy.model.classes import DeviceClass
from policy.model.pods import EXTENDED
from policy.model.quantity import NANO
from policy.model.requests import ClaimSpec, Request
from policy.placement import billing, verdict
from policy.placement.billing import Line
from policy.placement.demand import ClaimUse, Demand
from policy.placement.room import Room
from policy.placement.verdict import Quote, Reason, Verdict

_MAX_REMEMBERED = 20_000


class World(NamedTuple):
    """What does not depend on the node."""

    classes: Mapping[str, DeviceClass]
    find: Find
    minor: int
    class_names: Mapping[str, str]
    """Quota's name for each DeviceClass."""


class Quoter:
    """Quotes one demand, remembering what it can.

    Unless `thorough`, it takes the scheduler's word that devices are free, and searches only where the
    pick could change the verdict. Its bills then have the right amounts but may name other devices and
    claims, so that one quoter can serve every pod that is alike.
    """

    def __init__(self, demand: Demand, world: World, thorough: bool) -> None:
        self._demand, self._world, self._thorough = demand, world, thorough
        self._new = [use for use in demand.claims if use.claim.picks is None]
        self._allocated = [
            Line(use, tuple(Given(pick, world.find(pick.device)) for pick in use.claim.picks))
            for use in demand.claims
            if use.claim.picks is not None
        ]
        self._by_kind: dict[object, Quote] = {}
        self._by_room: dict[str, tuple[int, Quote]] = {}
        self._by_cost: dict[Hashable, Verdict] = {}
        self._everywhere: Quote | None = None if self._new or demand.backed else (self._price([], (), ()),)

    def quotes(self, rooms: Sequence[Room], expired: Expired) -> list[Quote]:
        if self._everywhere:
            quotes = [self._everywhere] * len(rooms)
        else:
            alike = self._by_kind.get
            quotes = [alike(room.kind) or self._quote(room, expired) for room in rooms]
        for (claim, _, _), _ in self._allocated:
            if claim.reach is not None:
                quotes = [self._within_reach(claim, *pair) for pair in zip(rooms, quotes, strict=True)]
        return quotes

    def _within_reach(self, claim: Claim, room: Room, quote: Quote) -> Quote:
        if matching.selects_node(claim.reach, room.node.name, room.node.labels):
            return quote
        detail = f"claim {claim.key[1]} is allocated for another node"
        return (verdict.refuse(quote[0].bill, Reason.NO_DEVICES, detail),)

    def _quote(self, room: Room, expired: Expired) -> Quote:
        stamp, quote = self._by_room.get(room.node.name, (0, ()))
        if stamp and stamp == room.stamp:
            return quote
        for memo in (self._by_kind, self._by_room, self._by_cost):
            if len(memo) > _MAX_REMEMBERED:
                memo.clear()
        served = tuple(pair for pair in self._demand.backed if not room.node.allocatable.get(pair[0]))
        uses = self._new + self._extended_claim(served)
        forecaster = Forecaster([use.claim.spec for use in uses], self._world.classes, self._world.minor, expired)
        try:
            if not self._thorough and room.kind not in self._by_kind:
                stand_ins = forecaster.stand_ins(room.scene.shelves)
                # An empty quote records that this kind of room has to be searched.
                self._by_kind[room.kind] = () if stand_ins is None else (self._price(uses, stand_ins, served),)
            if quote := self._by_kind.get(room.kind, ()):
                return quote
            if expired():
                raise OutOfTime
            quote = self._search(forecaster, room, uses, served)
        except OutOfTime:
            return (self._price([], (), served, forecast.BOUND),)
        self._by_room[room.node.name] = (room.stamp, quote)
        return quote

    def _search(
        self, forecaster: Forecaster, room: Room, uses: list[ClaimUse], served: tuple[tuple[str, str], ...]
    ) -> Quote:
        solutions, doubt, is_open = forecaster.search(room.scene)
        quote = [self._price(uses, solution, served, doubt) for solution in solutions]
        if is_open:
            stand_ins = forecaster.stand_ins(room.scene.shelves) if self._thorough else None
            least = self._price(uses if stand_ins else [], stand_ins or (), served, doubt)
            if self._thorough:
                least.bill.given = tuple(device for line in self._allocated for device in line.given)
            quote.append(least)
        if quote:
            return tuple(sorted(dict.fromkeys(quote), key=lambda option: option.reason is not None))
        if (obstacle := forecaster.obstacle(room.scene)) and (refused := self._price(uses, obstacle, served)).reason:
            return (refused,)
        return (verdict.refuse(self._price([], (), served).bill, Reason.NO_DEVICES, self._lack(uses)),)

    def _lack(self, uses: list[ClaimUse]) -> str:
        for claim, _, _ in uses:
            for options in claim.spec.requests:
                if not any(request.device_class in self._world.classes for request in options):
                    return f"claim {claim.key[1]} needs the DeviceClass {options[0].device_class}, which is missing"
        return f"no free devices satisfy claim {' and '.join(use.claim.key[1] for use in uses)}"

    def _extended_claim(self, served: tuple[tuple[str, str], ...]) -> list[ClaimUse]:
        """The claim that the scheduler will make for the extended resources that this node lacks."""
        if not served or self._demand.has_extended_claim:
            return []
        total = footprint.total(self._demand.shape)
        spec = ClaimSpec(tuple((Request(name, device_class, total[name] // NANO),) for name, device_class in served))
        return [ClaimUse(Claim(("", "extended-resources"), spec), (EXTENDED,), "")]

    def _price(
        self, uses: list[ClaimUse], solution: Solution, served: tuple[tuple[str, str], ...], doubt: str = ""
    ) -> Verdict:
        cost = None if self._thorough else (served, doubt, *map(_cost_of, solution))
        if cost and (known := self._by_cost.get(cost)):
            return known
        lines = self._allocated + [Line(*pair) for pair in zip(uses, solution, strict=True)]
        priced = billing.price(self._demand.shape, lines, dict(served), self._world.class_names, doubt)
        if cost:
            self._by_cost[cost] = priced
        return priced


def _cost_of(given: tuple[Given, ...]) -> Hashable:
    """All that a verdict depends on, which leaves out the names."""
    return tuple(
        [
            (pick.request, pick.consumed and tuple(pick.consumed.items()), item.terms, item.taints)
            + ((item.health.state, item.fault is None) if item.findings else ())
            for pick, item in given
        ]
    )
