"""`release`: ends a quarantine early."""

import asyncio

import click

from extender.cli import options, output
from extender.cli.snapshot import Snapshot, Source
from extender.kube import api as calls
from extender.kube import quarantines as objects
from extender.telemetry import events
from policy.devices import health, quarantine
from policy.model import kinds, quarantines
from policy.model.quarantines import Quarantine


@click.command("release")
@click.argument("name", metavar="DRIVER/POOL/DEVICE")
@options.kubeconfig
@options.policy
@options.home
def command(name: str, kubeconfig: str | None, policy_file: str | None, namespace: str | None) -> None:
    """End a device's quarantine.

    Exits 1 if it is not in quarantine, or is still reported Unhealthy.
    """
    device = quarantines.parse_device(name)
    snapshot = Source((), kubeconfig, policy_file, namespace).load([kinds.TAINT_RULE])
    active = [q for q in snapshot.cluster.health.quarantines_of(device) if not q.record.ended]
    if report := quarantine.standing_report(snapshot.cluster.inventory.find(device)):
        raise output.Failure(f"{device} is still Unhealthy: {report.message}", 1)
    if not active:
        raise output.Failure(f"{device} is not in quarantine", 1)
    for record in (q.record for q in active):
        # Without the policy we cannot see its sources, but the extender sets an end only once they are silent.
        if policy_file is None and record.source != health.POD and record.expires is None:
            raise output.Failure(f"{device} is still Unhealthy: {record.message}", 1)
    asyncio.run(_end(kubeconfig, snapshot, active))
    output.say(f"Released {device}.")


async def _end(kubeconfig: str | None, snapshot: Snapshot, active: list[Quarantine]) -> None:
    async with calls.connect(kubeconfig) as api:
        for found in active:
            device, location = found.record.device, objects.location_of(found, snapshot.taint_rules)
            await objects.end(api, location, found, snapshot.cluster.inventory.is_held(device))
            subject = location.reference(device, found.uid)
            await api.post(*events.build(subject, "QuarantineEnded", f"device {device} was released", warning=False))
