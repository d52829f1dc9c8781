"""Scenarios that need only a cluster with our scheduler in it. The sandbox and kind both run them."""

import json

from extender.sandbox.client import until

ANNOTATION = "dra-extender/claim-statuses"


async def test_a_burst_fills_every_node_and_overfills_none(cluster):
    nodes = [f"n{n}" for n in range(5)]
    await cluster.cpu_nodes(*nodes)
    await cluster.burst(20)
    await cluster.fills(dict.fromkeys(nodes, 16))
    assert sum("nodeName" in pod["spec"] for pod in await cluster.pods()) == 20


async def test_a_plain_pod_waits_for_a_node_that_claims_have_filled(cluster):
    await cluster.cpu_nodes("n1", cpus=4)
    holder = await cluster.place("holder", claimed=4)
    (claim,) = await cluster.claims_of(holder)
    entry = {"resourceClaimName": claim["metadata"]["name"], "containers": ["app"]}
    mapping = [{"name": "cpu", "quantity": "4"}]
    assert json.loads(holder["metadata"]["annotations"][ANNOTATION]) == [entry | {"mapping": mapping}]

    await cluster.add("plain", 1)
    await cluster.rejected("plain", "Insufficient cpu")
    await cluster.delete(holder)
    await cluster.bound("plain")


async def test_priority_preempts_a_pod_whose_cpus_are_claimed(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    victim = await cluster.place("low", claimed=4, priorityClassName="low")
    await cluster.place("mid", claimed=4, priorityClassName="mid")
    await cluster.add("high", 4, priorityClassName="high")
    assert await until(cluster.terminating, "an eviction") == ["low"]
    await cluster.delete(victim)
    await cluster.bound("high")
    assert await cluster.terminating() == []


async def test_the_next_pod_gets_the_neighbour_of_a_failed_gpu(cluster):
    await cluster.gpu_node("n1")
    first = await cluster.place("first", templates=["gpu"])
    assert await cluster.devices_of(first) == ["gpu-0"]
    await cluster.report(first, "Unhealthy")
    await until(cluster.quarantines, "the quarantine")
    await cluster.remove(first)
    assert await cluster.devices_of(await cluster.place("second", templates=["gpu"])) == ["gpu-1"]
