"""Reads the nodes and pods of Alibaba's `cluster-trace-gpu-v2023`, and makes Kubernetes objects of them."""

import csv
import random
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from extender.sandbox import objects
from loadtest.generator import GPU
from policy.model.fields import Json

NODES, PODS = "openb_node_list_gpu_node.csv", "openb_pod_list_{}.csv"
WHOLE = 1000
"""One GPU."""
DEMAND = 1.3
"""Pods arrive until they have asked for so many times the cluster's GPUs."""
_LARGE_GPUS, _LARGE_UNTIL = 8, 0.9


class BadTrace(ValueError):
    """A file that is not such a trace."""


class Node(NamedTuple):
    """CPU is in thousandths of a core, and memory in MiB."""

    name: str
    cpu: int
    memory: int
    gpus: int
    model: str


class Pod(NamedTuple):
    cpu: int
    memory: int
    gpus: int
    share: int
    """Of each of its GPUs, in thousandths."""
    models: tuple[str, ...] = ()
    """Empty if any will do."""


def read_nodes(folder: Path) -> list[Node]:
    rows = _rows(folder / NODES, ("cpu_milli", "memory_mib", "gpu"))
    nodes = [
        Node(f"node-{n:04}", cpu, mib, gpus, row.get("model", "")) for n, (row, (cpu, mib, gpus)) in enumerate(rows)
    ]
    if not any(node.gpus for node in nodes):
        raise BadTrace(f"{folder / NODES}: no node has a GPU")
    return nodes


def read_pods(path: Path) -> list[Pod]:
    pods = []
    for row, (cpu, memory, gpus, share) in _rows(path, ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")):
        if share > WHOLE:
            raise BadTrace(f"{path}: a gpu_milli of {share} is more than one GPU")
        models = tuple(sorted(set(filter(None, row.get("gpu_spec", "").split("|")))))
        pods.append(Pod(cpu, memory, gpus, WHOLE if gpus > 1 else share * gpus, models))
    if not any(pod.share for pod in pods):
        raise BadTrace(f"{path}: no pod asks for a GPU")
    return pods


def pod_lists(folder: Path) -> dict[str, list[Pod]]:
    prefix, suffix = PODS.split("{}")
    if not (paths := sorted(folder.glob(PODS.format("*")))):
        raise BadTrace(f"{folder} has no file named like {PODS.format('default')}")
    return {path.name.removeprefix(prefix).removesuffix(suffix): read_pods(path) for path in paths}


def _rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[dict[str, str], list[int]]]:
    """Each row that is not blank, with the numbers in these columns."""
    try:
        table = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
    except (OSError, ValueError, csv.Error) as error:
        raise BadTrace(f"{path}: {error}") from None
    lines = [(number, [cell.strip() for cell in line]) for number, line in enumerate(table, 1) if "".join(line).strip()]
    if not lines:
        raise BadTrace(f"{path} is empty")
    header = [name.lower() for name in lines[0][1]]
    if missing := [column for column in columns if column not in header]:
        raise BadTrace(f"{path}: there is no column {missing[0]!r} among {header}")
    for number, cells in lines[1:]:
        if len(cells) != len(header):
            raise BadTrace(f"{path}: line {number} has {len(cells)} cells, and the header {len(header)}")
        row = dict(zip(header, cells, strict=True))
        if bad := [column for column in columns if not row[column].isdecimal()]:
            raise BadTrace(f"{path}: line {number}: {bad[0]} is {row[bad[0]]!r}, which is no whole number")
        yield row, [int(row[column]) for column in columns]


def arrivals(pods: Sequence[Pod], nodes: Sequence[Node], seed: int) -> list[Pod]:
    """The pods in shuffled order, and then more of them drawn at random, up to the `DEMAND`."""
    chance, wanted, drawn = random.Random(seed), DEMAND * WHOLE * sum(node.gpus for node in nodes), []
    for pod in chain(chance.sample(pods, len(pods)), map(chance.choice, repeat(pods))):
        if (wanted := wanted - pod.gpus * pod.share) < 0:
            break
        drawn.append(pod)
    return drawn


def outcome(nodes: Sequence[Node], pods: Sequence[Pod], placed: Sequence[bool]) -> Json:
    """`curve` is the percentage of the GPUs that is allocated, for each percent of them that has been asked for."""
    total, asked, allocated = WHOLE * sum(node.gpus for node in nodes), 0, 0
    curve, large = [0.0], []
    for pod, is_placed in zip(pods, placed, strict=True):
        if pod.gpus == _LARGE_GPUS and asked < _LARGE_UNTIL * total:
            large.append(is_placed)
        asked, allocated = asked + pod.gpus * pod.share, allocated + pod.gpus * pod.share * is_placed
        curve += [100 * allocated / total] * (100 * asked // total + 1 - len(curve))
    return {
        "allocated": 100 * allocated / total,
        "largeStarted": sum(large),
        "largeArrived": len(large),
        "curve": curve,
    }


def hardware(nodes: Sequence[Node]) -> Iterator[Json]:
    """Each GPU is a device that hands out thousandths of itself."""
    yield objects.device_class(GPU)
    for name, cpu, memory, gpus, model in nodes:
        more = {"allowMultipleAllocations": True, "capacity": {"share": {"value": str(WHOLE)}}}
        yield objects.node(name, f"{cpu}m", f"{memory}Mi")
        yield objects.resource_slice(
            name, GPU, [objects.device(f"gpu-{n}", {"productName": model}, **more) for n in range(gpus)]
        )


def manifests(name: str, pod: Pod) -> list[Json]:
    """The pod, after its claim if it has one."""
    requests = {"cpu": f"{pod.cpu}m", "memory": f"{pod.memory}Mi"}
    if not pod.share:
        return [objects.pod(name, requests=requests)]
    exactly: Json = {"capacity": {"requests": {"share": str(pod.share)}}}
    if pod.models:
        exactly["selectors"] = objects.selectors(f'device.attributes["{GPU}"].productName in {list(pod.models)}')
    claim = objects.claim(name, objects.request(GPU, pod.gpus, **exactly))
    return [claim, objects.pod(name, claims=[name], requests=requests)]
