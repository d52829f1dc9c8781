"""Pods of mixed priorities arrive and end. Everything is checked from the API server's own history."""

import asyncio
import json
import random
import re
from collections import Counter
from contextlib import suppress

import pytest

from extender.kube.errors import ApiError
from extender.sandbox.client import until

NODES, CPUS = ["n1", "n2", "n3", "n4"], 12
PRIORITIES = {"low": 10, "mid": 100, "high": 1000}


class History:
    """Plays the kubelets, and checks every state that the cluster passes through."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.sizes, self.priorities, self.placed = {}, {}, {}
        self.ever_bound, self.overcommits = set(), []
        self.changes = 0
        self._stopping = {}

    def used(self):
        used = Counter()
        for name, node in self.placed.items():
            used[node] += self.sizes[name]
        return used

    async def follow(self):
        async with self.cluster.api.lines("/api/v1/namespaces/default/pods", {"watch": "true"}, 600) as lines:
            async for line in lines:
                event = json.loads(line)
                self._note(event["object"], gone=event["type"] == "DELETED")

    def _note(self, pod, gone):
        name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
        self.changes += 1
        if gone:
            self.placed.pop(name, None)
        elif node:
            self.placed[name] = node
            self.ever_bound.add(name)
            if self.used()[node] > CPUS:
                self.overcommits.append((node, dict(self.placed)))
            if "deletionTimestamp" in pod["metadata"] and name not in self._stopping:
                self._stopping[name] = asyncio.create_task(self._stop(pod))

    async def _stop(self, pod):
        await asyncio.sleep(0.5)
        with suppress(ApiError):
            await self.cluster.delete(pod)

    async def at_rest(self):
        before = self.changes
        await asyncio.sleep(12)  # Longer than the scheduler's longest backoff.
        return self.changes == before


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.long
async def test_no_overcommit_no_eviction_in_vain_and_nobody_waits_who_fits(cluster, seed):
    chance, history = random.Random(seed), History(cluster)
    await cluster.cpu_nodes(*NODES, cpus=CPUS, devices=32)
    await cluster.start()
    following = asyncio.create_task(history.follow())
    for step in range(90):
        if history.placed and chance.random() < 0.3:
            with suppress(ApiError):
                await cluster.delete(await cluster.pod(chance.choice(sorted(history.placed))))
        else:
            name, size, priority = f"p{step}", chance.randint(1, 6), chance.choice(list(PRIORITIES))
            history.sizes[name], history.priorities[name] = size, PRIORITIES[priority]
            await cluster.add(name, **{chance.choice(["cpu", "claimed"]): size}, priorityClassName=priority)
        await asyncio.sleep(chance.random() * 0.3)
    await until(history.at_rest, "the cluster to come to rest", 240)
    assert not following.done()
    following.cancel()

    assert history.overcommits == []
    used = history.used()
    assert +used == +Counter(await cluster.usage())
    for name in await cluster.waiting():
        for node in NODES:
            rivals = [
                p for p, n in history.placed.items() if n == node and history.priorities[p] >= history.priorities[name]
            ]
            assert sum(map(history.sizes.get, rivals)) + history.sizes[name] > CPUS, f"{name} could have {node}"

    evictions = [
        (event["involvedObject"]["name"], re.search(r"default/(\S+)", event["message"])[1])
        for event in await cluster.events("Preempted")
        if event["source"].get("component") == "dra-extender" and "default/" in event["message"]
    ]
    assert evictions
    assert len({victim for victim, _ in evictions}) == len(evictions)
    for victim, preemptor in evictions:
        assert history.priorities[victim] < history.priorities[preemptor]
        # A still higher priority may take the room, as it may under the stock scheduler.
        assert preemptor in history.ever_bound or history.priorities[preemptor] < max(PRIORITIES.values()), victim
