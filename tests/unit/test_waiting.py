"""What happens to a pod that we rejected, on a fake clock."""

import json

import pytest

from extender.kube.errors import ApiError
from extender.verbs import filter as filter_verb
from extender.verbs import wire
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


@pytest.mark.parametrize(("cordoned", "victim"), [(False, "low"), (True, "mid")])
async def test_an_old_offer_counts_only_where_the_schedulers_filters_would_still_pass(sim, cordoned, victim):
    guard = budget("b", {})
    sim.put(guard | {"status": {"disruptionsAllowed": 0}})
    await rejected(sim, "high", priority=9)
    await sim.run(60)
    sim.put(sim.objects["Node", "n1"] | {"spec": {"unschedulable": cordoned}})
    sim.put(guard | {"status": {"disruptionsAllowed": 1}})
    await sim.run(1)
    assert sim.terminating() == [victim]


async def test_we_evict_nobody_while_the_scheduler_acts_on_our_answer(sim):
    sim.add_pending("high", 4, 9)
    await sim.attempt("high", "n2")
    assert await sim.preempt("high", n1=["low"]) == {"n1": ["low"]}
    await sim.run(1)
    sim.set_status("high", {"nominatedNodeName": "n1"})
    sim.terminate("low")
    await sim.run(60)
    assert (sim.terminating(), sim.held_nodes("high")) == (["low"], ["n1"])


@pytest.mark.parametrize("fault", [(503, False), (0, False), (0, True), (429, False)], ids=str)
@pytest.mark.parametrize("call", range(9))
@pytest.mark.parametrize("killed", [False, True])
async def test_a_fault_at_any_call_costs_no_further_victim_and_no_stall(call, fault, killed):
    sim = Simulation()
    for node in ("n1", "n2"):
        sim.add_node(node)
        for name in "ab":
            sim.add_running(f"{node}-{name}", node, 2)
    sim.faults = [None] * call + [(ApiError(fault[0], "injected"), fault[1])]
    await rejected(sim, "high", priority=9)
    if killed:
        sim.restart()
    for _ in range(4):
        await sim.attempt("high", "n1", "n2")
        await sim.run(3)
    victims = sim.terminating()
    assert (victims in (["n1-a", "n1-b"], ["n2-a", "n2-b"]), sim.faults) == (True, [])
    for name in victims:
        sim.delete(name)
    await sim.run(1)
    node = victims[0][:2]
    assert (await sim.attempt("high", "n1", "n2"), sim.plan("high")) == ([node], f"node={node} victims=")


async def test_only_the_node_being_cleared_is_called_resolvable(sim):
    sim.add_pending("high", 4, 9)
    reply = await sim.filter("high", "n1", "n2", "unknown")
    assert (reply["FailedNodes"], sorted(reply["FailedAndUnresolvableNodes"])) == ({}, ["n1", "n2", "unknown"])
    await sim.attempt("high", "n1", "n2")
    await sim.run(1)
    reply = await sim.filter("high", "n1", "n2")
    assert (list(reply["FailedNodes"]), list(reply["FailedAndUnresolvableNodes"])) == (["n1"], ["n2"])


@pytest.mark.parametrize(("allowed", "answer"), [(1, {}), (2, {"n1": ["g1", "g2"]})])
async def test_the_schedulers_victims_spend_the_budget_first(allowed, answer):
    sim = Simulation()
    sim.add_node("n1")
    for name in ("g1", "g2"):
        sim.add_running(name, "n1", 2)
    sim.put(budget("b", {}) | {"status": {"disruptionsAllowed": allowed}})
    sim.add_pending("high", 4, 9)
    assert await sim.preempt("high", n1=["g1"]) == answer


async def test_the_scheduler_evicts_nobody_if_we_know_a_lesser_victim_or_a_free_node(sim):
    sim.add_pending("high", 4, 9)
    await sim.attempt("high", "n1")
    assert await sim.preempt("high", n2=["mid"]) == {}
    await sim.run(1)
    assert sim.terminating() == ["low"]

    sim.delete("high")
    sim.add_node("free")
    sim.add_pending("second", 4, 9)
    await sim.attempt("second", *SAMPLE)
    assert await sim.preempt("second", n2=["mid"]) == {}
    await sim.run(1)
    assert sim.nominated("second") == "free"


@pytest.mark.parametrize(("held_for", "higher_gets", "high_gets"), [(5, "n2", ["n1"]), (2, "n1", [])])
async def test_room_that_is_held_is_the_last_choice_but_never_at_the_cost_of_the_holders_betters(
    sim, held_for, higher_gets, high_gets
):
    await rejected(sim, "high", priority=held_for)
    await rejected(sim, "higher", priority=9)
    await sim.attempt("high", "n1", "n2")
    await sim.run(1)
    assert (sim.held_nodes("higher"), sim.held_nodes("high")) == ([higher_gets], high_gets)
    assert (len(sim.terminating()), sim.metric("wasted_evictions_total", reason="RoomLost")) == (
        1 + len(high_gets),
        1 - len(high_gets),
    )


async def test_a_small_pod_of_a_higher_priority_keeps_off_freed_room_while_another_node_has_some(sim):
    sim.add_node("n3")
    sim.add_running("top", "n3", 3, 9)
    await rejected(sim, "large", priority=5, nodes=["n1", "n2", "n3"])
    sim.delete("low")
    await sim.run()
    sim.add_pending("small", 1, 9)
    assert await sim.attempt("small", "n1", "n2", "n3") == ["n3"]


async def test_scores_stay_in_range_when_a_pod_lands_between_filter_and_prioritize():
    for strategy, score in (("LeastAllocated", 0), ("MostAllocated", 10)):
        sim = Simulation(scoring={"strategy": strategy, "resources": {"cpu": 1}})
        sim.add_node("n1")
        sim.add_pending("p", 3)
        args = wire.parse_args(json.dumps({"Pod": sim.pod("p"), "NodeNames": ["n1"]}).encode())
        await filter_verb.filter_nodes(sim.context, args)
        sim.add_running("r", "n1", 3)
        assert await filter_verb.prioritize(sim.context, args) == [{"Host": "n1", "Score": score}]


@pytest.mark.parametrize("second_evicted_by", ["us", "the scheduler"])
@pytest.mark.parametrize("first_has", ["victims", "a nomination", "passed filter"])
async def test_a_preemptor_keeps_its_room_when_an_equal_preempts_on_the_same_node(first_has, second_evicted_by):
    sim = Simulation()
    sim.add_node("n1", 8)
    sim.add_running("a", "n1", 4, 1)
    sim.add_running("b", "n1", 4, 2)
    await rejected(sim, "rival", priority=9, nodes=["elsewhere"], preemptionPolicy="Never")
    await rejected(sim, "first", priority=9, nodes=["n1"])
    assert sim.terminating() == ["a"]
    if first_has != "victims":
        sim.delete("a")
        await sim.run()
    if first_has == "passed filter":
        assert await sim.attempt("first", "n1") == ["n1"]

    if second_evicted_by == "us":
        await rejected(sim, "second", priority=9, nodes=["n1"])
    else:  # It nominates at once, and deletes its victims in the background.
        sim.add_pending("second", 4, 9)
        assert await sim.preempt("second", n1=["b"]) == {"n1": ["b"]}
        sim.set_status("second", {"nominatedNodeName": "n1"})
        await sim.run(1)
        assert "b" not in sim.terminating()
        sim.terminate("b")
    for _ in range(3):
        passed = [await sim.attempt(name, "n1") for name in ("first", "second", "rival")]
        assert passed == [[] if first_has == "victims" else ["n1"], [], []]
        assert [sim.held_nodes(name) for name in ("first", "second", "rival")] == [["n1"], ["n1"], []]
        await sim.run(15)

    sim.delete("a")
    sim.delete("b")
    await sim.run()
    assert [await sim.attempt(name, "n1") for name in ("rival", "first", "second")] == [[], ["n1"], ["n1"]]


async def test_a_pod_that_takes_over_anothers_victims_says_so_by_a_nomination(sim):
    await rejected(sim, "high", priority=5)
    await rejected(sim, "higher", priority=9, nodes=["n1"])
    assert (sim.nominated("higher"), sim.nominated("high")) == ("n1", "n2")
    sim.restart()
    assert (sim.held_nodes("higher"), sim.held_nodes("high")) == (["n1"], ["n2"])


async def test_it_does_not_write_that_again_once_the_scheduler_has_cleared_it(sim):
    sim.terminate("low")
    await rejected(sim, "high", priority=5)
    sim.set_status("high", {"nominatedNodeName": None})
    await sim.run(100)
    assert (sim.writes, sim.held_nodes("high")) == ([("high", {"nominatedNodeName": "n1"})], ["n1"])


async def test_and_it_lets_that_room_go_at_once_for_a_free_node(sim):
    sim.terminate("low")
    await rejected(sim, "high", priority=5)
    sim.delete("mid")
    await sim.run()
    assert sim.held_nodes("high") == ["n2"]


async def trying_a_free_node(sim, evicted_by):
    """`high` waits for its victim on n1 when n3 comes free."""
    sim.add_node("n3")
    sim.add_running("top", "n3", 4, 9)
    if evicted_by == "us":
        await rejected(sim, "high", priority=5, nodes=["n1", "n2", "n3"])
    else:
        sim.add_pending("high", 4, 5)
        assert await sim.attempt("high", "n1", "n2", "n3") == []
        assert await sim.preempt("high", n1=["low"]) == {"n1": ["low"]}
        sim.set_status("high", {"nominatedNodeName": "n1"})
        sim.terminate("low")
        await sim.run(0.5)
    sim.delete("top")
    await sim.run()
    assert (sim.terminating(), sim.nominated("high")) == (["low"], "n3")


@pytest.mark.parametrize("evicted_by", ["us", "the scheduler"])
@pytest.mark.parametrize("failure", ["it is taken", "it is taken after filter", "the scheduler rejects it"])
async def test_a_preemptor_keeps_its_victims_room_while_it_tries_a_free_node(sim, evicted_by, failure):
    await trying_a_free_node(sim, evicted_by)
    await rejected(sim, "equal", priority=5, nodes=["n1"])
    assert sim.held_nodes("equal") == []
    if failure == "it is taken after filter":
        assert await sim.attempt("high", "n1", "n2", "n3") == ["n3"]
        assert await sim.preempt("high", n2=["mid"]) == {}
    if failure != "the scheduler rejects it":
        sim.add_running("other", "n3", 4, 9)
    offered = ["n1", "n2"] if failure == "the scheduler rejects it" else ["n1", "n2", "n3"]
    assert await sim.attempt("high", *offered) == []
    await sim.run(5)
    assert (sim.terminating(), sim.held_nodes("high"), sim.nominated("high")) == (["low"], ["n1"], "n1")
    sim.delete("low")
    await sim.run()
    assert [await sim.attempt(name, "n1") for name in ("equal", "high")] == [[], ["n1"]]


async def test_a_restart_during_that_try_keeps_the_plan(sim):
    await trying_a_free_node(sim, "us")
    sim.restart()
    assert sim.held_nodes("high") == ["n1"]


async def test_once_it_is_bound_there_the_victims_room_goes_to_others(sim):
    await trying_a_free_node(sim, "us")
    await rejected(sim, "p", nodes=["n1"])
    assert await sim.attempt("high", "n3") == ["n3"]
    sim.pod("high")["spec"]["nodeName"] = "n3"
    sim.put(sim.pod("high"))
    sim.delete("low")
    await sim.run()
    assert (sim.held_nodes("high"), sim.plan("high"), sim.held_nodes("p")) == ([], "", ["n1"])


@pytest.mark.parametrize("chosen, victim", [("n1", "low"), ("n2", "mid")])
async def test_room_is_held_where_the_scheduler_preempts_whatever_the_earlier_nomination(sim, chosen, victim):
    sim.add_pending("high", 4, 5)
    sim.set_status("high", {"nominatedNodeName": "n1"})
    assert (await sim.filter("high", "n1"))["NodeNames"] == []
    assert list(await sim.preempt("high", n1=["low"], n2=["mid"])) == ["n1", "n2"]
    sim.set_status("high", {"nominatedNodeName": chosen})
    sim.terminate(victim)
    await sim.run(5)
    assert (sim.held_nodes("high"), sim.nominated("high"), sim.terminating()) == ([chosen], chosen, [victim])
