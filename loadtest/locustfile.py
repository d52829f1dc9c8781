"""Plays several schedulers at once against a real extender, and fails on any overcommit. `locust_run` starts it."""

import os
import random
from collections import Counter
from itertools import count
from typing import Any, NamedTuple

import requests
from locust import FastHttpUser, events, task
from locust.env import Environment

from extender.sandbox import objects
from extender.sandbox.client import path_of
from loadtest.generator import CPU, Generator
from policy.model.fields import Json

_SAMPLE = 100
_SIZES = (8, 12, 16)
"""Large pods, so that nodes fill and binds compete within seconds."""


class Placed(NamedTuple):
    node: str
    cpus: int
    objects: list[Json]


CLUSTER = Generator(int(os.environ["LOADTEST_NODES"]))
PLACED: list[Placed] = []
USED: Counter[str] = Counter()
"""Our own count, which rises after a bind and falls before a deletion, so is never above the truth."""
OUTCOMES: Counter[str] = Counter()
_SERIAL = count()


class Scheduler(FastHttpUser):
    def on_start(self) -> None:
        self.chance = random.Random(next(_SERIAL))
        self.api = requests.Session()
        self.api.trust_env, self.api.verify = False, os.environ["LOADTEST_CA"]
        self.api.headers["Authorization"] = f"Bearer {os.environ['LOADTEST_TOKEN']}"

    @task(3)
    def schedule(self) -> None:
        name, cpus, claims = f"p{next(_SERIAL)}", self.chance.choice(_SIZES), self.chance.random() < 0.5
        wish = objects.request(CPU, capacity={"requests": {f"{CPU}/cpu": str(cpus)}})
        wanted = [objects.claim(name, wish), objects.pod(name, claims=[name])] if claims else [objects.pod(name, cpus)]
        made = [self._api("POST", path_of(obj, named=False), obj) for obj in wanted]
        node = self._choose(made[-1])
        if node and self._bind(made, node, cpus):
            USED[node] += cpus
            PLACED.append(Placed(node, cpus, made))
            OUTCOMES["overcommits" if USED[node] > CLUSTER.types[node].cpus else "bound"] += 1
        else:
            OUTCOMES["refused" if node else "unschedulable"] += 1
            self._delete(made)

    @task(1)
    def finish(self) -> None:
        if PLACED:
            node, cpus, made = PLACED.pop(self.chance.randrange(len(PLACED)))
            USED[node] -= cpus
            self._delete(made)

    def _choose(self, pod: Json) -> str | None:
        sample = self.chance.sample(CLUSTER.names, min(_SAMPLE, len(CLUSTER.names)))
        if not (passed := self._verb("filter", {"Pod": pod, "NodeNames": sample}).get("NodeNames")):
            return None
        scores = self._verb("prioritize", {"Pod": pod, "NodeNames": passed})
        return str(max(scores, key=lambda scored: scored["Score"], default={"Host": passed[0]})["Host"])

    def _bind(self, made: list[Json], node: str, cpus: int) -> bool:
        *claims, pod = made
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        device = f"cpudevnuma{self.chance.randrange(CLUSTER.types[node].numa_nodes):03}"
        for claim in claims:
            result = {"request": "r", "driver": CPU, "pool": node, "device": device, "shareID": uid}
            allocation = {"devices": {"results": [result | {"consumedCapacity": {f"{CPU}/cpu": str(cpus)}}]}}
            status = {"allocation": allocation, "reservedFor": [{"resource": "pods", "name": name, "uid": uid}]}
            self._api("PUT", path_of(claim, subresource="status"), claim | {"status": status})
        return not self._verb("bind", {"PodName": name, "PodNamespace": "default", "PodUID": uid, "Node": node})[
            "Error"
        ]

    def _verb(self, verb: str, body: Json) -> Any:
        with self.client.post(f"/{verb}", json=body, catch_response=True) as response:
            reply: Any = response.json()
            if isinstance(reply, dict) and reply["Error"] and "refused node" not in reply["Error"]:
                response.failure(reply["Error"])
            return reply

    def _delete(self, made: list[Json]) -> None:
        for obj in reversed(made):
            self._api("DELETE", path_of(obj), {"gracePeriodSeconds": 0})

    def _api(self, method: str, path: str, body: Json) -> Json:
        response = self.api.request(method, os.environ["LOADTEST_SERVER"] + path, json=body)
        response.raise_for_status()
        return dict(response.json())


def judge(environment: Environment, **_: object) -> None:
    print(f"Pods: {dict(OUTCOMES)}")
    if OUTCOMES["overcommits"] or not OUTCOMES["bound"]:
        environment.process_exit_code = 1


events.quitting.add_listener(judge)
