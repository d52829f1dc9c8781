"""A sandbox that is filled through etcd, which takes seconds where the API server would take many minutes."""

import base64
import http.client
import sys
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import orjson
from prometheus_client.parser import text_string_to_metric_families

from extender.sandbox import client
from extender.sandbox.plane import Extender, Sandbox
from extender.sandbox.processes import Process
from extender.verbs import configuration
from loadtest import generator
from policy.model.fields import Json

_PER_TRANSACTION = 20
_START_SECONDS = 900


class Rig:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._etcd = http.client.HTTPConnection(sandbox.etcd_url.removeprefix("http://"))

    def put(self, objects: Iterable[Json]) -> None:
        """The API server reads JSON from etcd as readily as its own protobuf."""
        remaining = iter(objects)
        while batch := list(islice(remaining, _PER_TRANSACTION)):
            puts = [{"requestPut": {"key": _encode(_key(o)), "value": _encode(orjson.dumps(o))}} for o in batch]
            self._call("txn", {"success": puts})

    def delete(self, objects: Iterable[Json]) -> None:
        for obj in objects:
            self._call("deleterange", {"key": _encode(_key(obj))})

    def restart_apiserver(self) -> None:
        self.sandbox.apiserver.kill()
        self.sandbox.apiserver.start()
        self.sandbox.wait_for_apiserver(_START_SECONDS)

    def start_ours(self, policy: Json | None = None) -> Extender:
        path = self.sandbox.write("policy.json", orjson.dumps({"version": 1, **(policy or {})}).decode())
        extender = self.sandbox.start_extender("--policy", path)
        extender.wait_until_ready(_START_SECONDS)
        return extender

    def start_noop(self) -> Extender:
        port = self.sandbox.port()
        process = self.sandbox.spawn(
            "noop", [sys.executable, "-m", "loadtest.noop", self.sandbox.kubeconfig, str(port)]
        )
        noop = Extender(process, f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port}")
        noop.wait_until_ready()
        return noop

    def start_scheduler(self, extender: Extender | None) -> Process:
        extenders = [configuration.extender(extender.url)] if extender else []
        return self.sandbox.start_scheduler(configuration.scheduler("dra-extender", extenders, leader_elect=False))

    def _call(self, verb: str, body: Json) -> None:
        self._etcd.request("POST", f"/v3/kv/{verb}", orjson.dumps(body))
        response = self._etcd.getresponse()
        answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"etcd refused {verb}: {answer!r}")


@contextmanager
def filled(objects: Iterable[Json], gates: str = generator.GATES) -> Iterator[Rig]:
    """With no controller manager: claims are made ahead, and nothing else should use the processor."""
    with Sandbox(gates=gates) as sandbox:
        sandbox.controller_manager.kill()
        sandbox.apiserver.kill()
        rig = Rig(sandbox)
        rig.put(objects)
        rig.restart_apiserver()
        yield rig


def scrape(extender: Extender) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{extender.metrics_url}/metrics") as answer:
        return bytes(answer.read())


def metric(extender: Extender, name: str, **labels: str) -> float:
    lines = [line for line in scrape(extender).decode().splitlines() if line.startswith(f"dra_extender_{name}")]
    samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def _key(obj: Json) -> bytes:
    plural = client.path_of(obj, named=False).rpartition("/")[2]
    parts = ["minions" if plural == "nodes" else plural, obj["metadata"].get("namespace"), obj["metadata"]["name"]]
    return "/".join(["/registry", *filter(None, parts)]).encode()


def _encode(content: bytes) -> str:
    return base64.b64encode(content).decode()
