"""The one verdict that filter, bind, explain, waking and preemption all use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from policy.accounting.quota import QuotaLine
from policy.devices.pools import Expired
from policy.placement.estimator import CostEstimator
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import Outcomes, Verdict


def never() -> bool:
    return False


@dataclass(slots=True)
class Evaluator:
    """Judges one pod."""

    quoter: CostEstimator
    allowances: Sequence[QuotaLine] = ()
    known: Mapping[str, Outcomes] = field(default_factory=dict)
    """Nodes on which bind has seen the allocator's real pick, which then replaces the forecast."""

    def verdicts(self, rooms: Sequence[NodeInfo], expired: Expired = never) -> list[Verdict]:
        """Where the pick is uncertain, a node passes if any possible pick fits."""
        # Every pod pays for this loop on every node, so the common case makes no call.
        return [
            quote[0] if quote[0].bulk < room.headroom else _best(quote, room)
            for room, quote in zip(rooms, self.quotes(rooms, expired), strict=True)
        ]

    def verdict(self, room: NodeInfo, expired: Expired = never) -> Verdict:
        return self.verdicts([room], expired)[0]

    def quotes(self, rooms: Sequence[NodeInfo], expired: Expired = never) -> list[Outcomes]:
        quotes = self.quoter.quotes(rooms, expired)
        if self.known:
            quotes = [self.known.get(room.node.name, quote) for room, quote in zip(rooms, quotes, strict=True)]
        if self.allowances:
            allowed = {quote: self._within_quota(quote) for quote in set(quotes)}
            quotes = [allowed[quote] for quote in quotes]
        return quotes

    def _within_quota(self, quote: Outcomes) -> Outcomes:
        options = []
        for option in quote:
            bill = option.bill
            line = next((line for line in self.allowances if line.exceeded_by(bill.total, bill.devices)), None)
            options.append(option.over(line) if line and option.reason is None else option)
        return tuple(sorted(options, key=lambda option: option.reason is not None))


def _best(quote: Outcomes, room: NodeInfo) -> Verdict:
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


def _shortage(option: Verdict, room: NodeInfo, first: str) -> Verdict:
    allocatable = room.node.allocatable
    for resource, amount in option.bill.needs:
        if allocatable.get(resource, 0) < amount > room.free.get(resource, 0):
            return option.short_of(resource, resolvable=False)
    return option.short_of(first, resolvable=True)
