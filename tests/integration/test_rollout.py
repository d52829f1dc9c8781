"""Observing, and changing the policy under a running extender."""

import asyncio

from extender.sandbox import objects
from tests.support import proxy as faults
from tests.support.stage import CPU, GPU


async def test_observing_needs_no_scheduler_of_its_own_and_writes_nothing(world):
    await world.cpu_nodes("n1")
    await world.gpu_node("n2", objects.device("gpu-0"))
    proxy = await world.proxy()
    await world.start_extender(
        "--observe", proxy=proxy, policy={"drivers": [{"name": GPU, "unhealthySelector": "true"}]}
    )
    world.start_scheduler(extenders=[])
    await world.place("claimer", claimed=16)
    await world.place("plain", 16, nodeSelector={"kubernetes.io/hostname": "n1"})
    await world.reaches("overcommitted_nodes", 1)
    assert await world.metric("devices", health="Unhealthy") == 1
    assert proxy.writes() == []


async def test_with_a_scheduler_it_passes_all_writes_only_bindings_and_reports(world):
    await world.cpu_nodes("n1")
    proxy = await world.proxy()
    await world.start("--observe", proxy=proxy)
    await world.burst(4)
    await world.fills({"n1": 32})
    assert await world.metric("would_refuse_total", reason="Insufficient") == 4
    assert await world.call("prioritize", {"Pod": objects.pod("p", 1), "NodeNames": ["n1"]}) == []
    assert {path.partition("?")[0].rpartition("/")[2] for _, path in proxy.writes()} == {"binding"}
    await world.logged("would refuse")


async def test_observing_stands_in_no_pods_way_while_its_cache_is_unusable(world):
    await world.cpu_nodes("n1")
    proxy = await world.proxy()
    proxy.on("GET", r"/v1/nodes\?", faults.held_until(asyncio.Event()))
    await world.start("--observe", proxy=proxy, ready=False)
    await world.place("p", claimed=2)
    assert await world.metric("ready") == 0


async def test_the_policy_reloads_and_a_bad_one_keeps_the_old(world):
    await world.cpu_nodes("n1")
    await world.start(policy={})
    await world.place("p", claimed=2)
    await world.holds("n1", 2)
    worth = "{cpu: {mapping: {deviceMultiplier: 3}}}"
    good = f"version: 1\ndrivers: [{{name: {CPU}, nodeAllocatableResources: {worth}}}]"
    world.policy_file.write_text(good)
    await world.holds("n1", 6)
    world.policy_file.write_text("version: 1\ndirvers: []")
    await world.reaches("policy_valid", 0)
    await world.logged("dirvers: unknown key")
    await world.place("q", claimed=1)
    await world.holds("n1", 9)
    world.policy_file.write_text(good)
    await world.reaches("policy_valid", 1)
