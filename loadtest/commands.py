"""Each command that asks a question, live and from a JSON dump, beside a program that only reads the same objects."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Sequence

import orjson

from loadtest import gangs, scale
from loadtest.generator import Generator
from loadtest.rig import Rig
from policy.model.fields import Json

_PODS_PER_NODE = 10
_WAITING_GANGS = 20
_BARE = "import json, sys; json.load(open(sys.argv[1], 'rb'))"


def measure(nodes: int) -> Json:
    """Each is timed from start to exit. Gangs of four wait, and `explain` is asked about one of them."""
    cluster = Generator(nodes)
    jobs = [obj for n in range(_WAITING_GANGS) for obj in gangs.job(cluster, f"job-{n}", 4, gangs.GANG)]
    items = [*cluster.hardware(), *cluster.population(nodes * _PODS_PER_NODE), *jobs]
    questions = (["nodes"], ["devices"], ["usage"], ["pending"], ["explain", "job-0-0"], ["drain-check", "node-00002"])
    with Rig(items) as rig:
        dump = rig.write("dump.json", orjson.dumps({"apiVersion": "v1", "kind": "List", "items": items}).decode())
        asyncio.run(scale.download(rig))  # Lets the API server finish filling its own caches.
        began = time.monotonic()
        asyncio.run(scale.download(rig))
        bare = {"live": time.monotonic() - began, "files": _seconds(["-c", _BARE, str(dump)])}
        sources = {"live": f"--kubeconfig={rig.kubeconfig}", "files": f"-f{dump}"}
        seconds = {
            source: {words[0]: _seconds(["-m", "extender", *words, flag]) for words in questions}
            for source, flag in sources.items()
        }
        return {"nodes": nodes, "MiB": dump.stat().st_size / 2**20, "readingSeconds": bare, "seconds": seconds}


def _seconds(argv: Sequence[str]) -> float:
    """Exit status 1 is an answer too."""
    began, result = time.monotonic(), subprocess.run([sys.executable, *argv], capture_output=True, check=False)
    if result.returncode > 1 or b"Traceback" in result.stderr:
        raise RuntimeError(f"{argv} failed: {result.stderr.decode()}")
    return time.monotonic() - began
