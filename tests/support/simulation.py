"""The verbs and the pending-pod controller on a fake clock, with their API calls recorded and not sent.

It shows what we decide, not how Kubernetes reacts: the test plays the scheduler, one call at a time.
"""

import asyncio
import copy
import json
import math
from itertools import count
from types import SimpleNamespace

from extender.cache.cluster import Cluster
from extender.controllers.executor import Executor
from extender.controllers.pending import PendingController
from extender.controllers.reporting import Reporter
from extender.kube.errors import ApiError
from extender.kube.lease import Lease, LeaseFollower
from extender.kube.readiness import Readiness
from extender.queue.pending import PendingWorkloads
from extender.sandbox import objects
from extender.sandbox.client import results
from extender.telemetry.metrics import Metrics
from extender.verbs import filter as filter_verb
from extender.verbs import preempt, wire
from extender.verbs.bind import Binder
from extender.verbs.context import Context, Unavailable
from policy.config import settings
from policy.model import claim_statuses, kinds, quarantines
from policy.model.claims import PROTECTION
from policy.model.pending import PLAN_CONDITION
from tests.support.builders import DRIVER, allocated, cpu_device, running, with_devices

STEP_SECONDS = 0.25
SELF = "us"
EPOCH = 1_800_000_000
"""The wall clock when a simulation begins."""
_CURRENT = SimpleNamespace(contact=math.inf, relisting=False, kind=kinds.POD)
"""Stands for an informer that is never behind."""


class Simulation:
    def __init__(self, **policy):
        self.now = 0.0
        self.policy = settings.parse_policy(json.dumps({"version": 1, **policy}).encode())
        self.objects = {}
        self.writes, self.errors = [], []
        self.faults = []
        """For each coming call: None, or an error and whether the call takes effect all the same."""
        self.during = {}
        """By the end of a path, what happens once while the next call to it is under way."""
        self.jumps = []
        """For each coming reading of the clock, the seconds by which it jumps."""
        self.events, self.flushed = [], []
        self.grace = 3600
        self.watch_paused = False
        self._unsent = []
        self._versions = count(1)
        self.restart()

    def restart(self, namespaces=()):
        self.cache, self._unsent = Cluster(self.policy, namespaces), []
        self.pending = PendingWorkloads(self.cache, self.clock, lambda: EPOCH + self.now)
        self.pending.stand_by()
        self.pending.foreign.own_schedulers.add("dra-extender")
        for raw in self.objects.values():
            self._deliver(raw, deleted=False)
        self.readiness = readiness = Readiness([_CURRENT], LeaseFollower("lease", SELF, self.clock))
        self.context = Context(self, self.pending, readiness, metrics := Metrics(), self, self._withhold)
        self.binder = Binder(self.context)
        self.pending.reported.add(Reporter(self.pending, self, metrics))
        self.executor = Executor(self, self.cache, readiness, self, metrics, lambda: self.now)
        self.controller = PendingController(self.pending, self.context.guard, self.executor)
        self.loop = self.controller.loop()
        self.loop._retry = lambda key, error: self.errors.append(error)
        self.hand_lease_to(SELF)

    def hand_lease_to(self, holder):
        """A new leader catches up before it takes over."""
        self.readiness.lease_follower.put("lease", Lease(f"{holder}_1", 0, 0, ""))
        if holder != SELF:
            self.pending.stand_by()
        elif not self.readiness.leading:
            self.resume_watch()
            self.context.intake.resume()
            self.readiness.caught_up = self.readiness.term

    def clock(self):
        self.now += self.jumps.pop(0) if self.jumps else 0
        return self.now

    def emit(self, subject, reason, message, *_, **__):
        self.events.append((subject["name"], reason, message))

    async def flush(self):
        self.flushed.append(len(self.events))

    async def _withhold(self, freed, held):
        pass

    async def run(self, seconds=0.0):
        end = self.now + seconds
        while True:
            for _ in range(4 if self.readiness.leading else 0):
                await self.loop.run_round()
                await asyncio.gather(*self.controller.evictions.values())
            if self.now >= end:
                return
            due = min(self.pending.timers._timers.values(), default=end)
            self.now = max(self.now + STEP_SECONDS, min(due, end))

    def held_nodes(self, name):
        return [hold.pod_info.node for hold in self.pending.holds.of(name)][::-1]

    def metric(self, name, **labels):
        return self.context.metrics.registry.get_sample_value(f"dra_extender_{name}", labels)

    # The objects. A pod's UID is its name.

    def put(self, *made):
        for raw in made:
            raw["metadata"] |= {"uid": raw["metadata"]["name"], "resourceVersion": str(next(self._versions))}
            if raw["kind"] == "Pod":
                raw["metadata"].setdefault("creationTimestamp", quarantines.timestamp(EPOCH + self.now))
            self.objects[raw["kind"], raw["metadata"]["name"]] = raw
            self._send(copy.deepcopy(raw), deleted=False)

    def delete(self, name, kind="Pod"):
        if raw := self.objects.pop((kind, name), None):
            self._send(raw, deleted=True)
        if kind == "Pod":
            self.delete(name, "ResourceClaim")

    def add_node(self, name, cpus=4, devices=None):
        listed = (cpu_device(f"d{n}", 1) for n in range(devices or cpus))
        self.put(*with_devices(*listed, cpu=cpus, node=name))

    def add_running(self, name, node, cpus, priority=0, **more):
        """Its CPUs are claimed, so the scheduler does not see them."""
        self.put(allocated(name, *self.free_devices(node, 64)[:cpus], node=node, driver=DRIVER))
        self.put(running(name, node=node, claims=[name], priority=priority, **more))

    def add_pending(self, name, cpus, priority=0, claimed=0, selectors=(), metadata=None, **more):
        """It requests `cpus` CPUs, and claims `claimed` more."""
        if claimed:
            self.put(objects.claim(name, objects.request(DRIVER, claimed, selectors=objects.selectors(*selectors))))
            more["claims"] = [name]
        pod = objects.pod(name, cpus, priority=priority, **more)
        self.put(pod | {"metadata": pod["metadata"] | (metadata or {}), "status": {"conditions": []}})

    def free_devices(self, node, listed=None):
        claims = [raw for (kind, _), raw in self.objects.items() if kind == "ResourceClaim"]
        taken = {(result["pool"], result["device"]) for claim in claims for result in results(claim)}
        listed = listed or len(self.objects["ResourceSlice", f"{node}-{DRIVER}"]["spec"]["devices"])
        return [f"d{n}" for n in range(listed) if (node, f"d{n}") not in taken]

    def cost(self, name):
        """In CPUs, worked out without the product's accounting."""
        claim = self.objects.get(("ResourceClaim", name))
        claimed = claim["spec"]["devices"]["requests"][0]["exactly"]["count"] if claim else 0
        return claimed + int(self.pod(name)["spec"]["containers"][0]["resources"]["requests"].get("cpu", 0))

    def used(self, node):
        pods = [raw for (kind, _), raw in self.objects.items() if kind == "Pod"]
        return sum(self.cost(pod["metadata"]["name"]) for pod in pods if pod["spec"].get("nodeName") == node)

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

    def reserve(self, name, node):
        """As PreBind does. False if the node has too few free devices."""
        if not (claim := self.objects.get(("ResourceClaim", name))):
            return True
        claim.pop("status", None)
        wanted = claim["spec"]["devices"]["requests"][0]["exactly"]["count"]
        if len(devices := self.free_devices(node)[:wanted]) == wanted:
            consumer = {"resource": "pods", "name": name, "uid": name}
            claim["status"] = allocated(name, *devices, node=node)["status"] | {"reservedFor": [consumer]}
            claim["metadata"]["finalizers"] = [PROTECTION]
        self.put(claim)
        return "status" in claim

    async def bind(self, name, node):
        """Returns the error, after which the attempt ends as the scheduler would end it."""
        try:
            error = (await self.binder.bind(wire.Binding("default", name, name, node)))["Error"]
        except (Unavailable, ApiError) as raised:
            error = str(raised)
        if error and ("Pod", name) in self.objects and not self.pod(name)["spec"].get("nodeName"):
            self.fail_attempt(name, error)
        return error

    def fail_attempt(self, name, message):
        if claim := self.objects.get(("ResourceClaim", name)):
            self.put({key: value for key, value in claim.items() if key != "status"})
        failure = {"type": "PodScheduled", "status": "False", "message": message}
        self.set_status(name, {"conditions": [failure], "nominatedNodeName": None})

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
        self.pod(name)["metadata"].setdefault("deletionTimestamp", quarantines.timestamp(EPOCH + self.now + self.grace))
        self.put(self.pod(name))

    # What the code under test calls as its `Api`.

    async def fetch(self, method, where, *_):
        def apply():
            budgets = [raw for (kind, _), raw in self.objects.items() if kind == "PodDisruptionBudget"]
            return json.dumps({"items": budgets}).encode()

        return self._call(where, apply)

    async def find(self, where):
        key = ("ResourceClaim" if "/resourceclaims/" in where else "Pod", where.rpartition("/")[2])
        return self._call(where, lambda: copy.deepcopy(self.objects.get(key)))

    async def call(self, method, where, binding, *_, **__):
        def apply():
            name = self._pod_at(where)
            if self.pod(name)["spec"].get("nodeName"):
                raise ApiError(409, "already bound")
            self.writes.append((name, "binding"))
            self.pod(name)["spec"]["nodeName"] = binding["target"]["name"]
            self.put(self.pod(name))

        return self._call(where, apply)

    async def patch(self, where, body, content_type=None):
        def free_claim():
            if claim := self.objects.get(("ResourceClaim", where.split("/")[-2])):
                self.put({key: value for key, value in claim.items() if key != "status"})

        def apply():
            name, version = self._pod_at(where), body["metadata"].get("resourceVersion")
            if version not in (None, self.pod(name)["metadata"]["resourceVersion"]):
                raise ApiError(409, "conflict")
            self.writes.append((name, body["status"]))
            self.set_status(name, body["status"] | {claim_statuses.FIELD: None})  # As with the gate off.
            return copy.deepcopy(self.pod(name))

        return self._call(where, free_claim if "/resourceclaims/" in where else apply)

    async def post(self, where, body):
        def apply():
            name = self._pod_at(where)
            if not body["deleteOptions"]["dryRun"]:
                self.writes.append((name, "eviction"))
                self.terminate(name)

        return self._call(where, apply)

    def _pod_at(self, where):
        if ("Pod", name := where.split("/")[-2]) not in self.objects:
            raise ApiError(404, "not found")
        return name

    def _call(self, where, apply):
        self.during.pop(where.rpartition("/")[2], lambda: None)()
        if not (fault := self.faults.pop(0) if self.faults else None):
            return apply()
        error, takes_effect = fault
        if takes_effect:
            apply()
        raise error
