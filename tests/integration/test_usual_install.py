"""The webhook, both schedulers, and Deployments that replace an evicted pod at once."""

import asyncio
from itertools import count

import pytest

from extender.kube.api import STRATEGIC
from extender.sandbox import objects
from extender.sandbox.client import path_of, results, until
from policy.model import kinds
from policy.model.pod_resources import MARK
from tests.integration.test_failover import start_replica
from tests.support import forking
from tests.support.cluster import CPU, GPU, LABEL
from tests.support.proxy import status
from tests.support.sandbox import HOME, READY_LEASE, STOCK

pytestmark = pytest.mark.gates("workloads")
VICTIMS = {"preemption": {"victimSchedulers": [STOCK]}}


async def test_overlapping_bursts_fill_thirty_nodes_and_overfill_none(cluster):
    nodes = [f"n{n}" for n in range(30)]
    await cluster.cpu_nodes(*nodes, cpus=8)
    await cluster.start_usual()
    await asyncio.gather(cluster.deploy("claims", 40, claimed=4), cluster.deploy("plain", 40, 4))
    await cluster.fills(dict.fromkeys(nodes, 8))
    assert {pod["spec"]["schedulerName"] for pod in await cluster.pods()} == {HOME}


@pytest.mark.parametrize("victims", ["routed", "from before the install"])
async def test_an_urgent_pod_evicts_what_it_needs_of_a_deployment_and_no_more(cluster, victims):
    await cluster.cpu_nodes("n1", "n2", "n3", cpus=4)
    if victims == "routed":
        await cluster.start_usual(policy=VICTIMS)
        await cluster.deploy("low", 12, 1, priorityClassName="low")
    else:  # Their claims are hidden from the scheduler, so the evictions are ours.
        earlier = cluster.start_scheduler(STOCK, extenders=[])
        await cluster.deploy("low", 12, claimed=1, priorityClassName="low")
    await cluster.running(12)
    if victims != "routed":
        earlier.kill()
        await cluster.start_usual(policy=VICTIMS)
    async with cluster.kubelets(graces=(0, 2, 1)) as ended:
        wanted = {"claimed": 4} if victims == "routed" else {"cpu": 4}
        await cluster.place("urgent", priorityClassName="high", scheduler=STOCK, **wanted)
        await cluster.fills({"n1": 4, "n2": 4, "n3": 4})
    assert (len(ended), await cluster.terminating(), len(await cluster.waiting())) == (4, [], 4)


async def test_a_held_gpu_that_is_quarantined_does_not_go_to_a_waiting_pod_that_named_no_scheduler(cluster):
    await cluster.gpu_node("n1", objects.device("gpu-0"))
    await cluster.start_usual()
    holder = await cluster.place("holder", templates=["gpu"], scheduler=STOCK)
    waiting = await cluster.add("waiting", templates=["gpu"], scheduler=STOCK)
    await cluster.rejected("waiting", "cannot allocate all claims")
    assert (await cluster.cli("quarantine", f"{GPU}/n1/gpu-0", "--reason=XID 79", "--fault"))[0] == 0
    await cluster.reaches("quarantines", 1, cluster.extender)
    erased = {"status": {"conditions": [{"type": "PodScheduled", "message": "erased"}]}}
    await cluster.api.patch(path_of(waiting, subresource="status"), erased, STRATEGIC)
    await cluster.remove(holder)
    await cluster.rejected("waiting", "")
    await cluster.cli("release", f"{GPU}/n1/gpu-0")
    assert (await cluster.bound("waiting"))["spec"]["schedulerName"] == HOME


async def test_with_only_claims_routed_a_pod_that_keeps_losing_its_room_stops_and_says_why(cluster):
    await cluster.cpu_nodes("n1", cpus=4)
    await cluster.start_usual(route_all=False)
    await cluster.deploy("low", 4, 1, priorityClassName="low")
    await cluster.running(4)
    async with cluster.kubelets(graces=(0, 1, 2, 3)) as ended:
        await cluster.add("urgent", claimed=4, priorityClassName="high", scheduler=STOCK)
        (event,) = await until(lambda: cluster.events("PreemptionPaused"), "the pause", 120)
        asked = await cluster.metric("verb_duration_seconds_count", verb="preempt")

        async def asked_twice_more():
            await cluster.set_status(objects.node("n1"), {"allocatable": {"cpu": f"{next(millicores)}m"}})
            return await cluster.metric("verb_duration_seconds_count", verb="preempt") >= asked + 2

        millicores = count(4001)
        await until(asked_twice_more, "the scheduler to try again")
    assert f"of the scheduler {STOCK}" in event["message"]
    assert len({pod["metadata"]["uid"] for pod in ended}) + len(await cluster.terminating()) <= 8


async def test_room_that_the_default_scheduler_has_freed_for_its_pod_is_not_given_to_ours(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start_usual(route_all=False)
    victim = await cluster.run(await cluster.place("low", 4, priorityClassName="low", scheduler=STOCK))
    await cluster.add("theirs", 8, priorityClassName="high", scheduler=STOCK)
    await cluster.evicted("low")
    await cluster.add("ours", claimed=4, priorityClassName="mid", scheduler=STOCK)
    await cluster.rejected("ours", "Insufficient cpu, counting claims")
    await cluster.delete(victim)
    await cluster.bound("theirs")


async def gets(cluster, scheduler):
    async def so():
        pod = await cluster.dry_run(objects.pod("probe", templates=["four"], scheduler=STOCK))
        return pod["spec"]["schedulerName"] == scheduler and MARK in pod["metadata"].get("annotations", {})

    await until(so, f"new pods to be mirrored, and to get {scheduler}", 90)


@pytest.mark.long
async def test_pods_are_routed_only_while_our_scheduler_and_its_extender_live(cluster, monkeypatch):
    monkeypatch.setitem(forking.CONSTANTS, "policy.admission.liveness.LAPSE_SECONDS", 6)
    await cluster.cpu_nodes("n1")
    await cluster.create(objects.template("four", objects.request(CPU, 4)))
    await cluster.start_usual()
    await gets(cluster, HOME)

    cluster.extender.process.kill()
    await gets(cluster, STOCK)
    assert (await cluster.place("diverted", claimed=4, scheduler=STOCK))["spec"]["schedulerName"] == STOCK
    assert await cluster.metric("webhook_diverted_total", cluster.webhook) >= 2
    assert await cluster.metric("webhook_scheduler_live", cluster.webhook) == 0
    await cluster.restart_extender()
    await gets(cluster, HOME)

    cluster.scheduler.child.terminate()
    await gets(cluster, STOCK)


async def test_a_lease_that_cannot_be_read_changes_nothing(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.create(objects.template("four", objects.request(CPU, 4)))
    proxy = await cluster.proxy()
    refused = proxy.on("GET", "/leases/", status(403), times=1000)
    await cluster.start_webhook("--scheduler-name", HOME, "--scheduler-lease", READY_LEASE, proxy=proxy)
    await gets(cluster, HOME)
    refused.times = 0
    await gets(cluster, STOCK)


@pytest.mark.long
async def test_neither_a_failover_nor_a_rolling_upgrade_diverts_a_pod(own_cluster):
    cluster, flag = own_cluster, f"--ready-lease={READY_LEASE}"
    a = await start_replica(cluster, "a", flag, usual_timing=True)
    await cluster.reaches("leader", 1, a[0])
    b = await start_replica(cluster, "b", flag, usual_timing=True)
    webhook = await cluster.start_webhook("--scheduler-name", HOME, "--route-all", "--scheduler-lease", READY_LEASE)
    for (leader, scheduler), (standby, _), how in ((a, b, "kill"), (b, a, "terminate")):
        await cluster.ready(standby)
        leader.process.kill()
        getattr(scheduler.child, how)()

        async def taken_over(standby=standby):
            assert (await cluster.dry_run(objects.pod("p", scheduler=STOCK)))["spec"]["schedulerName"] == HOME
            return await cluster.metric("leader", standby)

        await until(taken_over, "the standby to lead", 90)
        scheduler.kill()
        for process in (leader.process, scheduler):
            process.start()
    assert "has lapsed" not in webhook.process.log.read_text()


@pytest.mark.long
@pytest.mark.gates("attaching")
async def test_room_stays_held_while_a_device_takes_long_to_attach(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("n1", cpus=4, devices=8)
    slow = objects.device("nic", bindingConditions=["Attached"], bindingFailureConditions=["Failed"])
    await cluster.create_all(
        [objects.resource_slice("n1", "nic.example.com", [slow]), objects.device_class("nic.example.com")]
    )
    await cluster.create(objects.template("nic", objects.request("nic.example.com")))
    await cluster.start_without_gate()
    await cluster.deploy("low", 1, claimed=4, priorityClassName="low", scheduler=HOME, nodeSelector=LABEL)
    await cluster.running(1)
    async with cluster.kubelets() as ended:
        await cluster.add("urgent", 4, templates=["nic"], priorityClassName="high")

        async def attaching():
            return next((c for c in await cluster.claims_of(await cluster.pod("urgent")) if results(c)), None)

        claim = await until(attaching, "the device to be allocated")
        await asyncio.sleep(45)
        attached = {"type": "Attached", "status": "True", "reason": "Done", "message": ""}
        conditions = [attached | {"lastTransitionTime": "2030-01-01T00:00:00Z"}]
        device = {"driver": "nic.example.com", "pool": "n1", "device": "nic", "conditions": conditions}
        await cluster.set_status(claim, {"devices": [device]})
        await cluster.bound("urgent")
    assert (len(ended), await cluster.metric("binds_total", result="bound")) == (1, 2)
    assert len(await cluster.all(kinds.POD, "default")) == 2
