"""The largest cluster, beside one with a tenth of its pods: latency, start-up, memory and stalls."""

import asyncio
import time
from contextlib import ExitStack
from itertools import chain

from extender.kube import api as calls
from extender.kube import listing
from extender.sandbox.plane import Extender
from loadtest import latency, relist
from loadtest import rig as rigs
from loadtest.generator import Generator
from loadtest.latency import Probes
from loadtest.rig import Rig
from loadtest.throughput import ALL_ON
from policy.model.fields import Json

_SCRAPES = 10


def measure(nodes: int, pods: int, calls: int) -> Json:
    cluster = Generator(nodes)
    probes, hardware = Probes(cluster), list(cluster.hardware())
    with ExitStack() as stack:
        sizes, extenders = {}, {}
        for name, count in (("tenth", pods // 10), ("full", pods)):
            rig = stack.enter_context(Rig(chain(hardware, cluster.population(count), probes.claims)))
            extenders[name], sizes[name] = _start(rig)
        noop = rig.start_noop()
        verbs = {
            name: latency.compare(noop, extenders, probes.bodies(claims), calls)
            for name, claims in (("plain", False), ("claim", True))
        }
        full, bodies = extenders["full"], probes.bodies(claims=False)
        scraping = relist.filters_during(full, bodies, lambda: [rigs.scrape(full) for _ in range(_SCRAPES)])
        relisting = relist.measure(rig, full, cluster, bodies)
        for name, extender in extenders.items():
            sizes[name]["peakMiB"] = rigs.peak_mib(extender.process)
    return {"nodes": nodes, "sizes": sizes, "verbs": verbs, "scrape": scraping, "relist": relisting}


def _start(rig: Rig) -> tuple[Extender, Json]:
    asyncio.run(download(rig))  # Lets the API server finish filling its own caches.
    began, own = time.monotonic(), time.process_time()
    counts = asyncio.run(download(rig))
    downloading, parsing = time.monotonic() - began, time.process_time() - own
    began = time.monotonic()
    extender = rig.start_ours(ALL_ON)
    ready = time.monotonic() - began
    return extender, {
        "objects": counts,
        "downloadSeconds": downloading,
        "downloadCpuSeconds": parsing,
        "readySeconds": ready,
        "readyCpuSeconds": rigs.processor_seconds(extender.process),
        "readyToDownload": ready / downloading,
    }


async def download(rig: Rig) -> dict[str, int]:
    """In pages of the size that kubectl and client-go use, as our smaller ones could flatter us."""
    counts = {}
    async with calls.connect(str(rig.kubeconfig)) as api:
        for kind in relist.LISTED:
            pages = listing.pages(api, calls.path(kind), {"limit": 500})
            counts[kind.plural] = sum([len(page["items"]) async for page in pages])
    return counts
