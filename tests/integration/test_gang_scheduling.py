"""Gangs behind the real scheduler, with no gate. Jobs make their pods, and Deployments replace their victims."""

import asyncio
import math
import random
import signal
from collections import Counter

import pytest

from extender.kube import api as calls
from extender.kube.lease import LEASE
from extender.sandbox import objects
from extender.sandbox.client import path_of, results, until
from policy.model import kinds
from tests.integration.test_failover import start_replica
from tests.support import gangs
from tests.support import proxy as faults
from tests.support.cluster import GPU
from tests.support.sandbox import HOME, STOCK

ON = {"preemption": {"devices": True}}
IGNORE = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}

pytestmark = pytest.mark.gates("workloads")


async def submit(cluster, name, size, gpus=8, annotations=None, scheduler=HOME, **more):
    spec = objects.pod(name, templates=[f"gpus-{gpus}"], restartPolicy="Never", scheduler=scheduler, **more)["spec"]
    metadata = {"labels": {"app": name}, "annotations": {gangs.SIZE: str(size), **(annotations or {})}}
    job = {"parallelism": size, "completions": size, "podFailurePolicy": IGNORE}
    job["template"] = {"metadata": metadata, "spec": spec}
    metadata = {"name": name, "namespace": "default"}
    return await cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job})


async def bound(cluster):
    """By app, the pods that have a node and are not ending."""
    pods = [p for p in await cluster.pods() if p["spec"].get("nodeName") and "deletionTimestamp" not in p["metadata"]]
    return Counter(pod["metadata"]["labels"]["app"] for pod in pods if pod["status"]["phase"] != "Succeeded")


async def becomes(cluster, expected):
    async def there():
        return await bound(cluster) == expected

    await until(there, f"the bound pods to be {expected}", 90)


async def allocated(cluster):
    return sum(bool(results(claim)) for claim in await cluster.all(kinds.CLAIM, "default"))


async def told(cluster, cause):
    async def there():
        return [event for event in await cluster.events("GangWaiting") if cause in event["message"]]

    return await until(there, f"an Event that says {cause}")


@pytest.mark.long
async def test_rivals_start_one_after_the_other_and_one_that_cannot_fit_holds_nothing(cluster):
    await cluster.gpu_nodes(*(f"n{n}" for n in range(6)))
    for n in range(6):
        await cluster.api.patch(path_of(objects.node(f"n{n}")), {"metadata": {"labels": {"rack": "ab"[n > 1]}}})
    await cluster.start_usual()
    await submit(cluster, "too-large", 5, annotations={gangs.REQUIRED: "rack"}, scheduler=None)
    await submit(cluster, "a", 4, scheduler=None)
    await becomes(cluster, {"a": 4})
    await asyncio.gather(*(submit(cluster, name, 4, scheduler=None) for name in "bc"))
    await told(cluster, "of 5 in one rack")
    await told(cluster, "room for 2 of 4")
    assert (await allocated(cluster), (await cluster.cli("explain", "job/b"))[0]) == (4, 1)
    for pod in await cluster.all(kinds.POD, "default", labelSelector="app=a"):
        await cluster.set_status(pod, {"phase": "Succeeded"})

    async def next_has_started():
        return await bound(cluster) in ({"b": 4}, {"c": 4})

    await until(next_has_started, "one of the others to start")
    assert await cluster.metric("gang_barriers_failed_total") == 0


@pytest.mark.long
async def test_a_gang_evicts_exactly_what_it_needs_across_a_kill_and_later_goes_whole(cluster):
    await cluster.gpu_nodes("n1", "n2", "n3", "n4")
    await cluster.start(policy=ON)
    await cluster.deploy("small", 32, templates=["gpus-1"], priorityClassName="low", scheduler=HOME)
    await cluster.running(32)
    await submit(cluster, "hopeless", 5, priorityClassName="high")
    await told(cluster, "room for 4 of 5")
    assert await cluster.terminating() == []
    await submit(cluster, "job", 3, priorityClassName="mid")

    async def evicted():
        return len(await cluster.terminating()) >= 12

    await until(evicted, "the evictions to begin")
    await cluster.restart_extender()
    async with cluster.kubelets((0, 2, 1)) as ended:
        await becomes(cluster, {"small": 8, "job": 3})
        assert len({pod["metadata"]["uid"] for pod in ended}) == 24
        (node,) = [p["spec"]["nodeName"] for p in await cluster.all(kinds.POD, "default", labelSelector="app=job")][:1]
        only = {"kubernetes.io/hostname": node}
        await cluster.add(
            "urgent", 16, priorityClassName="high", labels={"app": "urgent"}, templates=["gpus-8"], nodeSelector=only
        )
        await cluster.bound("urgent")
        gone = Counter(pod["metadata"]["labels"]["app"] for pod in {p["metadata"]["uid"]: p for p in ended}.values())
        assert gone["job"] + len([n for n in await cluster.terminating() if n.startswith("job")]) >= 3


@pytest.mark.parametrize("mishap", ["cordon", "deletion", "restart", "failed binding"])
async def test_at_the_barrier(cluster, mishap):
    await cluster.gpu_nodes("n1", "n2", "n3", gpus=1)
    proxy, resumed = await cluster.proxy(), asyncio.Event()
    await cluster.start_extender(proxy=proxy)
    cluster.start_scheduler(kubeconfig=cluster.sandbox.write_kubeconfig(server=proxy.tls_url))
    proxy.on("PUT", "/resourceclaims/g-2-[^/]*/status", faults.held_until(resumed), times=math.inf)
    if mishap == "failed binding":
        proxy.on("POST", "/pods/g-1/binding", faults.status(403), 2)
    for n in range(3):
        labels = {"app": "g", gangs.GANG: "g"}
        await cluster.create(gangs.member(f"g-{n}", size="3", labels=labels, templates=["gpus-1"]))
    await cluster.reaches("reservations", 2)
    assert await bound(cluster) == {}
    if mishap == "cordon":
        node = (await cluster.pod("g-0"))["status"]["nominatedNodeName"]
        await cluster.api.patch(path_of(objects.node(node)), {"spec": {"unschedulable": True}})
        await cluster.cpu_nodes("seen-after-the-cordon", cpus=1, devices=0)
        await cluster.reaches("node_allocatable", 1, node="seen-after-the-cordon", resource="cpu")
    elif mishap == "deletion":
        await cluster.delete(await cluster.pod("g-0"))
    elif mishap == "restart":
        await cluster.restart_extender()
    resumed.set()
    if mishap in ("restart", "failed binding"):
        await becomes(cluster, {"g": 3})
    else:
        await told(cluster, "room for 2 of 3" if mishap == "cordon" else "2 of 3 members exist")
        assert (await bound(cluster), await allocated(cluster)) == ({}, 0)


async def test_a_member_leaves_a_broken_device_alone_and_its_replacement_rejoins_in_its_rack(cluster):
    await cluster.gpu_nodes("n0", "n1", "n2", "n3", gpus=1)
    for n in range(4):
        await cluster.api.patch(path_of(objects.node(f"n{n}")), {"metadata": {"labels": {"rack": "ab"[n > 0]}}})
    await cluster.start(policy={"health": {"eviction": {"enabled": True, "after": "1s"}}})
    await submit(cluster, "job", 2, gpus=1, annotations={gangs.REQUIRED: "rack"})
    first, _ = await cluster.running(2)
    async with cluster.kubelets() as ended:
        broken = f"{GPU}/{first['spec']['nodeName']}/gpu-0"
        flags = ("--reason=test", "--fault", "--wait", "-n", HOME, "--policy", cluster.policy_file)
        assert (await cluster.cli("quarantine", broken, *flags))[0] == 0
        await becomes(cluster, {"job": 2})
    assert {pod["metadata"]["uid"] for pod in ended} == {first["metadata"]["uid"]}
    nodes = {pod["spec"]["nodeName"] for pod in await cluster.pods()}
    assert nodes - {first["spec"]["nodeName"]} == {"n1", "n2", "n3"} - {first["spec"]["nodeName"]}


async def test_members_wait_for_our_scheduler_and_the_emergency_exit_places_them_singly(cluster):
    await cluster.gpu_nodes("n1", "n2", gpus=1)
    await cluster.start_usual()
    for process in (cluster.scheduler, cluster.extender.process):
        process.kill()
    await cluster.api.call("DELETE", calls.path(LEASE, HOME))
    await cluster.reaches("webhook_scheduler_live", 0, cluster.webhook)
    await submit(cluster, "job", 3, gpus=1, scheduler=None)
    assert (await cluster.place("plain", labels={"app": "plain"}, scheduler=None))["spec"]["schedulerName"] == STOCK
    assert await bound(cluster) == {"plain": 1}
    cluster.start_scheduler(extenders=[])
    await becomes(cluster, {"plain": 1, "job": 2})


@pytest.mark.long
async def test_a_standby_starts_the_gang_whose_barrier_died_with_the_leader(bookmarks, own_cluster):
    cluster = own_cluster
    await cluster.gpu_nodes("n1", "n2", "n3", gpus=1)
    leader, scheduler = await start_replica(cluster, "a")
    cluster.proxies[0].on("PUT", "/resourceclaims/g-2-[^/]*/status", faults.held_until(asyncio.Event()), math.inf)
    await cluster.reaches("leader", 1)
    await start_replica(cluster, "b")
    for pod in gangs.members(3, "g", size="3", labels={"app": "g", gangs.GANG: "g"}, templates=["gpus-1"]):
        await cluster.create(pod)
    await cluster.reaches("reservations", 2, leader)
    for process in (scheduler, leader.process):
        process.kill()
    assert await bound(cluster) == {}
    await becomes(cluster, {"g": 3})


@pytest.mark.long
async def test_no_plan_is_wrong_because_the_extender_keeps_being_paused(cluster):
    await cluster.gpu_nodes(*(f"n{n}" for n in range(6)))
    await cluster.start(policy=ON)
    await cluster.deploy("small", 48, templates=["gpus-1"], priorityClassName="low", scheduler=HOME)
    await cluster.running(48)

    async def keep_pausing(child, chance):
        while True:
            await asyncio.sleep(chance.uniform(0.005, 0.1))
            child.send_signal(signal.SIGSTOP)
            try:
                await asyncio.sleep(chance.uniform(0.02, 0.25))
            finally:
                child.send_signal(signal.SIGCONT)

    async with cluster.kubelets((0, 2, 1)) as ended, asyncio.TaskGroup() as tasks:
        pauses = tasks.create_task(keep_pausing(cluster.extender.process.child, random.Random(0)))
        await submit(cluster, "job", 2, priorityClassName="high")
        for name in "ab":
            await cluster.add(name, templates=["gpus-8"], labels={"app": "lone"}, priorityClassName="high")
        await becomes(cluster, {"small": 16, "job": 2, "lone": 2})
        pauses.cancel()
    assert len({pod["metadata"]["uid"] for pod in ended}) == 32
