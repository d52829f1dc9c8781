"""What waiting pods cost the extender. No scheduler runs: its retries are filter calls like any other."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle

import orjson

from extender.sandbox import objects
from extender.sandbox.plane import Extender
from extender.sandbox.processes import Process
from loadtest import generator, latency
from loadtest import rig as rigs
from loadtest.generator import CPU, Generator
from loadtest.latency import Caller, Probes
from loadtest.rig import Rig
from policy.model.fields import Json

_FAILED = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes: Insufficient cpu, counting claims"}
_SETTLE_SECONDS = 0.5
_IDLE = 0.05
"""The share of a core under which a process has finished what it was doing."""


def freeing(nodes: int, sizes: Sequence[int], frees: int, rest_seconds: float) -> Json:
    """Claims fill every node, and pods of every workload wait. Then the fillers go, one at a time."""
    cluster = Generator(nodes, types=(generator.SMALL,))
    fillers = [cluster.filler(node, turn, 4, claims=True) for turn in range(4) for node in cluster.names]
    setting = [*cluster.hardware(), *(obj for made in fillers for obj in made)]
    with ExitStack() as stack:
        contenders = []
        for size in sizes:
            rig = stack.enter_context(Rig([*setting, *_waiting(cluster, size)]))
            contenders.append((rig, rig.start_ours()))
        extenders = [extender for _, extender in contenders]
        for extender in extenders:
            until_idle(extender.process)
        before = [rigs.processor_seconds(extender.process) for extender in extenders]
        time.sleep(rest_seconds)
        rest = [
            (rigs.processor_seconds(e.process) - used) / rest_seconds for e, used in zip(extenders, before, strict=True)
        ]
        costs = [[_free(rig, extender, made) for rig, extender in contenders] for made in fillers[:frees]]
        woken = [rigs.metric(extender, "wakeups_total") for extender in extenders]
    medians = [statistics.median(own) for own in zip(*costs, strict=True)]
    return {
        "nodes": nodes,
        "sizes": [
            {"waiting": size, "freeingCpuMs": cost * 1000, "restingCpuPercent": share * 100, "woken": count}
            for size, cost, share, count in zip(sizes, medians, rest, woken, strict=True)
        ],
        "largestToSmallest": medians[-1] / medians[0],
    }


def shapes(nodes: int, distinct: int, calls: int) -> Json:
    """A plain pod's filter when each comes after a claim pod's, of one shape or of many."""
    cluster = Generator(nodes)
    probes, made = Probes(cluster), [_with_own_shape(cluster, n) for n in range(distinct)]
    with Rig([*cluster.hardware(), *cluster.population(nodes * 3), *(claim for claim, _ in made)]) as rig:
        others = {"one": cycle(made[:1]), "many": cycle(made)}
        callers = {name: Caller(rig.start_ours()) for name in others}
        seconds: dict[str, list[float]] = {name: [] for name in others}
        for _, body in zip(range(calls), probes.bodies(claims=False), strict=False):
            for name, caller in callers.items():
                caller.passing(orjson.dumps(orjson.loads(body) | {"Pod": next(others[name])[1]}))
                seconds[name].append(caller.passing(body)[0])
    found = {name: latency.percentiles(own[calls // 5 :]) for name, own in seconds.items()}
    ratios = {key: value / found["one"][key] for key, value in found["many"].items()}
    return {"nodes": nodes, "shapes": distinct, "microseconds": found, "manyToOne": ratios}


def _waiting(cluster: Generator, pods: int) -> Iterator[Json]:
    for n in range(pods):
        *claim, pod = cluster.pending(n, "default", claims=n % 2 == 0)
        pod["status"]["conditions"] = [_FAILED]
        yield from (*claim, pod)


def _free(rig: Rig, extender: Extender, filler: Iterable[Json]) -> float:
    before = rigs.processor_seconds(extender.process)
    rig.store.delete(filler)
    until_idle(extender.process)
    return rigs.processor_seconds(extender.process) - before


def until_idle(process: Process, seconds: float = _SETTLE_SECONDS) -> None:
    before = -math.inf
    while (used := rigs.processor_seconds(process)) - before > _IDLE * seconds:
        before = used
        time.sleep(seconds)


def share_of_core(extender: Extender, seconds: float) -> float:
    before = rigs.processor_seconds(extender.process)
    time.sleep(seconds)
    return (rigs.processor_seconds(extender.process) - before) / seconds


def _with_own_shape(cluster: Generator, index: int) -> list[Json]:
    claim, pod = cluster.pending(index, "shapes", claims=True)
    selectors = objects.selectors(f'device.attributes["{CPU}"].numaNodeID < {index + 1}')
    capacity = {"requests": {f"{CPU}/cpu": str(1 + index % 4)}}
    claim["spec"]["devices"]["requests"] = [objects.request(CPU, selectors=selectors, capacity=capacity)]
    return [claim, pod]
