"""Fills a cluster through the real API server and kube-scheduler."""

import asyncio
from collections import deque
from collections.abc import Sequence

import orjson

from extender.kube import api as calls
from extender.sandbox import client
from extender.verbs import configuration
from loadtest.fill import trace
from loadtest.fill.trace import Node, Pod
from loadtest.generator import GPU, Generator
from loadtest.rig import Rig
from loadtest.throughput import OURS
from policy.model.fields import Json

MOST_ALLOCATED = "MostAllocated"
_AT_ONCE = 20
"""So many pods wait at a time, which keeps the scheduler busy, and some of them in flight."""
_SECONDS = 3600


def fill(nodes: Sequence[Node], pods: Sequence[Pod], contender: str) -> Json:
    """Any contender but us and `MOST_ALLOCATED` is the stock scheduler. A pod that is refused once is deleted."""
    stamped = Generator(0).stamped
    made = [list(map(stamped, trace.manifests(f"pod-{n:05}", pod))) for n, pod in enumerate(pods)]
    claims = [claim for *own, _ in made for claim in own]
    with Rig([*map(stamped, trace.hardware(nodes)), *claims]) as rig:
        if contender == MOST_ALLOCATED:
            settings = configuration.scheduler("dra-extender", [], leader_elect=False)
            strategy = {"scoringStrategy": {"type": MOST_ALLOCATED}}
            settings["profiles"][0]["pluginConfig"] = [{"name": "NodeResourcesFit", "args": strategy}]
            rig.start_scheduler(settings)
        else:
            rig.schedule_with(rig.start_ours({"scoring": {"pack": [GPU]}}) if contender == OURS else None)
        placed = asyncio.run(_submit(rig, [own[-1] | {"status": {"phase": "Pending"}} for own in made]))
    return trace.outcome(nodes, pods, [placed[name] for name in sorted(placed)])


async def _submit(rig: Rig, pods: list[Json]) -> dict[str, bool]:
    """Whether each pod, by name, got a node."""
    waiting, placed = deque(pods), dict[str, bool]()
    async with calls.connect(str(rig.kubeconfig)) as api, asyncio.timeout(_SECONDS):
        where = "/api/v1/namespaces/default/pods"
        version = (await api.get(where))["metadata"]["resourceVersion"]
        rig.store.put([waiting.popleft() for _ in pods[:_AT_ONCE]])
        while len(placed) < len(pods):
            async with api.lines(where, {"watch": "true", "resourceVersion": version}, _SECONDS) as lines:
                async for pod in (orjson.loads(line)["object"] async for line in lines):
                    name, version = pod["metadata"]["name"], pod["metadata"]["resourceVersion"]
                    is_bound = "nodeName" in pod["spec"]
                    if name in placed or not (is_bound or "nodes are available" in client.failure(pod)):
                        continue
                    placed[name] = is_bound
                    rig.store.delete([] if is_bound else [pod])
                    rig.store.put([waiting.popleft()] if waiting else [])
                    if len(placed) == len(pods):
                        break
    return placed
