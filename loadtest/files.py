"""`nodes -f` on a JSON dump, beside a program that only parses it. Both are timed from start to exit."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import orjson

from loadtest.generator import Generator
from policy.model.fields import Json

_PODS_PER_NODE = 10
_BARE = "import json, sys; json.load(open(sys.argv[1], 'rb'))"


def measure(sizes: Sequence[int], repeats: int) -> list[Json]:
    with tempfile.TemporaryDirectory() as directory:
        return [_measure(nodes, Path(directory) / "dump.json", repeats) for nodes in sizes]


def _measure(nodes: int, path: Path, repeats: int) -> Json:
    cluster = Generator(nodes)
    items = [*cluster.hardware(), *cluster.population(nodes * _PODS_PER_NODE)]
    size = path.write_bytes(orjson.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    programs = (["-c", _BARE, str(path)], ["-m", "extender", "nodes", "-f", str(path)])
    bare, ours = map(min, zip(*([_seconds(argv) for argv in programs] for _ in range(repeats)), strict=True))
    return {"nodes": nodes, "MiB": size / 2**20, "parseSeconds": bare, "seconds": ours, "toParse": ours / bare}


def _seconds(argv: Sequence[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *argv], check=True, capture_output=True)
    return time.perf_counter() - began
