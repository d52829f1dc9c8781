"""Describes each device: its holders, worth and health."""

from extender.cache.cluster import Cluster
from policy.devices import health, shares
from policy.devices.allocator import NodeDevices
from policy.devices.shares import CardShare
from policy.model import claims, quantity, quarantines, resource_mappings
from policy.model.claims import Claim, DeviceResult
from policy.model.fields import Json
from policy.model.histories import History
from policy.model.slices import DeviceId


def describe_all(cluster: Cluster) -> dict[DeviceId, Json]:
    held: dict[DeviceId, list[tuple[Claim, DeviceResult]]] = {device: [] for device in cluster.inventory.devices()}
    for _, claim in sorted(cluster.claims.items.items()):
        for result in () if cluster.health.owned(claim.quarantine) else claim.results or ():
            held.setdefault(result.device, []).append((claim, result))
    everything = NodeDevices(tuple(s for pool in cluster.inventory.pools.values() for s in pool.slice_infos))
    cards = {(card.pool.id, name): card for card in shares.of_cards(everything) for name in card.devices}
    return {d: _describe(cluster, d, held[d]) | _room(cards.get(d), d.name) for d in sorted(held)}


def _room(card: CardShare | None, name: str) -> Json:
    """A device that is in no slice has no card."""
    if not card:
        return {"free": False, "overlappedBy": [], "card": None}
    return {
        "free": shares.is_allocatable(card, name),
        "overlappedBy": shares.in_the_way(card.pool, name),
        "card": {"used": shares.rounded(card.used), "free": shares.rounded(card.free)},
    }


def _describe(cluster: Cluster, device: DeviceId, held: list[tuple[Claim, DeviceResult]]) -> Json:
    device_info = cluster.inventory.find(device)
    holders = [holder for claim, result in held for holder in _holders(cluster, claim, result)]
    history = cluster.health.history_of(device) or History(device)
    identity = {k: v for claim, _ in held for s in claim.statuses if s.device == device for k, v in s.identity.items()}
    for fact, names in claims.IDENTITY_ATTRIBUTES.items():
        for name in names:
            if (value := device_info.device.attributes.get(f"{device.pool.driver}/{name}")) is not None:
                identity[fact] = str(value)
    origins = (DeviceId(device.pool, name) for name in (device.name, *device_info.inherits_from))
    found = next((q for origin in origins for q in cluster.health.quarantines_of(origin) if not q.record.ended), None)
    return {
        **device.to_json(),
        "node": next(filter(None, (cluster.inventory.node_of(device), *(holder["node"] for holder in holders))), None),
        "listed": device_info.listed,
        "worth": None
        if device_info.config.mappings is None
        else resource_mappings.describe(device_info.config.mappings),
        "accounting": "mirrored" if device_info.config.mirrored else "additive",
        "health": device_info.health.state,
        "source": device_info.health.source or None,
        "message": device_info.health.message,
        "quarantine": found
        and {
            "method": "Placeholder" if found.namespace else "TaintRule",
            "name": found.name,
            "since": found.since,
            "maintenance": found.record.source == health.MAINTENANCE,
            "declared": found.record.source == health.FAULT,
            "reason": found.record.message,
            "expires": found.record.expires and quarantines.timestamp(found.record.expires),
            "evict": found.record.evict,
        },
        "faults": history.faults,
        "brokenSince": quarantines.timestamp(history.since) if history.since else None,
        "heldTwice": cluster.inventory.is_held_twice(device),
        "holders": holders,
        **{fact: identity.get(fact) for fact in claims.IDENTITY_ATTRIBUTES},
    }


def _holders(cluster: Cluster, claim: Claim, result: DeviceResult) -> list[Json]:
    users = (cluster.pods.items[uid] for uid in cluster.users.get(claim.key, ()))
    pods = sorted(
        (p for p in users if not p.finished and (p.node or any(map(p.is_consumer, claim.consumers)))), key=str
    )
    share = {
        "claim": "/".join(claim.key),
        "adminAccess": result.admin,
        "consumed": quantity.format_amounts(result.consumed or {}),
    }
    return [{"pod": str(pod), "node": pod.node or None, **share} for pod in pods] or [
        {"pod": None, "node": None, **share}
    ]
