"""Priority preempts for CPUs that claims hold. With no kubelet, a victim terminates until the test deletes it."""

import asyncio

from extender.sandbox import objects
from extender.sandbox.client import until
from policy.model import kinds
from policy.model.pending import PLAN_CONDITION
from tests.support.stage import LABEL, QUIET_SECONDS, budget


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


async def holder(world, name, cpus, priority="low", node="n1", **more):
    return await world.run(await world.place(name, claimed=cpus, priorityClassName=priority, **on(node), **more))


async def finish(world, *names):
    for name in names:
        await world.delete(await world.pod(name))


async def nobody_is_evicted_for(world, name):
    await world.rejected(name, "Insufficient cpu")
    await asyncio.sleep(QUIET_SECONDS)
    assert await world.terminating() == []


async def allows(world, name, disruptions):
    async def counted():
        status = (await world.get(kinds.BUDGET, name, "default"))["status"]
        return status.get("expectedPods") and status["disruptionsAllowed"] == disruptions

    await until(counted, "the budget's status")


async def test_the_lowest_and_fewest_go_and_explain_says_so_first(world):
    await world.cpu_nodes("n1", "n2", "n3", cpus=4)
    await world.start(policy={"preemption": {"enabled": False}})
    await holder(world, "mid", 4, "mid", "n1")
    for name in ("half-1", "half-2"):
        await holder(world, name, 2, node="n2")
    await holder(world, "whole", 4, node="n3")
    await world.add("high", 4, priorityClassName="high")
    await nobody_is_evicted_for(world, "high")

    report = await world.cli_json("explain", "high")
    victims = [sorted(node["preemption"]["victims"]) for node in report["nodes"]]
    assert victims == [["default/mid"], ["default/half-1", "default/half-2"], ["default/whole"]]
    assert report["preemptionNode"] == "n3"
    _, table, _ = await world.cli("explain", "high")
    assert "default/whole holds 4 (4 claimed)" in table

    world.policy_file.write_text("version: 1")
    await world.evicted("whole")
    (event,) = await world.events("Preempted")
    assert (event["involvedObject"]["name"], "default/high" in event["message"]) == ("whole", True)
    await finish(world, "whole")
    assert (await world.bound("high"))["spec"]["nodeName"] == "n3"


async def test_equals_foreigners_and_mirror_pods_stay_and_never_means_never(world):
    await world.cpu_nodes("n1", "n2", "n3", "n4", cpus=4)
    await world.start()
    world.start_scheduler("other", extenders=[])
    await holder(world, "equal", 4, "high", "n1")
    await holder(world, "foreign", 4, node="n2", scheduler="other")
    await holder(world, "beside-the-mirror", 2, "high", "n3")
    mirror = objects.pod("mirror", 2, nodeName="n3", priorityClassName="low")
    mirror["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "x"}
    await world.create(mirror)
    await holder(world, "low", 4, node="n4")
    await world.add("polite", 2, priorityClassName="polite")
    elsewhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["n4"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [elsewhere]}}
    await world.add("high", 2, priorityClassName="high", affinity={"nodeAffinity": required})
    await world.rejected("polite", "Insufficient cpu")
    await nobody_is_evicted_for(world, "high")


async def test_nobody_goes_if_that_would_not_be_enough_or_only_devices_are_short(world):
    await world.cpu_nodes("n1", cpus=8)
    await world.gpu_node("n2", objects.device("gpu-0"))
    await world.start()
    await holder(world, "equal", 6, "high")
    await holder(world, "low", 2)
    await world.place("gpu-low", templates=["gpu"], priorityClassName="low")
    await world.add("gpu-high", templates=["gpu"], priorityClassName="high")
    await world.add("high", 4, priorityClassName="high", **on("n1"))
    await nobody_is_evicted_for(world, "high")


async def test_a_free_node_outside_the_sample_is_tried_before_anyone_is_evicted(world):
    await world.create_all([objects.node(f"n{n}", 8, labels=LABEL) for n in range(300)])
    await world.create_all(objects.pod(f"low-{n}", 4, nodeName=f"n{n}", priorityClassName="low") for n in range(299))
    await world.start(policy={"reserve": {"cpu": 4}})
    for n in range(4):
        assert (await world.place(f"high-{n}", 1, priorityClassName="high"))["spec"]["nodeName"] == "n299"
    assert await world.terminating() == []


async def test_a_node_whose_budget_blocks_part_of_the_plan_is_passed_over(world):
    await world.cpu_nodes("n1", "n2", cpus=4)
    await world.start()
    for name in ("guarded-1", "guarded-2"):
        await holder(world, name, 2, labels={"app": "guarded"})
    await holder(world, "mid", 4, "mid", "n2")
    await world.create(budget("b", {"app": "guarded"}, minAvailable=1))
    await allows(world, "b", 1)
    await world.add("high", 4, priorityClassName="high")
    await world.evicted("mid")


async def test_a_spent_budget_holds_until_it_allows_again(world):
    await world.cpu_nodes("n1", cpus=4)
    await world.start()
    await holder(world, "guarded", 4, labels={"app": "guarded"})
    await world.create(budget("b", {"app": "guarded"}, minAvailable=1))
    await allows(world, "b", 0)
    await world.add("high", 4, priorityClassName="high")
    await nobody_is_evicted_for(world, "high")
    await world.run(await world.add("spare", nodeName="n1", labels={"app": "guarded"}))
    await world.evicted("guarded")


async def test_nobody_else_goes_across_a_restart_and_the_room_is_held(world):
    await world.cpu_nodes("n1", "n2", cpus=4)
    await world.start()
    await holder(world, "first", 4)
    await holder(world, "second", 4, "mid", "n2")
    await world.add("high", 4, priorityClassName="high")
    await world.evicted("first")
    conditions = {c["type"]: c for c in (await world.pod("high"))["status"]["conditions"]}
    assert conditions[PLAN_CONDITION]["message"].startswith("node=n1 victims=")

    await world.restart_extender()
    await world.add("equal", 4, priorityClassName="polite")
    await world.create(objects.node("stirs-the-scheduler", 1, labels=LABEL))
    await world.evicted("first")
    await finish(world, "first")
    assert (await world.bound("high"))["spec"]["nodeName"] == "n1"
    assert (await world.waiting(), await world.terminating()) == (["equal"], [])


async def test_the_hold_ends_when_the_preemptor_goes(world):
    await world.cpu_nodes("n1", cpus=8)
    await world.start()
    await holder(world, "low", 6)
    await world.add("high", 8, priorityClassName="high")
    await world.evicted("low")
    await world.add("small", claimed=2)
    await world.rejected("small", "Insufficient cpu")
    await finish(world, "high")
    await world.bound("small")


async def test_the_schedulers_own_victims_are_topped_up(world):
    await world.cpu_nodes("n1", cpus=8)
    await world.start()
    await world.run(await world.place("plain", 4, priorityClassName="low"))
    await holder(world, "claimer", 4)
    await world.add("high", 8, priorityClassName="high")
    await world.evicted("claimer", "plain")
    assert await world.metric("evictions_total") == 0
    await finish(world, "claimer", "plain")
    await world.bound("high")


async def test_the_verb_drops_hopeless_nodes_and_accepts_empty_lists(world):
    await world.cpu_nodes("n1", "n2", cpus=8)
    await world.start()
    low = await holder(world, "low", 8)
    await holder(world, "equal", 6, "high", "n2")
    plain = await world.place("plain", 2, priorityClassName="low")
    pod = objects.pod("high", 4, priority=1000)
    offered = {"n1": {"Pods": None}, "n2": {"Pods": [{"UID": plain["metadata"]["uid"]}]}}
    reply = await world.call("preempt", {"Pod": pod, "NodeNameToMetaVictims": offered})
    assert reply == {
        "NodeNameToMetaVictims": {"n1": {"Pods": [{"UID": low["metadata"]["uid"]}], "NumPDBViolations": 0}}
    }
    assert await world.call("preempt", {"Pod": pod, "NodeNameToMetaVictims": {}}) == {"NodeNameToMetaVictims": {}}
