"""`release`: ends quarantines early."""

import asyncio
from typing import Any

import click

from extender.analysis import device_names, devices
from extender.analysis.snapshot import Reading, Wanted
from extender.cli import options, output
from extender.cli.snapshot import Source
from extender.kube import api as calls
from extender.kube import quarantines as objects
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.telemetry import events
from policy.devices import health, quarantine
from policy.model import kinds, quarantines
from policy.model.quarantines import Quarantine
from policy.model.slices import DeviceId


@click.command("release")
@click.argument("names", metavar="[DRIVER/POOL/DEVICE | UUID]...", nargs=-1)
@options.devices_of_nodes
@click.option("--all", "everything", is_flag=True, help="Remove every quarantine and history, as for an uninstall.")
@options.kubeconfig
@options.context
@options.policy
@options.only_home
def command(names: tuple[str, ...], nodes: tuple[str, ...], driver: str | None, everything: bool, **where: Any) -> None:
    """End devices' quarantine or maintenance.

    Exits 1 if one is in neither, or is still reported Unhealthy. With --all, if a placeholder has to stay for now.
    """
    if everything == bool(names or nodes):
        raise click.UsageError("name the devices or give --node, or else give --all")
    source, spelled = Source(**where), {name: quarantines.parse_device(name) for name in names if "/" in name}
    reading = source.read(Wanted([kinds.TAINT_RULE]))
    cluster, uuids = reading.cluster, [name for name in names if name not in spelled]
    named, of_nodes, unknown = device_names.choose(
        cluster.inventory, devices.describe_all(cluster), uuids, nodes, driver
    )
    chosen = list(dict.fromkeys([*spelled.values(), *named, *filter(cluster.health.active, of_nodes)]))
    covered = {part for d in filter(cluster.health.active, chosen) for part in cluster.inventory.with_overlapping(d)}
    chosen = [device for device in chosen if cluster.health.active(device) or device not in covered]
    if not (everything or chosen or unknown):
        raise output.Failure(f"no device of {', '.join(nodes)} is in quarantine", 1)
    if problems := unknown + asyncio.run(_release(source, reading, None if everything else chosen)):
        raise output.Failure("; ".join(problems), 2 if unknown else 1)


async def _release(source: Source, reading: Reading, chosen: list[DeviceId] | None) -> list[str]:
    """Releases what it can, and returns why not the rest. None stands for every device."""
    async with calls.connect(source.kubeconfig, source.context) as api:
        if chosen is None:
            return await _remove_all(api, reading)
        problems = {device: _why_not(reading, device, source.policy_file) for device in chosen}
        for device in (device for device in chosen if not problems[device]):
            try:
                for found in reading.cluster.health.quarantines_of(device):
                    if not found.record.ended:
                        await _end(api, reading, found)
                output.say(f"Released {device}.")
            except ApiError as error:
                problems[device] = f"{device} could not be released: {error}"
        return list(filter(None, problems.values()))


def _why_not(reading: Reading, device: DeviceId, policy_file: str | None) -> str:
    if report := quarantine.standing_report(reading.cluster.inventory.find(device)):
        return f"{device} is still Unhealthy: {report.message}"
    if not (record := reading.cluster.health.active(device)):
        origins = reading.cluster.inventory.find(device).inherits_from
        whose = f" itself, but shares hardware with {', '.join(origins)}" if origins else ""
        return f"{device} is not in quarantine{whose}"
    # We may lack the extender's policy, and so its sources. But it sets an end only once they are silent.
    unseen = not policy_file and record.source not in (health.POD, *quarantine.BY_HAND)
    return f"{device} is still Unhealthy: {record.message}" if unseen and record.expires is None else ""


async def _remove_all(api: Api, reading: Reading) -> list[str]:
    cluster, problems = reading.cluster, []
    for found in [found for _, of_pool in sorted(cluster.health.quarantines.items()) for found in of_pool]:
        await _end(api, reading, found)
        if found.namespace and found.allocated and cluster.inventory.is_held(device := found.record.device):
            claims = [f"claim {'/'.join(use.claim)}" for use in cluster.inventory.uses(device) if not use.placeholder]
            holders = ", ".join(list(map(str, cluster.holders_of(device))) or claims)
            problems.append(f"the placeholder of {device} has to stay until {holders} has ended: run this again then")
        elif found.record.source != health.CARD:
            output.say(f"Released {found.record.device}.")
    for claim in cluster.claims.items.values():
        if claim.history and claim.key[0] == reading.home:
            await objects.write_history(api, reading.home, claim.history.device, None)
    return problems


async def _end(api: Api, reading: Reading, found: Quarantine) -> None:
    device, location = found.record.device, objects.location_of(found, reading.snapshot.taint_rules)
    await objects.end(api, location, found.record, reading.cluster.inventory.is_held(device))
    if not found.record.ended:
        subject = location.reference(device, found.uid)
        await api.post(*events.build(subject, "QuarantineEnded", f"device {device} was released", warning=False))
