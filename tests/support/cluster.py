"""What a test does to a cluster, and what it then checks, whether the cluster is a sandbox or kind."""

import asyncio
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from itertools import cycle

from kubernetes.utils import parse_quantity

from extender.kube import api as calls
from extender.kube.errors import ApiError
from extender.kube.lease import LEASE
from extender.sandbox import objects
from extender.sandbox.client import Client, failure, path_of, results, until
from policy.model import kinds, quarantines, workloads

CPU, GPU = "dra.cpu", "gpu.nvidia.com"
NAMESPACES = ("default", "team")
EVENT = kinds.POD._replace(name="Event", plural="events")
LABEL = {"stage": "true"}


class ClusterClient(Client):
    """A `dra.cpu` device is one CPU, and claim pods request none, so usage can be checked by plain counting."""

    async def cpu_nodes(self, *names, cpus=16, devices=None):
        made = [objects.node(name, cpus, labels=LABEL) for name in names]
        listed = [objects.device(f"cpudev{n:03}") for n in range(cpus if devices is None else devices)]
        await self.create_all(made + [objects.resource_slice(name, CPU, listed) for name in names if listed])
        await self.ensure(objects.device_class(CPU))

    async def gpu_node(self, name, *devices, chip=None):
        """`chip` gives the counters that the devices share."""
        devices = devices or (objects.device("gpu-0"), objects.device("gpu-1"))
        slices = [objects.resource_slice(name, GPU, devices)]
        if chip and int((await self.api.get("/version"))["minor"]) < 35:
            slices[0]["spec"]["sharedCounters"] = [{"name": "chip", "counters": chip}]
        elif chip:  # They have a slice of their own.
            slices.append(objects.resource_slice(name, GPU, [], sharedCounters=[{"name": "chip", "counters": chip}]))
            del slices[1]["spec"]["devices"]
            slices[1]["metadata"]["name"] += "-counters"
            for listed in slices:
                listed["spec"]["pool"]["resourceSliceCount"] = 2
        await self.create_all([objects.node(name, labels=LABEL), *slices])
        await self.ensure(objects.device_class(GPU))
        await self.ensure(objects.template("gpu", objects.request(GPU)))

    async def gpu_nodes(self, *names, gpus=8, cpus=16):
        """With a template for each count, such as `gpus-2`."""
        devices = [objects.device(f"gpu-{n}", {"index": n, "numa": n // 4}) for n in range(gpus)]
        await self.create_all(objects.node(name, cpus, labels=LABEL) for name in names)
        await self.create_all(objects.resource_slice(name, GPU, devices) for name in names)
        await self.ensure(objects.device_class(GPU))
        for count in range(1, gpus + 1):
            await self.ensure(objects.template(f"gpus-{count}", objects.request(GPU, count)))

    async def ensure(self, obj):
        try:
            await self.create(obj)
        except ApiError as error:
            if error.status != 409:
                raise

    async def add(self, name, cpu=0, claimed=0, namespace="default", **more):
        """A pod that requests `cpu` CPUs, and claims `claimed` through a template."""
        if claimed:
            await self.ensure(objects.template(f"cpus-{claimed}", objects.request(CPU, claimed), namespace=namespace))
            more["templates"] = [f"cpus-{claimed}"]
        # A real cluster has nodes of its own, and taints those without a kubelet.
        spec = {"nodeSelector": LABEL, "tolerations": [{"operator": "Exists"}], **more}
        return await self.create(objects.pod(name, cpu, namespace=namespace, **spec))

    async def place(self, name, cpu=0, claimed=0, namespace="default", **more):
        await self.add(name, cpu, claimed, namespace, **more)
        return await self.bound(name, namespace)

    async def deploy(self, name, replicas, cpu=0, claimed=0, namespace="default", **more):
        """A Deployment as a user writes it, which names no scheduler. It needs the controllers of `workloads`."""
        if claimed:
            await self.ensure(objects.template(f"cpus-{claimed}", objects.request(CPU, claimed), namespace=namespace))
            more["templates"] = [f"cpus-{claimed}"]
        labels = {"app": name} | more.pop("labels", {})
        pod = {"metadata": {"labels": labels}, "spec": objects.pod(name, cpu, **{"scheduler": None} | more)["spec"]}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod}
        metadata = {"name": name, "namespace": namespace}
        return await self.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})

    async def running(self, count, **query):
        """Waits until so many pods are bound, and runs them."""

        async def enough():
            pods = [p for p in await self.all(kinds.POD, "default", **query) if p["spec"].get("nodeName")]
            return len(pods) == count and pods

        return await asyncio.gather(*map(self.run, await until(enough, f"{count} pods to be bound", 120)))

    @asynccontextmanager
    async def kubelets(self, graces=(0.5,)):
        """Runs bound pods, and ends terminating ones after each of these times in turn. Yields those that ended."""
        ended, stops, grace = [], {}, cycle(graces)

        async def work():
            while True:
                for pod in await self.all(kinds.POD, "default"):
                    uid = pod["metadata"]["uid"]
                    with suppress(ApiError):
                        if "deletionTimestamp" in pod["metadata"]:
                            if uid not in stops:
                                stops[uid] = time.monotonic() + next(grace)
                            if stops[uid] <= time.monotonic():
                                ended.append(pod)
                                if pod["metadata"].get("finalizers"):  # A Job lets its pod go once that has failed.
                                    await self.set_status(pod, {"phase": "Failed"})
                                await self.delete(pod)
                        elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
                            await self.run(pod)
                await asyncio.sleep(0.3)

        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(work())
            yield ended
            task.cancel()

    async def burst(self, pairs, size=4, prefix=""):
        for n in range(pairs):
            await asyncio.gather(self.add(f"{prefix}claim-{n}", claimed=size), self.add(f"{prefix}plain-{n}", size))

    async def run(self, pod):
        return await self.set_status(pod, {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})

    async def report(self, pod, health, resource_id=None):
        (claim,), (device,) = await self.claims_of(pod), await self.devices_of(pod)
        resource_id = resource_id or f"k8s.{GPU}/claim={claim['metadata']['uid']}-{device}"
        alias = pod["spec"]["resourceClaims"][0]["name"]
        await self.set_status(pod, objects.health_status(alias, resource_id, health))

    async def remove(self, pod):
        """Deletes the pod, and waits until its claims have let their devices go."""
        claims = await self.claims_of(pod)
        await self.delete(pod)

        async def released():
            return not any([results(await self.api.find(path_of(claim)) or {}) for claim in claims])

        await until(released, "the claims to be released")

    async def rejected(self, name, cause, namespace="default"):
        async def seen():
            pod = await self.pod(name, namespace)
            assert not pod["spec"].get("nodeName"), f"{name} was bound"
            message = failure(pod)
            return cause in message and "nodes are available" in message and pod

        return await until(seen, f"{name} to be rejected for {cause}")

    async def tried_again(self, name, namespace="default", times=2):
        """Has the scheduler try a pod that we reject, and waits for the outcome, which we erase before each attempt.

        An attempt comes after a backoff and passes through the extender, so what the one before set off has happened.
        """
        erased = {"status": {"conditions": [{"type": "PodScheduled", "message": "erased"}]}}
        for _ in range(times):
            await self.api.patch(calls.path(kinds.POD, namespace, name, "status"), erased, calls.STRATEGIC)
            await self.rejected(name, "", namespace)

    async def pods(self):
        return [pod for namespace in NAMESPACES for pod in await self.all(kinds.POD, namespace)]

    async def terminating(self):
        return sorted(pod["metadata"]["name"] for pod in await self.pods() if "deletionTimestamp" in pod["metadata"])

    async def waiting(self):
        return sorted(pod["metadata"]["name"] for pod in await self.pods() if not pod["spec"].get("nodeName"))

    async def evicted(self, *names):
        """Exactly these come to be terminating, and the preemptor's next attempt adds none."""

        async def enough():
            return len(await self.terminating()) >= len(names)

        await until(enough, f"{names} to be evicted")

        async def preemptors():
            return [pod for pod in await self.pods() if pod["status"].get("nominatedNodeName") and failure(pod)]

        for pod in await until(preemptors, "the preemptor to be nominated"):
            if "counting claims" in failure(pod):
                await self.tried_again(pod["metadata"]["name"], pod["metadata"]["namespace"], times=1)
        assert await self.terminating() == sorted(names)

    async def events(self, reason):
        return [event for event in await self.all(EVENT) if event["reason"] == reason]

    async def quarantines(self):
        found = await self.all(kinds.CLAIM, labelSelector=quarantines.KEY)
        if where := await self.taint_rules():
            found += (await self.api.get(where, {"labelSelector": quarantines.KEY}))["items"]
        return found

    async def usage(self):
        """CPUs in use on each node, worked out without any of the extender's accounting."""
        pods = [p for p in await self.pods() if p["spec"].get("nodeName") and p["status"]["phase"] != "Succeeded"]
        bound = {pod["metadata"]["uid"]: pod["spec"]["nodeName"] for pod in pods}
        used, taken = Counter(), Counter()
        for pod in pods:
            requests = pod["spec"]["containers"][0]["resources"].get("requests", {})
            used[pod["spec"]["nodeName"]] += parse_quantity(requests.get("cpu", 0))
        for claim in await self.all(kinds.CLAIM):
            for node in {bound.get(c["uid"]) for c in claim.get("status", {}).get("reservedFor", [])} - {None}:
                used[node] += sum(result["driver"] == CPU for result in results(claim))
                taken.update((r["driver"], r["pool"], r["device"]) for r in results(claim) if "shareID" not in r)
        assert max(taken.values(), default=1) == 1, f"a device went to two pods: {taken.most_common(1)}"
        return dict(used)

    async def fills(self, expected, seconds=120):
        """Usage reaches exactly this, never passing it, and stays there once every pod has been tried."""

        async def reached():
            usage = await self.usage()
            assert all(amount <= expected[node] for node, amount in usage.items()), usage
            return usage == expected

        await until(reached, f"usage to reach {expected}", seconds)
        await self.all_tried(seconds)
        assert await reached()

    async def all_tried(self, seconds=120):
        async def tried():
            return all(p["spec"].get("nodeName") or "nodes are available" in failure(p) for p in await self.pods())

        await until(tried, "every pod to be tried", seconds)

    async def wipe(self):
        now = {"gracePeriodSeconds": 0}
        for kind in (workloads.DEPLOYMENT, *map(workloads.kind_named, ("rs", "job"))):
            await self.api.call("DELETE", calls.path(kind, "default"), {"propagationPolicy": "Background"})
        await self.api.call("DELETE", calls.path(LEASE, "dra-extender"))
        for namespace in NAMESPACES:
            for kind in (kinds.POD, kinds.TEMPLATE, kinds.QUOTA, kinds.BUDGET):
                await self.api.call("DELETE", calls.path(kind, namespace), now, seconds=120)
        await self.api.call("DELETE", calls.path(kinds.SLICE), seconds=120)
        await self.api.call("DELETE", calls.path(kinds.NODE), query={"labelSelector": "stage"}, seconds=120)
        for where in filter(None, (calls.path(kinds.CLASS), await self.taint_rules())):
            await self.api.call("DELETE", where)
        await until(self._no_claims_remain, "the claims to go")
        for namespace in (*NAMESPACES, "dra-extender"):
            await self.api.call("DELETE", calls.path(EVENT, namespace), seconds=120)

    async def _no_claims_remain(self):
        claims = await self.all(kinds.CLAIM)
        # A controller may have replaced a pod just as it was deleted itself.
        await self.api.call("DELETE", calls.path(kinds.POD, "default"), {"gracePeriodSeconds": 0}, seconds=120)
        for claim in claims:
            with suppress(ApiError):
                await self.api.patch(path_of(claim), {"metadata": {"finalizers": None}})
                await self.delete(claim)
        return not claims

    async def taint_rules(self):
        for version in ("v1", "v1beta2", "v1alpha3"):
            if await self.api.find(where := calls.path(kinds.TAINT_RULE._replace(version=version))):
                return where
        return None


def taint_rule(name, selector, effect="NoSchedule", version="v1"):
    spec = {"deviceSelector": selector, "taint": {"key": "example.com/broken", "effect": effect}}
    return {
        "apiVersion": f"resource.k8s.io/{version}",
        "kind": "DeviceTaintRule",
        "metadata": {"name": name},
        "spec": spec,
    }


def quota(name, hard, namespace="team", **spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard, **spec}}


def budget(name, labels, **spec):
    metadata, spec = {"name": name, "namespace": "default"}, {"selector": {"matchLabels": labels}, **spec}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}


def shared_objects():
    """What every test cluster is given once."""
    priorities = [
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, **more}
        for name, more in {
            "low": {"value": 10},
            "mid": {"value": 100},
            "high": {"value": 1000},
            "polite": {"value": 1000, "preemptionPolicy": "Never"},
        }.items()
    ]
    return [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team"}}, *priorities]
