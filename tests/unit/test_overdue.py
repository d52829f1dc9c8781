"""What is done for a workload that has waited too long: holds on whole nodes, and consolidation. On a fake clock."""

import pytest

from extender.sandbox import objects
from tests.support.cluster import budget
from tests.support.simulation import Simulation
from tests.unit.test_device_preemption import LACKS, placed
from tests.unit.test_gang_scheduling import cluster, marks, start, submit

HOLD = {"queueing": {"holdAfter": "10m"}}
MOVE = {"consolidation": {"enabled": True, "after": "1m", "minRuntime": "2m"}}


def owned(name):
    return {"ownerReferences": [{"kind": "ReplicaSet", "name": name, "uid": name, "controller": True}]}


def used(*counts, **policy):
    """Node n has so many of its four devices in use, by pods such as `n0-0`, each with a controller of its own."""
    sim = cluster(len(counts), **policy)
    for n, count in enumerate(counts):
        for name in (f"n{n}-{index}" for index in range(count)):
            sim.add_running(name, f"n{n}", 1, 5, metadata=owned(name))
    return sim


async def waits(sim: Simulation, seconds, name="large", devices=4, **more):
    sim.add_pending(name, 0, 5, claimed=devices, **more)
    sim.fail_attempt(name, LACKS)
    await sim.run(seconds)


@pytest.mark.parametrize("restarted", [False, True])
async def test_the_nearest_node_is_held_against_equals_until_its_pods_end_and_nobody_is_evicted(restarted):
    sim = used(3, 2, 3, **HOLD)
    await waits(sim, 590)
    assert sim.held_nodes("large") == []
    await sim.run(20)
    if restarted:
        sim.restart()
    sim.add_pending("small", 0, 5, claimed=1)
    sim.add_pending("urgent", 1, 6)
    for name in ("n1-0", "n1-1"):
        assert (await sim.attempt("small", "n1"), await sim.attempt("urgent", "n1")) == ([], ["n1"])
        sim.delete(name)
        await sim.run(1)
    assert (await placed(sim, "large", "n1"), sim.terminating()) == (True, [])
    await sim.run(1)
    assert [c["type"] for c in sim.pod("large")["status"]["conditions"]] == ["PodScheduled"]


@pytest.mark.parametrize(("policy", "devices"), [({}, 4), (HOLD, 5)], ids=["by-default", "it-would-never-fit"])
async def test_no_node_is_held(policy, devices):
    sim = used(1, 1, **policy)
    await waits(sim, 4000, devices=devices)
    assert sim.writes == []


async def test_a_hold_that_makes_no_progress_moves_and_one_that_does_stays():
    sim = used(2, 3, **HOLD)
    await waits(sim, 1000)
    sim.delete("n0-0")
    await sim.run(500)
    assert sim.held_nodes("large") == ["n0"]
    await sim.run(200)
    assert sim.held_nodes("large") == ["n1"]


async def test_tenants_hold_one_workloads_nodes_each_and_half_of_the_nodes_in_all():
    sim = used(1, 1, 1, 1, **HOLD)
    sim.put(*(objects.node(f"plain-{n}") for n in range(20)))
    for n in range(8):
        sim.add_pending(name := f"p{n}", 0, 5, claimed=4)
        for kind in ("ResourceClaim", "Pod"):
            raw = sim.objects[kind, name]
            sim._send(raw, deleted=True)
            sim.put(raw | {"metadata": raw["metadata"] | {"namespace": f"tenant-{n // 2}"}})
        sim.fail_attempt(name, LACKS)
    await sim.run(700)
    assert [name for name in (f"p{n}" for n in range(8)) if sim.held_nodes(name)] == ["p0", "p2"]


async def test_a_gang_holds_its_nodes_too_and_explain_says_whom_that_keeps_out(offline):
    sim = used(1, 4, 1, 4, **HOLD)
    names = submit(sim, "g", 2)
    await sim.run(700)
    await waits(sim, 1, "small", 1)
    report = offline.json("explain", "g-0", objects=list(sim.objects.values()), policy=HOLD)
    assert report["heldNodes"] == {"nodes": ["n0", "n2"], "keepsOut": ["default/small"]}
    assert offline.explain(*sim.objects.values(), pod="small", policy=HOLD)["reason"] == "NodeHeld"
    sim.delete("n0-0")
    sim.delete("n2-0")
    await sim.run(11)
    assert (await start(sim, names), sim.terminating()) == (["", ""], [])


async def test_one_move_makes_a_node_whole_and_both_rooms_are_held():
    sim = used(3, 1, 4, **MOVE)
    await waits(sim, 100)
    assert sim.terminating() == []
    await sim.run(60)
    assert (sim.terminating(), sim.events[-1][:2]) == (["n1-0"], ("n1-0", "Consolidated"))
    sim.add_pending("other", 0, 5, claimed=1)
    sim.add_pending("again", 0, 5, claimed=1, metadata=owned("n1-0"))
    sim.delete("n1-0")
    await sim.run(1)
    assert [await sim.attempt(name, "n0", "n1") for name in ("other", "again")] == [[], ["n0"]]
    assert (await placed(sim, "again", "n0"), await placed(sim, "large", "n1")) == (True, True)
    await sim.run(4000)
    assert (bool(sim.pending.holds), sim.terminating(), sim.metric("moves_total")) == (False, [], 1)


def edit(sim, name, **metadata):
    sim.put(sim.pod(name) | {"metadata": sim.pod(name)["metadata"] | metadata})


OBSTACLES = {
    "it would fit nowhere": lambda sim: sim.add_running("last", "n0", 1, 9),
    "it has no controller": lambda sim: edit(sim, "n1-0", ownerReferences=[]),
    "it has opted out": lambda sim: edit(sim, "n1-0", labels={"dra-extender/evict": "false"}),
    "it is in a gang": lambda sim: edit(sim, "n1-0", **marks("g", 2)),
    "it has a higher priority": lambda sim: sim.put(
        sim.pod("n1-0") | {"spec": sim.pod("n1-0")["spec"] | {"priority": 6}}
    ),
    "a budget protects it": lambda sim: sim.put(budget("b", {}) | {"status": {"disruptionsAllowed": 0}}),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
async def test_nobody_is_moved_if(obstacle):
    sim = used(0, 1, **MOVE)
    sim.add_running("pinned", "n0", 3, 9)
    OBSTACLES[obstacle](sim)
    await waits(sim, 1000)
    assert sim.writes == []


@pytest.mark.parametrize(("most", "moves"), [(1, 0), (2, 2)])
async def test_a_gang_is_served_within_max_moves(most, moves):
    sim = used(1, 1, 2, consolidation=MOVE["consolidation"] | {"maxMoves": most})
    submit(sim, "g", 2)
    await sim.run(200)
    assert len(sim.terminating()) == moves


async def test_it_is_off_by_default_and_explain_shows_the_moves_all_the_same(offline):
    sim = used(3, 1)
    await waits(sim, 4000)
    for raw in sim.objects.values():
        raw["metadata"].pop("creationTimestamp", None)
    moves = offline.json("explain", "large", objects=list(sim.objects.values()))["moves"]
    assert (sim.writes, moves) == ([], [{"pod": "default/n1-0", "from": "n1", "to": "n0"}])
