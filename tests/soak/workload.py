"""Plays the users, the kubelets and the bad luck of a soak."""

import asyncio
import json
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import path_of
from tests.soak.facts import GANG_SIZE, GUARDED, LONGEST_GRACE, STOCK, gang_of, has_finished, is_live, name_of, node_of
from tests.soak.oracle import MIN_AVAILABLE
from tests.support.cluster import CPU, GPU, NAMESPACES, budget, quota

NODES, CPUS, DEVICES = [f"n{n}" for n in range(12)], 8, 12
LIFETIMES = {"low": (30, 90), "mid": (10, 30), "high": (4, 12)}
MOST_WAITING = {"low": 6, "mid": 3, "high": 2}
GPU_NODES, GPUS = [f"g{n}" for n in range(3)], 4
MOST_GANGS = 2
"""Of each priority, waiting or running."""
OVERTIME_SECONDS = 180
ESSENTIALS = ("binds", "mirrored", "evictions", "quarantines", "moves", "gang binds")


def policy(chance):
    scoring = {"strategy": chance.choice(["LeastAllocated", "MostAllocated"]), "pack": chance.choice([[], [GPU]])}
    health = {
        "quarantineFor": f"{chance.randint(2, 4)}s",
        "eviction": {"enabled": True, "after": "1s", "maxNodes": "100%"},
    }
    preemption = {"victimSchedulers": [STOCK], "devices": True}
    return {"quota": {"enforce": True}, "scoring": scoring, "health": health, "preemption": preemption}


def is_bare(pod):
    return "ownerReferences" not in pod["metadata"]


def gang_job(name, size, pod):
    """Each index backs off by itself, so an evicted gang is made again after 10 s."""
    template = {"metadata": {"annotations": {GANG_SIZE: str(size)}}, "spec": pod["spec"] | {"restartPolicy": "Never"}}
    spec = {"parallelism": size, "completions": size, "completionMode": "Indexed", "backoffLimitPerIndex": 100}
    spec["podFailurePolicy"] = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    metadata = {"name": name, "namespace": pod["metadata"]["namespace"]}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}


class Workload:
    def __init__(self, cluster, oracle, chance):
        self.cluster, self.oracle, self.chance = cluster, oracle, chance
        self.mishaps = Counter()
        self._serial, self._ends, self._stops = count(), {}, {}
        self._jobs = {priority: [] for priority in LIFETIMES}

    async def prepare(self):
        await self.cluster.cpu_nodes(*NODES, cpus=CPUS, devices=DEVICES)
        await self.cluster.gpu_nodes(*GPU_NODES, gpus=GPUS, cpus=CPUS)
        await self.cluster.create_all([budget("b", GUARDED, minAvailable=MIN_AVAILABLE), quota("q", {"cpu": "16"})])
        await self.cluster.create_all(
            objects.template(f"cpus-{n}", objects.request(CPU, n), namespace=namespace)
            for n in range(1, 7)
            for namespace in NAMESPACES
        )

    async def deploy(self):
        """These replace an evicted pod at once."""
        await self.cluster.deploy("plain", 8, 2, priorityClassName="low")
        await self.cluster.deploy("claiming", 8, claimed=2, priorityClassName="low")
        await self.cluster.deploy("notebooks", 10, templates=["gpus-1"], priorityClassName="low")
        await self.cluster.deploy("guarded", 4, claimed=3, priorityClassName="low", labels=GUARDED)

    def missing(self):
        """What has yet to happen for the run to have tested anything."""
        return [what for what in ESSENTIALS if not self.oracle.counts[what]]

    def goes_on(self, until):
        """On a slow machine, one restart can take most of a short run."""
        return time.monotonic() < until + (OVERTIME_SECONDS if self.missing() else 0)

    async def kubelets(self):
        """Runs bound pods, and finishes deletions after a grace period of up to 3 s."""
        while True:
            for pod in self.oracle.pods:
                with suppress(ApiError):
                    if "deletionTimestamp" in pod["metadata"]:
                        grace = self.chance.choice([0, 0.5, LONGEST_GRACE])
                        if self._stops.setdefault(name_of(pod), time.monotonic() + grace) <= time.monotonic():
                            if gang_of(pod) and not has_finished(pod):  # Its Job waits for that.
                                await self.cluster.set_status(pod, {"phase": "Failed"})
                            await self.cluster.delete(pod)
                    elif node_of(pod) and pod["status"]["phase"] == "Pending":
                        await self.cluster.run(pod)
            await asyncio.sleep(0.1)

    async def users(self, until):
        """Keeps pods of each priority waiting, and ends each running pod when its time is up."""
        while self.goes_on(until):
            pods = self.oracle.pods
            waiting = Counter(pod["spec"]["priorityClassName"] for pod in pods if not node_of(pod) and is_bare(pod))
            priority = self.chance.choices(list(LIFETIMES), [6, 2, 1])[0]
            with suppress(ApiError):
                if waiting[priority] < MOST_WAITING[priority]:
                    await self._add(priority)
                for pod in pods:
                    key, priority = (name_of(pod), node_of(pod)), pod["spec"]["priorityClassName"]
                    if (key in self._ends or not gang_of(pod)) and self._is_due(key, priority, node_of(pod)):
                        await self._end(pod)
            await asyncio.sleep(0.15)

    def _is_due(self, key, priority, is_running):
        now, lifetime = time.monotonic(), self.chance.uniform(*LIFETIMES[priority])
        return self._ends.setdefault(key, now + (lifetime if is_running else 40)) < now

    async def gang_users(self, until):
        """Keeps Jobs of each priority coming. One that has run whole for its time succeeds, and others are given up."""
        while self.goes_on(until):
            for priority, jobs in self._jobs.items():
                with suppress(ApiError):
                    if len(jobs) < MOST_GANGS and self.chance.random() < 0.3:
                        jobs.append(await self.cluster.create(self._new_job(priority)))
                    for job in list(jobs):
                        members = [pod for pod in self.oracle.pods if gang_of(pod) == name_of(job) and is_live(pod)]
                        runs = sum(pod["status"]["phase"] == "Running" for pod in members) == job["spec"]["parallelism"]
                        if self._is_due((name_of(job), runs), priority, runs):
                            for pod in members if runs else ():
                                await self.cluster.set_status(pod, {"phase": "Succeeded"})
                            await self.cluster.api.call("DELETE", path_of(job), {"propagationPolicy": "Background"})
                            jobs.remove(job)
            await asyncio.sleep(0.5)

    def _new_job(self, priority):
        size, cpus = self.chance.randint(2, 5), self.chance.randint(1, 6)
        shapes = [{"cpu": cpus}, {"templates": [f"cpus-{cpus}"]}]
        shapes += [{"cpu": 1, "templates": [f"cpus-{min(cpus, 2)}"], "namespace": "team"}]
        shapes += [{"templates": [f"gpus-{self.chance.randint(1, GPUS if size <= 3 else 2)}"]}] * 2
        pod = objects.pod("", scheduler=None, priorityClassName=priority, **self.chance.choice(shapes))
        return gang_job(f"job-{priority}-{next(self._serial)}", size, pod)

    async def _add(self, priority):
        size, name = self.chance.randint(1, 6), f"{priority}-{next(self._serial)}"
        shapes = [{"claimed": size}, {"claimed": size}, {"cpu": size}, {"cpu": 1, "claimed": size, "namespace": "team"}]
        shapes += [{"cpu": self.chance.choice([0, 2]), "templates": [f"gpus-{self.chance.randint(1, GPUS)}"]}] * 2
        labels = GUARDED if priority == "low" and self.chance.random() < 0.3 else {}
        await self.cluster.add(
            name, priorityClassName=priority, labels=labels, scheduler=STOCK, **self.chance.choice(shapes)
        )

    async def _end(self, pod):
        if is_bare(pod) and pod["status"]["phase"] == "Running" and self.chance.random() < 0.5:
            await self.cluster.set_status(pod, {"phase": "Succeeded"})
        else:
            await self.cluster.delete(pod)

    async def bad_luck(self, until):
        """Goes through every kind of mishap in a random order, again and again."""
        kinds = [self.fail_device, self.fail_device, self.lose_node, self.lose_slice, self.reload, self.kill_extender]
        kinds += [self.kill_extender, self.restart_apiserver, self.kill_webhook]
        await asyncio.sleep(8)
        while time.monotonic() < until or not self.mishaps:
            for mishap in self.chance.sample(kinds, len(kinds)):
                if time.monotonic() < until or not self.mishaps[mishap.__name__]:
                    self.mishaps[mishap.__name__] += 1
                    await mishap()
                    await asyncio.sleep(self.chance.uniform(1, 6))
        while {"quarantines", "moves"} & {*self.missing()} and self.goes_on(until):
            await self.fail_device()
            await asyncio.sleep(3)

    async def fail_device(self):
        running = [p for p in self.oracle.pods if p["status"]["phase"] == "Running" and self.oracle.devices_of(p)]
        owned = [pod for pod in running if not is_bare(pod)]
        for pod in {name_of(p): p for some in (running, owned) for p in self.chance.sample(some, bool(some))}.values():
            node, name = self.oracle.devices_of(pod)[0]
            device = f"{GPU if name.startswith('gpu') else CPU}/{node}/{name}"
            with suppress(ApiError):
                report = objects.health_status(pod["spec"]["resourceClaims"][0]["name"], device, "Unhealthy")
                await self.cluster.set_status(pod, report)
                self._ends[name_of(pod), node] = time.monotonic() + (1 if is_bare(pod) else 15)

    async def lose_node(self):
        name = self.chance.choice(NODES)
        await self.cluster.delete(objects.node(name))
        await self.cluster.delete(objects.resource_slice(name, CPU, []))
        for pod in self.oracle.pods:
            with suppress(ApiError):
                if node_of(pod) == name:
                    await self.cluster.delete(pod)
        await asyncio.sleep(2)
        await self.cluster.cpu_nodes(name, cpus=CPUS, devices=DEVICES)

    async def lose_slice(self):
        listed = objects.resource_slice(
            self.chance.choice(NODES), CPU, [objects.device(f"cpudev{n:03}") for n in range(DEVICES)]
        )
        await self.cluster.delete(listed)
        await asyncio.sleep(2)
        await self.cluster.create(listed)

    async def reload(self):
        self.cluster.policy_file.write_text(json.dumps({"version": 1, **policy(self.chance)}))

    async def kill_extender(self):
        await self.count_waste()
        self.oracle.restarts.append(time.monotonic())
        with self._outage():
            await self.cluster.restart_extender()

    async def count_waste(self):
        """The metric begins again with each process."""
        for reason in ("RoomLost", "FoundOtherRoom"):
            wasted = await self.cluster.metric("wasted_evictions_total", reason=reason)
            self.oracle.counts[f"wasted, {reason}"] += int(wasted)

    @contextmanager
    def _outage(self):
        began = time.monotonic()
        yield
        self.oracle.gangs.outages.append((began, time.monotonic()))

    async def kill_webhook(self):
        """The pods that are made meanwhile go to the default scheduler, with their claims hidden."""
        self.cluster.webhook.process.kill()
        await asyncio.sleep(2)
        self.cluster.webhook.process.start()
        await self.cluster.ready(self.cluster.webhook)

    async def restart_apiserver(self):
        with self._outage():
            self.cluster.sandbox.apiserver.kill()
            self.cluster.sandbox.apiserver.start()
            await asyncio.to_thread(self.cluster.sandbox.wait_for_apiserver)
