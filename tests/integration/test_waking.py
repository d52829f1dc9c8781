"""Pods that only we rejected are woken. Left alone, the scheduler would retry them after five minutes."""

import asyncio

import pytest

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import failure, path_of, until
from loadtest.etcd import Etcd
from loadtest.generator import Generator
from policy.model import kinds
from tests.support.cluster import LABEL

KEEP_4 = {"reserve": {"cpu": 4}}
"""Room that the scheduler cannot see is taken, with no claim needed on each node."""


async def crowd(cluster, count, **free_nodes):
    full = (objects.node(f"full-{n}", 4, labels=LABEL) for n in range(count))
    await cluster.create_all([*full, *(objects.node(name, cpus, labels=LABEL) for name, cpus in free_nodes.items())])


@pytest.mark.parametrize("nodes", [400, 5000])
@pytest.mark.long
async def test_every_pod_finds_the_one_free_node(own_cluster, nodes):
    cluster = own_cluster
    stamped = Generator(0).stamped
    made = [objects.node(f"full-{n}", 4, labels=LABEL) for n in range(nodes - 1)]
    await asyncio.to_thread(Etcd(cluster.sandbox.etcd_url).put, map(stamped, made))
    await crowd(cluster, 0, free=9)
    await cluster.start(policy=KEEP_4)
    for n in range(5):
        assert (await cluster.place(f"p{n}", 1))["spec"]["nodeName"] == "free"
    if nodes == 5000:  # The scheduler's own two tries see most of 400 nodes.
        assert await cluster.metric("wakeups_total") > 0


async def test_nodes_that_the_pod_rules_out_are_never_nominated(cluster):
    await crowd(cluster, 150)
    tainted = objects.node("tainted", 16, labels=LABEL) | {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}
    others = [
        objects.node("unselected", 16, labels={"stage": "other"}),
        objects.node("shunned", 16, labels=LABEL | {"shun": "yes"}),
    ]
    await cluster.create_all([tainted, *others])
    term = {"matchExpressions": [{"key": "shun", "operator": "DoesNotExist"}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    await cluster.start(policy=KEEP_4)
    await cluster.add("p", 1, tolerations=[], affinity=affinity)
    await cluster.rejected("p", "counting claims")
    await cluster.tried_again("p")
    assert await cluster.metric("wakeups_total") == 0
    await cluster.api.patch(path_of(tainted), {"spec": {"taints": None}})
    assert (await cluster.bound("p"))["spec"]["nodeName"] == "tainted"


async def test_a_failed_nomination_is_cleared_and_not_repeated(cluster):
    await crowd(cluster, 150, free=16)
    # Two pods cannot mount this on one node, which is a filter that we do not model.
    disk = {"name": "d", "iscsi": {"targetPortal": "127.0.0.1", "iqn": "iqn.2001-04.com.example:d", "lun": 0}}
    await cluster.add("enemy", nodeName="free", volumes=[disk])
    await cluster.start(policy=KEEP_4)
    await cluster.add("p", 1, volumes=[disk])
    await cluster.reaches("wakeup_failures_total", 1)
    await cluster.tried_again("p")
    assert await cluster.metric("wakeups_total") == 1
    assert "nominatedNodeName" not in (await cluster.pod("p"))["status"]
    await cluster.delete(await cluster.pod("enemy"))
    assert (await cluster.bound("p"))["spec"]["nodeName"] == "free"


async def test_the_highest_priorities_are_woken_and_no_more_than_fit(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    scheduler = await cluster.start(policy={"reserve": {"cpu": 8}})
    for name in ("low", "high", "mid"):
        await cluster.add(name, 4, priorityClassName=name)
        await cluster.rejected(name, "counting claims")
    scheduler.kill()  # A retry of its own could place the pods before we wake them.
    await cluster.restart_extender()
    cluster.policy_file.write_text("version: 1")
    await cluster.reaches("wakeups_total", 2)
    await cluster.cpu_nodes("later", cpus=4)
    await cluster.reaches("wakeups_total", 3)
    nominated = {pod["metadata"]["name"]: pod["status"].get("nominatedNodeName") for pod in await cluster.pods()}
    assert nominated == {"high": "n1", "mid": "n1", "low": "later"}
    await cluster.delete(await cluster.get(kinds.NODE, "later"))
    scheduler.start()
    for name in ("high", "mid"):
        await cluster.bound(name)
    assert await cluster.waiting() == ["low"]


async def test_room_appears_when_a_pod_ends_or_shrinks_or_a_node_grows(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start_without_gate()
    holder, plain = await cluster.place("holder", claimed=4), await cluster.place("plain", 4)
    smaller = {"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "1"}}}]}}
    changes = {
        3: lambda: cluster.api.patch(path_of(plain, subresource="resize"), smaller, calls.STRATEGIC),
        2: lambda: cluster.set_status(objects.node("n1"), {"capacity": {"cpu": "10"}, "allocatable": {"cpu": "10"}}),
        4: lambda: cluster.set_status(holder, {"phase": "Succeeded"}),
    }
    for cpus, change in changes.items():
        await cluster.add(f"needs-{cpus}", cpus)
        await cluster.rejected(f"needs-{cpus}", "counting claims")
        await change()
        await cluster.bound(f"needs-{cpus}")


@pytest.mark.long
async def test_1000_pods_that_fit_nowhere_cause_no_writes_and_are_forgotten(own_cluster):
    cluster = own_cluster
    await crowd(cluster, 120)
    proxy = await cluster.proxy()
    await cluster.create_all(objects.pod(f"p{n}", 1) for n in range(1000))
    scheduler = await cluster.start(policy=KEEP_4, proxy=proxy)
    await cluster.reaches("blocked_pods", 1000, seconds=300)

    async def recorded():
        return all("counting claims" in failure(pod) for pod in await cluster.pods())

    await until(recorded, "the scheduler to record every rejection", 300)
    await cluster.tried_again("p999")
    assert proxy.writes() == []
    assert await cluster.metric("longest_blocked_seconds") > 1
    scheduler.kill()
    await cluster.api.call("DELETE", calls.path(kinds.POD, "default"), seconds=300)
    await cluster.reaches("blocked_pods", 0)
    assert await cluster.metric("longest_blocked_seconds") == 0


async def test_the_reserve_is_kept_for_daemonsets_and_what_they_use_comes_out_of_it(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start(policy={"reserve": {"cpu": 2}})
    await cluster.place("first", claimed=4)
    await cluster.add("greedy", 3)
    await cluster.rejected("greedy", "Insufficient cpu, counting claims")
    template = {"metadata": {"labels": {"a": "b"}}, "spec": objects.pod("t")["spec"]}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    metadata = {"name": "agent", "namespace": "default"}
    owner = await cluster.create({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec})
    reference = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": owner["metadata"]["uid"]}

    async def daemon(name, **spec):
        pod = objects.pod(name, 1, **spec)
        pod["metadata"]["ownerReferences"] = [reference]
        await cluster.create(pod)

    await daemon("foreign-agent", nodeName="n1")
    await cluster.holds("n1", 5)
    await cluster.place("modest", 2)
    await daemon("our-agent")
    await cluster.bound("our-agent")
    assert (await cluster.usage(), await cluster.waiting()) == ({"n1": 8}, ["greedy"])
    await cluster.delete(owner)
