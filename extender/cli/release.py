"""`release`: ends a quarantine early."""

import asyncio

import click

from extender.cli import devices, options, output
from extender.cli.snapshot import Snapshot, Source, Wanted
from extender.kube import api as calls
from extender.kube import quarantines as objects
from extender.telemetry import events
from policy.devices import health, quarantine
from policy.model import kinds, quarantines
from policy.model.quarantines import Quarantine


@click.command("release")
@click.argument("name", metavar="DRIVER/POOL/DEVICE | UUID")
@options.kubeconfig
@options.context
@options.policy
@options.only_home
def command(
    name: str, kubeconfig: str | None, policy_file: str | None, namespace: str | None, context: str | None = None
) -> None:
    """End a device's quarantine or maintenance.

    Exits 1 if it is in neither, or is still reported Unhealthy.
    """
    source = Source((), kubeconfig, policy_file, namespace, context)
    device = quarantines.parse_device(name) if "/" in name else None
    reading = source.read(Wanted([kinds.TAINT_RULE]))
    snapshot, device = reading.snapshot, device or devices.find_device(devices.describe_all(reading.cluster), name)
    active = [q for q in snapshot.cluster.health.quarantines_of(device) if not q.record.ended]
    if report := quarantine.standing_report(snapshot.cluster.inventory.find(device)):
        raise output.Failure(f"{device} is still Unhealthy: {report.message}", 1)
    if not active:
        raise output.Failure(f"{device} is not in quarantine", 1)
    for record in (q.record for q in active if q.record.source not in (health.POD, health.MAINTENANCE)):
        # We may lack the extender's policy, and so its sources. But it sets an end only once they are silent.
        if policy_file is None and record.expires is None:
            raise output.Failure(f"{device} is still Unhealthy: {record.message}", 1)
    asyncio.run(_end(source, snapshot, active))
    output.say(f"Released {device}.")


async def _end(source: Source, snapshot: Snapshot, active: list[Quarantine]) -> None:
    async with calls.connect(source.kubeconfig, source.context) as api:
        for found in active:
            device, location = found.record.device, objects.location_of(found, snapshot.taint_rules)
            await objects.end(api, location, found, snapshot.cluster.inventory.is_held(device))
            subject = location.reference(device, found.uid)
            await api.post(*events.build(subject, "QuarantineEnded", f"device {device} was released", warning=False))
