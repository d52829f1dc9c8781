"""The largest cluster, beside one with a tenth of its pods: latency, start-up, memory and stalls."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import psutil

from extender.kube import api as calls
from extender.kube import listing
from extender.sandbox.plane import Extender
from loadtest import latency
from loadtest import rig as rigs
from loadtest.generator import Generator
from loadtest.latency import Caller, Probes
from loadtest.rig import Rig
from policy.model import kinds
from policy.model.fields import Json

_LISTED = (kinds.NODE, kinds.SLICE, kinds.CLAIM, kinds.POD)
_SCRAPES = 10
_PAUSE_SECONDS = 0.01


def measure(nodes: int, pods: int, calls: int) -> Json:
    cluster = Generator(nodes)
    probes, hardware = Probes(cluster), list(cluster.hardware())
    with ExitStack() as stack:
        sizes, extenders = {}, {}
        for name, count in (("tenth", pods // 10), ("full", pods)):
            rig = stack.enter_context(rigs.filled(chain(hardware, cluster.population(count), probes.claims)))
            extenders[name], sizes[name] = _start(rig)
        noop = rig.start_noop()
        verbs = {
            name: latency.compare(noop, extenders, probes.bodies(claims), calls)
            for name, claims in (("plain", False), ("claim", True))
        }
        sizes["tenth"]["peakMiB"] = _peak_mib(extenders["tenth"])
        stalls = _stalls(rig, extenders["full"], probes.bodies(claims=False))
        sizes["full"]["peakMiB"] = _peak_mib(extenders["full"])
    return {"nodes": nodes, "sizes": sizes, "verbs": verbs, "slowestFilterMs": stalls}


def _start(rig: Rig) -> tuple[Extender, Json]:
    asyncio.run(_download(rig))  # Lets the API server finish filling its own caches.
    began, own = time.monotonic(), time.process_time()
    counts = asyncio.run(_download(rig))
    download, parsing = time.monotonic() - began, time.process_time() - own
    began = time.monotonic()
    extender = rig.start_ours()
    ready = time.monotonic() - began
    return extender, {
        "objects": counts,
        "downloadSeconds": download,
        "downloadCpuSeconds": parsing,
        "readySeconds": ready,
        "readyCpuSeconds": sum(psutil.Process(extender.process.child.pid).cpu_times()[:2]),
        "readyToDownload": ready / download,
    }


async def _download(rig: Rig) -> dict[str, int]:
    """In pages of the size that kubectl and client-go use, as our smaller ones could flatter us."""
    counts = {}
    async with calls.connect(str(rig.sandbox.kubeconfig)) as api:
        for kind in _LISTED:
            pages = listing.pages(api, calls.path(kind), {"limit": 500})
            counts[kind.plural] = sum([len(page["items"]) async for page in pages])
    return counts


def _stalls(rig: Rig, extender: Extender, bodies: Iterator[bytes]) -> Json:
    """Garbage collections happen throughout. A restarted API server has forgotten our version, so we relist."""
    caller = Caller(extender)

    def slowest(action: Callable[[], object]) -> float:
        seconds: list[float] = []
        with latency.repeatedly(lambda: seconds.append(caller.call("filter", next(bodies))[0]), _PAUSE_SECONDS):
            action()
            time.sleep(2 * _PAUSE_SECONDS)
        return max(seconds) * 1000

    def relisted() -> None:
        while not all(f'"{kind.name}"' in _lists(extender)[before:] for kind in _LISTED):
            time.sleep(0.5)

    scraping = slowest(lambda: [rigs.scrape(extender) for _ in range(_SCRAPES)])
    before = len(_lists(extender))
    rig.sandbox.apiserver.kill()
    rig.put(Generator(1).pending(0, "newer", claims=False))
    rig.sandbox.apiserver.start()
    # In a real cluster the API server has processors of its own.
    *theirs, ours = os.sched_getaffinity(0)
    for process, cores in ((rig.sandbox.apiserver, theirs), (rig.sandbox.etcd, theirs), (extender.process, [ours])):
        for thread in psutil.Process(process.child.pid).threads():
            os.sched_setaffinity(thread.id, cores or [ours])
    return {"scrape": scraping, "relist": slowest(relisted)}


def _lists(extender: Extender) -> str:
    return "".join(line for line in extender.process.log.read_text().splitlines() if '"listed"' in line)


def _peak_mib(extender: Extender) -> float:
    status = Path(f"/proc/{extender.process.child.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024
