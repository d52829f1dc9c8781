"""Round trips to extenders, interleaved so that each sees the same machine."""

import http.client
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import orjson

from extender.sandbox.plane import Extender
from loadtest.generator import CPU, DENSE, GPU, Generator
from loadtest.rig import Rig
from policy.model.fields import Json

NOOP = "no-op"
SAMPLE = 500
CHURN_PER_SECOND = 50
_PROBES = 200
_WARM_UP = 0.2
_UNEQUAL = {
    "drivers": [
        {
            "name": CPU,
            "selector": f'device.attributes["{CPU}"].coreType == "e-core"',
            "nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": "500m"}}},
        }
    ]
}
"""Devices that differ in worth, so that filter cannot skip the allocator's search."""


class Caller:
    def __init__(self, extender: Extender) -> None:
        self._connection = http.client.HTTPConnection(extender.url.removeprefix("http://"))

    def call(self, verb: str, body: bytes) -> tuple[float, bytes]:
        began = time.perf_counter()
        self._connection.request("POST", f"/{verb}", body)
        answer = self._connection.getresponse().read()
        return time.perf_counter() - began, answer

    def passing(self, body: bytes) -> tuple[float, list[str]]:
        """A filter that has to pass some node."""
        taken, answer = self.call("filter", body)
        if not (passed := orjson.loads(answer).get("NodeNames")):
            raise RuntimeError(f"filter passed no node: {answer[:200]!r}")
        return taken, passed


class Probes:
    """Pending pods of every workload. Each is offered the next sample of the nodes that have its driver."""

    def __init__(self, cluster: Generator) -> None:
        self._made = {
            claims: [cluster.pending(n, "probes", claims) for n in range(_PROBES)] for claims in (False, True)
        }
        self.claims = [claim for claim, _ in self._made[True]]
        self._names = {False: cluster.names, True: [name for name, kind in cluster.types.items() if kind.gpus]}

    def bodies(self, claims: bool) -> Iterator[bytes]:
        for n in count():
            *claim, pod = self._made[claims][n % _PROBES]
            names = self._names[GPU in str(claim)]
            start = n * (SAMPLE + 1) % len(names)
            yield orjson.dumps({"Pod": pod, "Nodes": None, "NodeNames": (names[start:] + names[:start])[:SAMPLE]})


def compare(noop: Extender, ours: Mapping[str, Extender], bodies: Iterator[bytes], calls: int) -> Json:
    """Each verb's percentiles, in microseconds and as a multiple of the no-op's filter."""
    floor, callers = Caller(noop), {name: Caller(extender) for name, extender in ours.items()}
    seconds: dict[str, list[float]] = {}
    for _, body in zip(range(calls), bodies, strict=False):
        seconds.setdefault(NOOP, []).append(floor.call("filter", body)[0])
        for name, caller in callers.items():
            taken, passed = caller.passing(body)
            seconds.setdefault(f"{name} filter", []).append(taken)
            survivors = orjson.dumps(orjson.loads(body) | {"NodeNames": passed})
            seconds.setdefault(f"{name} prioritize", []).append(caller.call("prioritize", survivors)[0])
    found = {name: percentiles(values[int(calls * _WARM_UP) :]) for name, values in seconds.items()}
    return {
        name: {f"{p}Us": value for p, value in own.items()} | {f"{p}ToNoop": own[p] / found[NOOP][p] for p in own}
        for name, own in found.items()
    }


def dense(nodes: int, calls: int) -> Json:
    """128 devices a node and claims with CEL selectors, while pods with claims come and go."""
    cluster = Generator(nodes, types=(DENSE,))
    probes = Probes(cluster)
    with Rig([*cluster.hardware(), *cluster.population(nodes * 3), *probes.claims], gates="") as rig:
        noop, results = rig.start_noop(), {}
        for name, policy in (("alike", {}), ("unequal", _UNEQUAL)):
            extender = rig.start_ours(policy)
            with _churning(rig, cluster, first=nodes * 3):
                results[name] = compare(noop, {name: extender}, probes.bodies(claims=True), calls)
            extender.process.kill()
    return {"nodes": nodes, "churnPerSecond": CHURN_PER_SECOND, **results}


@contextmanager
def _churning(rig: Rig, cluster: Generator, first: int) -> Iterator[None]:
    alive: deque[list[Json]] = deque()
    indices = count(first, 7)

    def churn() -> None:
        alive.append(cluster.running(next(indices), "churn", claims=True))
        rig.store.put(alive[-1])
        if len(alive) > CHURN_PER_SECOND:
            rig.store.delete(reversed(alive.popleft()))

    with repeatedly(churn, 1 / CHURN_PER_SECOND):
        yield


@contextmanager
def repeatedly(action: Callable[[], object], pause: float) -> Iterator[None]:
    done = threading.Event()

    def work() -> None:
        while not done.wait(pause):
            action()

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        try:
            yield
        finally:
            done.set()
        working.result()


def percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """In microseconds."""
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"p50": cuts[49] * 1e6, "p99": cuts[98] * 1e6}
