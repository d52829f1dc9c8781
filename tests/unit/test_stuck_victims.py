"""A victim that never ends, as on a hung GPU. On a fake clock."""

import pytest

from tests.support.simulation import Simulation
from tests.unit.test_device_preemption import LACKS

GRACE = 30


def two_full_nodes():
    sim = Simulation(preemption={"devices": True})
    sim.grace = GRACE
    for node, name, priority in (("n1", "hung", 1), ("n2", "next", 2)):
        sim.add_node(node)
        sim.add_running(name, node, 4, priority)
    return sim


async def evict_hung(sim, way):
    sim.add_pending("high", *((0, 9, 4) if way == "for-devices" else (4, 9)))
    if way == "for-devices":
        sim.fail_attempt("high", LACKS)
    elif way == "for-cpus":
        await sim.attempt("high", "n1", "n2")
    else:
        assert await sim.preempt("high", n1=["hung"]) == {"n1": ["hung"]}
        failure = {"type": "PodScheduled", "status": "False", "message": "Insufficient cpu"}
        sim.set_status("high", {"conditions": [failure], "nominatedNodeName": "n1"})
        sim.terminate("hung")
    await sim.run(1)


WAYS = pytest.mark.parametrize("way", ["for-cpus", "for-devices", "by-the-scheduler"])


@WAYS
@pytest.mark.parametrize("restarted", [False, True], ids=["", "restarted"])
async def test_a_minute_after_its_grace_period_the_pod_preempts_elsewhere_and_says_why(way, restarted):
    await evict_hung(sim := two_full_nodes(), way)
    await sim.run(GRACE + 55)
    if restarted:
        sim.restart()
    assert sim.terminating() == ["hung"]
    await sim.run(7)
    assert sim.terminating() == ["hung", "next"]
    (message,) = [message for name, reason, message in sim.events if (name, reason) == ("high", "VictimStuck")]
    assert "Pod default/hung on node n1" in message
    sim.delete("next")
    await sim.run(1)
    assert await sim.attempt("high", "n1", "n2") == ["n2"]
    assert (sim.reserve("high", "n2"), await sim.bind("high", "n2")) == (True, "")


@pytest.mark.parametrize("also", [{}, {"n2": ["next"]}], ids=["alone", "among-others"])
async def test_the_scheduler_may_not_count_on_it_again(also):
    sim = two_full_nodes()
    sim.terminate("hung")
    await sim.run(GRACE + 61)
    sim.add_pending("high", 4, 9)
    assert await sim.preempt("high", n1=["hung"], **also) == also
    if not also:
        sim.fail_attempt("high", "Insufficient cpu")
        await sim.run(1)
        assert sim.terminating() == ["hung", "next"]


@WAYS
async def test_with_nowhere_else_to_go_the_pod_gets_the_room_when_it_does_end(way):
    sim = two_full_nodes()
    sim.delete("next")
    sim.add_running("equal", "n2", 4, 9)
    await evict_hung(sim, way)
    await sim.run(600)
    sim.delete("hung")
    await sim.run(1)
    assert (sim.nominated("high"), [reason for _, reason, _ in sim.events].count("VictimStuck")) == ("n1", 1)
