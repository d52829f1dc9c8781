"""What happens to a pod that we rejected, on a fake clock."""

import pytest

from tests.support.cluster import budget
from tests.support.simulation import Simulation

SAMPLE = [f"full-{n}" for n in range(100)]
"""So many that the scheduler may have stopped looking."""


@pytest.fixture
def sim():
    """Two nodes of 4 CPUs, filled by the claims of `low` and `mid`."""
    sim = Simulation()
    for node, name, priority in (("n1", "low", 1), ("n2", "mid", 2)):
        sim.add_node(node)
        sim.add_running(name, node, 4, priority)
    return sim


async def rejected(sim, name, cpus=4, priority=0, nodes=("n1", "n2"), **more):
    sim.add_pending(name, cpus, priority, **more)
    assert await sim.attempt(name, *nodes) == []
    await sim.run(0.5)


async def test_nothing_is_written_while_nothing_changes(sim):
    await rejected(sim, "p")
    for _ in range(10):
        await sim.attempt("p", "n1", "n2")
        await sim.run(6)
    assert sim.writes == []


async def test_freed_room_goes_to_the_highest_priority_and_is_held_for_it(sim):
    await rejected(sim, "second", priority=-2)
    await rejected(sim, "first", priority=-1)
    sim.delete("low")
    await sim.run()
    assert (sim.nominated("first"), sim.nominated("second")) == ("n1", "")
    assert await sim.attempt("second", "n1", "n2") == []
    assert await sim.attempt("first", "n1", "n2") == ["n1"]


async def test_the_room_passes_on_when_the_nominated_pod_is_deleted(sim):
    await rejected(sim, "first")
    await rejected(sim, "second", priority=-1)
    sim.delete("low")
    await sim.run()
    sim.delete("first")
    await sim.run()
    assert sim.nominated("second") == "n1"


async def test_a_nomination_that_is_never_tried_is_cleared_and_not_repeated(sim):
    await rejected(sim, "p")
    sim.delete("low")
    await sim.run(120)
    assert [change["nominatedNodeName"] for _, change in sim.writes] == ["n1", None]
    assert sim.held_nodes("p") == []


async def test_a_node_outside_the_sample_is_tried_once_until_it_changes(sim):
    sim.delete("low")
    await rejected(sim, "p", nodes=SAMPLE)
    assert sim.nominated("p") == "n1"
    await sim.attempt("p", *SAMPLE)
    await sim.run(60)
    assert (sim.nominated("p"), len(sim.writes)) == ("", 1)
    sim.add_node("n1", 5)
    await sim.run()
    assert sim.nominated("p") == "n1"


async def test_a_node_that_a_complete_offer_left_out_is_not_tried(sim):
    sim.delete("low")
    await rejected(sim, "p", nodes=["n2"])
    assert sim.writes == []


async def test_the_lowest_priority_is_evicted_and_its_room_is_held(sim):
    await rejected(sim, "high", priority=9)
    assert (sim.terminating(), sim.nominated("high"), sim.plan("high")) == (["low"], "n1", "node=n1 victims=low")
    assert {c["type"]: c.get("reason") for c in sim.pod("low")["status"]["conditions"]}[
        "DisruptionTarget"
    ] == "PreemptionByScheduler"
    await sim.run(100)
    sim.delete("low")
    await rejected(sim, "small", 1)
    assert await sim.attempt("high", "n1", "n2") == ["n1"]
    assert sim.terminating() == []


async def test_nobody_else_is_evicted_by_the_scheduler_or_after_a_restart(sim):
    await rejected(sim, "high", priority=9)
    assert await sim.preempt("high", n2=["mid"]) == {}
    sim.restart()
    await sim.attempt("high", "n1", "n2")
    await sim.run(100)
    assert (sim.terminating(), sim.held_nodes("high")) == (["low"], ["n1"])


async def test_an_old_offer_is_confirmed_before_anyone_is_evicted(sim):
    guard = budget("b", {})
    sim.put(guard | {"status": {"disruptionsAllowed": 0}})
    await rejected(sim, "high", priority=9)
    await sim.run(60)
    sim.put(guard | {"status": {"disruptionsAllowed": 1}})
    await sim.run(1)
    assert (sim.terminating(), sim.nominated("high"), sim.held_nodes("high")) == ([], "n1", [])
    await sim.attempt("high", "n1", "n2")
    await sim.run(1)
    assert sim.terminating() == ["low"]


async def test_we_evict_nobody_while_the_scheduler_acts_on_our_answer(sim):
    sim.add_pending("high", 4, 9)
    await sim.attempt("high", "n2")
    assert await sim.preempt("high", n1=["low"]) == {"n1": ["low"]}
    await sim.run(1)
    sim.set_status("high", {"nominatedNodeName": "n1"})
    sim.terminate("low")
    await sim.run(60)
    assert (sim.terminating(), sim.held_nodes("high")) == (["low"], ["n1"])
