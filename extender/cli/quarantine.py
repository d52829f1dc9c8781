"""`quarantine`: takes devices out of service."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

import click

from extender.analysis import device_names, devices
from extender.analysis.snapshot import Reading, Wanted
from extender.cache.cluster import Cluster
from extender.cli import options, output
from extender.cli.snapshot import Source
from extender.controllers.quarantine import new_location
from extender.kube import api as calls
from extender.kube import claims as kube_claims
from extender.kube import quarantines as objects
from extender.kube.api import Api
from extender.kube.discovery import Server
from extender.kube.errors import ApiError
from extender.kube.quarantines import Location
from extender.telemetry import events
from policy.config import schema
from policy.devices import health, quarantine, withholding
from policy.devices.pools import Pool
from policy.model import kinds, quarantines
from policy.model.claims import ClaimKey
from policy.model.quarantines import Record
from policy.model.slices import DeviceId

_MAX_REASON = 500
_POLL_SECONDS = 1


def _seconds(value: str) -> float:
    if not 0 < (seconds := schema.parse_duration(value)) <= schema.MAX_QUARANTINE_SECONDS:
        raise ValueError("expected more than 0 and at most ten years")
    return seconds


@click.command("quarantine")
@click.argument("names", metavar="[DRIVER/POOL/DEVICE | UUID]...", nargs=-1)
@options.devices_of_nodes
@click.option("--reason", required=True, metavar="TEXT", help="Shown by `devices`, and in the Event.")
@click.option("--for", "seconds", type=_seconds, metavar="DURATION", help="Such as 2h. Default: until `release`.")
@click.option("--fault", is_flag=True, help="It is broken: mark it Unhealthy, which raises the alerts.")
@click.option("--evict", is_flag=True, help="Move the pods that hold it. This needs health.eviction.")
@click.option("--wait", is_flag=True, help="Return only once no claim holds it.")
@click.option("--timeout", type=_seconds, metavar="DURATION", help="With --wait, exit 1 after this long.")
@options.kubeconfig
@options.context
@options.policy
@options.only_home
def command(
    names: tuple[str, ...], nodes: tuple[str, ...], driver: str | None, reason: str, seconds: float | None, **more: Any
) -> None:
    """Take devices out of service, for maintenance or for a fault.

    Without --evict or --fault, pods that hold them keep running. Run it again to change the reason or the end.
    A card's partitions go with it. A name that is unknown stops none of the others, and makes the exit code 2.
    """
    fault, evict, wait, timeout = (more.pop(key) for key in ("fault", "evict", "wait", "timeout"))
    if not 0 < len(reason.strip()) <= _MAX_REASON:
        raise output.Failure(f"--reason needs 1 to {_MAX_REASON} characters")
    if not (names or nodes) or (timeout and not wait):
        raise click.UsageError("--timeout needs --wait" if names or nodes else "name the devices, or give --node")
    source = Source(**more)
    reading = source.read(Wanted([kinds.TAINT_RULE], only_slices=not wait))
    cluster = reading.cluster
    if evict and not cluster.policy.eviction.enabled:
        raise output.Failure(f"--evict needs health.eviction.enabled, which is off in {reading.policy}")
    named, of_nodes, problems = device_names.choose(
        cluster.inventory, devices.describe_all(cluster), names, nodes, driver
    )
    chosen = list(dict.fromkeys(named + of_nodes))
    expires = math.ceil(time.time() + seconds) if seconds else None
    records = [Record(d, health.FAULT if fault else health.MAINTENANCE, reason, expires, evict=evict) for d in chosen]
    failed = asyncio.run(_start_all(source, reading, records))
    problems += [f"{device} could not be taken out of service: {error}" for device, error in failed.items()]
    if wait and (started := [device for device in chosen if device not in failed]):
        try:
            _wait(source, started, time.monotonic() + (timeout or math.inf))
        except output.Failure as failure:
            raise output.Failure("; ".join([failure.message, *problems])) if problems else failure from None
    if problems:
        raise output.Failure("; ".join(problems))


async def _start_all(source: Source, reading: Reading, records: list[Record]) -> dict[DeviceId, ApiError]:
    """Returns the errors. One device's does not stop the others."""
    cluster, failed = reading.cluster, {}
    to_allocate = _to_allocate(reading, {record.device for record in records})
    async with calls.connect(source.kubeconfig, source.context) as api:
        for asked in records:
            device, standing = asked.device, cluster.health.active(asked.device)
            if (record := quarantine.by_hand(asked, standing)).source != asked.source:
                output.say(f"{device} is in maintenance already, and stays so.")
                if record == standing:
                    continue
            try:
                await _start(api, reading, record, device in to_allocate)
            except ApiError as error:
                failed[device] = error
                continue
            until = quarantines.timestamp(record.expires) if record.expires else "it is released"
            output.say(f"{device} is out of service until {until}.")
            if others := [other.name for other in cluster.inventory.with_overlapping(device)[1:]]:
                output.say(f"So are the devices that share its hardware: {output.some(others)}.")
            if pods := _holders(cluster, [device]):
                output.say(f"It is still held by {', '.join(pods)}.")
    return failed


def _to_allocate(reading: Reading, chosen: set[DeviceId]) -> set[DeviceId]:
    """The new placeholders that we allocate ourselves. The extender sees to the rest, and to a card's partitions."""
    cluster, found = reading.cluster, set[DeviceId]()
    for pool_id in () if kinds.CLAIM.plural in reading.forbidden else {device.pool for device in chosen}:
        earlier = {q.record.device.name for q in cluster.health.quarantines.get(pool_id, ())}
        new = {device.name for device in chosen if device.pool == pool_id} - earlier
        names = withholding.to_allocate(cluster.inventory.pools.get(pool_id) or Pool(pool_id), earlier | new)
        found |= {DeviceId(pool_id, name) for name in names & new}
    return found


async def _start(api: Api, reading: Reading, record: Record, allocate: bool) -> None:
    """A user who may not see taint rules or others' claims makes only a placeholder, for the extender to allocate."""
    cluster, device = reading.cluster, record.device
    rules = None if kinds.TAINT_RULE.plural in reading.forbidden else reading.snapshot.taint_rules
    new = new_location(cluster.policy.quarantine_method, Server(cluster.minor, rules), reading.home)
    for location in [objects.location_of(found, rules) for found in cluster.health.quarantines_of(device)] or [new]:
        uid = await objects.put(api, location, record)
    if allocate and location.namespace:
        await objects.allocate(api, location, device)
    await _announce(api, location, uid, record)


async def _announce(api: Api, location: Location, uid: str, record: Record) -> None:
    fault = record.source == health.FAULT
    message = f"device {record.device} is {'quarantined' if fault else 'in maintenance'}: {record.message}"
    await api.post(*events.build(location.reference(record.device, uid), "QuarantineStarted", message, warning=fault))


def _wait(source: Source, chosen: list[DeviceId], until: float) -> None:
    """The whole cluster is read again only when a claim has let go."""
    while claims := _claims_on(cluster := source.read(Wanted()).cluster, chosen):
        holders = output.some(_holders(cluster, chosen) or [f"claim {'/'.join(key)}" for key in claims])
        output.say(f"Waiting for {holders}.")
        if not asyncio.run(_one_changes(source, cluster, claims, until)):
            raise output.Failure(f"the time is up, and {holders} still hold devices: see their Events", 1)
    output.say(f"{'The device is' if len(chosen) == 1 else f'All {len(chosen)} devices are'} free.")


def _claims_on(cluster: Cluster, chosen: list[DeviceId]) -> list[ClaimKey]:
    return sorted(
        {use.claim for d in _hardware(cluster, chosen) for use in cluster.inventory.uses(d) if not use.placeholder}
    )


def _holders(cluster: Cluster, chosen: list[DeviceId]) -> list[str]:
    return sorted({str(pod) for device in _hardware(cluster, chosen) for pod in cluster.holders_of(device)})


def _hardware(cluster: Cluster, chosen: list[DeviceId]) -> set[DeviceId]:
    return {part for device in chosen for part in cluster.inventory.with_overlapping(device)}


async def _one_changes(source: Source, cluster: Cluster, keys: list[ClaimKey], until: float) -> bool:
    async with calls.connect(source.kubeconfig, source.context) as api:
        while time.monotonic() < until:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(ApiError):
                for key in keys:
                    fresh = await kube_claims.read(api, key)
                    if not fresh or fresh.results != cluster.claims.items[key].results:
                        return True
    return False
