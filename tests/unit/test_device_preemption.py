"""A pod that the scheduler finds no devices for, from its first eviction to its bind. On a fake clock."""

import asyncio

import pytest

from extender.sandbox import objects
from policy.planning import survey
from policy.planning.survey import Survey
from tests.support.builders import DRIVER, allocated, cpu_device, running, with_devices
from tests.support.simulation import Simulation

LACKS = "0/2 nodes are available: 2 cannot allocate all claims."


def cluster(nodes=("n1",), priority=1, are_cpus=False, **preemption):
    """Each node has plenty of CPUs, and four devices that pods such as `n1-0` hold."""
    sim = Simulation(preemption={"devices": True, **preemption})
    for node in nodes:
        devices = [
            cpu_device(f"d{n}", 1, {"index": n}) if are_cpus else objects.device(f"d{n}", {"index": n})
            for n in range(4)
        ]
        sim.put(*with_devices(*devices, cpu=64, node=node))
        for n in range(4):
            sim.add_running(f"{node}-{n}", node, 1, priority)
    return sim


async def lacks(sim, name, devices, priority=9, **more):
    sim.add_pending(name, 0, priority, claimed=devices, **more)
    sim.fail_attempt(name, LACKS)
    await sim.run(0.5)


async def placed(sim, name, node="n1"):
    return await sim.attempt(name, node) == [node] and sim.reserve(name, node) and not await sim.bind(name, node)


@pytest.mark.parametrize(
    ("settings", "pod"),
    [({"devices": False}, {}), ({"enabled": False}, {}), ({}, {"scheduler": "other"}), ({}, {"priority": 1})],
    ids=["off", "all-off", "another-schedulers", "an-equal"],
)
async def test_nobody_goes(settings, pod):
    sim = cluster(**settings)
    await lacks(sim, "high", 1, **pod)
    assert sim.writes == []


async def test_devices_that_are_cpus_are_preempted_for_whatever_the_policy_says():
    sim = cluster(are_cpus=True, devices=False)
    await lacks(sim, "high", 2)
    assert len(sim.terminating()) == 2


@pytest.mark.parametrize("restarted", [False, True])
async def test_victims_stop_one_by_one_and_their_replacements_get_no_device(restarted):
    sim = cluster()
    await lacks(sim, "high", 3)
    victims = sim.terminating()
    sim.fail_attempt("high", LACKS)
    sim.add_pending("replacement", 0, 1, claimed=1)
    sim.add_pending("plain", 1)
    for victim in victims:
        sim.delete(victim)
        if restarted:
            sim.restart()
        await sim.run(10)
        assert (await sim.attempt("replacement", "n1"), await sim.attempt("plain", "n1")) == ([], ["n1"])
    sim.context.intake.passed(sim.cache.pods.items["replacement"], False)
    sim.reserve("replacement", "n1")
    await sim.run(1)
    assert "DevicesHeld" in await sim.bind("replacement", "n1")
    assert (len(victims), await placed(sim, "high"), sim.terminating()) == (3, True, [])


async def test_a_claim_that_outlives_its_pod_for_a_moment_costs_no_further_victim():
    sim = cluster(("n1", "n2"))
    await lacks(sim, "high", 1)
    (victim,) = sim.terminating()
    claim = sim.objects["ResourceClaim", victim]
    claim["status"]["reservedFor"] = [{"resource": "pods", "name": victim, "uid": victim}]
    claim["metadata"]["finalizers"] = ["resource.kubernetes.io/delete-protection"]
    sim.put(claim)
    sim._send(sim.objects.pop(("Pod", victim)), deleted=True)
    await sim.run(40)
    assert (sim.terminating(), sim.held_nodes("high")) == ([], [victim[:2]])


async def test_every_device_of_a_claim_that_is_being_freed_counts_as_free():
    sim = cluster()
    sim.put(*with_devices(*(cpu_device(f"d{n}", 1) for n in range(2)), cpu=64, node="n2"))
    claim = allocated("left", "d0", "d1", node="n2", driver=DRIVER)
    claim["status"]["reservedFor"] = [{"resource": "pods", "name": "gone", "uid": "gone"}]
    claim["metadata"]["finalizers"] = ["resource.kubernetes.io/delete-protection"]
    sim.put(claim)
    await lacks(sim, "high", 2)
    assert (sim.terminating(), sim.held_nodes("high")) == ([], ["n2"])


async def test_two_that_fit_one_node_count_on_different_devices_and_both_get_there():
    sim = cluster()
    await lacks(sim, "a", 2)
    firsts = sim.terminating()
    await lacks(sim, "b", 2)
    assert len(sim.terminating()) == 4
    for victim in set(sim.terminating()) - set(firsts):
        sim.delete(victim)
    await sim.run(1)
    assert (await placed(sim, "a"), await placed(sim, "b")) == (False, True)
    for victim in firsts:
        sim.delete(victim)
    await sim.run(1)
    assert await placed(sim, "a")


@pytest.mark.parametrize("slots", [0, 1], ids=["yet-to-be-evicted", "terminating"])
async def test_one_whose_victims_are_still_there_does_not_take_the_room_of_the_other(slots):
    sim = cluster()
    await lacks(sim, "a", 2)
    firsts, sim.controller._slots = sim.terminating(), asyncio.Semaphore(slots)
    sim.add_pending("b", 0, 9, claimed=2)
    sim.fail_attempt("b", LACKS)
    for _ in range(20):
        await sim.loop.run_round()
        await asyncio.sleep(0)
    assert len(sim.terminating()) == 2 + 2 * slots
    for victim in firsts:
        sim.delete(victim)
    assert (sim.held_nodes("b"), await sim.attempt("b", "n1"), await placed(sim, "a")) == (["n1"], [], True)
    sim.controller._slots.release()
    await sim.run(1)
    assert len(sim.terminating()) == 2


@pytest.mark.parametrize("is_bound", [False, True], ids=["reserved", "bound"])
async def test_when_one_gets_the_devices_that_were_held_for_the_other_its_own_do_not_seem_free(is_bound):
    sim = cluster(("n1", "n2"))
    await lacks(sim, "a", 2)
    await lacks(sim, "b", 2)
    for victim in sim.terminating():
        sim.delete(victim)
    await sim.run(1)
    first, second = sorted("ab", key=lambda name: next(iter(sim.pending.holds.of(name))).pod_info.results[0].device)
    assert [await sim.attempt(name, "n1") for name in (first, second)] == [["n1"], ["n1"]]
    assert sim.reserve(second, "n1")
    assert not (is_bound and await sim.bind(second, "n1"))
    await lacks(sim, "c", 2)
    assert sim.held_nodes("c") == ["n2"]
    assert (sim.reserve(first, "n1"), await sim.bind(first, "n1")) == (True, "")


async def test_one_does_not_take_the_only_device_that_would_do_for_the_other():
    sim = cluster()
    await lacks(sim, "choosy", 1, selectors=[f'device.attributes["{DRIVER}"].index == 0'])
    await lacks(sim, "easy", 1)
    sim.delete("n1-0")
    await sim.run(1)
    assert (await sim.attempt("easy", "n1"), await placed(sim, "choosy"), len(sim.terminating())) == ([], True, 1)


async def test_a_device_that_every_node_reaches_is_held_on_each():
    sim = Simulation(preemption={"devices": True})
    sim.put(*with_devices(objects.device("d0"), nodeName=None, allNodes=True), objects.node("n2"))
    sim.put(allocated("low", "d0"), running("low", node="n2", claims=["low"], priority=1))
    await lacks(sim, "high", 1)
    sim.delete("low")
    sim.add_pending("replacement", 0, 1, claimed=1)
    assert (sim.writes.count(("low", "eviction")), await sim.attempt("replacement", "n1", "n2")) == (1, [])


async def test_nobody_goes_while_the_pod_fits_somewhere():
    sim = cluster(("n1", "n2"))
    sim.delete("n2-3")
    await lacks(sim, "high", 1)
    assert (sim.terminating(), sim.nominated("high")) == ([], "n2")


async def test_a_node_that_the_scheduler_refuses_once_emptied_is_not_emptied_again():
    sim = cluster()
    await lacks(sim, "high", 1)
    sim.delete(*sim.terminating())
    for _ in range(30):
        await sim.run(1)
        sim.fail_attempt("high", LACKS)
    sim.add_running("replacement", "n1", 1, 1)
    await sim.run(4000)
    assert (sim.terminating(), sim.held_nodes("high")) == ([], [])


async def test_a_pod_is_taken_up_once_a_lower_priority_runs_or_the_policy_allows_it():
    sim = cluster(priority=9)
    await lacks(sim, "high", 1)
    sim.delete("n1-0")
    sim.add_running("low", "n1", 1, 1)
    await sim.run(1)
    assert sim.terminating() == ["low"]

    sim, on = cluster(devices=False), sim.policy
    await lacks(sim, "high", 1)
    list(sim.cache.adopt(on))
    await sim.run(1)
    assert len(sim.terminating()) == 1


async def test_a_search_counts_devices_only_on_nodes_that_have_changed_since_the_last(monkeypatch):
    sim, counted, count = cluster(("n1", "n2", "n3")), [], survey.count_devices
    monkeypatch.setattr(
        survey, "count_devices", lambda info, *more: counted.append(info.node.name) or count(info, *more)
    )
    await lacks(sim, "a", 4)
    counted.clear()
    sim.delete("n3-0")
    await lacks(sim, "b", 4)
    assert ({*counted}, sim.held_nodes("a"), sim.held_nodes("b")) == ({"n1", "n3"}, ["n1"], ["n3"])


async def test_pods_of_one_shape_that_cannot_preempt_share_one_search(monkeypatch):
    sim, searches, real = cluster(priority=9), [], Survey.look_at
    sim.put(running("plain", 1))
    monkeypatch.setattr(Survey, "look_at", lambda *args: searches.extend(args[1]) or real(*args))
    for n in range(20):
        sim.put(objects.claim(name := f"p{n:02}", objects.request(DRIVER)))
        await lacks(sim, name, 0, resourceClaims=[{"name": "own", "resourceClaimName": name}])
    await sim.run(600)
    assert (len(searches), sim.writes) == (1, [])
