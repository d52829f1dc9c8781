"""`devices`: who holds each device, what it is worth, and whether it works."""

from typing import Any

import click

from extender.analysis import device_names
from extender.analysis.devices import describe_all
from extender.analysis.snapshot import Wanted
from extender.cli import options, output
from extender.cli.snapshot import Source
from policy.devices import health
from policy.model import claims, kinds, quarantines
from policy.model.fields import Json
from policy.model.matching import Selector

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
    found = (device for name in names for device in device_names.find(cluster.inventory, everything, name))
    named = {part for device in found for part in cluster.inventory.with_overlapping(device)}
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


def _print(report: Json, wide: bool) -> None:
    headers = ("NODE", "DEVICE", "HELD BY", "WORTH", "HEALTH", "IDENTITY", *(["CLAIMS", "CARD FREE"] if wide else []))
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
        + (["HELD TWICE"] if device["heldTwice"] else [])
        + ([f"(overlaps {output.some(device['overlappedBy'])})"] if device["overlappedBy"] else []),
        values + (["(mirrored)"] if device["accounting"] == "mirrored" else []),
        state,
        [device[fact] for fact in claims.IDENTITY_ATTRIBUTES if device[fact]],
        [" ".join((holder["claim"], *output.pairs(holder["consumed"]))) for holder in device["holders"]],
        str(device["card"]["free"]) if device["card"] else "",
    )
