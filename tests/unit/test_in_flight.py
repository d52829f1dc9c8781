"""When filter waits for the binds of earlier pods."""

import pytest

from extender.queue import in_flight
from policy.model.pod_resources import MARK
from policy.placement import verdict
from tests.support.builders import running
from tests.support.simulation import Simulation


async def second_waits(sim, nodes):
    """Each node has room for one of two pods, and only we know it."""
    for n in range(nodes):
        sim.add_node(f"n{n}")
        sim.add_running(f"holder-{n}", f"n{n}", 2)
    flying, waits = sim.context.in_flight, []

    async def give_up(uids, until):
        waits.append(uids)
        flying.remove(*uids)

    flying.wait_for_bind = give_up
    flying.remove("an earlier pod")
    for name in ("first", "second"):
        sim.add_pending(name, 2)
        assert len(await sim.attempt(name, *(f"n{n}" for n in range(nodes)))) == nodes
    return waits == [["first"]]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(in_flight, "WAIT_SECONDS", 3600)


@pytest.mark.parametrize(
    ("nodes", "strategy", "waits"),
    [(3, "LeastAllocated", True), (50, "LeastAllocated", False), (50, "MostAllocated", True)],
)
async def test_it_waits_only_where_two_pods_are_likely_to_choose_one_node(nodes, strategy, waits):
    assert await second_waits(Simulation(scoring={"strategy": strategy}), nodes) == waits


@pytest.mark.parametrize(
    ("binds_since", "waits"), [(in_flight.CAREFUL_BINDS - 1, True), (in_flight.CAREFUL_BINDS, False)]
)
async def test_a_refusal_for_lack_of_room_makes_it_wait_among_many_nodes_too(binds_since, waits):
    sim, fits = Simulation(), verdict.Verdict(verdict.PodCost({}, {}, ()))
    for decided in (fits.short_of("cpu", True), *[fits] * binds_since):
        sim.context.in_flight.note_verdict(decided)
    assert await second_waits(sim, 50) == waits


@pytest.mark.parametrize(
    ("mirrored", "policy", "passed", "waits"),
    [
        ("by its user", {}, 2, False),
        ("by the webhook", {}, 2, False),
        ("", {}, 1, False),
        ("", {"scoring": {"pack": ["a.example.com"]}}, 2, True),
    ],
)
async def test_a_node_that_a_hidden_claim_in_flight_could_fill_is_left_out(mirrored, policy, passed, waits):
    sim, waited = Simulation(**policy), []
    sim.add_node("roomy")
    sim.add_node("tight")
    sim.put(running("holder", 2, "tight"))

    async def give_up(uids, until):
        waited.append(sim.context.in_flight.remove(*uids))

    sim.context.in_flight.wait_for_bind = give_up
    sim.context.in_flight.remove("an earlier pod")
    for name in ("first", "second"):
        sim.add_pending(name, 0, claimed=2, **({"resources": {"requests": {"cpu": "2"}}} if mirrored else {}))
        if mirrored == "by the webhook":
            sim.pod(name)["metadata"]["annotations"] = {MARK: "requests.cpu"}
        found = await sim.attempt(name, "roomy", "tight")
    assert (found, bool(waited)) == (["roomy", "tight"][:passed], waits)
