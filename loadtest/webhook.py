"""What creating a pod costs through our webhook, through one that does nothing, and through none."""

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import count

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import Client, until
from extender.sandbox.plane import Extender
from loadtest import generator, latency
from loadtest import rig as rigs
from loadtest.etcd import Etcd
from loadtest.generator import Generator
from loadtest.rig import Rig
from policy.model.fields import Json

SLICES_PER_SECOND = 1
"""Each loses a device, which makes the webhook price its claims anew."""
_NAMESPACES = ("none", "no-op", "ours")
_HAS_CLAIMS = "size(object.spec.?resourceClaims.orValue([])) > 0"


def measure(nodes: int, pods: int) -> Json:
    """Every pod has a claim. Each contender has a namespace, and they are called in turn."""
    cluster = Generator(nodes)
    hardware = list(cluster.hardware())
    made = {name: [Generator(0, seed=n).pending(n, name, claims=True) for n in range(pods)] for name in _NAMESPACES}
    namespaces = [cluster.stamped({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n}}) for n in made]
    with Rig([*namespaces, *hardware, *(claim for own in made.values() for claim, _ in own)]) as rig:
        ours = rig.start_our_webhook()
        asyncio.run(register(rig, ours, "ours"))
        asyncio.run(register(rig, rig.start_noop_webhook(), "no-op"))
        store, republished = Etcd(rig.etcd_url), _republished(hardware)
        with latency.repeatedly(lambda: store.put([next(republished)]), 1 / SLICES_PER_SECOND):
            seconds = asyncio.run(_create(rig, [[pod for _, pod in own] for own in made.values()]))
        mirrored, peak = rigs.metric(ours, "webhook_admissions_total", result="mirrored"), rigs.peak_mib(ours.process)
        spent, reviews = (rigs.metric(ours, f"webhook_duration_seconds_{part}") for part in ("sum", "count"))
    timed = {name: own[pods // 5 :] for name, own in zip(made, seconds, strict=True)}
    found = {name: latency.percentiles(own) | {"mean": statistics.mean(own) * 1e6} for name, own in timed.items()}
    return {
        "nodes": nodes,
        "mirrored": mirrored,
        "peakMiB": peak,
        "meanReviewUs": spent / reviews * 1e6,
        "microseconds": found,
        "toNoop": {key: value / found["no-op"][key] for key, value in found["ours"].items()},
    }


def stored_configuration(namespace: str) -> Json:
    """Enough of what `register` creates to delete it."""
    return objects.webhook_configuration(namespace, "", b"", namespace)


async def register(rig: Rig, webhook: Extender, namespace: str, route_all: bool = False) -> None:
    """As in the chart, only pods with claims reach it unless it routes all. Returns once the API server calls it."""
    configuration = objects.webhook_configuration(namespace, webhook.url, rig.ca.read_bytes(), namespace)
    if not route_all:
        configuration["webhooks"][0]["matchConditions"] = [{"name": "has-claims", "expression": _HAS_CLAIMS}]
    async with calls.connect(str(rig.kubeconfig)) as api:
        client = Client(api)
        await client.create(configuration)

        async def called() -> bool:
            await client.dry_run(objects.pod("probe", claims=["probe"], namespace=namespace))
            return rigs.metric(webhook, "webhook_admissions_total") > 0

        await until(called, "the API server to call the webhook")


async def _create(rig: Rig, pods: Sequence[Sequence[Json]]) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in pods]
    async with calls.connect(str(rig.kubeconfig)) as api:
        client = Client(api)
        for alike in zip(*pods, strict=True):
            for own, pod in zip(seconds, map(generator.as_submitted, alike), strict=True):
                began = time.perf_counter()
                await client.create(pod)
                own.append(time.perf_counter() - began)
    return seconds


def _republished(hardware: Sequence[Json]) -> Iterator[Json]:
    slices = [obj for obj in hardware if obj["kind"] == "ResourceSlice"]
    for generation in count(2):
        changed = slices[generation % len(slices)]
        changed["spec"]["pool"]["generation"] = generation
        changed["spec"]["devices"] = changed["spec"]["devices"][1:]
        yield changed
