"""Any order of events, with a fault at any API call, on a fake clock."""

import asyncio
import math

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from extender.kube.errors import ApiError
from tests.support.cluster import budget
from tests.support.simulation import Simulation

NODES, WAITING, RUNNING = ["n1", "n2"], {"p": 5, "q": 5, "r": 9}, ["a", "b", "c"]
nodes, waiting = st.sampled_from(NODES), st.sampled_from(list(WAITING))
anyone = st.sampled_from([*RUNNING, *WAITING])
FAULTS = [None, *((ApiError(code, "injected"), False) for code in (403, 429, 500, 503, 0)), (ApiError(0, "lost"), True)]
STEPS = st.one_of(
    st.tuples(st.just("attempt"), waiting, st.lists(nodes, unique=True), st.booleans()),
    st.tuples(st.just("attempt"), waiting, st.just(NODES), st.booleans()),
    st.tuples(st.just("wait"), st.sampled_from([0, 0.5, 1, 4, 21])),
    st.tuples(st.just("wait"), st.just(0.5)),
    st.tuples(st.just("faults"), st.lists(st.sampled_from(FAULTS), max_size=7)),
    st.tuples(st.just("preempt"), waiting, nodes, st.booleans()),
    st.tuples(st.sampled_from(["delete", "terminate"]), anyone),
    st.tuples(st.just("budget"), st.integers(0, 2)),
    st.tuples(st.sampled_from(["finish_victims", "restart", "pause_watch", "resume_watch", "lose_node"])),
)


class Play:
    def __init__(self):
        self.sim = sim = Simulation()
        for node in NODES:
            sim.add_node(node)
        for name, node, cpus in zip(RUNNING, ["n1", "n1", "n2"], [2, 2, 4], strict=True):
            sim.add_running(name, node, cpus, priority=1)
        for name, priority in WAITING.items():
            sim.add_pending(name, 4, priority)

    def is_waiting(self, name):
        pod = self.sim.objects.get(("Pod", name))
        return pod and "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"]

    async def attempt(self, name, offered, binds):
        if self.is_waiting(name) and (passed := await self.sim.attempt(name, *offered)) and binds:
            self.sim.pod(name)["spec"]["nodeName"] = passed[0]
            self.sim.put(self.sim.pod(name))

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


async def check(steps):
    play = Play()
    sim = play.sim
    for name, *arguments in steps:
        await getattr(play, name)(*arguments)
        for pod in WAITING:
            assert not sim.held_nodes(pod) or sim.pending.due_at(pod) < math.inf, f"{pod} holds room with no timer"

    # Once the faults end, and though the scheduler never calls again, only a terminating victim keeps room held.
    sim.faults = []
    sim.resume_watch()
    await sim.run(200)
    clearing = {sim.pod(name)["spec"].get("nodeName") for name in sim.terminating()}
    for pod in filter(play.is_waiting, WAITING):
        assert set(sim.held_nodes(pod)) <= clearing
        assert not sim.plan(pod) or sim.held_nodes(pod), f"{pod} keeps an abandoned plan"
    writes = len(sim.writes)
    await sim.run(100)
    assert sim.writes[writes:] == []
    assert not sim.errors


@settings(max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STEPS, min_size=5, max_size=25))
def test_a_pod_that_holds_room_has_a_timer_and_in_the_end_a_terminating_victim(steps):
    asyncio.run(check(steps))
