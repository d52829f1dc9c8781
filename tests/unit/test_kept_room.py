"""A preemptor keeps its victims' room until it is bound, and so evicts only once."""

import pytest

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
