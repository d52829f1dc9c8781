"""`devices`: who holds each device, what it is worth, and whether it works."""

from typing import Any

import click

from extender.cache.cluster import Cluster
from extender.cli import options, output
from extender.cli.snapshot import Source, Wanted
from policy.devices import health
from policy.model import claims, kinds, quantity, quarantines, resource_mappings
from policy.model.claims import Claim, DeviceResult
from policy.model.fields import Json, Malformed
from policy.model.histories import History
from policy.model.matching import Selector
from policy.model.slices import DeviceId

_NEVER = quarantines.timestamp(quarantines.NEVER)
_NO_HEALTH_SOURCE = (
    "This cluster offers no health source: no taint, pod report or policy rule speaks of any device, "
    "so every device is Unknown."
)


@click.command("devices")
@click.argument("names", metavar="[DEVICE]...", nargs=-1)
@options.source
@options.scope
@options.selector("Only devices of nodes with these labels.")
@click.option("--node", metavar="NAME", help="Only devices that this node reaches or uses.")
@click.option("--driver", metavar="NAME", help="Only this driver's.")
@click.option("--health", "state", type=click.Choice([health.HEALTHY, health.UNKNOWN, health.UNHEALTHY], False))
@click.option("--out-of-service", is_flag=True, help="Only those that are Unhealthy, in quarantine or in maintenance.")
@options.output
def command(
    node: str | None,
    driver: str | None,
    state: str | None,
    form: str,
    names: tuple[str, ...] = (),
    selector: Selector = (),
    out_of_service: bool = False,
    **source: Any,
) -> None:
    """Show each device with its holders, worth and health. Name one as DRIVER/POOL/DEVICE, or by its UUID."""
    origin = Source(**source)
    reading = origin.read(Wanted([kinds.TAINT_RULE]))
    cluster, everything = reading.cluster, describe_all(reading.cluster)
    nodes = set(options.chosen_nodes(cluster, (), selector)) & ({node} if node else cluster.ledger.node_infos.keys())
    reached = {
        (s.pool.id, name)
        for chosen in (nodes if node or selector else ())
        for s in cluster.ledger.node_infos[chosen].node_devices.slice_infos
        for name in s.device_set.by_name
    }
    named = {find_device(everything, name) for name in names}
    report = {
        "devices": [
            described
            for device, described in everything.items()
            if (device in reached or (described["node"] in nodes if selector else node in (None, described["node"])))
            and driver in (None, described["driver"])
            and state in (None, described["health"])
            and (not out_of_service or described["quarantine"] or described["health"] == health.UNHEALTHY)
            and (not named or device in named)
            and (not origin.scope or any(h["claim"].startswith(f"{origin.scope}/") for h in described["holders"]))
        ],
        "unmappedDrivers": cluster.inventory.unmapped_drivers(),
        "healthSources": cluster.inventory.health_sources(),
        "ambiguousReports": sorted(line for lines in cluster.health.ambiguous.values() for line in lines),
        "policy": reading.policy,
    }
    output.print_report(report, form, _print)


def find_device(described: dict[DeviceId, Json], name: str) -> DeviceId:
    """By `DRIVER/POOL/DEVICE`, or by UUID."""
    found = [d for d, facts in described.items() if name == str(d) or name.lower() == (facts["uuid"] or "/").lower()]
    if len(found) > 1:
        raise Malformed(f"which device: {' or '.join(map(str, found))}?")
    if not found:
        raise Malformed(f"there is no device {name}: give DRIVER/POOL/DEVICE or a UUID, as `devices` shows them")
    return found[0]


def choose(
    described: dict[DeviceId, Json], named: list[DeviceId], nodes: tuple[str, ...], driver: str | None
) -> list[DeviceId]:
    """The named ones, and those in the nodes' own slices."""
    chosen = dict.fromkeys(named)
    for node in nodes:
        own = [d for d, facts in described.items() if facts["node"] == node and driver in (None, d.pool.driver)]
        if not own:
            raise Malformed(f"there is no device{f' of {driver}' if driver else ''} on a node called {node}")
        chosen |= dict.fromkeys(own)
    return list(chosen)


def describe_all(cluster: Cluster) -> dict[DeviceId, Json]:
    held: dict[DeviceId, list[tuple[Claim, DeviceResult]]] = {device: [] for device in cluster.inventory.devices()}
    for _, claim in sorted(cluster.claims.items.items()):
        for result in () if cluster.health.owned(claim.quarantine) else claim.results or ():
            held.setdefault(result.device, []).append((claim, result))
    return {device: _describe(cluster, device, held[device]) for device in sorted(held)}


def _describe(cluster: Cluster, device: DeviceId, held: list[tuple[Claim, DeviceResult]]) -> Json:
    device_info = cluster.inventory.find(device)
    holders = [holder for claim, result in held for holder in _holders(cluster, claim, result)]
    history = cluster.health.history_of(device) or History(device)
    identity = {k: v for claim, _ in held for s in claim.statuses if s.device == device for k, v in s.identity.items()}
    for fact, names in claims.IDENTITY_ATTRIBUTES.items():
        for name in names:
            if (value := device_info.device.attributes.get(f"{device.pool.driver}/{name}")) is not None:
                identity[fact] = str(value)
    found = next((q for q in cluster.health.quarantines_of(device) if not q.record.ended), None)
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


def _print(report: Json, wide: bool) -> None:
    headers = ("NODE", "DEVICE", "HELD BY", "WORTH", "HEALTH", "IDENTITY", *(["CLAIMS"] if wide else []))
    output.print_table(headers, (_row(device)[: len(headers)] for device in report["devices"]))
    notes = [f"Ambiguous, so no device is condemned: {line}" for line in report["ambiguousReports"]]
    if report["unmappedDrivers"]:
        notes.append(
            f"Not counted, as nothing says what their devices are worth: {', '.join(report['unmappedDrivers'])}"
        )
    if not report["healthSources"]:
        notes.append(_NO_HEALTH_SOURCE)
    for line in ["", *notes] if notes else ():
        output.note(line)


def _row(device: Json) -> tuple[str | list[str], ...]:
    state = [device["health"], *filter(None, [device["message"]])]
    if (quarantine := device["quarantine"]) and quarantine["maintenance"]:
        state.append(f"in maintenance until {quarantine['expires'] or 'it is released'}: {quarantine['reason']}")
    elif quarantine:
        by_report = not (quarantine["expires"] or quarantine["declared"])
        end = "it is released" if quarantine["expires"] in (None, _NEVER) else quarantine["expires"]
        state.append(f"in quarantine until {'the report goes' if by_report else end}")
    if device["faults"]:
        since = f"broken since {device['brokenSince']}, " if device["brokenSince"] else ""
        state.append(f"{since}{device['faults']} fault{'s' * (device['faults'] > 1)} so far")
    values = ["no mapping"] if device["worth"] is None else output.pairs(device["worth"]) or ["nothing"]
    return (
        device["node"] or "(several)" if device["listed"] else device["node"] or "",
        ["{driver}/{pool}/{device}".format(**device), *([] if device["listed"] else ["(in no slice)"])],
        [holder["pod"] or f"claim {holder['claim']}" for holder in device["holders"]]
        + (["HELD TWICE"] if device["heldTwice"] else []),
        values + (["(mirrored)"] if device["accounting"] == "mirrored" else []),
        state,
        [device[fact] for fact in claims.IDENTITY_ATTRIBUTES if device[fact]],
        [" ".join((holder["claim"], *output.pairs(holder["consumed"]))) for holder in device["holders"]],
    )
