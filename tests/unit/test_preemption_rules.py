"""Rules that show only in the running extender: in the preempt verb, the executor and the queue. On a fake clock."""

import pytest

from tests.support import gangs
from tests.support.builders import DRIVER, running
from tests.support.simulation import Simulation
from tests.unit.test_device_preemption import LACKS, cluster, lacks
from tests.unit.test_victims import DEPLOYED, LAST_TRY, NO_RETRY


def nodes(*names, cpus=4):
    sim = Simulation()
    for name in names:
        sim.add_node(name, cpus)
    return sim


def member(name, cpus, size, priority=9, **spec):
    made = gangs.member(name, None, str(size), {gangs.GANG: "g"}, cpu=cpus, priority=priority, **spec)
    return made | {"status": {"conditions": []}}


@pytest.mark.parametrize("lost", [LAST_TRY, {}], ids=["no-retry-left", "no-controller"])
async def test_of_the_schedulers_nodes_we_keep_the_one_where_no_work_is_lost_for_good(lost):
    sim = nodes("n1", "n2")
    sim.put(NO_RETRY, running("lost", 4, "n1", **lost), running("deployed", 4, "n2", **DEPLOYED))
    sim.add_pending("high", 4, 9)
    assert await sim.preempt("high", n1=["lost"], n2=["deployed"]) == {"n2": ["deployed"]}


@pytest.mark.parametrize("lost", [LAST_TRY, {}], ids=["no-retry-left", "no-controller"])
async def test_we_turn_down_such_a_victim_if_its_equal_on_that_node_would_do(lost):
    sim = nodes("n1")
    sim.put(NO_RETRY, running("lost", 2, **lost), running("deployed", 2, **DEPLOYED))
    sim.add_pending("high", 2, 9)
    assert await sim.preempt("high", n1=["lost"]) == {}
    sim.fail_attempt("high", "Insufficient cpu")
    await sim.run(1)
    assert sim.terminating() == ["deployed"]


async def test_the_reply_leaves_out_the_victims_on_other_nodes():
    sim = nodes("n1", "n2")
    sim.put(running("here", 4, "n1"), running("there", 4, "n2"))
    sim.add_pending("high", 4, 9)
    assert await sim.preempt("high", n1=["here", "there"]) == {"n1": ["here"]}


async def test_the_scheduler_may_not_take_part_of_a_gang_so_we_take_it_whole():
    sim = nodes("n1", "n2")
    sim.put(*(member(f"m{n}", 4, 2, 1, nodeName=f"n{n}") for n in (1, 2)))
    sim.add_pending("high", 4, 9)
    assert await sim.preempt("high", n1=["m1"], n2=["m2"]) == {}
    sim.fail_attempt("high", "Insufficient cpu")
    await sim.run(1)
    assert sim.terminating() == ["m1", "m2"]


@pytest.mark.parametrize("existing", [1, 2], ids=["incomplete", "too-large"])
async def test_a_member_of_a_gang_that_cannot_start_evicts_nobody(existing):
    sim = nodes("n1")
    sim.put(running("low", 4), *(member(f"m{n}", 4, 2) for n in range(existing)))
    assert await sim.preempt("m0", n1=["low"]) == {}
    await sim.attempt("m0", "n1")
    await sim.run(60)
    assert sim.terminating() == []


@pytest.mark.parametrize("change", ["room-appears", "room-is-taken", "the-pod-goes"])
async def test_nobody_goes_if_the_plan_loses_its_point_during_the_dry_run(change):
    sim = nodes("n1", cpus=8)
    sim.add_running("low", "n1", 4, 1)
    sim.add_running("equal", "n1", 4, 9)
    sim.add_pending("high", 4, 9)
    sim.during["eviction"] = {
        "room-appears": lambda: sim.delete("equal"),
        "room-is-taken": lambda: sim.put(running("higher", 4, priority=10, scheduler="other")),
        "the-pod-goes": lambda: sim.delete("high"),
    }[change]
    await sim.attempt("high", "n1")
    await sim.run(5)
    assert (sim.during, sim.terminating()) == ({}, [])


@pytest.mark.parametrize(
    ("reading", "selector"),
    [
        *((reading, f'device.attributes["{DRIVER}"].index >= 0') for reading in range(8)),
        (1000, f'[1].all(i, v, v == 1) && device.driver == "{DRIVER}"'),
    ],
)
async def test_a_pod_whose_forecast_is_late_or_a_guess_does_not_pass_to_held_devices(reading, selector):
    """Two devices are free, so counting leaves one for each pod. But the allocator would pick the one that is held."""
    sim = cluster()
    await lacks(sim, "high", 1, selectors=[f'device.attributes["{DRIVER}"].index == 0'])
    sim.delete("n1-0")
    sim.delete("n1-1")
    await sim.run(0.5)
    sim.add_pending("replacement", 0, 1, claimed=1, selectors=[selector])
    sim.jumps = [0] * reading + [0.25]
    assert (await sim.filter("replacement", "n1"))["NodeNames"] == []


@pytest.mark.parametrize(("priority", "further_victims"), [(1, 0), (9, 0), (10, 1)], ids=["lower", "equal", "higher"])
async def test_a_pod_that_is_given_our_device_gives_way_in_bind_unless_it_outranks_us(priority, further_victims):
    sim = cluster()
    await lacks(sim, "high", 1)
    sim.delete(*sim.terminating())
    sim.add_pending("taker", 0, priority, claimed=1)
    assert sim.reserve("taker", "n1")
    await sim.run(5)
    assert (sim.held_nodes("high"), len(sim.terminating())) == (["n1"], further_victims)


async def test_nor_does_one_give_way_that_has_a_hold_of_its_own():
    sim = cluster()
    await lacks(sim, "choosy", 1, selectors=[f'device.attributes["{DRIVER}"].index <= 1'])
    (first,) = sim.terminating()
    await lacks(sim, "easy", 1)
    sim.delete(first)
    assert sim.reserve("easy", "n1")
    await sim.run(5)
    assert sorted(set(sim.terminating()) & {"n1-0", "n1-1"}) == sorted({"n1-0", "n1-1"} - {first})


@pytest.mark.parametrize("for_devices", [False, True])
async def test_a_preemption_that_release_0_3_0_began_is_finished(for_devices):
    """Its first victim is terminating, and the process ended before it evicted the second."""
    sim = Simulation(preemption={"devices": True})
    for node, priority in (("n1", 2), ("n2", 1)):
        sim.add_node(node)
        for n in range(2):
            sim.add_running(f"{node}-{n}", node, 2, priority)
    sim.hand_lease_to("the old release")
    sim.terminate("n1-0")
    sim.add_pending("high", *((0, 9, 4) if for_devices else (4, 9)))
    failure = LACKS if for_devices else "0/2 nodes are available: 2 Insufficient cpu, counting claims."
    conditions = [
        {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": failure},
        {
            "type": "dra-extender/PreemptionPlanned",
            "status": "True",
            "reason": "EvictingVictims",
            "message": "node=n1 victims=n1-0,n1-1",
        },
    ]
    sim.set_status("high", {"conditions": conditions, "nominatedNodeName": None if for_devices else "n1"})
    sim.restart()
    await sim.run(1)
    assert sim.terminating() == ["n1-0", "n1-1"]
    sim.add_pending("replacement", 0, 2, claimed=2)
    for victim in sim.terminating():
        sim.delete(victim)
        await sim.run(1)
        assert await sim.attempt("replacement", "n1") == []
    assert (await sim.attempt("high", "n1"), sim.reserve("high", "n1"), await sim.bind("high", "n1")) == (
        ["n1"],
        True,
        "",
    )
    await sim.run(1)
    assert sim.plan("high") == ""
