"""The one verdict that filter, bind, explain, waking and preemption all use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from policy.accounting.quota import Allowance
from policy.devices.stock import Expired
from policy.placement.quoting import Quoter
from policy.placement.room import Room
from policy.placement.verdict import Quote, Verdict


def never() -> bool:
    return False


@dataclass(slots=True)
class Judge:
    """Judges one pod."""

    quoter: Quoter
    allowances: Sequence[Allowance] = ()
    known: Mapping[str, Quote] = field(default_factory=dict)
    """Nodes on which bind has seen the allocator's real pick, which then replaces the forecast."""

    def verdicts(self, rooms: Sequence[Room], expired: Expired = never) -> list[Verdict]:
        """Where the pick is uncertain, a node passes if any possible pick fits."""
        # Every pod pays for this loop on every node, so the common case makes no call.
        return [
            quote[0] if quote[0].bulk < room.headroom else _best(quote, room)
            for room, quote in zip(rooms, self.quotes(rooms, expired), strict=True)
        ]

    def verdict(self, room: Room, expired: Expired = never) -> Verdict:
        return self.verdicts([room], expired)[0]

    def quotes(self, rooms: Sequence[Room], expired: Expired = never) -> list[Quote]:
        quotes = self.quoter.quotes(rooms, expired)
        if self.known:
            quotes = [self.known.get(room.node.name, quote) for room, quote in zip(rooms, quotes, strict=True)]
        if self.allowances:
            allowed = {quote: self._within_quota(quote) for quote in set(quotes)}
            quotes = [allowed[quote] for quote in quotes]
        return quotes

    def _within_quota(self, quote: Quote) -> Quote:
        options = []
        for option in quote:
            bill = option.bill
            line = next((line for line in self.allowances if line.exceeded_by(bill.total, bill.devices)), None)
            options.append(option.over(line) if line and option.reason is None else option)
        return tuple(sorted(options, key=lambda option: option.reason is not None))


def _best(quote: Quote, room: Room) -> Verdict:
    """The first option that fits, else the first that evictions could make fit, else the first."""
    best, free = quote[0], room.free
    for option in quote:
        if option.reason is None:
            for resource, amount in option.bill.needs:
                if free.get(resource, 0) < amount:
                    break
            else:
                return option
            shortage = _shortage(option, room, resource)
            if best.reason is None or (shortage.resolvable and not best.resolvable):
                best = shortage
    return best


def _shortage(option: Verdict, room: Room, first: str) -> Verdict:
    allocatable = room.node.allocatable
    for resource, amount in option.bill.needs:
        if allocatable.get(resource, 0) < amount > room.free.get(resource, 0):
            return option.short_of(resource, resolvable=False)
    return option.short_of(first, resolvable=True)
