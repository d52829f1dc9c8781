"""The verbs and the pending-pod controller on a fake clock, with their API calls recorded and not sent.

It shows what we decide, not how Kubernetes reacts: the test plays the scheduler, one call at a time.
"""

import copy
import json
from itertools import count

from extender.cache.cluster import Cluster
from extender.controllers.pending import PendingPodController
from extender.kube.errors import ApiError
from extender.queue.pending import PendingPods
from extender.sandbox import objects
from extender.telemetry.events import Events
from extender.telemetry.metrics import Metrics
from extender.verbs import filter as filter_verb
from extender.verbs import preempt, wire
from extender.verbs.context import Context
from policy.config import settings
from policy.model import kinds
from policy.model.pending import PLAN_CONDITION
from tests.support.builders import DRIVER, allocated, cpu_device, running, with_devices

STEP_SECONDS = 0.25


class AlwaysReady:
    def problem(self):
        return ""

    unreadiness = problem

    def relisting(self):
        return []

    async def wait_until_ready(self):
        pass


class Simulation:
    def __init__(self, **policy):
        self.now = 0.0
        self.policy = settings.parse_policy(json.dumps({"version": 1, **policy}).encode())
        self.objects = {}
        self.writes, self.errors = [], []
        self.faults = []
        """For each coming call: None, or an error and whether the call takes effect all the same."""
        self.watch_paused = False
        self._unsent = []
        self._versions = count(1)
        self.restart()

    def restart(self):
        self.cache, self._unsent = Cluster(self.policy), []
        self.pending = PendingPods(self.cache, lambda: self.now)
        for raw in self.objects.values():
            self._deliver(raw, deleted=False)
        readiness, metrics, events = AlwaysReady(), Metrics(), Events(None)
        self.context = Context(self, self.pending, readiness, metrics, events, None)
        self.loop = PendingPodController(self, self.pending, readiness, events, metrics).loop()
        self.loop._retry = lambda key, error: self.errors.append(error)
        self.pending.resume()

    async def run(self, seconds=0.0):
        end = self.now + seconds
        while True:
            for _ in range(4):
                await self.loop.run_round()
            if self.now >= end:
                return
            due = min(map(self.pending.due_at, self.pending.queued), default=end)
            self.now = max(self.now + STEP_SECONDS, min(due, end))

    def held_nodes(self, name):
        return list(self.pending.nominated.of(name))

    # The objects. A pod's UID is its name.

    def put(self, *made):
        for raw in made:
            raw["metadata"] |= {"uid": raw["metadata"]["name"], "resourceVersion": str(next(self._versions))}
            self.objects[raw["kind"], raw["metadata"]["name"]] = raw
            self._send(copy.deepcopy(raw), deleted=False)

    def delete(self, name, kind="Pod"):
        if raw := self.objects.pop((kind, name), None):
            self._send(raw, deleted=True)
        if kind == "Pod":
            self.delete(name, "ResourceClaim")

    def add_node(self, name, cpus=4):
        self.put(*with_devices(*(cpu_device(f"d{n}", 1) for n in range(cpus)), cpu=cpus, node=name))

    def add_running(self, name, node, cpus, priority=0, **more):
        """Its CPUs are claimed, so the scheduler does not see them."""
        claims = [raw for (kind, _), raw in self.objects.items() if kind == "ResourceClaim"]
        taken = {(r["pool"], r["device"]) for c in claims for r in c["status"]["allocation"]["devices"]["results"]}
        devices = [f"d{n}" for n in range(64) if (node, f"d{n}") not in taken][:cpus]
        self.put(allocated(name, *devices, node=node, driver=DRIVER))
        self.put(running(name, node=node, claims=[name], priority=priority, **more))

    def add_pending(self, name, cpus, priority=0, **more):
        self.put(objects.pod(name, cpus, priority=priority, **more) | {"status": {"conditions": []}})

    def pod(self, name):
        return self.objects["Pod", name]

    def nominated(self, name):
        return self.pod(name)["status"].get("nominatedNodeName") or ""

    def plan(self, name):
        return next((c["message"] for c in self.pod(name)["status"]["conditions"] if c["type"] == PLAN_CONDITION), "")

    def terminating(self):
        return sorted(name for (_, name), raw in self.objects.items() if "deletionTimestamp" in raw["metadata"])

    def resume_watch(self):
        self.watch_paused = False
        while self._unsent:
            self._deliver(*self._unsent.pop(0))

    def _send(self, raw, deleted):
        if self.watch_paused:
            self._unsent.append((raw, deleted))
        else:
            self._deliver(raw, deleted)

    def _deliver(self, raw, deleted):
        kind = kinds.BY_NAME[raw["kind"]]
        store, key = self.cache.stores[kind.name], kind.key(raw["metadata"])
        store.drop(key) if deleted else store.put(key, kind.parse(raw))

    # The scheduler's side.

    async def filter(self, name, *nodes):
        body = json.dumps({"Pod": self.pod(name), "NodeNames": nodes}).encode()
        return await filter_verb.filter_nodes(self.context, wire.parse_args(body))

    async def attempt(self, name, *nodes):
        """A scheduling cycle in which `nodes` pass the scheduler's own filters. Returns those that we pass."""
        nominated = self.nominated(name)
        for names in ([nominated] if nominated in nodes else [], nodes):
            if names and (passed := (await self.filter(name, *names))["NodeNames"]):
                return passed
        leaving = [n for n in self.terminating() if self.pod(n)["spec"].get("nodeName") == nominated]
        failure = {"type": "PodScheduled", "status": "False", "message": "Insufficient cpu, counting claims"}
        self.set_status(name, {"conditions": [failure], "nominatedNodeName": nominated if leaving else None})
        return []

    async def preempt(self, name, **victims):
        proposed = {node: {"Pods": [{"UID": uid} for uid in uids]} for node, uids in victims.items()}
        body = json.dumps({"Pod": self.pod(name), "NodeNameToMetaVictims": proposed}).encode()
        reply = await preempt.preempt(self.context, wire.parse_preemption(body))
        return {node: [pod["UID"] for pod in kept["Pods"]] for node, kept in reply["NodeNameToMetaVictims"].items()}

    def set_status(self, name, change):
        pod = self.pod(name)
        conditions = {c["type"]: c for c in (*pod["status"]["conditions"], *change.get("conditions", ()))}
        kept = [condition for condition in conditions.values() if "$patch" not in condition]
        status = {
            key: value for key, value in (pod["status"] | change | {"conditions": kept}).items() if value is not None
        }
        if status != pod["status"]:
            self.put(pod | {"status": status})

    def terminate(self, name):
        self.pod(name)["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        self.put(self.pod(name))

    # What the code under test calls as its `Api`.

    async def fetch(self, method, where, *_):
        budgets = [raw for (kind, _), raw in self.objects.items() if kind == "PodDisruptionBudget"]
        return self._call(lambda: json.dumps({"items": budgets}).encode())

    async def patch(self, where, body, content_type=None):
        def apply():
            name, version = self._pod_at(where), body["metadata"].get("resourceVersion")
            if version not in (None, self.pod(name)["metadata"]["resourceVersion"]):
                raise ApiError(409, "conflict")
            self.writes.append((name, body["status"]))
            self.set_status(name, body["status"])
            return copy.deepcopy(self.pod(name))

        return self._call(apply)

    async def post(self, where, body):
        def apply():
            name = self._pod_at(where)
            if not body["deleteOptions"]["dryRun"]:
                self.writes.append((name, "eviction"))
                self.terminate(name)

        return self._call(apply)

    def _pod_at(self, where):
        if ("Pod", name := where.split("/")[-2]) not in self.objects:
            raise ApiError(404, "not found")
        return name

    def _call(self, apply):
        if not (fault := self.faults.pop(0) if self.faults else None):
            return apply()
        error, takes_effect = fault
        if takes_effect:
            apply()
        raise error
