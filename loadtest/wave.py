"""As many urgent pods at once as there are full nodes, and how long a plain pod waits meanwhile."""

import asyncio
import time

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import Client
from loadtest import generator, preemption, scheduling, waiting
from loadtest.generator import Generator
from loadtest.rig import Rig, metric, processor_seconds
from loadtest.scheduling import spread
from loadtest.throughput import ALL_ON, OURS, STOCK
from policy.model import kinds
from policy.model.fields import Json

STOCK_GPUS = "stock, with the GPU pods"
_NODE = generator.LARGE[2]
_PER_NODE = 4
_PAUSE_SECONDS = 1


def measure(nodes: int) -> Json:
    """Each urgent pod needs one victim's room: its CPUs from the stock scheduler, or its two GPUs from us.

    The stock scheduler also gets the GPU pods. It starts none, but shows how long it takes just to try each once.
    """
    return {"nodes": nodes} | {name: _wave(nodes, name) for name in (STOCK, STOCK_GPUS, OURS)}


def _wave(nodes: int, name: str) -> Json:
    cluster = Generator(nodes, types=(_NODE,))
    holders = list(preemption.holders(cluster, _PER_NODE, grace=0))
    urgent = [preemption.gpu_pod(cluster, f"urgent-{n}", _NODE.gpus // _PER_NODE, 9) for n in range(nodes)]
    if name == STOCK:
        cpus = _NODE.cpus // _PER_NODE - 1
        urgent = [[cluster.stamped(objects.pod(f"urgent-{n}", cpus, priority=9))] for n in range(nodes)]
    with Rig([*cluster.hardware(), *holders]) as rig:
        extender = rig.start_ours(ALL_ON, "--scheduler-name=dra-extender") if name == OURS else None
        waiting.until_idle(scheduler := rig.schedule_with(extender), seconds=2)
        programs = {"etcd": rig.etcd, "apiserver": rig.apiserver, "scheduler": scheduler}
        programs |= {"extender": extender.process} if extender else {}
        before = {program: processor_seconds(process) for program, process in programs.items()}
        found = asyncio.run(_race(rig, holders, urgent, starts=name != STOCK_GPUS))
        return found | {
            "cpuSeconds": {program: processor_seconds(programs[program]) - used for program, used in before.items()},
            "refusedBinds": metric(extender, "binds_total", result="refused") if extender else 0,
        }


async def _race(rig: Rig, holders: list[Json], urgent: list[list[Json]], starts: bool) -> Json:
    async with calls.connect(str(rig.kubeconfig)) as api, preemption.claims_following_pods(rig, holders) as ended:
        client, waits = Client(api), list[float]()
        await api.post("/api/v1/namespaces", {"metadata": {"name": "plain"}})

        async def probe() -> None:
            name, began = f"plain-{len(waits)}", time.monotonic()
            await client.create(objects.pod(name, "1m", namespace="plain"))
            while not (await client.get(kinds.POD, name, "plain"))["spec"].get("nodeName"):
                await asyncio.sleep(0.1)
            waits.append(time.monotonic() - began)

        async def all_bound() -> float | None:
            if not starts:
                return None
            async for _ in landings:
                pass
            return time.monotonic() - submitted

        async with scheduling.bindings(rig, len(urgent)) as landings:
            submitted, wave = time.monotonic(), asyncio.create_task(all_bound())
            await asyncio.to_thread(rig.store.put, [obj for made in urgent for obj in made])
            await probe()
            while not wave.done():
                await asyncio.sleep(_PAUSE_SECONDS)
                await probe()
        return {"seconds": await wave, "evictions": len(ended), "plainPodSeconds": spread(waits)}
