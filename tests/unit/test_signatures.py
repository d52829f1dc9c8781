"""Freed room wakes the pods that it can serve, in the scheduler's order, and costs nothing for the rest."""

import pytest

from extender.sandbox import objects
from policy.planning.survey import Survey
from tests.support.builders import DRIVER
from tests.support.simulation import Simulation


@pytest.fixture
def sim():
    """Two nodes of 4 CPUs, each filled by four claims."""
    sim = Simulation()
    for node in ("n1", "n2"):
        sim.add_node(node)
        for n in range(4):
            sim.add_running(f"{node}-{n}", node, 1)
    return sim


async def wait(sim, name, cpus, offered=("n1", "n2"), **more):
    sim.add_pending(name, cpus, **more)
    assert await sim.attempt(name, *offered) == []


def nominations(sim):
    return {name: change["nominatedNodeName"] for name, change in sim.writes}


@pytest.mark.parametrize("waiting", [5, 200])
async def test_the_work_for_one_freed_pod_does_not_grow_with_the_pods_that_wait(sim, monkeypatch, waiting):
    for n in range(waiting):
        await wait(sim, f"large-{n:03}", 3, labels={"index": str(n)})
        await wait(sim, f"small-{n:03}", 1)
    await sim.run(1)
    asked, look_at = [], Survey.look_at
    monkeypatch.setattr(Survey, "look_at", lambda *args: asked.append(args) or look_at(*args))
    sim.delete("n1-0")
    await sim.run(1)
    assert (nominations(sim), len(asked)) == ({"small-000": "n1"}, 3)


async def test_shapes_of_one_priority_take_turns_by_age(sim):
    for name, cpus in {"a": 1, "b": 2, "c": 1, "d": 1, "e": 2}.items():
        await wait(sim, name, cpus)
    await sim.run(1)
    for n in range(4):
        sim.delete(f"n1-{n}")
    await sim.run()
    assert nominations(sim) == dict.fromkeys("abc", "n1")


async def test_a_pod_that_cannot_use_the_node_does_not_stand_in_the_way_of_its_like(sim):
    await wait(sim, "a", 1, offered=["n2"])
    await wait(sim, "b", 1, nodeSelector={"kubernetes.io/hostname": "n2"})
    await wait(sim, "c", 1)
    await sim.run(1)
    sim.delete("n1-0")
    await sim.run()
    assert nominations(sim) == {"c": "n1"}


async def test_pods_whose_claims_differ_in_size_are_not_alike(sim):
    for name, cpus in {"a": 2, "b": 1}.items():
        sim.put(claim := objects.claim(name, objects.request(DRIVER, cpus)))
        sim.add_pending(name, 0)
        sim.pod(name)["spec"]["resourceClaims"] = [{"name": "own", "resourceClaimName": claim["metadata"]["name"]}]
        sim.put(sim.pod(name))
        assert await sim.attempt(name, "n1", "n2") == []
    await sim.run(1)
    sim.delete("n1-0")
    await sim.run()
    assert nominations(sim) == {"b": "n1"}
