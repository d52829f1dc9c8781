"""Judges a soak from etcd's own history, in which every change to every object has its place in one order.

It imports nothing from the product. A `dra.cpu` device is one CPU, so usage is found by counting.
"""

import base64
import json
import math
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

import aiohttp

KINDS = ("pods", "minions", "resourceclaims", "resourceslices", "resourcequotas", "events")
PLAN = "dra-extender/PreemptionPlanned"
OURS, STOCK, GUARDED = "dra-extender", "default-scheduler", {"app": "guarded"}
MIN_AVAILABLE = 3
RACE_SECONDS = 3
"""A pod that the default scheduler bound this recently may not have reached the extender."""
PAUSE_SECONDS = 300
NOTICE_SECONDS = 10
"""How long a fact may take to reach the extender, across a restart too."""
LONGEST_GRACE = 3
"""A higher priority that takes a victim's room is nominated only once the victim has gone."""


@dataclass
class Eviction:
    victim: str
    node: str
    at: float
    plan: str
    """The first that named the victim. An outage can hold up the rest of a plan for any time."""


def name_of(obj):
    return obj["metadata"]["name"]


def node_of(pod):
    return pod["spec"].get("nodeName", "")


def priority_of(pod):
    return pod["spec"]["priority"]


def is_ours(pod):
    """The others were made while the webhook was down. They are counted, and nothing is promised of them."""
    return pod["spec"]["schedulerName"] == OURS


def is_ready(pod):
    return (
        condition(pod, "Ready") and pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    )


def is_guarded(pod):
    return GUARDED.items() <= pod["metadata"].get("labels", {}).items()


def condition(pod, kind):
    return next((c for c in pod["status"].get("conditions", []) if (c["type"], c["status"]) == (kind, "True")), None)


def devices_in(claim):
    """Names tell the drivers apart: a GPU's begins with `gpu`."""
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
    return [(result["pool"], result["device"]) for result in results]


def claimed_by(pod, kind="cpu"):
    """Each template is named for its kind and count, as in `gpus-2`."""
    templates = [ref["resourceClaimTemplateName"] for ref in pod["spec"].get("resourceClaims", [])]
    return sum(int(name.split("-")[1]) for name in templates if name.startswith(kind))


def size_of(pod):
    """The driver's claims are mirrored, so the container's request counts towards them."""
    return max(int(pod["spec"]["containers"][0]["resources"].get("requests", {}).get("cpu", 0)), claimed_by(pod))


class Oracle:
    def __init__(self, cpus):
        self.cpus = cpus
        self.objects = {kind: {} for kind in KINDS}
        self.faults, self.counts = [], Counter()
        self.last_write = time.monotonic()
        self._known = {}
        """Every pod that there has been, by UID."""
        self._evicted_at, self._preemptors, self._first_plans = {}, {}, {}
        self._arrivals, self._upheavals = defaultdict(list), defaultdict(list)
        self._quota_pressure, self._quarantined = [], {}
        self._bound_at, self._paused_at = {}, {}
        self._on_broken_device, self._guarded_lost_at = set(), 0
        self.restarts = []
        """When the extender was killed, and so forgot which pods had lost their room."""

    @property
    def pods(self):
        return list(self.objects["pods"].values())

    async def follow(self, etcd_url):
        key, end = (base64.b64encode(text).decode() for text in (b"/registry/", b"/registry0"))
        request = {"create_request": {"key": key, "range_end": end, "start_revision": 1}}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), read_bufsize=2**26) as session,
            session.post(f"{etcd_url}/v3/watch", json=request) as response,
        ):
            async for line in response.content:
                for event in json.loads(line)["result"].get("events", []):
                    self._apply(event)

    def _apply(self, event):
        _, _, kind, key = [*base64.b64decode(event["kv"]["key"]).decode().split("/", 3), ""][:4]
        if kind not in KINDS:
            return
        now, old = time.monotonic(), self.objects[kind].pop(key, None)
        new = None if event.get("type") == "DELETE" else json.loads(base64.b64decode(event["kv"]["value"]))
        if new:
            self.objects[kind][key] = new
        if kind != "events" or (
            new and new.get("source", {}).get("component") == "dra-extender" and "firstTimestamp" in new
        ):
            self.last_write = now
        if kind == "pods" and old and is_guarded(old) and is_ready(old) and not (new and is_ready(new)):
            self._guarded_pod_left(new or old, now)
        if kind == "pods" and new:
            self._pod_changed(old, new, now)
        elif kind == "events" and new and new["reason"] == "Preempted":
            preemptor = re.search(r"[0-9a-f]{8}-[0-9a-f-]{27}", new["message"])[0]
            self._preemptors[new["involvedObject"]["uid"]] = preemptor
        elif kind == "events" and new and new["reason"] == "EvictedFromDevice":
            self._check_move(new["involvedObject"]["uid"])
        elif kind == "events" and new and new["reason"] == "PreemptionPaused":
            self._paused_at.setdefault(new["involvedObject"]["uid"], now)
            self.counts["pauses"] = len(self._paused_at)
        elif kind in ("minions", "resourceslices"):
            self._upheavals[(new or old)["spec"].get("nodeName") or key].append(now)
        elif kind == "resourceclaims" and key.startswith("dra-extender/quarantine-"):
            self._placeholder_changed(new or old, gone=not new, now=now)

    def _placeholder_changed(self, claim, gone, now):
        notes = claim["metadata"]["annotations"]
        device = tuple(notes["dra-extender/device"].split("/")[1:])
        self._upheavals[device[0]].append(now)
        if gone or notes.get("dra-extender/ended"):
            self._quarantined.pop(device, None)
        elif self._quarantined.setdefault(device, now) == now:
            self.counts["quarantines"] += 1

    def _pod_changed(self, old, pod, now):
        uid = pod["metadata"]["uid"]
        self._known[uid] = pod
        if "Unhealthy" in json.dumps(pod["status"].get("containerStatuses")):
            self._on_broken_device.add(uid)
        if plan := condition(pod, PLAN):
            for victim in plan["message"].partition("victims=")[2].split(","):
                self._preemptors.setdefault(victim, uid)
                self._first_plans.setdefault(victim, plan["message"])
        # The scheduler may also delete a pod that it has only assumed, and whose bind then fails. That one never ran.
        if "deletionTimestamp" in pod["metadata"] and condition(pod, "DisruptionTarget") and node_of(pod):
            self._evicted_at.setdefault(uid, now)
            self.counts["evictions"] = len(self._evicted_at)
        if wanted := node_of(pod) or pod["status"].get("nominatedNodeName"):
            before = old and (node_of(old) or old["status"].get("nominatedNodeName"))
            if before != wanted or node_of(pod) != node_of(old):
                self._arrivals[wanted].append((now, priority_of(pod) if is_ours(pod) else math.inf))
        if node_of(pod) and old and not node_of(old):
            self._bound_at[uid] = now
            self.counts["binds" if is_ours(pod) else "foreign binds"] += 1
            self.counts["mirrored"] += "resources" in pod["spec"]
            if is_ours(pod):
                self._check_binding(pod, now)

    def _check_move(self, uid):
        """No two pods share a device here, so each reports on its own."""
        self.counts["moves"] += 1
        if uid not in self._on_broken_device:
            self.faults.append(f"{name_of(self._known[uid])} was evicted from a sound device")

    def _guarded_pod_left(self, pod, now):
        """A budget's status follows other departures only after a moment. The scheduler's own ignore it."""
        if (condition(pod, "DisruptionTarget") or {}).get("reason") != "EvictionByEvictionAPI":
            self._guarded_lost_at = now
            return
        left = [p for p in self.pods if is_guarded(p) and is_ready(p) and p["metadata"]["namespace"] == "default"]
        broke = len(left) < MIN_AVAILABLE and pod["metadata"]["namespace"] == "default"
        if broke and now - self._guarded_lost_at > NOTICE_SECONDS:
            self.faults.append(f"broken budget: evicting {name_of(pod)} left {len(left)}")

    def _running(self):
        return [pod for pod in self.pods if node_of(pod) and pod["status"]["phase"] != "Succeeded"]

    def devices_of(self, pod):
        names = [status["resourceClaimName"] for status in pod["status"].get("resourceClaimStatuses", [])]
        claims = [self.objects["resourceclaims"].get(f"{pod['metadata']['namespace']}/{name}", {}) for name in names]
        return [device for claim in claims for device in devices_in(claim)]

    def _quota_left(self, namespace, running=None):
        quotas = [q for q in self.objects["resourcequotas"].values() if q["metadata"]["namespace"] == namespace]
        used = sum(size_of(pod) for pod in running or self._running() if pod["metadata"]["namespace"] == namespace)
        return min((int(quota["spec"]["hard"]["cpu"]) - used for quota in quotas), default=10**6)

    def _check_binding(self, pod, now):
        node, devices, name = node_of(pod), self.devices_of(pod), name_of(pod)
        seen = [p for p in self._running() if is_ours(p) or now - self._bound_at[p["metadata"]["uid"]] > RACE_SECONDS]
        neighbours = [other for other in seen if node_of(other) == node and other is not pod]
        if (used := size_of(pod) + sum(map(size_of, neighbours))) > self.cpus:
            self.faults.append(f"overcommit: {name} took {node} to {used}")
        if len(devices) != claimed_by(pod, ""):
            self.faults.append(f"{name} was bound with {len(devices)} of its {claimed_by(pod, '')} devices")
        if twice := set(devices) & {device for other in neighbours for device in self.devices_of(other)}:
            self.faults.append(f"doubly held: {name} was given {twice}")
        if broken := [device for device in devices if now - self._quarantined.get(device, now) > 1]:
            self.faults.append(f"{name} was given {broken}, in quarantine")
        if (left := self._quota_left(pod["metadata"]["namespace"], seen)) < 0:
            self.faults.append(f"{name} passed its quota by {-left}")
        if left < self.cpus:
            self._quota_pressure.append(now)

    def expects_an_expiry(self):
        notes = (claim["metadata"].get("annotations", {}) for claim in self.objects["resourceclaims"].values())
        return any("dra-extender/expires" in note for note in notes)

    def check_evictions(self):
        """One preemptor's victims go from one node at one time, unless it lost that node or its quota in between."""
        by_preemptor = defaultdict(list)
        for victim, at in sorted(self._evicted_at.items(), key=lambda item: item[1]):
            if (preemptor := self._known.get(self._preemptors.get(victim))) and is_ours(preemptor):
                pod = self._known[victim]
                if self._is_paused(preemptor, at):
                    self.faults.append(f"{name_of(pod)} was evicted for {name_of(preemptor)}, which had been paused")
                eviction = Eviction(name_of(pod), node_of(pod), at, self._first_plans.get(victim, victim))
                by_preemptor[preemptor["metadata"]["uid"]].append(eviction)
                self.counts["evictions for GPUs"] += bool(claimed_by(preemptor, "gpu") and claimed_by(pod, "gpu"))
                if priority_of(pod) >= priority_of(preemptor):
                    self.faults.append(f"{name_of(pod)} was evicted for {name_of(preemptor)}, which is no higher")
        for uid, evictions in by_preemptor.items():
            preemptor = self._known[uid]
            for first, second in pairwise(evictions):
                late = second.at - first.at > NOTICE_SECONDS + LONGEST_GRACE
                again = first.node != second.node or (late and first.plan != second.plan)
                if again and not self._lost_its_room(preemptor, first, second.at):
                    self.faults.append(f"vain eviction: {first} and then {second} for {name_of(preemptor)}")

    def _is_paused(self, pod, at):
        began = self._paused_at.get(pod["metadata"]["uid"], math.inf)
        return began < at < began + PAUSE_SECONDS and not any(began < restart < at for restart in self.restarts)

    def _lost_its_room(self, preemptor, eviction, until):
        def between(times):
            return any(eviction.at - NOTICE_SECONDS <= at <= until + LONGEST_GRACE + 1 for at in times)

        outranked = [at for at, priority in self._arrivals[eviction.node] if priority > priority_of(preemptor)]
        quota = self._quota_pressure if preemptor["metadata"]["namespace"] == "team" else []
        return between(outranked) or between(self._upheavals[eviction.node]) or between(quota)

    def check_at_rest(self):
        """Nobody waits who fits a node, or would after evicting lower priorities that no budget guards."""
        taken = {device for claim in self.objects["resourceclaims"].values() for device in devices_in(claim)}
        free = Counter(
            (listed["spec"]["nodeName"], device["name"][:3])
            for listed in self.objects["resourceslices"].values()
            for device in listed["spec"]["devices"]
            if (listed["spec"]["nodeName"], device["name"]) not in taken
        )
        for pod in filter(is_ours, self.pods):
            if condition(pod, PLAN) or (not node_of(pod) and pod["status"].get("nominatedNodeName")):
                self.faults.append(f"{name_of(pod)} is left with a plan or a nomination")
            if node_of(pod) or size_of(pod) > self._quota_left(pod["metadata"]["namespace"]):
                continue
            self.counts["waiting at rest"] += 1
            paused = self._is_paused(pod, time.monotonic())
            for node in self.objects["minions"]:
                staying = [
                    other
                    for other in self._running()
                    if node_of(other) == node
                    and (priority_of(other) >= priority_of(pod) or is_guarded(other) or paused)
                ]
                going = [other for other in self._running() if node_of(other) == node and other not in staying]
                freed = Counter(d[1][:3] for p in going for d in self.devices_of(p) if d not in self._quarantined)
                has_devices = all(claimed_by(pod, kind) <= free[node, kind] + freed[kind] for kind in ("cpu", "gpu"))
                if size_of(pod) + sum(map(size_of, staying)) <= self.cpus and has_devices:
                    there = [(p["metadata"], size_of(p)) for p in self._running() if node_of(p) == node]
                    sizes = [(p["name"], size, p.get("labels")) for p, size in there]
                    why = [(c.get("message"), c["lastTransitionTime"]) for c in pod["status"].get("conditions", [])]
                    self.faults.append(f"stranded: {name_of(pod)} ({size_of(pod)}) could have {node}: {sizes}, {why}")
