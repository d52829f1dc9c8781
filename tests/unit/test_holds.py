"""How long room is held, for whom, and what happens when it is lost. On a fake clock."""

import asyncio

import pytest

from extender.kube.errors import ApiError
from extender.sandbox import objects
from policy.model.quantity import NANO
from tests.support.builders import running
from tests.support.cluster import budget
from tests.support.simulation import SELF, Simulation

STOCK = "default-scheduler"


@pytest.fixture
def sim():
    """A node of 4 CPUs and 8 devices, filled by the claim of `low`."""
    sim = Simulation()
    sim.add_node("n1", devices=8)
    sim.add_running("low", "n1", 4, 1)
    return sim


async def rejected(sim, name, cpus=0, priority=0, **more):
    sim.add_pending(name, cpus, priority, **more)
    assert await sim.attempt(name, "n1") == []
    await sim.run(0.5)


async def in_prebind(sim):
    await rejected(sim, "high", priority=9, claimed=4)
    await rejected(sim, "small", 1)
    sim.delete("low")
    await sim.run()
    assert await sim.attempt("high", "n1") == ["n1"]
    sim.reserve("high", "n1")


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_hold_lasts_while_a_device_attaches(sim, restarted):
    await in_prebind(sim)
    if restarted:
        sim.restart()
    await sim.run(590)
    assert (await sim.attempt("small", "n1"), await sim.bind("high", "n1"), sim.used("n1")) == ([], "", 4)


async def test_but_no_longer_than_the_scheduler_waits(sim):
    await in_prebind(sim)
    await sim.run(700)
    assert sim.held_nodes("high") == []


@pytest.mark.parametrize("taken", [False, True])
async def test_a_failed_attempt_is_judged_afresh_with_no_filter_call(sim, taken):
    await in_prebind(sim)
    if taken:
        sim.add_running("other", "n1", 3, 9)
    sim.fail_attempt("high", "running PreBind plugin: binding timeout")
    await sim.run(1)
    assert (sim.nominated("high"), sim.nominated("small")) == (("", "n1") if taken else ("n1", ""))


@pytest.mark.parametrize("reading", range(1, 60, 2))
async def test_time_that_runs_out_at_any_moment_gives_no_room_away(sim, reading):
    sim.add_pending("high", 0, 9, claimed=4)
    await sim.attempt("high", "n1")
    sim.jumps = [0] * reading + [0.06] * 12
    while not sim.terminating():
        await sim.run(0.25)
        await sim.attempt("high", "n1")
    sim.delete("low")
    sim.add_pending("small", 1)
    assert await sim.attempt("small", "n1") == []
    sim.jumps = []
    await sim.run(3)
    assert [hold.pod_info.total for hold in sim.pending.holds.of("high")] == [{"cpu": 4 * NANO}]


async def test_a_hold_that_cannot_be_priced_in_time_takes_the_node_only_until_it_is(sim):
    sim.delete("low")
    sim.add_pending("theirs", 0, claimed=1, scheduler=STOCK)
    sim.add_pending("p", 3)
    assert await sim.attempt("p", "n1") == ["n1"]
    sim.jumps = [0.06] * 10
    sim.set_status("theirs", {"nominatedNodeName": "n1"})
    sim.jumps = []
    assert await sim.attempt("p", "n1") == []
    await sim.run(0.5)
    assert sim.nominated("p") == "n1"


async def test_the_preempt_verb_agrees_to_nothing_that_it_had_no_time_to_price(sim):
    sim.add_pending("high", 0, 9, claimed=4)
    sim.put(running("plain", 0))
    sim.jumps = [0, 0, 0, 0, 0.06, 0.06]
    assert await sim.preempt("high", n1=["plain"]) == {}


async def test_but_it_takes_more_time_for_victims_that_only_the_scheduler_may_evict(sim):
    sim.put(objects.node("n2", 4), running("theirs", 4, node="n2", priority=1, scheduler=STOCK))
    sim.add_pending("high", 4, 9)
    sim.jumps = [1] * 12
    assert await sim.preempt("high", n2=["theirs"]) == {"n2": ["theirs"]}


async def test_the_preempt_verb_puts_the_most_important_victim_first():
    sim = Simulation()
    sim.add_node("n1")
    sim.put(running("one", 2, priority=1))
    sim.add_running("nine-hundred", "n1", 2, 900)
    sim.add_pending("high", 4, 1000)
    assert await sim.preempt("high", n1=["one"]) == {"n1": ["nine-hundred", "one"]}


async def test_another_schedulers_nomination_holds_until_a_minute_after_its_victims_have_gone(sim):
    sim.terminate("low")
    sim.add_pending("theirs", 4, 5, scheduler=STOCK)
    sim.set_status("theirs", {"nominatedNodeName": "n1"})
    await rejected(sim, "equal", 1, 5)
    await sim.run(300)
    sim.delete("low")
    sim.add_pending("higher", 1, 6)
    await sim.run(59)
    assert (await sim.attempt("equal", "n1"), await sim.attempt("higher", "n1")) == ([], ["n1"])
    await sim.run(2)
    assert (sim.nominated("equal"), {name for name, _ in sim.writes}) == ("n1", {"equal"})


async def test_our_own_schedulers_pods_in_prebind_do_not_refuse_each_other(sim):
    sim.delete("low")
    for name in "ab":
        sim.add_pending(name, 0, claimed=3)
        await sim.attempt(name, "n1")
    for name in "ab":
        sim.reserve(name, "n1")
        sim.set_status(name, {"nominatedNodeName": "n1"})  # As from 1.35.
    assert [bool(await sim.bind(name, "n1")) for name in "ab"] == [False, True]


async def lose_the_room(sim, chooser, victim, replacement):
    """True if the victim was evicted. Its replacement, which another scheduler places, then takes the room."""
    for _ in range(3):
        if chooser == "us":
            await sim.attempt("high", "n1")
        elif not sim.terminating() and await sim.preempt("high", n1=[victim]):
            sim.set_status("high", {"nominatedNodeName": "n1"})
            sim.terminate(victim)
        await sim.run(0.5)
    if evicted := sim.terminating() == [victim]:
        sim.delete(victim)
        sim.add_running(replacement, "n1", 4, 1, scheduler=STOCK)
        sim.fail_attempt("high", "0/1 nodes are available")
        await sim.run(6)
    return evicted


@pytest.mark.parametrize("chooser", ["us", "the scheduler"])
async def test_a_pod_that_has_twice_lost_its_room_pauses_and_says_why(chooser):
    sim = Simulation(preemption={"victimSchedulers": [STOCK]})
    sim.add_node("n1", devices=8)
    sim.add_running("v0", "n1", 4, 1, scheduler=STOCK)
    sim.add_pending("high", 4, 9)
    assert [await lose_the_room(sim, chooser, f"v{n}", f"v{n + 1}") for n in range(3)] == [True, True, False]
    ((name, _, message),) = (event for event in sim.events if event[1] == "PreemptionPaused")
    assert (name, "for 5 minutes" in message, f"default/v2 of the scheduler {STOCK}" in message) == ("high", True, True)
    writes = len(sim.writes)
    await sim.run(240)
    assert (await lose_the_room(sim, chooser, "v2", "v3"), sim.writes[writes:]) == (False, [])
    await sim.run(60)
    assert await lose_the_room(sim, chooser, "v2", "v3")
    assert "for 10 minutes" in sim.events[-1][2]


async def test_a_scheduler_that_evicts_nobody_loses_the_job_to_us_and_counts_as_no_loss(sim):
    sim.add_pending("high", 4, 9)
    answers = []
    for _ in range(4):
        await sim.attempt("high", "elsewhere")
        await sim.run(4)
        await sim.attempt("high", "n1")
        answers.append(await sim.preempt("high", n1=["low"]))
    await sim.run(1)
    assert (answers, sim.terminating()) == ([{"n1": ["low"]}] * 3 + [{}], ["low"])


@pytest.mark.parametrize("change", ["a budget is spent", "the victim is outdated"])
async def test_victims_and_budgets_are_checked_again_before_the_eviction(sim, change):
    def happen():
        if change == "a budget is spent":
            sim.watch_paused = True
            sim.put(budget("b", {}) | {"status": {"disruptionsAllowed": 0}})
        else:
            sim.put(objects.node("n1", 2))

    sim.during["poddisruptionbudgets"] = happen
    await rejected(sim, "high", 4, 9)
    assert (sim.during, sim.terminating()) == ({}, [])


async def test_a_wider_offer_starts_a_search(sim):
    sim.add_node("n2")
    sim.add_running("top", "n2", 4, 9)
    sim.add_pending("high", 4, 5)
    await sim.attempt("high", "n2")
    await sim.run(10)
    assert sim.terminating() == []
    await sim.attempt("high", "n1", "n2")
    await sim.run(1)
    assert sim.terminating() == ["low"]


async def test_freed_room_goes_by_priority_and_not_by_age_or_name(sim):
    for name, priority in (("a", -3), ("b", -1), ("c", -2)):
        await rejected(sim, name, 4, priority)
    sim.delete("low")
    await sim.run()
    assert sim.writes == [("b", {"nominatedNodeName": "n1"})]


async def test_bind_binds_what_fits_and_frees_the_claim_of_what_does_not(sim):
    sim.delete("low")
    for name in "ab":
        sim.add_pending(name, 0, claimed=3)
        sim.reserve(name, "n1")
    assert (await sim.bind("a", "n1"), "Insufficient cpu" in await sim.bind("b", "n1")) == ("", True)
    assert (sim.used("n1"), sim.events[0][:2]) == (3, ("b", "BindRefused"))


@pytest.mark.parametrize("call", ["p", "status"], ids=["reading the claim", "writing the status"])
async def test_a_bind_ends_with_its_term(sim, call):
    sim.delete("low")
    sim.add_pending("p", 0, claimed=3)
    sim.reserve("p", "n1")
    sim.during[call] = lambda: [sim.hand_lease_to(holder) for holder in ("other", SELF)]
    assert ("lost the Lease" in await sim.bind("p", "n1"), sim.used("n1"), sim.cache.assumed_pods) == (True, 0, {})


async def test_a_binding_whose_outcome_shows_on_an_unreadable_pod_stays_counted(sim):
    def garble():
        sim.watch_paused = True
        sim.pod("p")["spec"]["containers"] = 7
        sim.faults.append((ApiError(0, "lost"), True))

    sim.delete("low")
    sim.add_pending("p", 3)
    sim.during["binding"] = garble
    assert (await sim.bind("p", "n1"), list(sim.cache.assumed_pods)) == ("", ["p"])


async def test_a_standby_keeps_no_waiting_pod_and_no_changed_node(sim):
    await rejected(sim, "p", 4)
    sim.hand_lease_to("other")
    for n in range(20):
        sim.add_node(f"new-{n}")
    assert (dict(sim.pending.queued), sim.cache.dirty_nodes.take()) == ({}, set())
    sim.hand_lease_to(SELF)
    await sim.run(1)
    assert sim.nominated("p").startswith("new-")


async def test_the_schedulers_own_preemption_survives_a_restart_that_costs_its_nomination(sim):
    sim.add_pending("high", 4, 9)
    await sim.preempt("high", n1=["low"])
    sim.set_status("high", {"nominatedNodeName": "n1"})
    sim.terminate("low")
    await sim.run(1)
    sim.fail_attempt("high", "0/1 nodes are available")
    sim.restart()
    assert sim.held_nodes("high") == ["n1"]


async def test_a_preemptor_keeps_its_room_while_the_schedulers_cache_is_behind(sim):
    await in_prebind(sim)
    sim.watch_paused = True
    for _ in range(3):
        assert await sim.attempt("high", "elsewhere") == []
        sim.resume_watch()
        await sim.run(1)
        assert sim.held_nodes("high") == ["n1"]


@pytest.mark.parametrize("has_own_plan", [False, True])
async def test_the_schedulers_choice_is_followed_although_an_outage_has_held_up_its_nomination(has_own_plan):
    sim = Simulation()
    for node in ("n1", "n2"):
        sim.put(objects.node(node, 4), running(f"low-{node}", 4, node=node, priority=1))
    sim.add_pending("urgent", 4, 9)
    assert await sim.preempt("urgent", n2=["low-n2"]) == {"n2": ["low-n2"]}
    sim.controller._slots = asyncio.Semaphore(0)
    await sim.run(4)
    if has_own_plan:
        sim.fail_attempt("urgent", "Insufficient cpu")
        await sim.loop.run_round()
        assert sim.held_nodes("urgent") == ["n1"]
    sim.set_status("urgent", {"nominatedNodeName": "n2"})
    sim.controller._slots.release()
    await sim.run(1)
    assert (sim.held_nodes("urgent"), sim.terminating()) == (["n2"], [])


async def test_we_finish_a_preemption_that_the_scheduler_broke_off():
    sim = Simulation()
    sim.add_node("n1")
    sim.put(running("a", 2), running("b", 2))
    sim.add_pending("high", 4, 9)
    await sim.preempt("high", n1=["a", "b"])
    sim.set_status("high", {"nominatedNodeName": "n1"})
    sim.terminate("a")
    await sim.run(2)
    assert sim.terminating() == ["a"]
    await sim.run(2)
    assert (sim.terminating(), sim.held_nodes("high")) == (["a", "b"], ["n1"])
