"""Pods per second through the real kube-scheduler, for contenders that take turns on one machine.

A shared machine's speed drifts by more than the differences that we are after. So each contender has
a control plane of its own, and all but one are suspended, in turns that are short beside the drift.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import psutil

from extender.sandbox.plane import Extender
from extender.sandbox.processes import Process
from loadtest import rig as rigs
from loadtest import scheduling
from loadtest.generator import Generator
from loadtest.rig import Rig
from loadtest.scheduling import spread
from policy.model.fields import Json

STOCK, NOOP, OURS = "stock", "no-op", "dra-extender"
Start = Callable[[Rig], Extender | None]
CONTENDERS: Mapping[str, Start] = {STOCK: lambda rig: None, NOOP: Rig.start_noop, OURS: Rig.start_ours}
TURN_SECONDS = 0.4
_WARM_UP = 0.1
"""The share of each run that is left out, while the scheduler fills its own caches."""


def measure(nodes: int, pods: int, repeats: int, contenders: Mapping[str, Start] = CONTENDERS) -> Json:
    cluster = Generator(nodes)
    hardware = list(cluster.hardware())
    runs: dict[str, list[_Run]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        planes = [stack.enter_context(rigs.filled(hardware)) for _ in contenders]
        for _ in range(repeats):
            burst = [obj for n in range(pods) for obj in cluster.pending(n, "default", claims=n % 2 == 0)]
            for rig, (name, start) in zip(planes, contenders.items(), strict=True):
                rig.put(burst)
                runs[name].append(_Run(rig, start(rig), pods))
            asyncio.run(_take_turns([own[-1] for own in runs.values()]))
            for rig in planes:
                rig.delete(burst)
            planes.append(planes.pop(0))
    rates = {name: [run.rate() for run in own] for name, own in runs.items()}
    return {
        "nodes": nodes,
        "pods": pods,
        "podsPerSecond": {name: spread(values) for name, values in rates.items()},
        "extenderCpuMsPerPod": {name: spread([run.cpu / pods * 1000 for run in own]) for name, own in runs.items()},
        "toNoop": {
            name: spread([own / noop for own, noop in zip(values, rates[NOOP], strict=True)])
            for name, values in rates.items()
        },
    }


@dataclass
class _Run:
    """One burst for one contender, timed by a clock that stands still while it is suspended."""

    rig: Rig
    extender: Extender | None
    pods: int
    cpu: float = 0
    bound: list[float] = field(default_factory=list)
    _own: list[Process] = field(default_factory=list)
    _elapsed: float = 0
    _resumed: float | None = None

    def rate(self) -> float:
        times = self.bound[int(self.pods * _WARM_UP) :]
        return (len(times) - 1) / (times[-1] - times[0])

    async def perform(self, started: asyncio.Event) -> None:
        before = self._processor_seconds()
        async with scheduling.bindings(self.rig, self.pods) as landings:
            self._own = [self.rig.start_scheduler(self.extender), *([self.extender.process] if self.extender else [])]
            self._signal(signal.SIGSTOP)
            started.set()
            async for _ in landings:
                self.bound.append(self._elapsed + (time.monotonic() - self._resumed if self._resumed else 0))
        self.cpu = self._processor_seconds() - before

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._resumed = time.monotonic()
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)
        self._elapsed, self._resumed = self._elapsed + time.monotonic() - self._resumed, None

    def end(self) -> None:
        self._signal(signal.SIGCONT)
        for process in self._own:
            process.kill()

    def _signal(self, number: signal.Signals) -> None:
        for process in (self.rig.sandbox.etcd, self.rig.sandbox.apiserver, *self._own):
            process.child.send_signal(number)

    def _processor_seconds(self) -> float:
        return sum(psutil.Process(self.extender.process.child.pid).cpu_times()[:2]) if self.extender else 0


async def _take_turns(runs: Sequence[_Run]) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = []
        for run in runs:
            tasks.append(group.create_task(run.perform(started := asyncio.Event())))
            await started.wait()
        while unfinished := [run for run, task in zip(runs, tasks, strict=True) if not task.done()]:
            for run in unfinished:
                with run.turn():
                    await asyncio.sleep(TURN_SECONDS)
    for run in runs:
        run.end()
