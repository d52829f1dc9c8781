"""The two parts of the fill test: the whole cluster in memory, and a tenth of it behind the real scheduler."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from loadtest import rig
from loadtest.fill import scheduler, simulation, trace
from loadtest.fill.fgd import Fgd
from loadtest.fill.simulation import Packing, Sampled
from loadtest.fill.trace import Node, Pod
from loadtest.throughput import OURS, STOCK
from policy.model.fields import Json

FGD, SAMPLED = "FGD", f"{OURS}, sampled"


class Traces(NamedTuple):
    nodes: list[Node]
    pod_lists: dict[str, list[Pod]]


def read(folder: Path) -> Traces:
    return Traces(trace.read_nodes(folder), trace.pod_lists(folder))


def simulated(traces: Traces, seeds: int) -> Json:
    """By list of pods and by rule. All rules get the same pods in the same order."""
    nodes, results = traces.nodes, {}
    for name, pods in traces.pod_lists.items():
        orders = [trace.arrivals(pods, nodes, seed) for seed in range(seeds)]
        results[name] = {
            FGD: _summary([simulation.fill(nodes, order, Fgd(pods)) for order in orders]),
            OURS: _summary([simulation.fill(nodes, order, Packing(nodes)) for order in orders]),
            SAMPLED: _summary([simulation.fill(nodes, order, Sampled(Packing(nodes))) for order in orders]),
        }
    return results


def scheduled(traces: Traces, seed: int = 0) -> Json:
    """FGD is simulated on the same pods. Before 1.36 the scheduler miscounts shares of a device, so nothing runs."""
    nodes, results = traces.nodes[::10], {}
    for name, pods in traces.pod_lists.items() if rig.MINOR >= 36 else ():
        order = trace.arrivals(pods, nodes, seed)
        runs = {who: scheduler.fill(nodes, order, who) for who in (STOCK, scheduler.MOST_ALLOCATED, OURS)}
        runs[FGD] = simulation.fill(nodes, order, Fgd(pods))
        results[name] = {who: {key: run[key] for key in run if key != "curve"} for who, run in runs.items()}
    return results


def _summary(runs: Sequence[Json]) -> Json:
    allocated = [run["allocated"] for run in runs]
    return {
        "allocated": {"mean": mean(allocated), "min": min(allocated), "max": max(allocated), "runs": allocated},
        **{key: sum(run[key] for run in runs) for key in ("largeStarted", "largeArrived")},
        "curve": list(map(mean, zip(*(run["curve"] for run in runs), strict=False))),
    }
