"""Which devices of a pool are one card: a GPU, say, and the partitions into which it can be cut."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from policy.model.slices import Device, Slice


class SharedCounter(NamedTuple):
    """One counter of a counter set. Before 1.35 each slice has its own sets, so the slice is part of the name."""

    slice: str
    counter_set: str
    name: str
    limit: int


@dataclass(frozen=True, slots=True, eq=False)
class Card:
    """Devices that draw on the same counters, or that name one `parentUUID`, together with that parent."""

    devices: dict[str, Device]
    """By name, in the order in which they are published. The card itself need not be among them."""
    draws: dict[str, dict[SharedCounter, int]]
    """What each device takes from the counters while it is allocated."""
    _overlapping: dict[str, list[str]] = field(default_factory=dict)

    def fits(self, names: Iterable[str]) -> bool:
        """True if the counters allow these devices to be allocated together."""
        spent = Counter[SharedCounter]()
        for name in set(names):
            spent.update(self.draws[name])
        return all(amount <= counter.limit for counter, amount in spent.items())

    def share(self, name: str) -> float:
        """The part of the card that a device takes, from 0 to 1: the mean over the card's counters."""
        counters = {counter for draws in self.draws.values() for counter in draws if counter.limit}
        return sum(self.draws[name].get(counter, 0) / counter.limit for counter in counters) / (len(counters) or 1)

    def overlapping(self, name: str) -> list[str]:
        """The other devices that are, in part or in whole, the same hardware as this one.

        For the card itself they are all of its partitions. For a partition they are the card, and the partitions
        that cannot be allocated beside it.
        """
        if name not in self._overlapping:
            own = self.devices[name]
            self._overlapping[name] = [
                other.name
                for other in self.devices.values()
                if other is not own
                and (_is_parent(own, other) or _is_parent(other, own) or not self.fits((name, other.name)))
            ]
        return self._overlapping[name]


def find_cards(slices: Sequence[Slice]) -> list[Card]:
    """The cards among one pool's current slices. A device that has no counters, parent or partitions is in none."""
    defined_in = {name: source for source in slices for name in source.counters}
    parents = {parent_uuid(device) for source in slices for device in source.devices} - {""}
    groups: list[tuple[set[Hashable], set[str]]] = []
    devices, draws = dict[str, Device](), dict[str, dict[SharedCounter, int]]()
    for source in slices:
        for device in source.devices:
            own = _draws(device, defined_in | dict.fromkeys(source.counters, source)) if device.counters else {}
            links: set[Hashable] = {(counter.slice, counter.counter_set) for counter in own}
            links |= {parent_uuid(device), uuid(device)} & parents
            if not links:
                continue
            devices[device.name], draws[device.name] = device, own
            joined = [group for group in groups if not links.isdisjoint(group[0])]
            groups = [group for group in groups if links.isdisjoint(group[0])]
            groups.append((links.union(*(g[0] for g in joined)), {device.name}.union(*(g[1] for g in joined))))
    members = ([name for name in devices if name in names] for _, names in groups)
    return [Card({name: devices[name] for name in names}, {name: draws[name] for name in names}) for names in members]


def uuid(device: Device) -> str:
    return str(device.attributes.get(f"{device.driver}/uuid", ""))


def parent_uuid(device: Device) -> str:
    return str(device.attributes.get(f"{device.driver}/parentUUID", ""))


def name_for(card_uuid: str) -> str:
    """The device name that we give a card which is in no slice, so that it can have a quarantine and a history."""
    return re.sub("[^a-z0-9]+", "-", card_uuid.lower())[:63].strip("-")


def goes_by(device: Device, name: str) -> bool:
    """True if `name_for` gave this name to the device's card, or to the device itself while it was in no slice."""
    return any(known and name_for(known) == name for known in (parent_uuid(device), uuid(device)))


def _is_parent(card: Device, partition: Device) -> bool:
    return bool(uuid(card)) and uuid(card) == parent_uuid(partition)


def _draws(device: Device, defined_in: dict[str, Slice]) -> dict[SharedCounter, int]:
    """A counter that no slice defines is left out. It makes the pool invalid, so nothing is allocated from it."""
    return {
        SharedCounter(source.name, counter_set, name, source.counters[counter_set][name]): amount
        for counter_set, amounts in device.counters
        if (source := defined_in.get(counter_set))
        for name, amount in amounts.items()
        if name in source.counters[counter_set]
    }
