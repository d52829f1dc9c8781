"""How much of each card is in use, and how much of it could be allocated now.

A card is a device that stands alone, or all the devices that are one piece of hardware. So an idle GPU is one free
card, however many partitions it is offered as, and a GPU of which claims consume a quarter is three quarters free.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from policy.devices import cards
from policy.devices.allocator import NodeDevices
from policy.devices.cards import Card
from policy.devices.pools import DeviceUse, Pool, SliceInfo
from policy.model import quantity
from policy.model.claims import Claim, DeviceResult
from policy.model.quantity import Amounts
from policy.model.slices import Capacity, Device, PoolId

_MAX_CARDS = 16_384


class CardShare(NamedTuple):
    """One card. What is neither used nor free is broken, or is too little to allocate."""

    pool: Pool
    devices: tuple[str, ...]
    used: float
    free: float
    available: tuple[str, ...]
    """The most devices that could be allocated together, among those that nobody has."""
    withheld: tuple[str, ...]
    """The devices that no ordinary claim can get: broken, tainted, in quarantine, or in an incomplete pool."""


class Totals(NamedTuple):
    """A sum over one driver's cards."""

    cards: int
    used: float
    free: float
    available: int

    @property
    def whole(self) -> bool:
        return 0 < self.cards == self.free


def of_cards(node_devices: NodeDevices, drivers: Collection[str] | None = None) -> list[CardShare]:
    """The cards of these drivers, or of all, in the allocator's order. Each is given once."""
    reached: dict[Pool, tuple[dict[str, Device], set[str]]] = {}
    for slice_info in node_devices.slice_infos:
        if drivers is None or slice_info.pool.id.driver in drivers:
            devices, withheld = reached.setdefault(slice_info.pool, ({}, set()))
            devices |= {name: info.device for name, info in slice_info.device_set.by_name.items()}
            withheld.update(_withheld(slice_info))
    found = []
    for pool, (devices, withheld) in reached.items():
        uses, on_cards, seen = _uses(pool, node_devices), pool.cards, set[Card]()
        for name, device in devices.items():
            if not (card := on_cards.get(name)):
                found.append(_of_device(pool, device, uses.get(name, ()), name not in withheld))
            elif card not in seen:
                seen.add(card)
                found.append(_of_card(pool, card, uses, withheld, [n for n in card.devices if n in devices]))
    return found


def by_driver(card_shares: Iterable[CardShare]) -> dict[str, Totals]:
    found: dict[str, list[CardShare]] = {}
    for card in card_shares:
        found.setdefault(card.pool.id.driver, []).append(card)
    return {
        driver: Totals(len(own), sum(c.used for c in own), sum(c.free for c in own), sum(len(c.available) for c in own))
        for driver, own in sorted(found.items())
    }


def held(pool: Pool, uses: Mapping[str, Iterable[DeviceUse]]) -> float:
    """How many cards these uses of the pool's devices come to. A device that is in no slice counts as one."""
    on_cards: dict[Card, dict[str, float]] = {}
    alone = 0.0
    for name, own in uses.items():
        device_info = pool.listed(name)
        part = _used(device_info.device, own) if device_info else 1
        if card := pool.cards.get(name):
            on_cards.setdefault(card, {})[name] = part
        else:
            alone += part
    return alone + sum(_share(card, parts) for card, parts in on_cards.items())


def held_by(claims: Iterable[Claim], pools: Mapping[PoolId, Pool]) -> dict[str, float]:
    """By driver, how many cards these claims have between them."""
    uses: dict[PoolId, dict[str, list[DeviceUse]]] = {}
    for result in (result for claim in claims for result in claim.results or () if not result.admin):
        uses.setdefault(result.device.pool, {}).setdefault(result.device.name, []).append(_use(result))
    found = defaultdict[str, float](float)
    for pool_id, own in uses.items():
        found[pool_id.driver] += held(pools.get(pool_id) or Pool(pool_id), own)
    return dict(found)


def is_allocatable(card: CardShare, name: str) -> bool:
    """True if a claim could get this device of the card, or a share of it, now."""
    pool, device_info = card.pool, card.pool.listed(name)
    if not device_info or name in card.withheld or in_the_way(pool, name):
        return False
    return name not in pool.uses or _left(device_info.device, pool.uses[name]) > 0


def in_the_way(pool: Pool, name: str) -> list[str]:
    """The allocated devices of its card, if they leave the counters too little for this one."""
    card = pool.cards.get(name)
    if not card or name in pool.uses:
        return []
    taken = [other for other in card.devices if other in pool.uses]
    return [] if card.fits([name, *taken]) else [other for other in taken if not card.fits((name, other))] or taken


def size(pool: Pool, name: str) -> float:
    """The share of its card that one device is."""
    card = pool.cards.get(name)
    return _share(card, {name: 1}) if card else 1


def consumed_share(capacity: Mapping[str, Capacity], consumed: Amounts | None) -> float:
    """The share of a device that so much of its capacity is: that of the capacity of which most is taken."""
    parts = [
        amount / capacity[n].value for n, amount in (consumed or {}).items() if n in capacity and capacity[n].value
    ]
    return min(max(parts, default=1), 1)


def rounded(share: float) -> float:
    """For a report, in which a whole number has no decimals."""
    short = round(share, 3)
    return int(short) if short == int(short) else short


def _withheld(slice_info: SliceInfo) -> Iterable[str]:
    device_set, overlay = slice_info.device_set, slice_info.pool.overlay
    if not slice_info.usable:
        return device_set.by_name
    if not (overlay or device_set.faulty or device_set.has_taints):
        return ()
    infos = (overlay.get(name, info) for name, info in device_set.by_name.items())
    return [i.device.name for i in infos if i.withheld or i.fault or any(taint.blocks for taint in i.taints)]


def _uses(pool: Pool, node_devices: NodeDevices) -> Mapping[str, tuple[DeviceUse, ...]]:
    released, promised = node_devices.released, node_devices.promised
    if not (released or promised):
        return pool.uses
    uses = {name: tuple([use for use in own if use.claim not in released]) for name, own in pool.uses.items()}
    for result in promised:
        if result.device.pool == pool.id and not result.admin:
            uses[result.device.name] = (*uses.get(result.device.name, ()), _use(result))
    return uses


def _use(result: DeviceResult) -> DeviceUse:
    return DeviceUse(("", ""), None if result.exclusive else result.consumed or {})


def _of_device(pool: Pool, device: Device, uses: tuple[DeviceUse, ...], usable: bool) -> CardShare:
    names = (device.name,)
    if not usable:
        return CardShare(pool, names, _used(device, uses), 0, (), names)
    if not uses:
        return CardShare(pool, names, 0, 1, names, ())
    return CardShare(pool, names, _used(device, uses), _left(device, uses), (), ())


def _of_card(
    pool: Pool, card: Card, uses: Mapping[str, tuple[DeviceUse, ...]], unusable: set[str], reached: list[str]
) -> CardShare:
    taken = {name: own for name in card.devices if (own := uses.get(name))}
    largest, most = _allocatable(card, frozenset(taken), tuple([n for n in reached if n not in unusable]))
    used = _share(card, {name: _used(card.devices[name], own) for name, own in taken.items()})
    left = {name: _left(card.devices[name], own) for name, own in taken.items() if name not in unusable}
    free = max(_share(card, left | dict.fromkeys(names, 1)) for names in (largest, most))
    withheld = tuple([name for name in reached if name in unusable])
    return CardShare(pool, tuple(reached), used, min(free, 1 - used), most, withheld)


def _used(device: Device, uses: Iterable[DeviceUse]) -> float:
    """A quarantine's placeholder uses nothing."""
    consumed = [use.consumed for use in uses if not use.placeholder]
    if None in consumed:
        return 1
    return consumed_share(device.capacity, quantity.total(filter(None, consumed))) if consumed else 0


def _left(device: Device, uses: tuple[DeviceUse, ...]) -> float:
    """Nothing, if a claim has the device to itself, or less is left than the least that its policy hands out."""
    if any(use.consumed is None or use.placeholder for use in uses):
        return 0
    consumed = quantity.total(use.consumed or {} for use in uses)
    for name, capacity in device.capacity.items():
        if capacity.value - consumed.get(name, 0) < min(capacity.valid_values, default=capacity.minimum or 0):
            return 0
    return 1 - consumed_share(device.capacity, consumed)


@lru_cache(_MAX_CARDS)
def _allocatable(card: Card, taken: frozenset[str], usable: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """The devices that the counters allow beside the taken ones, if the largest go first, and if the smallest do."""
    by_size = sorted((name for name in usable if name not in taken), key=lambda name: _share(card, {name: 1}))
    found = []
    for order in (reversed(by_size), by_size):
        spent, chosen = Counter[cards.SharedCounter](), []
        for name in taken:
            spent.update(card.draws[name])
        for name in order:
            if all(spent[counter] + amount <= counter.limit for counter, amount in card.draws[name].items()):
                spent.update(card.draws[name])
                chosen.append(name)
        found.append(tuple(chosen))
    return tuple(found)


def _share(card: Card, parts: Mapping[str, float]) -> float:
    """The share of the card that these parts of its devices make up, by the measure of which they take most."""
    return min(max(round(sum(by[name] * part for name, part in parts.items()), 9) for by in _measures(card)), 1)


@lru_cache(_MAX_CARDS)
def _measures(card: Card) -> list[dict[str, float]]:
    """Ways to measure each device as a share of the card.

    They are the counters on which every device draws, such as memory and multiprocessors, or else the mean of all
    counters. Partitions that were cut in advance have no counters, and divide the card by their capacities.
    """
    common = set.intersection(*({c for c, n in draws.items() if n and c.limit} for draws in card.draws.values()))
    if common:
        return [{name: draws[counter] / counter.limit for name, draws in card.draws.items()} for counter in common]
    if any(card.draws.values()):
        return [{name: card.share(name) for name in card.devices}]
    partitions = {name: device for name, device in card.devices.items() if cards.parent_uuid(device)}
    amounts: dict[Hashable, dict[str, int]] = {}
    for name, device in partitions.items():
        for key, capacity in device.capacity.items():
            amounts.setdefault(key, {})[name] = capacity.value
    weights = [by for by in amounts.values() if len(by) == len(partitions) and all(by.values())]
    return [
        {name: by[name] / sum(by.values()) if name in by else 1 for name in card.devices}
        for by in weights or [dict.fromkeys(partitions, 1)]
    ]
