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
from functools import partial
from itertools import pairwise

import aiohttp

from tests.soak.facts import (
    LONGEST_GRACE,
    NOTICE_SECONDS,
    PLAN,
    RACE_SECONDS,
    claimed_by,
    condition,
    devices_in,
    gang_of,
    has_finished,
    is_guarded,
    is_live,
    is_ours,
    is_ready,
    name_of,
    node_of,
    priority_of,
    size_of,
    uid_of,
)
from tests.soak.gangs import GangHistory

KINDS = ("pods", "minions", "resourceclaims", "resourceslices", "resourcequotas", "events")
MIN_AVAILABLE = 3
PAUSE_SECONDS = 300


@dataclass
class Eviction:
    victim: str
    node: str
    """Where it makes room. A gang's members may be evicted from other nodes too."""
    at: float
    plan: str
    """The first that named the victim. An outage can hold up the rest of a plan for any time."""


class Oracle:
    def __init__(self, cpus):
        self.cpus = cpus
        self.objects = {kind: {} for kind in KINDS}
        self.faults, self.counts = [], Counter()
        self.last_write = time.monotonic()
        self._known = {}
        """Every pod that there has been, by UID."""
        self._evicted_at, self._preemptors, self._first_plans = {}, {}, {}
        self._planned_nodes, self._wanted = {}, defaultdict(set)
        """By victim, the node on which it makes room. By gang or lone pod, the nodes of all its plans."""
        self._arrivals, self._upheavals = defaultdict(list), defaultdict(list)
        self._quota_pressure, self._quarantined = [], {}
        self._bound_at, self._paused_at = {}, {}
        self._on_broken_device, self._guarded_lost_at = set(), 0
        self.gangs = GangHistory(self.faults, self.counts, self.devices_of)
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
        if kind == "pods" and gang_of(new or old):
            self.gangs.member_changed(old, new, now)
        if kind == "pods" and new:
            self._pod_changed(old, new, now)
        elif kind == "events" and new:
            self._event_written(new["reason"], new["involvedObject"].get("uid"), new.get("message", ""), now)
        elif kind in ("minions", "resourceslices"):
            self._upheavals[(new or old)["spec"].get("nodeName") or key].append(now)
        elif kind == "resourceclaims" and key.startswith("dra-extender/quarantine-"):
            self._placeholder_changed(new or old, gone=not new, now=now)

    def _event_written(self, reason, uid, message, now):
        """A victim's Event gives no UID if the preemptor is a gang. That one is known by its plan."""
        if reason == "Preempted" and (preemptor := re.search(r"[0-9a-f]{8}-[0-9a-f-]{27}", message)):
            self._preemptors[uid] = preemptor[0]
        elif reason == "EvictedFromDevice":
            self._check_move(uid)
        elif reason == "PreemptionPaused":
            gang = gang_of(self._known[uid])  # Its Event goes on one member, and stands for all that wait.
            for paused in (uid, *(uid_of(p) for p in self.pods if gang and gang_of(p) == gang and not node_of(p))):
                self._paused_at.setdefault(paused, now)
            self.counts["pauses"] += 1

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
            node, _, victims = plan["message"].removeprefix("node=").partition(" victims=")
            self._wanted[gang_of(pod) or uid].add(node)
            for victim in victims.split(","):
                if victim not in self._evicted_at:
                    self._preemptors[victim], self._planned_nodes[victim] = uid, node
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
        return [pod for pod in self.pods if node_of(pod) and not has_finished(pod)]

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
        """One pod's victims make room on one node at one time, unless it lost that node or its quota in between."""
        by_preemptor = defaultdict(list)
        for victim, at in sorted(self._evicted_at.items(), key=lambda item: item[1]):
            if (preemptor := self._known.get(self._preemptors.get(victim))) and is_ours(preemptor):
                pod = self._known[victim]
                if self._is_paused(preemptor, at):
                    self.faults.append(f"{name_of(pod)} was evicted for {name_of(preemptor)}, which had been paused")
                node = self._planned_nodes.get(victim, node_of(pod)) if gang_of(pod) else node_of(pod)
                eviction = Eviction(name_of(pod), node, at, self._first_plans.get(victim, victim))
                by_preemptor[uid_of(preemptor)].append(eviction)
                self.counts["evictions for GPUs"] += bool(claimed_by(preemptor, "gpu") and claimed_by(pod, "gpu"))
                if priority_of(pod) >= priority_of(preemptor):
                    self.faults.append(f"{name_of(pod)} was evicted for {name_of(preemptor)}, which is no higher")
                if gang_of(pod):
                    self.gangs.check_victim(pod, at)
                if gang_of(preemptor):
                    self.gangs.check_preemptor(preemptor, pod, at, partial(self._lost_its_room, preemptor, eviction))
        for uid, evictions in by_preemptor.items():
            preemptor = self._known[uid]
            self.counts["preemptors"] += 1
            self.counts["preemptors on two nodes"] += len({eviction.node for eviction in evictions}) > 1
            for first, second in pairwise(evictions):
                late = second.at - first.at > NOTICE_SECONDS + LONGEST_GRACE
                again = first.node != second.node or (late and first.plan != second.plan)
                # In an outage the scheduler can evict and yet fail to nominate, so that we never learn of its choice.
                unseen = not first.plan.startswith("node=") and self.gangs.is_interrupted(first.at - RACE_SECONDS)
                if again and not unseen and not self._lost_its_room(preemptor, first, second.at):
                    self.faults.append(f"vain eviction: {first} and then {second} for {name_of(preemptor)}")

    def _is_paused(self, pod, at):
        began = self._paused_at.get(uid_of(pod), math.inf)
        return began < at < began + PAUSE_SECONDS and not any(began < restart < at for restart in self.restarts)

    def _lost_its_room(self, preemptor, eviction, until):
        def between(times):
            return any(eviction.at - NOTICE_SECONDS <= at <= until + LONGEST_GRACE + 1 for at in times)

        nodes = {eviction.node, *self._wanted[gang_of(preemptor)]}  # A gang needs every node of its plan.
        outranked = [at for node in nodes for at, priority in self._arrivals[node] if priority > priority_of(preemptor)]
        quota = self._quota_pressure if preemptor["metadata"]["namespace"] == "team" else []
        return between(outranked) or any(between(self._upheavals[node]) for node in nodes) or between(quota)

    def check_at_rest(self):
        """Nobody waits who fits, or would after evicting lower priorities that no budget guards."""
        for pod in filter(is_ours, filter(is_live, self.pods)):
            if condition(pod, PLAN) or (not node_of(pod) and pod["status"].get("nominatedNodeName")):
                self.faults.append(f"{name_of(pod)} is left with a plan or a nomination")
            if node_of(pod):
                continue
            if gang_of(pod) and self.devices_of(pod):
                self.faults.append(f"{name_of(pod)} waits for its gang, and holds {self.devices_of(pod)}")
            needed = self.gangs.starting_with(pod) if gang_of(pod) else 1
            if not needed or needed * size_of(pod) > self._quota_left(pod["metadata"]["namespace"]):
                continue
            self.counts["waiting at rest"] += 1
            room = +Counter({node: self._room_for(pod, node) for node in self.objects["minions"]})
            if room.total() >= needed:
                there = [(node_of(p), name_of(p), size_of(p)) for p in self._running() if node_of(p) in room]
                why = [(c.get("message"), c["lastTransitionTime"]) for c in pod["status"].get("conditions", [])]
                self.faults.append(f"stranded: {name_of(pod)} ({needed} of {size_of(pod)}) has {room}: {there}, {why}")

    def _room_for(self, pod, node):
        """How many such pods the node could take."""
        paused, there = self._is_paused(pod, time.monotonic()), [p for p in self._running() if node_of(p) == node]
        going = [p for p in there if priority_of(p) < priority_of(pod) and not is_guarded(p) and not paused]
        taken = {device for claim in self.objects["resourceclaims"].values() for device in devices_in(claim)}
        taken -= {device for p in going for device in self.devices_of(p) if device not in self._quarantined}
        free = Counter(
            device["name"][:3]
            for listed in self.objects["resourceslices"].values()
            for device in listed["spec"]["devices"]
            if listed["spec"]["nodeName"] == node and (node, device["name"]) not in taken
        )
        needs = [(self.cpus - sum(size_of(p) for p in there if p not in going), size_of(pod))]
        needs += [(free[kind], claimed_by(pod, kind)) for kind in ("cpu", "gpu")]
        return min(left // each for left, each in needs if each)
