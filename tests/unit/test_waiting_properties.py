"""Any order of events, with a fault at any API call, on a fake clock that can jump inside a call."""

import asyncio
import math
from contextlib import suppress

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from extender.kube.errors import ApiError
from extender.verbs.context import Unavailable
from policy.model.quantity import NANO
from tests.support.cluster import budget
from tests.support.simulation import SELF, Simulation

NODES, CPUS, RUNNING = ["n1", "n2"], 4, ["a", "b", "c"]
WAITING = {"p": (4, 5, 0), "q": (0, 5, 4), "r": (1, 9, 3), "s": (0, 0, 2)}
"""The CPUs requested, the priority, and the CPUs claimed."""
nodes, waiting = st.sampled_from(NODES), st.sampled_from(list(WAITING))
anyone = st.sampled_from([*RUNNING, *WAITING])
FAULTS = [None, *((ApiError(code, "injected"), False) for code in (403, 429, 500, 503, 0)), (ApiError(0, "lost"), True)]
STEPS = st.one_of(
    st.tuples(st.just("attempt"), waiting, st.lists(nodes, unique=True), st.booleans()),
    st.tuples(st.just("attempt"), waiting, st.just(NODES), st.booleans()),
    st.tuples(st.just("bind"), waiting, st.sampled_from([None, "another leader binds", "the reply is lost"])),
    st.tuples(st.just("wait"), st.sampled_from([0, 0.5, 1, 4, 21])),
    st.tuples(st.just("wait"), st.just(0.5)),
    st.tuples(st.just("faults"), st.lists(st.sampled_from(FAULTS), max_size=7)),
    st.tuples(st.just("jumps"), st.lists(st.sampled_from([0, 0, 0.06]), max_size=30)),
    st.tuples(st.just("preempt"), waiting, nodes, st.booleans()),
    st.tuples(st.sampled_from(["delete", "terminate"]), anyone),
    st.tuples(st.just("delete"), st.sampled_from(RUNNING)),
    st.tuples(st.just("budget"), st.integers(0, 2)),
    st.tuples(st.just("lease"), st.sampled_from([SELF, SELF, "other"])),
    st.tuples(st.sampled_from(["finish_victims", "restart", "pause_watch", "resume_watch", "lose_node"])),
)


class Play:
    def __init__(self):
        self.sim = sim = Simulation()
        self.chosen = {}
        """The node of each pod that has passed filter, and whose bind is yet to come."""
        for node in NODES:
            sim.add_node(node, CPUS, devices=12)
        for name, node, cpus in zip(RUNNING, ["n1", "n1", "n2"], [2, 2, 4], strict=True):
            sim.add_running(name, node, cpus, priority=1)
        for name, sizes in WAITING.items():
            sim.add_pending(name, *sizes)

    def is_waiting(self, name):
        pod = self.sim.objects.get(("Pod", name))
        return pod and "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"]

    async def attempt(self, name, offered, binds):
        self.chosen.pop(name, None)
        self.sim.context.in_flight.is_race_unlikely = lambda *_: True  # Filter would wait by the real clock.
        if self.is_waiting(name) and (passed := await self.sim.attempt(name, *offered)):
            self.chosen[name] = passed[0]
            if binds:
                await self.bind(name, None)

    async def bind(self, name, mishap):
        sim, node = self.sim, self.chosen.pop(name, None)

        def another_leader_binds():
            sim.hand_lease_to("other")
            if free := CPUS - sim.used(node):
                sim.add_running(f"filler-{len(sim.objects)}-{sim.now}", node, free, priority=9)
            sim.hand_lease_to(SELF)

        if node and self.is_waiting(name) and sim.reserve(name, node):
            # An unanswered Binding is waited out by the real clock, unless it has taken effect.
            faults, sim.faults = sim.faults, []
            if mishap == "another leader binds":
                sim.during["status"] = another_leader_binds
            elif mishap:
                sim.during["binding"] = lambda: sim.faults.append(FAULTS[-1])
            await sim.bind(name, node)
            sim.faults, sim.during = faults, {}

    async def preempt(self, name, node, acts):
        victims = [n for n in RUNNING if self.sim.objects.get(("Pod", n), {}).get("spec", {}).get("nodeName") == node]
        if self.is_waiting(name) and (kept := await self.sim.preempt(name, **{node: victims[:1]})) and acts:
            self.sim.set_status(name, {"nominatedNodeName": node})
            for victim in kept[node]:
                await self.terminate(victim)

    async def wait(self, seconds):
        await self.sim.run(seconds)

    async def faults(self, faults):
        self.sim.faults = list(faults)

    async def jumps(self, jumps):
        self.sim.jumps = list(jumps)

    async def lease(self, holder):
        self.sim.hand_lease_to(holder)

    async def delete(self, name):
        self.sim.delete(name)

    async def terminate(self, name):
        if ("Pod", name) in self.sim.objects:
            self.sim.terminate(name)

    async def budget(self, allowed):
        self.sim.put(budget("b", {}) | {"status": {"disruptionsAllowed": allowed}})

    async def finish_victims(self):
        for name in self.sim.terminating():
            self.sim.delete(name)

    async def restart(self):
        self.sim.restart()

    async def pause_watch(self):
        self.sim.watch_paused = True

    async def resume_watch(self):
        self.sim.resume_watch()

    async def lose_node(self):
        self.sim.delete("n2", "Node")


def check_always(play):
    sim = play.sim
    for node in NODES:
        assert sim.used(node) <= CPUS, f"{node} is overcommitted"
    for pod in WAITING:
        assert not sim.held_nodes(pod) or sim.pending.timers.due_at(pod) < math.inf, f"{pod} holds room with no timer"
        for hold in sim.pending.holds.of(pod) if play.is_waiting(pod) else ():
            assert hold.whole_node or hold.pod_info.total.get("cpu", 0) >= sim.cost(pod) * NANO, (
                f"the hold of {pod} does not cover its cost"
            )


async def check(steps):
    play = Play()
    sim = play.sim
    for name, *arguments in steps:
        with suppress(Unavailable, ApiError):  # The scheduler gets an error, and may try again.
            await getattr(play, name)(*arguments)
        check_always(play)

    # Once the faults end, and though the scheduler never calls again, only a terminating victim keeps room held.
    sim.faults, sim.jumps = [], []
    sim.hand_lease_to(SELF)
    sim.resume_watch()
    await sim.run(1000)
    check_always(play)
    clearing = {sim.pod(name)["spec"].get("nodeName") for name in sim.terminating()}
    for pod in filter(play.is_waiting, WAITING):
        assert set(sim.held_nodes(pod)) <= clearing
        assert not sim.plan(pod) or sim.held_nodes(pod), f"{pod} keeps an abandoned plan"
    writes = len(sim.writes)
    await sim.run(100)
    assert sim.writes[writes:] == []
    assert not sim.errors


@settings(max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STEPS, min_size=5, max_size=25))
@example([("delete", "c"), ("attempt", "p", NODES, False), ("attempt", "q", NODES, True), ("bind", "p", None)])
@example([("delete", "c"), ("attempt", "q", NODES, False), ("bind", "q", "another leader binds")])
def test_no_node_is_overcommitted_and_a_hold_covers_its_pod_has_a_timer_and_ends(steps):
    asyncio.run(check(steps))
