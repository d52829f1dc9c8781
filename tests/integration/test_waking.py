"""Pods that only we rejected are woken. Left alone, the scheduler would retry them after five minutes."""

import asyncio

import pytest

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import failure, path_of, until
from policy.model import kinds
from tests.support.stage import LABEL, QUIET_SECONDS

KEEP_4 = {"reserve": {"cpu": 4}}
"""Room that the scheduler cannot see is taken, with no claim needed on each node."""


async def crowd(world, count, **free_nodes):
    full = (objects.node(f"full-{n}", 4, labels=LABEL) for n in range(count))
    await world.create_all([*full, *(objects.node(name, cpus, labels=LABEL) for name, cpus in free_nodes.items())])


@pytest.mark.parametrize("nodes", [400, 5000])
async def test_every_pod_finds_the_one_free_node(own_world, nodes):
    world = own_world
    await crowd(world, nodes - 1, free=9)
    await world.start(policy=KEEP_4)
    for n in range(5):
        assert (await world.place(f"p{n}", 1))["spec"]["nodeName"] == "free"
    if nodes == 5000:  # The scheduler's own two tries see most of 400 nodes.
        assert await world.metric("wakeups_total") > 0


async def test_nodes_that_the_pod_rules_out_are_never_nominated(world):
    await crowd(world, 150)
    tainted = objects.node("tainted", 16, labels=LABEL) | {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}
    others = [
        objects.node("unselected", 16, labels={"stage": "other"}),
        objects.node("shunned", 16, labels=LABEL | {"shun": "yes"}),
    ]
    await world.create_all([tainted, *others])
    term = {"matchExpressions": [{"key": "shun", "operator": "DoesNotExist"}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    await world.start(policy=KEEP_4)
    await world.add("p", 1, tolerations=[], affinity=affinity)
    await world.rejected("p", "counting claims")
    await asyncio.sleep(QUIET_SECONDS)
    assert await world.metric("wakeups_total") == 0
    await world.api.patch(path_of(tainted), {"spec": {"taints": None}})
    assert (await world.bound("p"))["spec"]["nodeName"] == "tainted"


async def test_a_failed_nomination_is_cleared_and_not_repeated(world):
    await crowd(world, 150, free=16)
    await world.add("enemy", nodeName="free", labels={"app": "enemy"})
    shun = [{"labelSelector": {"matchLabels": {"app": "enemy"}}, "topologyKey": "kubernetes.io/hostname"}]
    await world.start(policy=KEEP_4)
    await world.add("p", 1, affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": shun}})
    await world.reaches("wakeup_failures_total", 1)
    await asyncio.sleep(2 * QUIET_SECONDS)
    assert await world.metric("wakeups_total") == 1
    assert "nominatedNodeName" not in (await world.pod("p"))["status"]
    await world.delete(await world.pod("enemy"))
    assert (await world.bound("p"))["spec"]["nodeName"] == "free"


async def test_the_highest_priorities_are_woken_and_no_more_than_fit(world):
    await world.cpu_nodes("n1", cpus=8)
    await world.start(policy={"reserve": {"cpu": 8}})
    for name in ("low", "high", "mid"):
        await world.add(name, 4, priorityClassName=name)
        await world.rejected(name, "counting claims")
    await world.restart_extender()
    world.policy_file.write_text("version: 1")  # No event that the scheduler would hear of.
    for name in ("high", "mid"):
        await world.bound(name)
    await asyncio.sleep(QUIET_SECONDS)
    assert (await world.waiting(), await world.metric("wakeups_total")) == (["low"], 2)


async def test_room_appears_when_a_pod_ends_or_shrinks_or_a_node_grows(world):
    await world.cpu_nodes("n1", cpus=8)
    await world.start()
    holder, plain = await world.place("holder", claimed=4), await world.place("plain", 4)
    smaller = {"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "1"}}}]}}
    changes = {
        3: lambda: world.api.patch(path_of(plain, subresource="resize"), smaller, calls.STRATEGIC),
        2: lambda: world.set_status(objects.node("n1"), {"capacity": {"cpu": "10"}, "allocatable": {"cpu": "10"}}),
        4: lambda: world.set_status(holder, {"phase": "Succeeded"}),
    }
    for cpus, change in changes.items():
        await world.add(f"needs-{cpus}", cpus)
        await world.rejected(f"needs-{cpus}", "counting claims")
        await change()
        await world.bound(f"needs-{cpus}")


async def test_1000_pods_that_fit_nowhere_cause_no_writes_and_are_forgotten(own_world):
    world = own_world
    await crowd(world, 120)
    proxy = await world.proxy()
    await world.start(policy=KEEP_4, proxy=proxy)
    await world.create_all(objects.pod(f"p{n}", 1) for n in range(1000))
    await world.reaches("blocked_pods", 1000, seconds=300)

    async def recorded():
        return all("counting claims" in failure(pod) for pod in await world.pods())

    await until(recorded, "the scheduler to record every rejection", 300)
    await asyncio.sleep(2 * QUIET_SECONDS)
    assert proxy.writes() == []
    await world.api.call("DELETE", calls.path(kinds.POD, "default"), seconds=300)
    await world.reaches("blocked_pods", 0)


async def test_the_reserve_is_kept_for_daemonsets_and_what_they_use_comes_out_of_it(world):
    await world.cpu_nodes("n1", cpus=8)
    await world.start(policy={"reserve": {"cpu": 2}})
    await world.place("first", claimed=4)
    await world.add("greedy", 3)
    await world.rejected("greedy", "Insufficient cpu, counting claims")
    template = {"metadata": {"labels": {"a": "b"}}, "spec": objects.pod("t")["spec"]}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    metadata = {"name": "agent", "namespace": "default"}
    owner = await world.create({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec})
    reference = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": owner["metadata"]["uid"]}

    async def daemon(name, **spec):
        pod = objects.pod(name, 1, **spec)
        pod["metadata"]["ownerReferences"] = [reference]
        await world.create(pod)

    await daemon("foreign-agent", nodeName="n1")
    await world.holds("n1", 5)
    await world.place("modest", 2)
    await daemon("our-agent")
    await world.bound("our-agent")
    assert (await world.usage(), await world.waiting()) == ({"n1": 8}, ["greedy"])
    await world.delete(owner)
