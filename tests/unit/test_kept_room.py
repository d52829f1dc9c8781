"""A preemptor keeps its victims' room until it is bound, and so evicts only once."""

import pytest

from extender.sandbox import objects
from policy.placement.evaluator import never
from policy.planning import preemption, steps
from tests.support.builders import running
from tests.unit.test_gang_scheduling import cluster, fill, run_gang, start, submit


@pytest.mark.parametrize("size", [1, 2])
async def test_through_restarts_between_the_victims_end_and_the_bind(size):
    sim = cluster(size)
    fill(sim, *(f"n{n}" for n in range(size)))
    names = submit(sim, "g", size)
    sim.fail_attempt("g-0", "cannot allocate all claims")
    await sim.run(1)
    for victim in sim.terminating():
        sim.delete(victim)
    sim.add_pending("replacement", 0, 1, claimed=1)
    for _ in range(2):
        await sim.run(1)
        for name in names:
            sim.fail_attempt(name, 'Post "http://127.0.0.1/filter": connection refused')
        sim.restart()
        assert await sim.attempt("replacement", "n0") == []
    assert await start(sim, names) == [""] * size
    await sim.run(1)
    assert not any(map(sim.plan, names))


async def test_when_the_pod_that_evicted_an_awaited_member_of_a_gang_is_bound_first():
    sim = cluster(3)
    run_gang(sim, "old", ["n0", "n1"], priority=5)
    fill(sim, "n2", priority=4)
    sim.add_pending("urgent", 0, 9, claimed=4, nodeSelector={"kubernetes.io/hostname": "n0"})
    sim.add_pending("peer", 0, 5, claimed=4)
    for name in ("urgent", "peer"):
        sim.fail_attempt(name, "cannot allocate all claims")
        await sim.run(1)
    assert (sim.terminating(), sim.held_nodes("peer")) == (["old-0", "old-1"], ["n1"])
    sim.delete("old-0")
    assert await start(sim, ["urgent"]) == [""]
    await sim.run(1)
    assert (sim.terminating(), sim.held_nodes("peer")) == (["old-1"], ["n1"])


async def test_when_a_higher_priority_takes_over_victims_that_have_not_been_evicted_yet():
    """The plan that it displaces will never evict them, so it must not just wait for them."""
    sim = cluster(1)
    fill(sim, "n0")
    for name, priority in (("mid", 5), ("high", 9)):
        sim.add_pending(name, 0, priority, claimed=4)
    sim.fail_attempt("mid", "cannot allocate all claims")
    await sim.loop.run_round()
    assert (sim.held_nodes("mid"), sim.terminating()) == (["n0"], [])
    planner, workload = sim.pending.evaluators.planner(never), sim.pending.workloads.alone(sim.cache.pods.items["high"])
    plan = steps.finish(preemption.plan(planner, workload, ["n0"], preemption.victims_of(planner, workload)), never)
    assert len(plan.victims) == 4
    await sim.run(1)


async def test_when_a_higher_priority_has_room_of_its_own_coming():
    sim = cluster(2)
    fill(sim, "n0", "n1")
    for name, priority in (("high", 9), ("mid", 5)):
        sim.add_pending(name, 0, priority, claimed=4)
        sim.fail_attempt(name, "cannot allocate all claims")
        await sim.run(1)
    before, (node,) = (sim.held_nodes("high"), sim.held_nodes("mid")), sim.held_nodes("mid")
    for n in range(4):
        sim.delete(f"{node}-{n}")
    await sim.run(1)
    assert (sim.held_nodes("high"), sim.held_nodes("mid")) == before


async def test_a_victim_is_not_evicted_again_before_the_watch_shows_it():
    sim = cluster(1)
    fill(sim, "n0")
    submit(sim, "g", 1, devices=1)
    sim.fail_attempt("g-0", "cannot allocate all claims")
    sim.watch_paused = True
    await sim.run(1)
    (victim,) = sim.terminating()
    sim.pending.queued["g-0"].phase.evict_at = 0
    sim.cache.dirty_nodes.add("n0")
    await sim.run(1)
    assert sim.writes.count((victim, "eviction")) == 1


async def test_room_is_lost_although_the_watch_has_yet_to_show_the_schedulers_evictions():
    sim = cluster(1)
    sim.put(running("low", 60, node="n0", priority=1), objects.node("n0", 64))
    sim.add_pending("urgent", 60, 9)
    assert await sim.preempt("urgent", n0=["low"]) == {"n0": ["low"]}
    sim.set_status("urgent", {"nominatedNodeName": "n0"})
    sim.put(running("top", 30, node="n0", priority=10))
    await sim.run(1)
    assert sim.metric("wasted_evictions_total", reason="RoomLost") == 1
