"""Scenarios that need only a cluster with our scheduler in it. The sandbox and kind both run them."""

import json

from extender.sandbox.client import until

ANNOTATION = "dra-extender/claim-statuses"


async def test_a_burst_fills_every_node_and_overfills_none(stage):
    nodes = [f"n{n}" for n in range(5)]
    await stage.cpu_nodes(*nodes)
    await stage.burst(20)
    await stage.fills(dict.fromkeys(nodes, 16))
    assert sum("nodeName" in pod["spec"] for pod in await stage.pods()) == 20


async def test_a_plain_pod_waits_for_a_node_that_claims_have_filled(stage):
    await stage.cpu_nodes("n1", cpus=4)
    holder = await stage.place("holder", claimed=4)
    (claim,) = await stage.claims_of(holder)
    entry = {"resourceClaimName": claim["metadata"]["name"], "containers": ["app"]}
    mapping = [{"name": "cpu", "quantity": "4"}]
    assert json.loads(holder["metadata"]["annotations"][ANNOTATION]) == [entry | {"mapping": mapping}]

    await stage.add("plain", 1)
    await stage.rejected("plain", "Insufficient cpu")
    await stage.delete(holder)
    await stage.bound("plain")


async def test_priority_preempts_a_pod_whose_cpus_are_claimed(stage):
    await stage.cpu_nodes("n1", cpus=8)
    victim = await stage.place("low", claimed=4, priorityClassName="low")
    await stage.place("mid", claimed=4, priorityClassName="mid")
    await stage.add("high", 4, priorityClassName="high")
    assert await until(stage.terminating, "an eviction") == ["low"]
    await stage.delete(victim)
    await stage.bound("high")
    assert await stage.terminating() == []


async def test_the_next_pod_gets_the_neighbour_of_a_failed_gpu(stage):
    await stage.gpu_node("n1")
    first = await stage.place("first", templates=["gpu"])
    assert await stage.devices_of(first) == ["gpu-0"]
    await stage.report(first, "Unhealthy")
    await until(stage.quarantines, "the quarantine")
    await stage.remove(first)
    assert await stage.devices_of(await stage.place("second", templates=["gpu"])) == ["gpu-1"]
