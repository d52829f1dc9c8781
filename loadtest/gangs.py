"""Gangs of eight-GPU pods: how soon they are bound, how soon they preempt, and what they cost while they wait."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack

from loadtest import generator, preemption, relist, scheduling, waiting
from loadtest import rig as rigs
from loadtest.generator import Generator
from loadtest.latency import Probes
from loadtest.rig import Rig
from loadtest.scheduling import spread
from loadtest.throughput import ALL_ON
from policy.model.fields import Json

GANG, SINGLE, NATIVE = "gang", "no gang", "Kubernetes' gang"
_NODE = generator.LARGE[2]
_NATIVE_API = "scheduling.k8s.io/v1alpha2"


def starting(size: int, repeats: int) -> Json:
    """From the scheduler's start until the last pod is bound. Kubernetes' own gang is left out unless this is 1.36."""
    cluster = Generator(size, types=(_NODE,))
    hardware = list(cluster.hardware())
    with ExitStack() as stack:
        planes = dict.fromkeys((GANG, SINGLE), stack.enter_context(Rig(hardware)))
        if rigs.MINOR == 36:
            gates = f"{generator.GATES},GenericWorkload=true,GangScheduling=true"
            planes[NATIVE] = stack.enter_context(Rig(hardware, gates, [f"--runtime-config={_NATIVE_API}=true"]))
        seconds: dict[str, list[float]] = {name: [] for name in planes}
        for repeat in range(repeats):
            for name in random.Random(repeat).sample(list(planes), len(planes)):
                made = list(job(cluster, f"job-{repeat}", size, name))
                planes[name].store.put(made)
                seconds[name].append(asyncio.run(_start(planes[name], size, with_us=name != NATIVE)))
                planes[name].store.delete(made)
    others = {name: own for name, own in seconds.items() if name != GANG}
    return {
        "size": size,
        "seconds": {name: spread(own) for name, own in seconds.items()},
        "gangTo": {n: spread([a / b for a, b in zip(seconds[GANG], own, strict=True)]) for n, own in others.items()},
    }


def preempting(size: int) -> Json:
    """Two pods fill each node. The clock starts when the gang's last member is made, and victims end at once."""
    cluster = Generator(size, types=(_NODE,))
    *most, last = job(cluster, "urgent", size, GANG, priority=9)
    holders = list(preemption.holders(cluster, grace=0))
    with Rig([*cluster.hardware(), *holders, *most]) as rig:
        extender = rig.start_ours(ALL_ON, "--scheduler-name=dra-extender")
        rig.schedule_with(extender)
        waiting.until_idle(extender.process, seconds=3)

        async def submit() -> Json:
            async with (
                preemption.claims_following_pods(rig, holders) as ended,
                scheduling.bindings(rig, size) as landings,
            ):

                def plan() -> None:
                    rig.store.put([last])
                    while not ended:
                        time.sleep(0.05)

                began, bodies = time.monotonic(), Probes(cluster).bodies(claims=False)
                filters = await asyncio.to_thread(relist.filters_during, extender, bodies, plan)
                async for _ in landings:
                    pass
            seconds = {"secondsToFirstEviction": ended[0] - began, "secondsToLastBinding": time.monotonic() - began}
            return seconds | {"filtersUntilFirstEviction": filters}

        found = asyncio.run(submit())
        return {
            "size": size,
            "planningSeconds": rigs.metric(extender, "planning_seconds_sum"),
            "searches": rigs.metric(extender, "planning_seconds_count"),
            "evictions": rigs.metric(extender, "evictions_total"),
        } | found


def resting(nodes: int, gangs: int, seconds: float) -> Json:
    """Four nodes are free, and each gang needs five to eight. It is timed once the scheduler has tried every member."""
    cluster = Generator(nodes, types=(_NODE,))
    holders = [obj for obj in preemption.holders(cluster) if obj["metadata"]["name"] >= f"filler-{cluster.names[4]}"]
    jobs = [obj for n in range(gangs) for obj in job(cluster, f"job-{n}", 5 + n % 4, GANG)]
    with Rig([*cluster.hardware(), *holders, *jobs]) as rig:
        extender = rig.start_ours(ALL_ON, "--scheduler-name=dra-extender")
        waiting.until_idle(rig.schedule_with(extender), seconds=5)
        share = waiting.share_of_core(extender, seconds)
        return {
            "nodes": nodes,
            "waitingGangs": rigs.metric(extender, "waiting_gangs"),
            "restingCpuPercent": share * 100,
        }


async def _start(rig: Rig, pods: int, with_us: bool) -> float:
    """Our extender starts cold, as the scheduler does, but its start is not timed."""
    extender = rig.start_ours(ALL_ON) if with_us else None
    async with scheduling.bindings(rig, pods) as landings:
        began, scheduler = time.monotonic(), rig.schedule_with(extender)
        async for _ in landings:
            pass
        seconds = time.monotonic() - began
    for process in (scheduler, *([extender.process] if extender else [])):
        process.kill()
    return seconds


def job(cluster: Generator, name: str, size: int, kind: str, priority: int = 0) -> Iterator[Json]:
    """Each pod comes after its claim."""
    if kind == NATIVE:
        spec = {"schedulingPolicy": {"gang": {"minCount": size}}}
        metadata = {"name": name, "namespace": "default"}
        yield cluster.stamped({"apiVersion": _NATIVE_API, "kind": "PodGroup", "metadata": metadata, "spec": spec})
    for n in range(size):
        claim, pod = preemption.gpu_pod(cluster, f"{name}-{n}", _NODE.gpus, priority)
        if kind == GANG:
            pod["metadata"]["labels"]["dra-extender/gang"] = name
            pod["metadata"]["annotations"] = {"dra-extender/gang-size": str(size)}
        elif kind == NATIVE:
            pod["spec"]["schedulingGroup"] = {"podGroupName": name}
        yield from (claim, pod)
