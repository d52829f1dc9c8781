"""What the real kube-scheduler achieves: refused binds, and the time to find one free node."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import orjson

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import Client
from extender.sandbox.plane import Extender
from loadtest import rig as rigs
from loadtest.generator import CPU, Generator
from loadtest.rig import Rig
from policy.model.fields import Json


def refusals(nodes: int, repeats: int) -> Json:
    """Pods a quarter of a node in size, half of them through a claim, fill the cluster to 90%."""
    stamped, pods = Generator(0).stamped, int(nodes * 4 * 0.9)
    devices = [objects.device(f"cpudev{n:03}") for n in range(16)]
    names = [f"n{n}" for n in range(nodes)]
    hardware = [
        objects.device_class(CPU),
        *map(objects.node, names),
        *(objects.resource_slice(n, CPU, devices) for n in names),
    ]
    burst = [objects.claim(f"p{n}", objects.request(CPU, 4)) for n in range(0, pods, 2)]
    burst += [objects.pod(f"p{n}", 4) if n % 2 else objects.pod(f"p{n}", claims=[f"p{n}"]) for n in range(pods)]
    refused = 0.0
    with Rig(map(stamped, hardware), gates="") as rig:
        for _ in range(repeats):
            rig.store.put(map(stamped, burst))
            extender = rig.start_ours()
            asyncio.run(_schedule(rig, extender, pods))
            refused += rigs.metric(extender, "binds_total", result="refused")
            extender.process.kill()
            rig.store.delete(burst)
    return {"nodes": nodes, "bound": pods * repeats, "refused": refused, "share": refused / (pods * repeats + refused)}


def waking(nodes: int, pods: int) -> Json:
    """From a pod's creation to its Binding, when only the extender knows that all nodes but one are full."""
    hardware = (objects.node(f"n{n}", 4 + pods if n == nodes // 2 else 4) for n in range(nodes))

    async def place(kubeconfig: str) -> list[float]:
        async with calls.connect(kubeconfig) as api:
            client, seconds = Client(api), []
            for n in range(pods + 1):
                began = time.monotonic()
                await client.create(objects.pod(f"p{n}", "500m"))
                await client.bound(f"p{n}")
                seconds.append(time.monotonic() - began)
            return seconds[1:]  # The first also waited for the scheduler to start.

    with Rig(map(Generator(0).stamped, hardware), gates="") as rig:
        rig.schedule_with(rig.start_ours({"reserve": {"cpu": 4}}))
        return {"nodes": nodes, "seconds": spread(asyncio.run(place(str(rig.kubeconfig))))}


def spread(values: list[float]) -> Json:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "runs": values}


@asynccontextmanager
async def bindings(rig: Rig, pods: int) -> AsyncIterator[AsyncIterator[None]]:
    """Something to iterate over, once for each of the next pods to be bound."""

    async def landings(version: str) -> AsyncIterator[None]:
        """A server that has been suspended may take us for too slow, and end the watch."""
        seen = 0
        while True:
            query: calls.Query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": version}
            async with api.lines(where, query, 900) as lines:
                async for event in (orjson.loads(line) async for line in lines):
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] == "ADDED":
                        yield
                        if (seen := seen + 1) == pods:
                            return

    async with calls.connect(str(rig.kubeconfig)) as api:
        where = "/api/v1/namespaces/default/pods"
        yield landings((await api.get(where, {"limit": 1}))["metadata"]["resourceVersion"])


async def _schedule(rig: Rig, extender: Extender, pods: int) -> None:
    async with bindings(rig, pods) as landings:
        scheduler = rig.schedule_with(extender)
        async for _ in landings:
            pass
    scheduler.kill()
