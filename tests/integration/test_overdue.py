"""Holds on whole nodes, and consolidation, behind the real scheduler. Deployments replace their pods at once."""

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from tests.integration.test_device_preemption import apps
from tests.integration.test_gang_scheduling import becomes
from tests.support.sandbox import HOME, STOCK

pytestmark = pytest.mark.gates("workloads")


async def fill(cluster, *counts, policy):
    """Node n runs so many one-GPU pods of the Deployment `on-n`, which could run on any node."""
    nodes = [f"n{n}" for n in range(len(counts))]

    async def label(node, *keys):
        await cluster.api.patch(path_of(objects.node(node)), {"metadata": {"labels": dict.fromkeys(keys, "")}})

    await cluster.gpu_nodes(*nodes)
    await cluster.start_usual(policy=policy)
    for node, count in zip(nodes, counts, strict=True):
        await label(node, node)
        await cluster.deploy(f"on-{node}", count, templates=["gpus-1"], nodeSelector={node: ""})
    await cluster.running(sum(counts))
    for node in nodes:
        await label(node, *nodes)


async def test_one_move_lets_a_large_pod_start_and_none_is_made_for_a_hopeless_one(cluster):
    await fill(cluster, 1, 5, 6, 7, policy={"consolidation": {"enabled": True, "after": "1s", "minRuntime": "1s"}})
    async with cluster.kubelets((1,)) as ended:
        for name in ("large", "second"):
            await cluster.add(name, templates=["gpus-8"], labels={"app": name}, scheduler=STOCK)
            assert (await cluster.bound("large"))["spec"]["nodeName"] == "n0"
        await becomes(cluster, {"large": 1, "on-n0": 1, "on-n1": 5, "on-n2": 6, "on-n3": 7})

        searches = await cluster.metric("planning_seconds_count")

        async def has_been_planned():
            return (
                await cluster.metric("waiting_pods") == 1 and await cluster.metric("planning_seconds_count") > searches
            )

        await cluster.cpu_nodes("news", devices=0)
        await until(has_been_planned, "a search for the second pod")
    assert (apps(ended), await cluster.terminating()) == ({"on-n0": 1}, [])
    assert len(await cluster.events("Consolidated")) == 1


async def test_a_held_node_empties_for_a_large_pod_although_small_ones_wait_and_across_a_restart(cluster):
    await fill(cluster, 3, 8, policy={"queueing": {"holdAfter": "1s"}})
    await cluster.add("large", templates=["gpus-8"], labels={"app": "large"}, scheduler=HOME)
    await until(lambda: cluster.events("NodesHeld"), "the hold")
    await cluster.add("small", templates=["gpus-1"], scheduler=HOME)
    await cluster.rejected("small", "held")
    assert {"nodes": ["n0"], "keepsOut": ["default/small"]} in [
        group["hold"] for group in (await cluster.cli_json("pending"))["groups"]
    ]
    await cluster.restart_extender()
    for pod in await cluster.pods():
        if pod["spec"].get("nodeName") == "n0":
            await cluster.remove(pod)
    await becomes(cluster, {"large": 1, "on-n1": 8})
    assert await cluster.metric("evictions_total") == 0
