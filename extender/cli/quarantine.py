"""`quarantine`: takes a device out of service."""

import asyncio
import math
import time
from typing import Any

import click

from extender.cli import devices, options, output
from extender.cli.snapshot import Reading, Source, Wanted
from extender.controllers.quarantine import new_location
from extender.kube import api as calls
from extender.kube import quarantines as objects
from extender.kube.discovery import Server
from extender.telemetry import events
from policy.config import schema
from policy.devices import health
from policy.model import kinds, quarantines
from policy.model.quarantines import Record

_MAX_REASON = 500


def _seconds(value: str) -> float:
    if not 0 < (seconds := schema.parse_duration(value)) <= schema.MAX_QUARANTINE_SECONDS:
        raise ValueError("expected more than 0 and at most ten years")
    return seconds


@click.command("quarantine")
@click.argument("name", metavar="DRIVER/POOL/DEVICE | UUID")
@click.option("--reason", required=True, metavar="TEXT", help="Shown by `devices`, and in the Event.")
@click.option("--for", "seconds", type=_seconds, metavar="DURATION", help="Such as 2h. Default: until `release`.")
@options.kubeconfig
@options.context
@options.policy
@options.only_home
def command(name: str, reason: str, seconds: float | None, **where: Any) -> None:
    """Take a device out of service, for maintenance.

    Pods that hold it keep running. Run it again to change the reason or the end.
    """
    if not 0 < len(reason.strip()) <= _MAX_REASON:
        raise output.Failure(f"--reason needs 1 to {_MAX_REASON} characters")
    source = Source(**where)
    reading = source.read(Wanted([kinds.TAINT_RULE]))
    described = devices.describe_all(reading.cluster)
    device = devices.find_device(described, name)
    expires = math.ceil(time.time() + seconds) if seconds else None
    asyncio.run(_start(source, reading, Record(device, health.MAINTENANCE, reason, expires)))
    output.say(f"{device} is out of service until {quarantines.timestamp(expires) if expires else 'it is released'}.")
    if pods := [holder["pod"] for holder in described[device]["holders"] if holder["pod"]]:
        output.say(f"It is still held by {', '.join(pods)}.")


async def _start(source: Source, reading: Reading, record: Record) -> None:
    cluster, rules = reading.cluster, reading.snapshot.taint_rules
    location = new_location(cluster.policy.quarantine_method, Server(cluster.minor, rules), reading.home)
    async with calls.connect(source.kubeconfig, source.context) as api:
        uid = None
        for found in cluster.health.quarantines_of(record.device):
            location, uid = objects.location_of(found, rules), found.uid
            await objects.update(api, location, found, record)
        if not uid:
            if not (uid := await objects.create(api, location, record)):
                raise output.Failure(f"a quarantine of {record.device} has just begun: run this again")
            if location.namespace:
                await objects.allocate(api, location, record.device, afresh=False)
        message = f"device {record.device} is in maintenance: {record.message}"
        await api.post(
            *events.build(location.reference(record.device, uid), "QuarantineStarted", message, warning=False)
        )
