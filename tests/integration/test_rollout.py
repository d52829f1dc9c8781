"""Observing, and changing the policy under a running extender."""

import asyncio

from extender.sandbox import objects
from tests.support import proxy as faults
from tests.support.cluster import CPU, GPU, quota


async def test_observing_needs_no_scheduler_of_its_own_and_writes_nothing(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.gpu_node("n2", objects.device("gpu-0"))
    proxy = await cluster.proxy()
    await cluster.start_extender(
        "--observe", proxy=proxy, policy={"drivers": [{"name": GPU, "unhealthySelector": "true"}]}
    )
    cluster.start_scheduler(extenders=[])
    await cluster.place("claimer", claimed=16)
    await cluster.place("plain", 16, nodeSelector={"kubernetes.io/hostname": "n1"})
    await cluster.reaches("overcommitted_nodes", 1)
    assert await cluster.metric("devices", health="Unhealthy") == 1
    assert proxy.writes() == []


async def test_with_a_scheduler_it_passes_all_writes_only_bindings_and_reports(cluster):
    await cluster.cpu_nodes("n1")
    proxy = await cluster.proxy()
    await cluster.start("--observe", proxy=proxy)
    await cluster.burst(4)
    await cluster.fills({"n1": 32})
    assert await cluster.metric("would_refuse_total", reason="Insufficient") == 4
    assert await cluster.call("prioritize", {"Pod": objects.pod("p", 1), "NodeNames": ["n1"]}) == []
    assert {path.partition("?")[0].rpartition("/")[2] for _, path in proxy.writes()} == {"binding"}
    await cluster.logged("would refuse")


async def test_observing_stands_in_no_pods_way_while_its_cache_is_unusable(cluster):
    await cluster.cpu_nodes("n1")
    proxy = await cluster.proxy()
    proxy.on("GET", r"/v1/nodes\?", faults.held_until(asyncio.Event()))
    await cluster.start("--observe", proxy=proxy, ready=False)
    await cluster.place("p", claimed=2)
    assert await cluster.metric("ready") == 0


async def test_the_policy_reloads_and_a_bad_one_keeps_the_old(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.start(policy={})
    await cluster.allocated_pod("p", "n1", [0, 1], nodeName="n1")  # A status entry of ours would fix its cost.
    await cluster.holds("n1", 2)
    cpu_device = "{cpu: {mapping: {deviceMultiplier: 3}}}"
    good = f"version: 1\ndrivers: [{{name: {CPU}, nodeAllocatableResources: {cpu_device}}}]"
    cluster.policy_file.write_text(good)
    await cluster.holds("n1", 6)
    cluster.policy_file.write_text("version: 1\ndirvers: []")
    await cluster.reaches("policy_valid", 0)
    await cluster.logged("dirvers: unknown key")
    await cluster.place("q", claimed=1)
    await cluster.holds("n1", 9)
    cluster.policy_file.write_text(good)
    await cluster.reaches("policy_valid", 1)


async def test_observing_counts_device_quota_refusals_in_a_burst(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.create(quota("q", {"requests.example.com/cpus": "2"}, "default"))
    pods = [await cluster.allocated_pod(f"p{n}", "n1", [n]) for n in range(5)]
    mappings = [{"name": "example.com/cpus", "deviceClassNames": [CPU]}]
    proxy = await cluster.proxy()
    policy = {"quota": {"enforce": True, "deviceClassMappings": mappings}}
    await cluster.start_extender("--observe", proxy=proxy, policy=policy)
    proxy.pause("pods")
    assert [await cluster.bind(pod, "n1") for pod in pods] == [""] * 5
    assert await cluster.metric("would_refuse_total", reason="QuotaExceeded") == 3
