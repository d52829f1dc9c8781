"""What the real kube-scheduler achieves: throughput, refused binds, and the time to find one free node."""

import asyncio
import statistics
import time
from collections.abc import Callable

import orjson
import psutil

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import Client
from extender.sandbox.plane import Extender
from loadtest import rig as rigs
from loadtest.generator import CPU, Generator
from loadtest.rig import Rig
from policy.model.fields import Json

STOCK, NOOP, OURS = CONTENDERS = ("stock", "no-op", "dra-extender")
_WARM_UP = 0.1
"""The share of each run that is left out, while the scheduler fills its own caches."""


def throughput(nodes: int, pods: int, repeats: int) -> Json:
    """Only one contender's processes run at a time, each from a cold start, and their order rotates."""
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    processor: dict[str, list[float]] = {NOOP: [], OURS: []}
    cluster = Generator(nodes)
    with rigs.filled(cluster.hardware()) as rig:
        for repeat in range(repeats):
            burst = [obj for n in range(pods) for obj in cluster.pending(n, "default", claims=n % 2 == 0)]
            for name in CONTENDERS[repeat % 3 :] + CONTENDERS[: repeat % 3]:
                rig.put(burst)
                extender = rig.start_ours() if name == OURS else rig.start_noop() if name == NOOP else None
                before = _processor_seconds(extender)
                times = _schedule(rig, extender, pods)[int(pods * _WARM_UP) :]
                rates[name].append((len(times) - 1) / (times[-1] - times[0]))
                if extender:
                    processor[name].append((_processor_seconds(extender) - before) / pods * 1000)
                    extender.process.kill()
                rig.delete(burst)
    ratios = [ours / noop for ours, noop in zip(rates[OURS], rates[NOOP], strict=True)]
    return {
        "nodes": nodes,
        "pods": pods,
        "podsPerSecond": {name: spread(values) for name, values in rates.items()},
        "extenderCpuMsPerPod": {name: spread(values) for name, values in processor.items()},
        "toNoop": spread(ratios),
    }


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
    with rigs.filled(map(stamped, hardware), gates="") as rig:
        for _ in range(repeats):
            rig.put(map(stamped, burst))
            extender = rig.start_ours()
            _schedule(rig, extender, pods)
            refused += rigs.metric(extender, "binds_total", result="refused")
            extender.process.kill()
            rig.delete(burst)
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

    with rigs.filled(map(Generator(0).stamped, hardware), gates="") as rig:
        rig.start_scheduler(rig.start_ours({"reserve": {"cpu": 4}}))
        return {"nodes": nodes, "seconds": spread(asyncio.run(place(str(rig.sandbox.kubeconfig))))}


def spread(values: list[float]) -> Json:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "runs": values}


def _schedule(rig: Rig, extender: Extender | None, pods: int) -> list[float]:
    """When each pod was bound."""
    scheduler = []
    times = asyncio.run(_bindings(rig, pods, lambda: scheduler.append(rig.start_scheduler(extender))))
    scheduler[0].kill()
    return times


async def _bindings(rig: Rig, pods: int, start: Callable[[], None]) -> list[float]:
    times: list[float] = []
    async with calls.connect(str(rig.sandbox.kubeconfig)) as api:
        where = "/api/v1/namespaces/default/pods"
        version = (await api.get(where, {"limit": 1}))["metadata"]["resourceVersion"]
        query: calls.Query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": version}
        async with api.lines(where, query, 900) as lines:
            start()
            async for line in lines:
                if orjson.loads(line)["type"] == "ADDED":
                    times.append(time.monotonic())
                if len(times) == pods:
                    return times
    raise RuntimeError(f"the watch ended after {len(times)} of {pods} pods")


def _processor_seconds(extender: Extender | None) -> float:
    return sum(psutil.Process(extender.process.child.pid).cpu_times()[:2]) if extender else 0
