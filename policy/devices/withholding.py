"""Which objects keep the allocator off a pool's broken devices, and off the others that are the same hardware."""

from collections.abc import Collection

from policy.devices import health
from policy.devices.pools import Pool
from policy.model.quarantines import Record
from policy.model.slices import DeviceId

REMINDER = "bind"
"""The source on a placeholder that only reminds the schedulers that a real claim has its device."""


def reminder(device: DeviceId) -> Record:
    return Record(device, REMINDER, "allocated twice", ended=True)


def for_card(device: DeviceId) -> Record:
    """The record on an object that withholds a device for another's sake. It is no quarantine of its own."""
    return Record(device, health.CARD, "shares hardware with a device that is out of service", ended=True)


def inheriting(pool: Pool) -> set[str]:
    """The devices that are out of service because one that overlaps them is."""
    return {name for name, device_info in pool.overlay.items() if device_info.inherits_from}


def origins(pool: Pool) -> set[str]:
    """The devices from which those inherit."""
    return {name for device_info in pool.overlay.values() for name in device_info.inherits_from}


def to_allocate(pool: Pool, own: Collection[str], inherited: Collection[str] = ()) -> set[str]:
    """The devices to allocate placeholders to, so that the allocator can give out none of `own` and `inherited`.

    An allocator that finds one counter overdrawn gives out no device of the pool that has counters. So a device
    gets a placeholder only if it fits beside the real claims and the placeholders chosen before it. One that does
    not fit is withheld by those already. The `own` devices go first, the largest leading, as each then covers
    those that overlap it. The `inherited` ones go smallest first, as a large one would cover sound devices too.
    """

    def share(name: str) -> float:
        return card.share(name) if (card := pool.cards.get(name)) else 0

    real = {name: [use for use in uses if not use.placeholder] for name, uses in pool.uses.items()}
    chosen = set[str]()
    for name in sorted({*own, *inherited}, key=lambda n: (n not in own, -share(n) if n in own else share(n), n)):
        if any(use.consumed is None for use in real.get(name, ())):
            continue
        card = pool.cards.get(name)
        if not card or card.fits(n for n in card.devices if n == name or n in chosen or real.get(n)):
            chosen.add(name)
    return chosen
