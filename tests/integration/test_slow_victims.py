"""Victims that do not simply give their devices back, behind the real scheduler."""

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from tests.support import forking

NET = "net.example.com"
HIGH = {"priorityClassName": "high"}


async def test_a_victim_that_never_ends_and_an_interface_that_is_unlisted_while_it_is_held(cluster, monkeypatch):
    for module in ("policy.planning.planner", "policy.queue.turns"):
        monkeypatch.setitem(forking.CONSTANTS, f"{module}.STUCK_SECONDS", 4)
    await cluster.gpu_nodes("n1", "n2", gpus=1)
    await cluster.create_all([objects.device_class(NET), objects.template("nic", objects.request(NET))])
    listed = {node: objects.resource_slice(node, NET, [objects.device("eth1")]) for node in ("n1", "n2")}
    await cluster.create_all(listed.values())
    await cluster.start(policy={"preemption": {"devices": True}})
    both = {"templates": ["gpus-1", "nic"]}
    hung = await cluster.place("hung", **both, priorityClassName="low", terminationGracePeriodSeconds=1)
    victim = await cluster.place("next", **both, priorityClassName="mid")
    for listing in listed.values():
        await cluster.api.patch(path_of(listing), {"spec": {"devices": []}})

    await cluster.add("urgent", **both, **HIGH)
    assert await until(cluster.terminating, "the first eviction") == ["hung"]
    (event,) = await until(lambda: cluster.events("VictimStuck"), "the Event")
    assert f"Pod default/hung on node {hung['spec']['nodeName']}" in event["message"]

    async def both_evicted():
        return await cluster.terminating() == ["hung", "next"]

    await until(both_evicted, "the second eviction")
    await cluster.remove(victim)
    await cluster.add("replacement", templates=["gpus-1"], priorityClassName="mid")
    await cluster.rejected("replacement", "held")
    listing = listed[node := victim["spec"]["nodeName"]]
    await cluster.api.patch(path_of(listing), {"spec": listing["spec"]})
    assert (await cluster.bound("urgent"))["spec"]["nodeName"] == node
