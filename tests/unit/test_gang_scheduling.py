"""Gangs start whole, preempt with one plan, and go whole. On a fake clock."""

import asyncio

import pytest

from extender.kube.errors import ApiError
from extender.sandbox import objects
from policy.planning.review import review
from policy.planning.steps import finish
from tests.support import gangs
from tests.support.builders import DRIVER, with_devices
from tests.support.cluster import budget, quota
from tests.support.simulation import SELF, Simulation


def cluster(nodes=4, racks=None, **policy):
    """Nodes n0, n1 and so on, of four devices each. `racks` has a letter for each."""
    sim = Simulation(preemption={"devices": True}, **policy)
    for n in range(nodes):
        node, *others = with_devices(*(objects.device(f"d{d}") for d in range(4)), node=f"n{n}")
        node["metadata"]["labels"] |= {"example.com/rack": racks[n]} if racks else {}
        sim.put(node, *others)
    return sim


def marks(gang, size, **annotations):
    topology = {f"dra-extender/{key}-topology": "example.com/rack" for key in annotations}
    owner = {"kind": "ReplicaSet", "name": gang, "uid": gang, "controller": True}
    return {"annotations": {gangs.SIZE: str(size), **topology}, "ownerReferences": [owner]}


def submit(sim, gang, size, exist=None, devices=4, cpus=0, priority=5, first=0, **annotations):
    names = [f"{gang}-{n}" for n in range(first, first + (exist or size))]
    for name in names:
        sim.add_pending(name, cpus, priority, claimed=devices, metadata=marks(gang, size, **annotations))
    return names


def run_gang(sim, gang, nodes, size=None, devices=4, priority=1, **annotations):
    for n, node in enumerate(nodes):
        sim.add_running(f"{gang}-{n}", node, devices, priority, metadata=marks(gang, size or len(nodes), **annotations))


def fill(sim, *nodes, priority=1, **more):
    for node in nodes:
        for n in range(len(sim.free_devices(node))):
            sim.add_running(f"{node}-{n}", node, 1, priority, **more)


def planned(sim, names):
    return [sim.nominated(name) for name in names]


async def arrive(sim, name):
    """The scheduler passes a member and calls bind, which stays open."""
    (node,) = await sim.attempt(name, *sorted(node for kind, node in sim.objects if kind == "Node"))
    assert sim.reserve(name, node)
    call = asyncio.create_task(sim.bind(name, node))
    for _ in range(10):
        await asyncio.sleep(0)
    return call


async def start(sim, names):
    await sim.run(0.5)
    return await asyncio.gather(*[await arrive(sim, name) for name in names])


def bound(sim, names):
    return [sim.pod(name)["spec"].get("nodeName") for name in names]


def causes(sim):
    return [message.partition(": ")[2] for _, reason, message in sim.events if reason == "GangWaiting"]


async def test_no_member_passes_until_all_exist_and_none_is_bound_until_all_have_arrived():
    sim = cluster()
    names = submit(sim, "g", 3, exist=2)
    await sim.run(10)
    assert (await sim.attempt("g-0", "n0", "n1"), causes(sim), sim.writes) == ([], ["2 of 3 members exist"], [])
    names += submit(sim, "g", 3, exist=1, first=2)
    await sim.run(0.5)
    calls = [await arrive(sim, name) for name in names[:2]]
    assert (bound(sim, names), any(call.done() for call in calls)) == ([None] * 3, False)
    assert await asyncio.gather(*calls, await arrive(sim, "g-2")) == [""] * 3
    await sim.run(100)
    assert (sorted(bound(sim, names)), dict(sim.pending.queued)) == (["n0", "n1", "n2"], {})
    assert sim.metric("gang_wait_seconds_count") == 1


async def test_a_gang_that_is_a_node_short_holds_nothing_evicts_nobody_and_blocks_nobody():
    sim = cluster()
    fill(sim, "n0", priority=9)
    fill(sim, "n1")
    submit(sim, "large", 4)
    await sim.run(1000)
    assert (sim.writes, bool(sim.pending.holds), causes(sim)) == ([], False, ["room for 3 of 4"])
    assert await start(sim, submit(sim, "small", 2, priority=0)) == ["", ""]


async def test_of_three_rivals_one_starts_and_the_next_by_priority_and_then_age_when_it_ends():
    sim = cluster(3)
    run_gang(sim, "running", ["n0", "n1", "n2"], priority=9)
    rivals = {}
    for gang, priority in (("c", 1), ("b", 1), ("a", 2)):
        rivals[gang] = submit(sim, gang, 2, priority=priority)
        await sim.run(2)
    ended = [f"running-{n}" for n in range(3)]
    for gang in "acb":
        for name in ended:
            sim.delete(name)
        await sim.run(11)
        assert [other for other, names in rivals.items() if any(planned(sim, names))] == [gang]
        ended = rivals.pop(gang)
        assert await start(sim, ended) == ["", ""]


async def test_members_may_differ_and_share_nodes_and_the_rest_start_alone():
    sim = cluster(1)
    names = submit(sim, "g", 3, exist=2, devices=2) + submit(sim, "g", 3, exist=2, devices=0, cpus=1, first=2)
    assert await start(sim, names[:3]) == [""] * 3
    await sim.run(1)
    assert (await sim.attempt("g-3", "n0"), await sim.bind("g-3", "n0")) == (["n0"], "")


async def test_quota_counts_for_the_whole_gang():
    sim = cluster()
    sim.put(quota("q", {"cpu": "5"}, "default"))
    names = submit(sim, "g", 3, cpus=2)
    await sim.run(3)
    assert (planned(sim, names), causes(sim)[0].startswith("room for 2 of 3 (cpu of quota q")) == ([""] * 3, True)


@pytest.mark.parametrize("killed", [False, True])
async def test_one_plan_evicts_exactly_what_the_gang_needs_and_replacements_get_none_of_it(killed):
    sim = cluster()
    fill(sim, "n0", "n1", "n2", "n3")
    names = submit(sim, "g", 3)
    await sim.run(1)
    victims = sim.terminating()
    sim.add_pending("replacement", 0, 1, claimed=1)
    for victim in victims:
        assert await sim.attempt("g-0", "n0", "n1", "n2", "n3") == []
        sim.delete(victim)
        if killed:
            sim.restart()
        assert await sim.attempt("replacement", victim[:2]) == []
        await sim.run(1)
    assert (len(victims), await start(sim, names), sim.terminating()) == (12, [""] * 3, [])


@pytest.mark.parametrize("have_gone", [False, True], ids=["while-victims-stop", "once-nominated"])
async def test_a_gang_that_loses_a_node_holds_the_others_throughout_and_evicts_again_only_once(have_gone):
    sim = cluster(5)
    fill(sim, *(f"n{n}" for n in range(5)))
    names = submit(sim, "g", 3)
    await sim.run(0.5)
    for victim in sim.terminating() if have_gone else ():
        sim.delete(victim)
    await sim.run(0.5)
    key, phases = sim.pending.key_of(names[0]), []
    sim.pending.phase_left.add(lambda key, phase: phases.append(set(sim.held_nodes(key))))
    lost, *kept = sim.held_nodes(key)
    sim.delete(lost, "Node")
    await sim.run(0.5)
    assert phases
    assert all(held > {*kept} for held in phases)
    assert (sim.metric("evictions_total"), sim.metric("wasted_evictions_total", reason="RoomLost")) == (16, 4)
    sim.delete(kept[0], "Node")
    await sim.run(60)
    assert (sim.metric("evictions_total"), sim.metric("preemption_pauses_total"), sim.held_nodes(key)) == (16, 1, [])


@pytest.mark.parametrize(("allowed", "evicted"), [(7, 0), (8, 8)])
async def test_budgets_are_summed_across_the_plan(allowed, evicted):
    sim = cluster(2)
    fill(sim, "n0", "n1")
    sim.put(budget("b", {}) | {"status": {"disruptionsAllowed": allowed}})
    submit(sim, "g", 2)
    await sim.run(5)
    assert len(sim.terminating()) == evicted


async def test_a_gang_preempts_at_its_lowest_priority_and_is_a_victim_at_its_highest():
    sim = cluster(2)
    run_gang(sim, "v", ["n0"], size=2, priority=1)
    sim.add_running("v-top", "n1", 4, 6, metadata=marks("v", 2))
    submit(sim, "g", 2, exist=1, priority=9)
    submit(sim, "g", 2, exist=1, first=1, priority=5)
    await sim.run(5)
    assert sim.terminating() == []
    submit(sim, "h", 2, priority=7)
    await sim.run(5)
    assert sim.terminating() == ["v-0", "v-top"]


@pytest.mark.parametrize(
    ("running", "needs", "victims"),
    [
        ({"a": (2, ["n0", "n2"]), "b": (2, ["n1", "n3"])}, 2, ["a-0", "a-1"]),
        ({"a": (2, ["n0", "n1"]), "b": (4, ["n2", "n3", "n4", "n5"])}, 4, ["b-0", "b-1", "b-2", "b-3"]),
        ({"a": (3, ["n0", "n1", "n2"])}, 1, ["a-0", "a-1", "a-2"]),
        ({"a": (2, ["n0", "n1", "n2"])}, 1, ["a-0"]),
        ({"a": (2, ["n0", "n1", "n2"])}, 2, ["a-0", "a-1", "a-2"]),
    ],
    ids=["one-before-parts-of-two", "the-one-that-is-enough", "whole-for-one-pod", "an-extra-alone", "but-only-that"],
)
async def test_gangs_as_victims(running, needs, victims):
    sim = cluster(sum(len(nodes) for _, nodes in running.values()))
    for gang, (size, nodes) in running.items():
        run_gang(sim, gang, nodes, size)
    for name in submit(sim, "g", needs):
        sim.fail_attempt(name, "cannot allocate all claims")
    await sim.run(2)
    assert sim.terminating() == victims


async def test_the_scheduler_may_neither_break_a_gang_nor_preempt_for_one_member():
    sim = cluster(2)
    for n in range(2):
        sim.add_running(f"v-{n}", f"n{n}", 0, 1, metadata=marks("v", 2), cpu=16)
    submit(sim, "g", 3, devices=0, cpus=16)
    assert await sim.preempt("g-0", n0=["v-0"]) == {}
    await sim.run(5)
    assert sim.terminating() == []
    sim.add_pending("lone", 16, 9)
    assert await sim.preempt("lone", n0=["v-0"]) == {}
    sim.fail_attempt("lone", "Insufficient cpu")
    await sim.run(1)
    assert sim.terminating() == ["v-0", "v-1"]


async def test_a_replacement_starts_alone_in_its_gangs_domain():
    sim = cluster(racks="abab")
    run_gang(sim, "g", ["n1"], size=2, required=True)
    submit(sim, "g", 2, exist=1, first=1, required=True)
    assert await sim.attempt("g-1", "n0", "n2", "n3") == ["n3"]
    sim.reserve("g-1", "n0")
    assert "keeps to one value of example.com/rack" in await sim.bind("g-1", "n0")


@pytest.mark.parametrize(
    ("racks", "full", "topology", "size", "expected"),
    [
        ("aabbb", [], "required", 3, "bbb"),
        ("aaabb", [], "required", 2, "bb"),
        ("aabb", [], "required", 3, "room for 2 of 3 in one rack"),
        ("aabb", ["n0", "n1", "n2"], "required", 2, "bb"),
        ("ababc", [], "preferred", 2, "aa"),
        ("abcbcc", [], "preferred", 5, "bbccc"),
        ("aab", ["n0"], "preferred", 2, "ab"),
        (None, [], "required", 2, "no node has the topology label example.com/rack"),
        (None, [], "preferred", 2, "no node has the topology label example.com/rack"),
    ],
    ids=["fits", "fullest", "short", "cheapest", "one", "fewest", "no-eviction", "no-label", "no-preferred-label"],
)
async def test_topology(racks, full, topology, size, expected):
    sim = cluster(len(racks or "ab"), racks)
    fill(sim, *full)
    submit(sim, "g", size, **{topology: True})
    await sim.run(3)
    held = [hold.pod_info.node for hold in sim.pending.holds.besides(None)]
    assert "".join(sorted(racks[int(node[1:])] for node in held) or causes(sim)) == expected


@pytest.mark.parametrize("size", ["0", "many", "4096"])
async def test_a_bad_size_makes_the_pods_wait_with_one_event_and_evicts_nobody(size):
    sim = cluster(2)
    fill(sim, "n0")
    submit(sim, "g", size, exist=2)
    await sim.run(1000)
    assert (await sim.attempt("g-0", "n1"), sim.writes, len(causes(sim))) == ([], [], 1)


MISHAPS = {
    "a member is deleted": lambda sim: sim.delete("g-2"),
    "one that has arrived is deleted": lambda sim: sim.terminate("g-0"),
    "a node is cordoned": lambda sim: sim.put(sim.objects["Node", "n2"] | {"spec": {"unschedulable": True}}),
    "a node is taken": lambda sim: sim.add_running("top", "n2", 1, 9),
    "a member never comes": lambda sim: None,
    "the Lease is lost": lambda sim: sim.hand_lease_to("other"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_at_the_barrier_a_mishap_refuses_every_member_and_holds_nothing(mishap):
    sim = cluster(3)
    names = submit(sim, "g", 3)
    await sim.run(0.5)
    calls = [await arrive(sim, name) for name in names[:2]]
    MISHAPS[mishap](sim)
    await sim.run(20.5 if "never" in mishap else 0.5)
    assert sim.metric("gang_barriers_failed_total") == 1
    assert [await call != "" for call in calls] == [True, True]
    assert (bound(sim, names[:2]), sim.cache.assumed_pods, bool(sim.pending.holds)) == ([None, None], {}, False)


async def test_a_cordon_after_a_members_own_check_stops_the_gang_too():
    sim = cluster(2)
    names = submit(sim, "g", 2)
    await sim.run(0.5)
    first = await arrive(sim, "g-0")
    sim.put(sim.objects["Node", "n0"] | {"spec": {"unschedulable": True}})
    errors = await asyncio.gather(first, await arrive(sim, "g-1"))
    assert (bound(sim, names), ["node n0 no longer takes" in error for error in errors]) == ([None] * 2, [True] * 2)


async def test_a_gang_that_keeps_failing_holds_room_less_and_less():
    sim = cluster(2)
    submit(sim, "g", 2)
    held = 0
    for _ in range(360):
        await sim.run(10)
        held += bool(sim.pending.holds)
    assert 0 < held < 36


async def test_but_it_starts_at_once_when_a_scheduler_that_was_down_comes_back():
    sim = cluster(2)
    names = submit(sim, "g", 2)
    await sim.run(1100)
    assert (planned(sim, names), await sim.attempt("g-0", "n0", "n1")) == (["", ""], [])
    assert await start(sim, names) == ["", ""]


@pytest.mark.parametrize("restarted", [False, True])
async def test_after_a_failed_binding_the_rest_keep_their_room_and_go_first(restarted):
    sim = cluster(3)
    names = submit(sim, "g", 3)
    await sim.run(0.5)
    calls = [await arrive(sim, name) for name in names[:2]]
    sim.during["binding"] = lambda: sim.faults.extend([(ApiError(403, "refused"), False)] * 2)
    errors = await asyncio.gather(*calls, await arrive(sim, "g-2"))
    rest = [name for name, error in zip(names, errors, strict=True) if error]
    sim.add_pending("rival", 0, 5, claimed=4)
    await sim.run(1)
    if restarted:
        sim.restart()
    await sim.run(5)
    assert (len(rest), await sim.attempt("rival", "n0", "n1", "n2")) in [(2, [n]) for n in bound(sim, names) if n]
    assert (await start(sim, rest), sorted(bound(sim, names))) == (["", ""], ["n0", "n1", "n2"])


async def test_a_new_leader_goes_on_with_a_nominated_gang():
    sim = cluster(2)
    names = submit(sim, "g", 2)
    await sim.run(0.5)
    sim.hand_lease_to("other")
    sim.hand_lease_to(SELF)
    sim.add_pending("rival", 0, 5, claimed=1)
    assert (await sim.attempt("rival", "n0", "n1"), await start(sim, names)) == ([], ["", ""])


async def test_explain_and_drain_check_judge_the_whole_gang(offline):
    sim = cluster(3)
    run_gang(sim, "v", ["n0", "n1"])
    job = gangs.job("train", 3)
    spec = objects.pod("p", templates=["four"], priority=5)["spec"]
    job["spec"]["template"] = {"metadata": {"annotations": {gangs.SIZE: "3"}}, "spec": spec}
    files = [*sim.objects.values(), job, objects.template("four", objects.request(DRIVER, 4))]

    def explain(devices):
        result = offline.run("explain", "job/train", objects=files, policy={"preemption": {"devices": devices}})
        return result.exit_code, result.stdout

    assert (explain(False)[0], "of 3 cannot start now: room for 1 of 3" in explain(False)[1]) == (1, True)
    assert (explain(True)[0], "would evict 2 pods: default/v-0" in explain(True)[1]) == (1, True)
    assert offline.json("drain-check", "n0", objects=files)["gangs"][0]["pods"] == ["default/v-0"]
    files = [raw for raw in files if not raw["metadata"]["name"].startswith("v-")]
    gang = offline.json("explain", "job/train", objects=files)["gang"]
    assert (explain(False)[0], sorted(member["node"] for member in gang["placements"])) == (0, ["n0", "n1", "n2"])


async def test_members_that_differ_only_in_names_are_surveyed_once():
    sim = cluster(3)
    submit(sim, "g", 3)  # Each names its claim after itself.
    await sim.run(0)
    (key,) = sim.pending.queued
    assert len(sim.pending.workload(key).by_signature()) == 1


async def test_events_are_sent_between_the_batches_of_a_large_plan(monkeypatch):
    monkeypatch.setattr("extender.controllers.executor.MAX_QUEUED", 6)
    sim = cluster(2)
    fill(sim, "n0", "n1")
    submit(sim, "g", 2)
    await sim.run(1)
    assert (len(sim.terminating()), sim.flushed) == (8, [3, 6])


@pytest.mark.parametrize("steps", [1, 4])
async def test_a_review_does_not_take_a_members_new_allocation_for_a_rival(steps):
    sim = cluster(4)
    names = submit(sim, "g", 4)
    await sim.run(0)
    ((key, queued),) = sim.pending.queued.items()
    reviewing = review(sim.pending.evaluators.planner(), sim.pending.workload(key), queued.plan)
    for _ in range(steps):
        next(reviewing)
    for name in names:
        assert sim.reserve(name, sim.nominated(name))
    assert finish(reviewing).is_ready
