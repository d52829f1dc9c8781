"""Pods per second through the real kube-scheduler, for contenders that take turns on one machine.

A shared machine's speed drifts by more than the differences that we are after. So each contender has
a control plane of its own, and all but one are suspended, in turns that are short beside the drift.
"""

import asyncio
import math
import random
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from extender.kube import api as calls
from extender.sandbox.client import Client
from extender.sandbox.plane import Extender
from extender.sandbox.processes import Process
from loadtest import generator, scheduling, waiting, webhook
from loadtest import rig as rigs
from loadtest.generator import Generator, NodeType
from loadtest.latency import NOOP
from loadtest.rig import Rig
from loadtest.scheduling import spread
from policy.admission.routing import DEFAULT_SCHEDULER
from policy.model.fields import Json

STOCK, CONTROL, OURS, ALPHA, USUAL = "stock", "no-op again", "dra-extender", "in-tree alpha", "usual"
UNSCORED, USUAL_UNSCORED = "no prioritize", "usual, no prioritize"
TURN_SECONDS = 0.5
ALL_ON = {
    "scoring": {"pack": [generator.GPU]},
    "preemption": {"devices": True},
    "health": {"eviction": {"enabled": True}},
}
_WARM_UP = 0.1
"""The share of each run that is left out, while the scheduler fills its own caches."""
_EXTENDERS: Mapping[str, Callable[[Rig, Json], Extender]] = {
    **dict.fromkeys((NOOP, CONTROL), lambda rig, policy: rig.start_noop()),
    **dict.fromkeys((OURS, UNSCORED, USUAL, USUAL_UNSCORED), Rig.start_ours),
}


class Case(NamedTuple):
    """A cluster, a backlog, and those who race through it. The first is the one that the others are compared with."""

    name: str
    nodes: int
    pods: int
    """0 fills the cluster to 90%."""
    contenders: Sequence[str] = (NOOP, CONTROL, OURS)
    types: Sequence[NodeType] = generator.LARGE
    full: float = 0
    """The share of the CPUs that is taken at the start, on average."""
    mirrored: bool = False
    all_on: bool = False
    """The policy packs, preempts for devices and evicts."""

    @property
    def admitted(self) -> bool:
        """The pods are created through the API server during the race, so that a webhook counts too."""
        return USUAL in self.contenders


def measure(case: Case, repeats: int) -> Json:
    """The in-tree alpha is left out before Kubernetes 1.36.

    A small cluster fills in a second or two, which would measure a new process's warming up. So there the scheduler
    and extender run on from one repeat to the next. The first repeat is left out, and the others are timed whole.
    """
    cluster = Generator(case.nodes, types=case.types)
    names = [name for name in case.contenders if name != ALPHA or rigs.MINOR >= 36]
    setting = [*cluster.hardware(), *cluster.fill(case.full)]
    runs: dict[str, list[_Run]] = {name: [] for name in names}
    with ExitStack() as stack:
        planes = deque(stack.enter_context(Rig(setting)) for name in names if name != ALPHA)
        gated = stack.enter_context(_with_gate(setting)) if ALPHA in names else None
        kept: dict[str, tuple[Extender, Process]] = {}
        for repeat in range(repeats + (not case.pods)):
            burst = cluster.burst(case.pods, case.mirrored)
            unused = iter(planes)
            for name in names:
                runs[name].append(_Run(name, gated if gated and name == ALPHA else next(unused), burst, case, kept))
            asyncio.run(_take_turns(random.Random(repeat).sample([own[-1] for own in runs.values()], len(runs))))
            planes.rotate(bool(case.pods))
    runs = {name: own[-repeats:] for name, own in runs.items()}
    rates = {name: [run.rate() for run in own] for name, own in runs.items()}
    pairs = [(name, names[0]) for name in names[1:]] + [(OURS, ALPHA)] * (ALPHA in names)
    return {
        "name": case.name,
        "nodes": case.nodes,
        "pods": sum(run.pods for run in runs[names[0]]),
        "podsPerSecond": {name: spread(values) for name, values in rates.items()},
        "ratios": {f"{a} to {b}": spread([x / y for x, y in zip(rates[a], rates[b], strict=True)]) for a, b in pairs},
        "cpuMsPerPod": {
            name: {program: spread([run.cpu_ms[program] for run in own])["median"] for program in own[0].cpu_ms}
            for name, own in runs.items()
        },
        "refusedBinds": sum(run.refused for own in runs.values() for run in own),
    }


def _with_gate(setting: Sequence[Json]) -> Rig:
    return Rig(generator.with_mappings(setting, rigs.MINOR), f"{generator.GATES},DRANodeAllocatableResources=true")


@dataclass
class _Run:
    """One burst for one contender, timed by a clock that stands still while it is suspended."""

    name: str
    rig: Rig
    burst: Sequence[Json]
    case: Case
    kept: dict[str, tuple[Extender, Process]]
    """The extenders and schedulers that run on between repeats."""
    bound: list[float] = field(default_factory=list)
    cpu_ms: dict[str, float] = field(default_factory=dict)
    """For each pod after the warm-up, by program."""
    refused: float = 0
    _extender: Extender | None = None
    _own: dict[str, Process] = field(default_factory=dict)
    _warm: dict[str, float] = field(default_factory=dict)
    _elapsed: float = 0
    _resumed: float | None = None

    @cached_property
    def pods(self) -> int:
        """The race ends with so many bound. In a cluster that fills up, the last few may find no node."""
        return self.case.pods or int(0.97 * sum(obj["kind"] == "Pod" for obj in self.burst))

    @property
    def left_out(self) -> int:
        """The alpha gets through far fewer pods in the time that the others take."""
        return 2 if self.name == ALPHA else math.ceil(self.case.pods * _WARM_UP)

    def rate(self) -> float:
        times = [0, *self.bound][self.left_out :]
        return (len(times) - 1) / (times[-1] - times[0])

    async def prepare(self) -> None:
        rig = self.rig
        rig.store.put(obj for obj in self.burst if obj["kind"] != "Pod")
        await self._collect_garbage()
        if self.name in self.kept:
            self._extender, self._own["scheduler"] = self.kept[self.name]
            self._own["scheduler"].child.send_signal(signal.SIGSTOP)
        rig.store.put(obj for obj in self.burst if obj["kind"] == "Pod" and not self.case.admitted)
        if start := _EXTENDERS.get(self.name):
            self._extender = self._extender or start(rig, ALL_ON if self.case.all_on else {})
            waiting.until_idle(self._extender.process)
            self.refused = -self._refusals()
            self._own["extender"] = self._extender.process
        if self.name in (USUAL, USUAL_UNSCORED):
            self._own["webhook"] = (admitting := rig.start_our_webhook("--route-all")).process
            await webhook.register(rig, admitting, "default", route_all=True)

    async def perform(self, started: asyncio.Event) -> None:
        async with scheduling.bindings(self.rig, self.pods) as landings, asyncio.TaskGroup() as group:
            if self.name not in self.kept and (self._extender or not self.case.admitted):
                self._own["scheduler"] = self.rig.schedule_with(self._extender, scores=UNSCORED not in self.name)
            if self.case.admitted:
                self._own["default scheduler"] = self.rig.schedule_with(None, DEFAULT_SCHEDULER)
                group.create_task(self._create_pods())
            self._signal(signal.SIGSTOP)
            self._warm = self._processor_seconds()
            started.set()
            async for _ in landings:
                self.bound.append(self._elapsed + (time.monotonic() - self._resumed if self._resumed else 0))
                if len(self.bound) == self.left_out:
                    self._warm = self._processor_seconds()

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._resumed = time.monotonic()
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)
        self._elapsed, self._resumed = self._elapsed + time.monotonic() - self._resumed, None

    def end(self) -> None:
        pods = len(self.bound) - self.left_out
        self.cpu_ms = {
            name: (used - self._warm[name]) / pods * 1000 for name, used in self._processor_seconds().items()
        }
        self._signal(signal.SIGCONT)
        self.refused += self._refusals()
        if self._extender and not self.case.pods:
            self.kept[self.name] = self._extender, self._own["scheduler"]
        else:
            for process in self._own.values():
                process.kill()
        self.rig.store.delete([*self.burst, webhook.stored_configuration("default")])

    def _refusals(self) -> float:
        return rigs.metric(self._extender, "binds_total", result="refused") if self._extender else 0

    async def _collect_garbage(self) -> None:
        """The API server's. On a large cluster it takes seconds, and would otherwise fall in some races only."""
        async with calls.connect(str(self.rig.kubeconfig)) as api:
            await api.fetch("GET", "/debug/pprof/heap", None, {"gc": 1}, calls.JSON, seconds=60)

    async def _create_pods(self) -> None:
        """Once the schedulers have started, and no faster than pods are bound, so that both fall in the timed part."""
        pods = [generator.as_submitted(obj) for obj in self.burst if obj["kind"] == "Pod"]
        async with calls.connect(str(self.rig.kubeconfig)) as api:
            client = Client(api)

            async def create(first: int, step: int) -> None:
                for index in range(first, len(pods), step):
                    while index >= len(self.bound) + self.left_out:
                        await asyncio.sleep(0.01)
                    await client.create(pods[index])

            await asyncio.gather(*(create(first, 4) for first in range(4)))

    def _programs(self) -> dict[str, Process]:
        return {"etcd": self.rig.etcd, "apiserver": self.rig.apiserver, **self._own}

    def _signal(self, number: signal.Signals) -> None:
        for process in self._programs().values():
            process.child.send_signal(number)

    def _processor_seconds(self) -> dict[str, float]:
        return {name: rigs.processor_seconds(process) for name, process in self._programs().items()}


async def _take_turns(runs: Sequence[_Run]) -> None:
    """The alpha stops when the others have finished, so all see the same drift.

    The order is the same in each round, so that nobody is suspended for long enough to time a Binding out. A small
    cluster is filled in one turn: resuming takes time, which only a contender that needs one more turn would pay.
    """
    for run in runs:
        await run.prepare()
    async with asyncio.TaskGroup() as group:
        tasks = {}
        for run in runs:
            tasks[run.name] = group.create_task(run.perform(started := asyncio.Event()))
            await started.wait()
        while True:
            unfinished = [run for run in runs if not tasks[run.name].done()]
            if all(run.name == ALPHA and len(run.bound) > 5 * run.left_out for run in unfinished):
                break
            for run in unfinished:
                with run.turn():
                    await asyncio.wait([tasks[run.name]], timeout=TURN_SECONDS if run.case.pods else None)
        for task in tasks.values():
            task.cancel()
    for run in runs:
        run.end()
