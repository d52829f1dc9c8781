"""Finds the devices that a user names on the command line."""

from collections.abc import Collection, Mapping

from extender.cache.inventory import Inventory
from policy.devices import cards
from policy.model.fields import Json, Malformed
from policy.model.slices import DeviceId

Described = Mapping[DeviceId, Json]


def find(inventory: Inventory, described: Described, name: str) -> list[DeviceId]:
    """By `DRIVER/POOL/DEVICE` or by UUID. A card's UUID gives the card, whether or not it is in a slice."""
    found = [d for d, facts in described.items() if name == str(d) or name.lower() == (facts["uuid"] or "/").lower()]
    if len(found) > 1:
        found = _one_card(inventory, found)
    label = cards.name_for(name)
    unlisted = {DeviceId(d.pool, label) for d in described if cards.goes_by(inventory.find(d).device, label)}
    unlisted |= {d for d in described if d.name == label and not described[d]["listed"]}
    # A card that has come back into its slice may still have a quarantine from when it was in none.
    found += sorted((unlisted & described.keys() if found else unlisted) - {*found})
    if not found:
        raise Malformed(f"there is no device {name}: give DRIVER/POOL/DEVICE or a UUID, as `devices` shows them")
    return found


def _one_card(inventory: Inventory, found: list[DeviceId]) -> list[DeviceId]:
    """Some drivers give each partition the UUID of its card. The whole card stands for them, if it is published."""
    pool = inventory.pools.get(found[0].pool)
    card = pool.cards.get(found[0].name) if pool else None
    if not (card and all(d.pool == found[0].pool and d.name in card.devices for d in found)):
        raise Malformed(f"which device: {' or '.join(map(str, found))}?")
    whole = max(found, key=lambda device: card.share(device.name))
    return [whole] if {*found} <= {*inventory.with_overlapping(whole)} else found


def choose(
    inventory: Inventory, described: Described, names: Collection[str], nodes: Collection[str], driver: str | None
) -> tuple[list[DeviceId], list[DeviceId], list[str]]:
    """Returns the named devices, those of the nodes, and what is wrong with each name that gives none."""
    named, of_nodes, problems = list[DeviceId](), list[DeviceId](), []
    for name in dict.fromkeys(names):
        try:
            named += find(inventory, described, name)
        except Malformed as error:
            problems.append(str(error))
    for node in dict.fromkeys(nodes):
        own = [d for d, facts in described.items() if facts["node"] == node and driver in (None, d.pool.driver)]
        of_nodes += own
        if not own:
            problems.append(f"there is no device{f' of {driver}' if driver else ''} on a node called {node}")
    return named, of_nodes, problems
