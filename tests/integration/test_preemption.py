"""Priority preempts for CPUs that claims hold. With no kubelet, a victim terminates until the test deletes it."""

import asyncio
import math

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from policy.model import kinds
from policy.model.pending import PLAN_CONDITION
from tests.support.cluster import LABEL, budget
from tests.support.proxy import held_until
from tests.support.sandbox import MINOR


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


async def holder(cluster, name, cpus, priority="low", node="n1", **more):
    return await cluster.run(await cluster.place(name, claimed=cpus, priorityClassName=priority, **on(node), **more))


async def finish(cluster, *names):
    for name in names:
        await cluster.delete(await cluster.pod(name))


async def nobody_is_evicted_for(cluster, name):
    await cluster.rejected(name, "Insufficient cpu")
    await cluster.tried_again(name)
    assert await cluster.terminating() == []


async def allows(cluster, name, disruptions):
    async def counted():
        status = (await cluster.get(kinds.BUDGET, name, "default"))["status"]
        return status.get("expectedPods") and status["disruptionsAllowed"] == disruptions

    await until(counted, "the budget's status")


async def test_the_lowest_and_fewest_go_and_explain_says_so_first(cluster):
    await cluster.cpu_nodes("n1", "n2", "n3", cpus=4)
    await cluster.start_without_gate(policy={"preemption": {"enabled": False}})
    await holder(cluster, "mid", 4, "mid", "n1")
    for name in ("half-1", "half-2"):
        await holder(cluster, name, 2, node="n2")
    await holder(cluster, "whole", 4, node="n3")
    await cluster.add("high", 4, priorityClassName="high")
    await nobody_is_evicted_for(cluster, "high")

    report = await cluster.cli_json("explain", "high")
    victims = [sorted(node["preemption"]["victims"]) for node in report["nodes"]]
    assert victims == [["default/mid"], ["default/half-1", "default/half-2"], ["default/whole"]]
    assert report["preemptionNode"] == "n3"
    _, table, _ = await cluster.cli("explain", "high")
    assert "default/whole holds 4 (4 claimed)" in table

    cluster.policy_file.write_text("version: 1")
    await cluster.evicted("whole")
    (event,) = await cluster.events("Preempted")
    assert (event["involvedObject"]["name"], "default/high" in event["message"]) == ("whole", True)
    await finish(cluster, "whole")
    assert (await cluster.bound("high"))["spec"]["nodeName"] == "n3"


async def test_equals_foreigners_and_mirror_pods_stay_and_never_means_never(cluster):
    await cluster.cpu_nodes("n1", "n2", "n3", "n4", cpus=4)
    await cluster.start_without_gate()
    cluster.start_scheduler("other", extenders=[])
    await holder(cluster, "equal", 4, "high", "n1")
    await holder(cluster, "foreign", 4, node="n2", scheduler="other")
    await holder(cluster, "beside-the-mirror", 2, "high", "n3")
    mirror = objects.pod("mirror", 2, nodeName="n3", priorityClassName="low")
    mirror["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "x"}
    await cluster.create(mirror)
    await holder(cluster, "low", 4, node="n4")
    await cluster.add("polite", 2, priorityClassName="polite")
    elsewhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["n4"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}}
    await cluster.add("high", 2, priorityClassName="high", affinity={"nodeAffinity": required})
    await cluster.rejected("polite", "Insufficient cpu")
    await nobody_is_evicted_for(cluster, "high")


async def test_nobody_goes_if_that_would_not_be_enough_or_only_devices_are_short(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.gpu_node("n2", objects.device("gpu-0"))
    await cluster.start_without_gate()
    await holder(cluster, "equal", 6, "high")
    await holder(cluster, "low", 2)
    await cluster.place("gpu-low", templates=["gpu"], priorityClassName="low")
    await cluster.add("gpu-high", templates=["gpu"], priorityClassName="high")
    await cluster.add("high", 4, priorityClassName="high", **on("n1"))
    await nobody_is_evicted_for(cluster, "high")


async def test_a_free_node_outside_the_sample_is_tried_before_anyone_is_evicted(cluster):
    await cluster.create_all([objects.node(f"n{n}", 8, labels=LABEL) for n in range(300)])
    await cluster.create_all(objects.pod(f"low-{n}", 4, nodeName=f"n{n}", priorityClassName="low") for n in range(299))
    await cluster.start(policy={"reserve": {"cpu": 4}})
    for n in range(4):
        assert (await cluster.place(f"high-{n}", 1, priorityClassName="high"))["spec"]["nodeName"] == "n299"
    assert await cluster.terminating() == []


async def test_a_node_whose_budget_blocks_part_of_the_plan_is_passed_over(cluster):
    await cluster.cpu_nodes("n1", "n2", cpus=4)
    await cluster.start()
    for name in ("guarded-1", "guarded-2"):
        await holder(cluster, name, 2, labels={"app": "guarded"})
    await holder(cluster, "mid", 4, "mid", "n2")
    await cluster.create(budget("b", {"app": "guarded"}, minAvailable=1))
    await allows(cluster, "b", 1)
    await cluster.add("high", 4, priorityClassName="high")
    await cluster.evicted("mid")


async def test_a_spent_budget_holds_until_it_allows_again(cluster):
    await cluster.cpu_nodes("n1", cpus=4)
    await cluster.start_without_gate()
    await holder(cluster, "guarded", 4, labels={"app": "guarded"})
    await cluster.create(budget("b", {"app": "guarded"}, minAvailable=1))
    await allows(cluster, "b", 0)
    await cluster.add("high", 4, priorityClassName="high")
    await nobody_is_evicted_for(cluster, "high")
    await cluster.run(await cluster.add("spare", nodeName="n1", labels={"app": "guarded"}))
    await cluster.evicted("guarded")


async def test_nobody_else_goes_across_a_restart_and_the_room_is_held(cluster):
    await cluster.cpu_nodes("n1", "n2", cpus=4)
    await cluster.start_without_gate()
    await holder(cluster, "first", 4)
    await holder(cluster, "second", 4, "mid", "n2")
    await cluster.add("high", 4, priorityClassName="high")
    await cluster.evicted("first")
    conditions = {c["type"]: c for c in (await cluster.pod("high"))["status"]["conditions"]}
    assert conditions[PLAN_CONDITION]["message"].startswith("node=n1 victims=")

    await cluster.restart_extender()
    await cluster.add("equal", 4, priorityClassName="polite")
    await cluster.create(objects.node("stirs-the-scheduler", 1, labels=LABEL))
    await cluster.evicted("first")
    await finish(cluster, "first")
    assert (await cluster.bound("high"))["spec"]["nodeName"] == "n1"
    assert (await cluster.waiting(), await cluster.terminating()) == (["equal"], [])


async def test_a_preemptor_keeps_its_room_when_an_equal_preempts_there_during_its_bind(cluster):
    await cluster.cpu_nodes("n1", cpus=8, devices=16)
    rival = await cluster.add("rival", 4, priorityClassName="high", schedulingGates=[{"name": "example.com/later"}])
    proxy, resumed = await cluster.proxy(), asyncio.Event()
    await cluster.start_without_gate(proxy=proxy)
    await holder(cluster, "low", 4)
    await holder(cluster, "mid", 4, "mid")
    await cluster.add("first", claimed=4, priorityClassName="high")
    await cluster.evicted("low")
    read = proxy.on("GET", "/resourceclaims/first-", held_until(resumed), times=math.inf)
    await finish(cluster, "low")

    async def binding():
        return read.hits

    async def preempting():
        return await cluster.terminating() == ["mid"]

    await until(binding, "bind to read the claim")
    await cluster.add("second", 4, priorityClassName="high")
    await until(preempting, "the second preemption")
    await cluster.api.patch(path_of(rival), {"spec": {"schedulingGates": None}})
    resumed.set()
    await cluster.rejected("rival", "Insufficient cpu")
    await cluster.bound("first")
    await cluster.tried_again("rival")
    await finish(cluster, "mid")
    await cluster.fills({"n1": 8})
    assert await cluster.waiting() == ["rival"]


async def test_a_pod_that_takes_over_anothers_victim_is_nominated_there(cluster):
    await cluster.cpu_nodes("n1", cpus=4, devices=8)
    await cluster.start_without_gate()
    await holder(cluster, "low", 4)
    await cluster.add("mid", 4, priorityClassName="mid")
    await cluster.evicted("low")
    await cluster.add("high", 4, priorityClassName="high")

    async def taken_over():
        return [(await cluster.pod(n))["status"].get("nominatedNodeName") for n in ("high", "mid")] == ["n1", None]

    await until(taken_over, "the nomination to pass to the higher priority")
    await finish(cluster, "low")
    await cluster.bound("high")


async def test_a_preemptor_keeps_its_victims_room_when_a_free_node_is_taken_from_it(cluster):
    await cluster.cpu_nodes("n1", "n2", cpus=4, devices=8)
    scheduler = await cluster.start_without_gate()
    await holder(cluster, "low", 4)
    await holder(cluster, "blocker", 4, "high", "n2")
    await cluster.add("preemptor", 4, priorityClassName="mid")
    await cluster.evicted("low")
    await cluster.add("equal", 4, priorityClassName="mid", **on("n1"))
    await cluster.rejected("equal", "Insufficient cpu")

    async def nominated(node):
        return (await cluster.pod("preemptor"))["status"].get("nominatedNodeName") == node

    scheduler.kill()  # Or it would bind the preemptor before the node can be taken.
    await finish(cluster, "blocker")
    await until(lambda: nominated("n2"), "the free node to be tried")
    await cluster.add("taker", 4, nodeName="n2", priorityClassName="high")
    await finish(cluster, "low")
    await cluster.holds("n1", 0)
    await cluster.holds("n2", 4)
    scheduler.start()
    await cluster.fills({"n1": 4, "n2": 4})
    assert (await cluster.waiting(), await cluster.terminating()) == (["equal"], [])


@pytest.mark.skipif(MINOR < 36, reason="the gate came in 1.36")
@pytest.mark.gates("gate")
async def test_with_the_gate_on_the_scheduler_counts_our_statuses_and_preempts_by_itself(cluster):
    await cluster.cpu_nodes("n1", "n2", cpus=4)
    await cluster.start()
    await holder(cluster, "first", 4)
    await holder(cluster, "second", 4, "mid", "n2")
    await cluster.add("high", 4, priorityClassName="high")
    await cluster.evicted("first")
    assert await cluster.metric("evictions_total") == 0
    await finish(cluster, "first")
    assert (await cluster.bound("high"))["spec"]["nodeName"] == "n1"
    assert await cluster.terminating() == []


async def test_the_hold_ends_when_the_preemptor_goes(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start()
    await holder(cluster, "low", 6)
    await cluster.add("high", 8, priorityClassName="high")
    await cluster.evicted("low")
    await cluster.add("small", claimed=2)
    await cluster.rejected("small", "Insufficient cpu")
    await finish(cluster, "high")
    await cluster.bound("small")


async def test_the_schedulers_own_victims_are_topped_up(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start()
    await cluster.run(await cluster.place("plain", 4, priorityClassName="low"))
    await holder(cluster, "claimer", 4)
    await cluster.add("high", 8, priorityClassName="high")
    await cluster.evicted("claimer", "plain")
    assert await cluster.metric("evictions_total") == 0
    await finish(cluster, "claimer", "plain")
    await cluster.bound("high")


async def test_the_verb_drops_hopeless_nodes_and_accepts_empty_lists(cluster):
    await cluster.cpu_nodes("n1", "n2", cpus=8)
    await cluster.start()
    low = await holder(cluster, "low", 8)
    await holder(cluster, "equal", 6, "high", "n2")
    plain = await cluster.place("plain", 2, priorityClassName="low")
    pod = objects.pod("high", 4, priority=1000)
    offered = {"n1": {"Pods": None}, "n2": {"Pods": [{"UID": plain["metadata"]["uid"]}]}}
    reply = await cluster.call("preempt", {"Pod": pod, "NodeNameToMetaVictims": offered})
    assert reply == {
        "NodeNameToMetaVictims": {"n1": {"Pods": [{"UID": low["metadata"]["uid"]}], "NumPDBViolations": 0}}
    }
    assert await cluster.call("preempt", {"Pod": pod, "NodeNameToMetaVictims": {}}) == {"NodeNameToMetaVictims": {}}
