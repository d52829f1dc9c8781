"""A sandbox that starts full, and the programs that a benchmark runs in it."""

import os
import re
import sys
import urllib.request
from collections.abc import Iterable, Sequence
from pathlib import Path

import orjson
import psutil
from prometheus_client.parser import text_string_to_metric_families

from extender.sandbox import binaries
from extender.sandbox.plane import Extender, Sandbox
from extender.sandbox.processes import Process
from extender.verbs import configuration
from loadtest import generator
from loadtest.etcd import Etcd
from policy.model.fields import Json

VERSION = os.environ.get("SANDBOX_KUBERNETES", binaries.DEFAULT_VERSION)
MINOR = int(VERSION.split(".")[1])
_START_SECONDS = 900


class Rig(Sandbox):
    """It has no controller manager: claims are made ahead, and nothing else should use the processor."""

    def __init__(self, objects: Iterable[Json], gates: str = generator.GATES, flags: Sequence[str] = ()) -> None:
        super().__init__(VERSION, gates, flags)
        self._objects = objects

    def _start_etcd(self) -> None:
        super()._start_etcd()
        self.store = Etcd(self.etcd_url)
        self.store.put(self._objects, watched=False)

    def _start_controller_manager(self) -> None:
        pass

    def wait_for_apiserver(self, seconds: float = _START_SECONDS) -> None:
        super().wait_for_apiserver(seconds)

    def start_ours(self, policy: Json | None = None, *flags: str) -> Extender:
        path = self.write("policy.json", orjson.dumps({"version": 1, **(policy or {})}).decode())
        return _ready(self.start_extender("--policy", path, *flags))

    def start_our_webhook(self, *flags: str) -> Extender:
        return _ready(self.start_webhook("--scheduler-name=dra-extender", *flags))

    def start_noop(self) -> Extender:
        """Its verbs are at `metrics_url` and `url` alike."""
        url = f"http://127.0.0.1:{(port := self.port())}"
        argv = [sys.executable, "-m", "loadtest.noop", str(self.kubeconfig), str(port)]
        return _ready(Extender(self.spawn("noop", argv), url, url))

    def start_noop_webhook(self) -> Extender:
        port, secure = self.port(), self.port()
        pem = self.write(
            "noop.pem", self.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes().decode()
        )
        argv = [sys.executable, "-m", "loadtest.noop", str(self.kubeconfig), str(port), str(secure), str(pem)]
        return _ready(Extender(self.spawn("noop", argv), f"https://127.0.0.1:{secure}", f"http://127.0.0.1:{port}"))

    def schedule_with(self, extender: Extender | None, name: str = "dra-extender", scores: bool = True) -> Process:
        extenders = [configuration.extender(extender.url)] if extender else []
        if not scores:
            del extenders[0]["prioritizeVerb"]
        return self.start_scheduler(configuration.scheduler(name, extenders, leader_elect=False))


def _ready(extender: Extender) -> Extender:
    extender.wait_until_ready(_START_SECONDS)
    return extender


def scrape(extender: Extender) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{extender.metrics_url}/metrics") as answer:
        return bytes(answer.read())


def metric(extender: Extender, name: str, **labels: str) -> float:
    lines = [line for line in scrape(extender).decode().splitlines() if line.startswith(f"dra_extender_{name}")]
    samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def processor_seconds(process: Process) -> float:
    """Of all its threads, to the nanosecond."""
    threads = Path(f"/proc/{process.child.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def peak_mib(process: Process) -> float:
    """Its own high-water mark, and what its selector processes add to that now."""
    status = Path(f"/proc/{process.child.pid}/status").read_text()
    children = psutil.Process(process.child.pid).children(recursive=True)
    added = sum(child.memory_full_info().pss for child in children)
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024 + added / 2**20
