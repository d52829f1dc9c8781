"""What the verbs go through while the extender lists the whole cluster again."""

import gc
import os
import signal
import time
from collections.abc import Callable, Iterator
from itertools import count

import orjson
import psutil

from extender.sandbox.plane import Extender
from loadtest import latency
from loadtest.etcd import Etcd
from loadtest.generator import Generator
from loadtest.latency import Caller
from loadtest.rig import Rig
from policy.model import kinds
from policy.model.fields import Json

LISTED = (kinds.NODE, kinds.SLICE, kinds.CLAIM, kinds.POD)
_FILTER_PAUSE_SECONDS = 0.01
_BIND_PAUSE_SECONDS = 0.2


def measure(rig: Rig, extender: Extender, cluster: Generator, bodies: Iterator[bytes]) -> Json:
    """A restarted API server has forgotten our version, so we relist.

    The extender is suspended meanwhile, so that it lists every kind at once. An outage of over a minute leaves it
    stale until the first pages come, and that time is given apart.
    """
    before = len(_lists(extender))
    extender.process.child.send_signal(signal.SIGSTOP)
    rig.apiserver.kill()
    rig.store.put(cluster.pending(0, "newer", claims=False))
    rig.apiserver.start()
    rig.wait_for_apiserver()
    _separate_cores(rig, extender)
    binder, began = _Binder(rig, extender, cluster), time.monotonic()
    extender.process.child.send_signal(signal.SIGCONT)
    extender.wait_until_ready()
    stale = time.monotonic() - began

    def relist() -> None:
        with latency.repeatedly(binder.bind_one, _BIND_PAUSE_SECONDS):
            while not (binder.calls and all(f'"{kind.name}"' in _lists(extender)[before:] for kind in LISTED)):
                time.sleep(0.5)

    filters, binds = filters_during(extender, bodies, relist), _summary(binder.calls)
    return {"seconds": time.monotonic() - began, "staleSeconds": stale, "filters": filters, "binds": binds}


def filters_during(extender: Extender, bodies: Iterator[bytes], action: Callable[[], object]) -> Json:
    caller, calls = Caller(extender), []
    gc.freeze()  # This process holds the generated cluster, and a collection of that could pass for a stall.
    with latency.repeatedly(lambda: calls.append(caller.call("filter", next(bodies))), _FILTER_PAUSE_SECONDS):
        action()
        time.sleep(5 * _FILTER_PAUSE_SECONDS)
    gc.unfreeze()
    return _summary(calls)


class _Binder:
    """Plays the scheduler for one plain pod at a time."""

    def __init__(self, rig: Rig, extender: Extender, cluster: Generator) -> None:
        self.calls: list[tuple[float, bytes]] = []
        self._store, self._caller, self._cluster, self._serial = Etcd(rig.etcd_url), Caller(extender), cluster, count()

    def bind_one(self) -> None:
        index, names = next(self._serial), self._cluster.names
        (pod,) = self._cluster.pending(index, "default", claims=False)
        self._store.put([pod])
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        binding = {"PodNamespace": "default", "PodName": name, "PodUID": uid, "Node": names[index % len(names)]}
        self.calls.append(self._caller.call("bind", orjson.dumps(binding)))


def _summary(calls: list[tuple[float, bytes]]) -> Json:
    milliseconds = sorted(seconds * 1000 for seconds, _ in calls)
    errors = [error for _, answer in calls if (error := orjson.loads(answer)["Error"])]
    return {
        "calls": len(calls),
        "errors": len(errors),
        "causes": sorted(set(errors))[:3],
        "medianMs": milliseconds[len(calls) // 2],
        "slowestMs": milliseconds[-1],
    }


def _separate_cores(rig: Rig, extender: Extender) -> None:
    """In a real cluster the API server has processors of its own."""
    *theirs, ours = os.sched_getaffinity(0)
    for process, cores in ((rig.apiserver, theirs), (rig.etcd, theirs), (extender.process, [ours])):
        for thread in psutil.Process(process.child.pid).threads():
            os.sched_setaffinity(thread.id, cores or [ours])


def _lists(extender: Extender) -> str:
    return "".join(line for line in extender.process.log.read_text().splitlines() if '"listed"' in line)
