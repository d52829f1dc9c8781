"""An urgent pod that needs a whole node of a full cluster, while many that cannot preempt wait."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import product

import orjson

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import Client
from loadtest import generator, relist, waiting
from loadtest.etcd import Etcd
from loadtest.generator import GPU, Generator
from loadtest.latency import Probes
from loadtest.rig import Rig
from loadtest.scheduling import spread
from loadtest.throughput import ALL_ON
from policy.admission.routing import DEFAULT_SCHEDULER
from policy.model import kinds, pods
from policy.model.fields import Json

_NODE = generator.LARGE[2]
_PROFILE = "tried-earlier"
"""The waiting pods' scheduler. It does not run, as one attempt for each on every node would take hours."""
_OURS, _AGAIN = "dra-extender", "dra-extender, for a pod like the last"
_ATTEMPT = "the scheduler's failed attempt"
"""We learn of the pod from that attempt, so its time is part of ours."""
_FAILED = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes: cannot allocate all claims"}


def measure(nodes: int, waiters: int, repeats: int, rest_seconds: float) -> Json:
    """Two pods fill each node's GPUs and CPUs. The stock scheduler preempts for the CPUs, and we for the GPUs.

    Each turn has a new kind of claim, so our first search has to count every node's devices. A second pod follows.
    """
    cluster = Generator(nodes, types=(_NODE,))
    seconds: dict[str, list[float]] = {DEFAULT_SCHEDULER: [], _OURS: [], _AGAIN: [], _ATTEMPT: []}
    with Rig([*cluster.hardware(), *holders(cluster), *_waiters(cluster, waiters)]) as rig:
        extender = rig.start_ours(ALL_ON, "--scheduler-name=dra-extender", f"--scheduler-name={_PROFILE}")
        waiting.until_idle(extender.process)
        rest = waiting.share_of_core(extender, rest_seconds)
        rig.schedule_with(extender)
        rig.schedule_with(None, DEFAULT_SCHEDULER)
        asyncio.run(_race(rig, {name: [] for name in seconds}, range(1)))  # It also waits for the schedulers to start.
        bodies = Probes(cluster).bodies(claims=False)
        filters = relist.filters_during(
            extender, bodies, lambda: asyncio.run(_race(rig, seconds, range(1, repeats + 1)))
        )
    return {
        "nodes": nodes,
        "waiting": waiters,
        "restingCpuPercent": rest * 100,
        "secondsToFirstEviction": {name: spread(values) for name, values in seconds.items()},
        "oursToStock": _ratios(seconds[_OURS], seconds[DEFAULT_SCHEDULER]),
        "attemptToStock": _ratios(seconds[_ATTEMPT][::2], seconds[DEFAULT_SCHEDULER]),
        "oursToAttempt": _ratios(seconds[_OURS], seconds[_ATTEMPT][::2]),
        "againToAttempt": _ratios(seconds[_AGAIN], seconds[_ATTEMPT][1::2]),
        "filters": filters,
    }


def _ratios(some: list[float], others: list[float]) -> Json:
    return spread([one / other for one, other in zip(some, others, strict=True)])


async def _race(rig: Rig, seconds: dict[str, list[float]], turns: range) -> None:
    async with calls.connect(str(rig.kubeconfig)) as api:
        client, where = Client(api), "/api/v1/pods"
        if not turns[0]:
            await api.post("/api/v1/namespaces", {"metadata": {"name": "fillers"}})
            await api.post("/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "urgent"}, "value": 9})
        for turn, (n, racer) in product(turns, enumerate((DEFAULT_SCHEDULER, _OURS, _AGAIN))):
            name, ours = f"urgent-{turn}-{n}", racer != DEFAULT_SCHEDULER
            scheduler = _OURS if ours else DEFAULT_SCHEDULER
            await client.create(objects.claim(name, objects.request(GPU, _NODE.gpus) | {"name": f"r{turn}"}))
            needs: Json = {"claims": [name]} if ours else {"cpu": _NODE.cpus}
            version = (await api.get(where, {"limit": 1}))["metadata"]["resourceVersion"]
            async with api.lines(where, {"watch": "true", "resourceVersion": version}, 900) as lines:
                began, times, failed = time.monotonic(), dict[str, float](), math.inf
                await client.create(objects.pod(name, scheduler=scheduler, priorityClassName="urgent", **needs))
                async for line in lines:
                    pod, taken = pods.parse_pod(orjson.loads(line)["object"]), time.monotonic() - began
                    if pod.terminating and pod.node:
                        times.setdefault(pod.name, taken)
                    if pod.name == name and pod.pending and pod.pending.lacks_devices:
                        failed = min(failed, taken)
                    if len(times) == 2:
                        break
            seconds[racer].append(min(times.values()))
            seconds[_ATTEMPT] += [failed] * ours
            # The node goes, so that the next pod cannot take these victims' room.
            await client.delete(await client.pod(name))
            victim = await client.pod(min(times), "fillers")
            await client.delete(await client.get(kinds.NODE, victim["spec"]["nodeName"]))
            await asyncio.sleep(1)


def holders(cluster: Generator, per_node: int = 2, grace: int = 3600) -> Iterator[Json]:
    """Running pods, each after its claim, that share out every node's GPUs and nearly all its CPUs."""
    gpus = _NODE.gpus // per_node
    for node, turn in ((node, turn) for node in cluster.names for turn in range(per_node)):
        claim, pod = cluster.filler(node, turn, 1, claims=True)
        pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = str(_NODE.cpus // per_node - 1)
        pod["spec"]["terminationGracePeriodSeconds"] = grace
        claim["spec"]["devices"]["requests"] = [objects.request(GPU, gpus)]
        results = [
            {"request": "r", "driver": GPU, "pool": node, "device": f"gpu-{gpus * turn + n}"} for n in range(gpus)
        ]
        claim["status"]["allocation"]["devices"]["results"] = results
        yield from (claim, pod)


def gpu_pod(cluster: Generator, name: str, gpus: int, priority: int) -> list[Json]:
    """A pending pod, after its claim."""
    pod = objects.pod(name, 1, claims=[name], priority=priority) | {"status": {"phase": "Pending"}}
    return [cluster.stamped(objects.claim(name, objects.request(GPU, gpus))), cluster.stamped(pod)]


@asynccontextmanager
async def claims_following_pods(rig: Rig, made: list[Json]) -> AsyncIterator[list[float]]:
    """Frees the claim of each of these holders once it has gone, as no controller does. Gives the times."""
    claims = {obj["metadata"]["name"]: obj for obj in made if obj["kind"] == "ResourceClaim"}
    store, where, ended = Etcd(rig.etcd_url), "/api/v1/namespaces/fillers/pods", list[float]()

    async def follow(version: str) -> None:
        async with api.lines(where, {"watch": "true", "resourceVersion": version}, 900) as lines:
            async for event in (orjson.loads(line) async for line in lines):
                if event["type"] == "DELETED":
                    ended.append(time.monotonic())
                    store.put([claims[event["object"]["metadata"]["name"]] | {"status": {}}])

    async with calls.connect(str(rig.kubeconfig)) as api:
        await api.post("/api/v1/namespaces", {"metadata": {"name": "fillers"}})
        task = asyncio.create_task(follow((await api.get(where, {"limit": 1}))["metadata"]["resourceVersion"]))
        yield ended
        task.cancel()


def _waiters(cluster: Generator, count: int) -> Iterator[Json]:
    for n in range(count):
        claim, pod = cluster.pending(n, "waiting", claims=True)
        claim["spec"]["devices"]["requests"] = [objects.request(GPU, 1 + n % _NODE.gpus)]
        pod["spec"]["schedulerName"], pod["status"]["conditions"] = _PROFILE, [_FAILED]
        yield from (claim, pod)
