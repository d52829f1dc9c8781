"""Preemption and waiting among many full nodes, and with faults on the way."""

import asyncio

import pytest

from extender.sandbox import objects
from extender.sandbox.client import until
from policy.model.pending import PLAN_CONDITION
from tests.integration.test_preemption import allows, finish, holder
from tests.support import proxy as faults
from tests.support.builders import allocated
from tests.support.cluster import CPU, LABEL, budget

WATCHED_SECONDS = 18


async def fill_with_claims(cluster, count, sizes=(("low", 4),), prefix="n"):
    """Each node of 4 CPUs gets a running pod of each priority and size."""
    names = [f"{prefix}{n}" for n in range(count)]
    await cluster.cpu_nodes(*names, cpus=4, devices=8)

    async def place(node, priority, devices):
        name = f"{priority}-{node}"
        claim = allocated(name, *(f"cpudev{n:03}" for n in devices), driver=CPU, node=node)
        await cluster.set_status(await cluster.create(claim), claim["status"])
        await cluster.run(await cluster.add(name, claims=[name], nodeName=node, priorityClassName=priority))

    first = 0
    for priority, size in sizes:
        for start in range(0, count, 20):
            await asyncio.gather(*(place(node, priority, range(first, first + size)) for node in names[start:][:20]))
        first += size


async def filter_calls(cluster):
    return await cluster.metric("verb_duration_seconds_count", verb="filter")


async def plan_of(cluster, name):
    conditions = (await cluster.pod(name))["status"].get("conditions", [])
    return next((c["message"] for c in conditions if c["type"] == PLAN_CONDITION), None)


async def ends_without_a_plan(cluster, name):
    async def cleared():
        return not await plan_of(cluster, name)

    await until(cleared, f"the plan of {name} to be cleared")


@pytest.mark.parametrize("backs_off", [True, False], ids=["with-backoff", "retrying-without-pause"])
async def test_one_of_twelve_is_evicted(cluster, backs_off):
    await fill_with_claims(cluster, 12)
    await cluster.start_extender()
    cluster.start_scheduler(gates="" if backs_off else "SchedulerPopFromBackoffQ=true")
    await cluster.add("urgent", claimed=4, priorityClassName="high")
    (victim,) = await until(cluster.terminating, "an eviction")
    await cluster.evicted(victim)
    await finish(cluster, victim)
    assert (await cluster.bound("urgent"))["spec"]["nodeName"] == victim.removeprefix("low-")
    assert await cluster.terminating() == []
    assert await filter_calls(cluster) < 50  # A pod that never came to rest would draw hundreds.
    await ends_without_a_plan(cluster, "urgent")


@pytest.mark.parametrize("backs_off", [True, False], ids=["with-backoff", "retrying-without-pause"])
@pytest.mark.long
async def test_three_urgent_pods_on_150_nodes_evict_three_slow_victims(own_cluster, backs_off):
    cluster = own_cluster
    await fill_with_claims(cluster, 150)
    await cluster.start_extender()
    cluster.start_scheduler(gates="" if backs_off else "SchedulerPopFromBackoffQ=true")
    for name, size in {"a": {"cpu": 4}, "b": {"claimed": 4}, "c": {"cpu": 1, "claimed": 3}}.items():
        await cluster.add(name, priorityClassName="high", **size)

    async def three():
        return len(victims := await cluster.terminating()) >= 3 and victims

    victims = await until(three, "three evictions")
    await asyncio.gather(*(cluster.tried_again(name, times=3) for name in "abc"))
    assert await cluster.terminating() == victims
    await finish(cluster, *victims)
    nodes = {(await cluster.bound(name))["spec"]["nodeName"] for name in "abc"}
    assert (nodes, await cluster.terminating()) == ({victim.removeprefix("low-") for victim in victims}, [])


async def rest_and_then_take_freed_room(cluster, waiting, blocker):
    for n in range(waiting):
        await cluster.add(f"waits-{n}", 4, priorityClassName="mid")
    await cluster.reaches("blocked_pods", waiting)
    await asyncio.sleep(8)  # The scheduler's backoff starts at 1 s, and doubles.
    before, began = await filter_calls(cluster), asyncio.get_running_loop().time()
    await asyncio.sleep(WATCHED_SECONDS)
    calls, seconds = await filter_calls(cluster) - before, asyncio.get_running_loop().time() - began
    assert calls <= waiting * (seconds // 5 + 1)
    assert (await cluster.terminating(), await cluster.metric("wakeups_total")) == ([], 0)
    await finish(cluster, *blocker)

    async def one_fewer():
        return len(await cluster.waiting()) == waiting - 1

    await until(one_fewer, "a pod to take the room")
    return calls


@pytest.mark.long
async def test_pods_rest_beside_victims_too_small_to_be_worth_evicting(cluster):
    await fill_with_claims(cluster, 12, [("high", 3), ("low", 1)])
    await cluster.start()
    assert await rest_and_then_take_freed_room(cluster, 5, ["high-n7", "low-n7"]) == 0


@pytest.mark.long
async def test_pods_rest_on_400_nodes_of_which_a_third_are_full_by_requests(own_cluster):
    cluster = own_cluster
    await fill_with_claims(cluster, 267, [("high", 4)])
    others = [f"n{n}a" for n in range(0, 266, 2)]
    await cluster.create_all(objects.node(name, 4, labels=LABEL) for name in others)
    await cluster.create_all(objects.pod(name, 4, nodeName=name, priorityClassName="high") for name in others)
    await cluster.start()
    await rest_and_then_take_freed_room(cluster, 10, ["high-n200"])


async def test_the_lowest_priority_goes_whether_requests_or_claims_fill_its_node(cluster):
    await fill_with_claims(cluster, 3)
    await cluster.cpu_nodes("by-requests", cpus=4)
    await cluster.add("mid", 4, nodeName="by-requests", priorityClassName="mid")
    await cluster.start()
    await cluster.add("urgent", 4, priorityClassName="high")
    (victim,) = await until(cluster.terminating, "an eviction")
    assert victim.startswith("low-")
    await cluster.evicted(victim)


async def test_the_preempt_verb_counts_the_schedulers_victims_against_the_budget(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start_without_gate()
    await cluster.run(await cluster.place("g1", 4, priorityClassName="low", labels={"app": "g"}))
    await holder(cluster, "g2", 4, labels={"app": "g"})
    await cluster.create(budget("b", {"app": "g"}, minAvailable=1))
    await allows(cluster, "b", 1)
    await cluster.add("urgent", 8, priorityClassName="high")
    await until(lambda: cluster.metric("verb_duration_seconds_count", verb="preempt"), "the preempt verb")
    await cluster.rejected("urgent", "Insufficient cpu")
    await cluster.place("later")
    assert await cluster.terminating() == []


@pytest.mark.parametrize("fault", [faults.status(503), faults.lose_request, faults.lose_reply], ids=range(3))
@pytest.mark.parametrize(("method", "path"), [("PATCH", "urgent/status"), ("POST", "/eviction")])
async def test_a_failed_call_does_not_stall_a_preemption(cluster, method, path, fault):
    await fill_with_claims(cluster, 3)
    proxy = await cluster.proxy()
    if method == "POST":
        proxy.on(method, path, faults.delay(0))  # The dry run.
    rule = proxy.on(method, path, fault)
    await cluster.start(proxy=proxy)
    await cluster.add("urgent", 4, priorityClassName="high")
    (victim,) = await until(cluster.terminating, "an eviction")
    await finish(cluster, victim)
    await cluster.bound("urgent")
    assert (rule.hits, await cluster.terminating()) == (1, [])


async def test_killed_between_two_evictions_the_next_process_finishes_on_the_same_node(cluster):
    await fill_with_claims(cluster, 4, [("low", 2), ("mid", 2)])
    proxy = await cluster.proxy()
    proxy.on("POST", "/eviction", faults.delay(0), times=3)  # Two dry runs, and the first victim.
    second = proxy.on("POST", "/eviction", faults.held_until(asyncio.Event()))
    await cluster.start(proxy=proxy)
    await cluster.add("urgent", 4, priorityClassName="high")

    async def held():
        return second.hits

    await until(held, "the second eviction")
    (first,) = await until(cluster.terminating, "the first eviction")  # The two are sent together.
    await cluster.restart_extender()
    node = first.partition("-")[2]
    await cluster.evicted(f"low-{node}", f"mid-{node}")
    await finish(cluster, f"low-{node}", f"mid-{node}")
    assert (await cluster.bound("urgent"))["spec"]["nodeName"] == node


async def test_an_abandoned_plan_is_cleared_and_holds_nothing(cluster):
    await fill_with_claims(cluster, 1, [("low", 3)])
    proxy = await cluster.proxy()
    proxy.on("POST", "/eviction", faults.delay(0))
    refused = proxy.on("POST", "/eviction", faults.status(403), times=100)
    await cluster.start(proxy=proxy)
    await cluster.add("urgent", 4, priorityClassName="high")
    await cluster.logged("could not evict")
    await ends_without_a_plan(cluster, "urgent")
    assert (refused.hits, proxy.count("PATCH", "urgent/status")) == (1, 2)
    await cluster.add("small", 1, scheduler="nobody")
    assert (await cluster.cli_json("explain", "small"))["nodes"][0]["fits"]
    assert (await cluster.filter(await cluster.pod("small"), "n0"))["NodeNames"] == ["n0"]


@pytest.mark.long
async def test_a_new_server_version_recounts_resized_pods(cluster):
    await cluster.cpu_nodes("n1")
    pod = objects.pod("resizing", 1, nodeName="n1")
    pod["spec"]["containers"].append(
        pod["spec"]["containers"][0] | {"name": "other", "resources": {"requests": {"cpu": "3"}}}
    )
    sizes = {"app": {"cpu": "3"}, "other": {"cpu": "1"}}
    statuses = [
        {"name": name, "image": "i", "imageID": "", "ready": True, "restartCount": 0}
        | {"allocatedResources": size, "resources": {"requests": size}}
        for name, size in sizes.items()
    ]
    await cluster.set_status(await cluster.create(pod), {"phase": "Running", "containerStatuses": statuses})
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    await cluster.holds("n1", 6)
    proxy.rewrite_object = lambda obj: obj.update(
        {"minor": "37", "emulationMinor": "37"} if "gitVersion" in obj else {}
    )
    await cluster.holds("n1", 4)
