"""The demo's five acts. Every figure shown is read back from the API server."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from extender.kube import api as calls
from extender.sandbox import client as sandbox_client
from extender.sandbox import objects
from extender.sandbox.client import Client, until
from policy.model import gang_declarations, kinds, quarantines
from policy.model.fields import Json

STOCK, OURS = "stock", "dra-extender"
MIRRORED = "mirrored"
_NODES, _CPUS, _PODS, _SIZE = 10, 16, 40, 4
_GPUS, _NOTEBOOKS = 4, 6
_JOBS, _WORKERS = ("a", "b"), 3
_CPU, _GPU = "dra.cpu", "gpu.nvidia.com"
POLICY = {
    "version": 1,
    "scoring": {"pack": [_GPU]},
    "preemption": {"devices": True},
    "health": {"eviction": {"enabled": True, "after": "1s"}},
}
_QUIET_SECONDS = 2.5
_REJECTED = "nodes are available"

Table = Callable[[Sequence[str], Sequence[Sequence[str]]], None]


async def perform(kubeconfig: str, say: Callable[[str], None], table: Table, webhook: Json | None = None) -> None:
    """`webhook` is the configuration that sends the pods of the namespace MIRRORED to a running webhook."""
    async with calls.connect(kubeconfig) as api:
        demo = _Demo(Client(api), say, table)
        await demo.overcommit()
        await demo.failing_gpu()
        await demo.urgent_job()
        await demo.rival_jobs()
        if webhook:
            await demo.mirror(webhook)


@dataclass
class _Demo:
    client: Client
    say: Callable[[str], None]
    table: Table

    async def overcommit(self) -> None:
        self.say("")
        self.say(f"Act 1. Each scheduler gets {_NODES} nodes of {_CPUS} CPUs, {_PODS} pods that request {_SIZE} CPUs,")
        self.say(f"and {_PODS} pods that claim {_SIZE} CPUs from the DRA driver {_CPU}.")
        await self.client.create_all(
            [objects.device_class(_CPU), objects.template("cpus", objects.request(_CPU, _SIZE))]
        )
        for scheduler in (STOCK, OURS):
            await self.client.create_all(_nodes(scheduler))
            await self.client.create_all(_burst(scheduler, scheduler))
        pods = await self._settled()
        usage = await self._usage(pods)
        self.say("")
        rows = [(str(n), usage[f"{STOCK}-{n}"], usage[f"{OURS}-{n}"]) for n in range(_NODES)]
        self.table(("NODE", "STOCK SCHEDULER", "WITH DRA-EXTENDER"), rows)
        waiting = Counter(_cause(pod) for pod in pods if not pod["spec"].get("nodeName"))
        self.say("")
        for cause, count in waiting.most_common():
            self.say(f"{count} pods wait: {cause}")

    async def mirror(self, webhook: Json) -> None:
        client = self.client
        self.say("")
        self.say("Act 5. The stock scheduler gets the same burst again, with no extender, but through our webhook.")
        metadata = {"name": MIRRORED, "namespace": MIRRORED}
        await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": MIRRORED}})
        template = objects.template("cpus", objects.request(_CPU, _SIZE), namespace=MIRRORED)
        await client.create_all([webhook, template, *_nodes(MIRRORED)])
        burst = list(_burst(STOCK, MIRRORED, MIRRORED))

        async def called() -> bool:
            return "resources" in (await client.dry_run(burst[0]))["spec"]

        async def quota_used() -> str:
            return str((await client.get(kinds.QUOTA, MIRRORED, MIRRORED))["status"].get("used", {}).get("cpu", ""))

        await until(called, "the API server to call the webhook")
        await client.create(
            {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"cpu": "1000"}}}
        )
        await until(quota_used, "the quota's status")
        for pod in burst:  # One at a time, as each updates the quota.
            await client.create(pod)
        usage = await self._usage(await self._settled(MIRRORED))
        self.say("")
        self.table(
            ("NODE", "STOCK SCHEDULER WITH THE WEBHOOK"), [(str(n), usage[f"{MIRRORED}-{n}"]) for n in range(_NODES)]
        )
        self.say("")
        requested = sum(map(_requested, burst))
        self.say(f"The namespace's ResourceQuota counts {await quota_used()} CPUs. Its containers request {requested}.")

    async def _usage(self, pods: list[Json]) -> dict[str, str]:
        requested: Counter[str] = Counter()
        claimed: Counter[str] = Counter()
        for pod in pods:
            if node := pod["spec"].get("nodeName"):
                requested[node] += _requested(pod)
                claimed[node] += len(await self.client.devices_of(pod))
        cells: dict[str, str] = defaultdict(lambda: f"0/{_CPUS}")
        for node, used in (requested + claimed).items():
            verdict = "  OVERCOMMITTED" if used > _CPUS else ""
            cells[node] = f"{used}/{_CPUS} ({requested[node]:2} + {claimed[node]:2} claimed){verdict}"
        return cells

    async def _settled(self, namespace: str = "default") -> list[Json]:
        """Once each pod is bound or rejected, and stays so."""

        async def at_rest() -> list[Json] | None:
            before = await self.client.all(kinds.POD, namespace)
            if not all(map(_is_bound_or_rejected, before)):
                return None
            await asyncio.sleep(_QUIET_SECONDS)
            after = await self.client.all(kinds.POD, namespace)
            return after if [p["spec"] for p in before] == [p["spec"] for p in after] else None

        return await until(at_rest, "the burst to settle", 180)

    async def failing_gpu(self) -> None:
        client = self.client
        self.say("")
        self.say("Act 2. A node has two GPUs, and the allocator always takes the first free one.")
        gpus = objects.resource_slice("gpu-node", _GPU, [objects.device("gpu-0"), objects.device("gpu-1")])
        setting = [
            objects.node("gpu-node"),
            gpus,
            objects.device_class(_GPU),
            objects.template("gpu", objects.request(_GPU)),
        ]
        await client.create_all(setting)

        labels = {"app": "trainer"}
        template = {"metadata": {"labels": labels}, "spec": objects.pod("", templates=["gpu"], scheduler=OURS)["spec"]}
        spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
        metadata = {"name": "trainer", "namespace": "default"}
        await client.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})

        first, broken = await until(self._trainer, "the trainer to be bound")
        self.say(f"  The Deployment's pod gets {broken}.")
        (claim,) = await client.claims_of(first)
        cdi_id = f"k8s.{_GPU}/claim={claim['metadata']['uid']}-{broken}"
        await client.set_status(first, objects.health_status("gpu", cdi_id, "Unhealthy"))
        self.say(f"  The kubelet reports {broken} Unhealthy.")
        await until(lambda: client.all(kinds.CLAIM, labelSelector=quarantines.KEY), "the quarantine")
        self.say(f"  dra-extender quarantines {broken}.")
        _, sound = await until(partial(self._trainer, first["metadata"]["name"]), "the trainer to move")
        self.say(f"  dra-extender evicts the pod, and its replacement gets {sound}.")
        await client.delete(first)

    async def urgent_job(self) -> None:
        client, nodes = self.client, [f"gpus-{n}" for n in range(3)]
        self.say("")
        self.say(
            f"Act 3. {len(nodes)} nodes have {_GPUS} GPUs each, and {_NOTEBOOKS} low-priority notebooks take one each."
        )
        priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
        await client.create_all([priority | {"value": 1000}, objects.template("gpus", objects.request(_GPU, _GPUS))])
        await client.create_all(_gpu_nodes("gpus", len(nodes)))
        where: Json = {"scheduler": OURS, "nodeSelector": {"pool": "gpus"}}
        notebooks = [f"notebook-{n}" for n in range(_NOTEBOOKS)]
        await client.create_all(objects.pod(name, templates=["gpu"], **where) for name in notebooks)
        used = Counter([(await client.bound(name))["spec"]["nodeName"] for name in notebooks])
        self.say(f"  dra-extender packs them: {', '.join(f'{used[name]} on {name}' for name in nodes)}.")
        for name in ("urgent-1", "urgent-2"):
            await client.create(objects.pod(name, templates=["gpus"], priorityClassName="urgent", **where))
            evicted: set[str] = set()
            pod = await until(partial(self._bound_once_victims_end, name, evicted), f"pod {name} to be bound")
            self.say(f"  {name} needs {_GPUS}, evicts {len(evicted)} notebooks, and gets {pod['spec']['nodeName']}.")

    async def rival_jobs(self) -> None:
        self.say("")
        self.say(
            f"Act 4. Each scheduler gets {_WORKERS + 1} nodes of {_GPUS} GPUs, and two jobs whose pods arrive in turn."
        )
        self.say(f"A job works only once all its {_WORKERS} pods run, and each pod needs a whole node.")
        stock, ours = await asyncio.gather(self._submit_jobs(STOCK), self._submit_jobs(OURS))
        await asyncio.gather(*map(self.client.bound, ours["a"]))
        self.say(f"  The stock scheduler binds {await self._progress(stock)}. Each waits for the other for ever.")
        self.say(f"  With dra-extender it binds {await self._progress(ours)}.")
        for name in ours["a"]:
            await self.client.set_status(await self.client.pod(name), {"phase": "Succeeded"})
        await asyncio.gather(*map(self.client.bound, ours["b"]))
        self.say(f"  Job a ends, and it binds {await self._progress({'b': ours['b']})}.")

    async def _submit_jobs(self, scheduler: str) -> dict[str, list[str]]:
        """Returns the names of each job's pods. A pod is made once the scheduler has tried the one before."""
        pool = f"{scheduler}-jobs"
        await self.client.create_all(_gpu_nodes(pool, _WORKERS + 1))
        jobs: dict[str, list[str]] = {job: [] for job in _JOBS}
        for n, job in product(range(_WORKERS), _JOBS):
            where: Json = {"scheduler": scheduler, "nodeSelector": {"pool": pool}}
            pod = objects.pod(name := f"{pool}-{job}-{n}", templates=["gpus"], **where)
            pod["metadata"]["labels"] = {gang_declarations.LABEL: f"{pool}-{job}"}
            pod["metadata"]["annotations"] = {gang_declarations.SIZE: str(_WORKERS)}
            await self.client.create(pod)
            await until(partial(self._was_tried, name), f"pod {name} to be tried")
            jobs[job].append(name)
        return jobs

    async def _was_tried(self, name: str) -> bool:
        return _is_bound_or_rejected(await self.client.pod(name))

    async def _progress(self, jobs: dict[str, list[str]]) -> str:
        bound = {pod["metadata"]["name"] for pod in await self.client.all(kinds.POD) if pod["spec"].get("nodeName")}
        return " and ".join(f"{len(bound.intersection(pods))} of job {job}'s {len(pods)}" for job, pods in jobs.items())

    async def _bound_once_victims_end(self, name: str, evicted: set[str]) -> Json | None:
        """Plays the kubelet, which stops an evicted pod."""
        for pod in await self.client.all(kinds.POD, "default"):
            if "deletionTimestamp" in pod["metadata"]:
                evicted.add(pod["metadata"]["name"])
                await self.client.delete(pod)
        pod = await self.client.pod(name)
        return pod if pod["spec"].get("nodeName") else None

    async def _trainer(self, besides: str = "") -> tuple[Json, str] | None:
        for pod in await self.client.all(kinds.POD, "default", labelSelector="app=trainer"):
            if pod["spec"].get("nodeName") and pod["metadata"]["name"] != besides:
                return pod, (await self.client.devices_of(pod))[0]
        return None


def _nodes(scheduler: str) -> Iterator[Json]:
    for name in (f"{scheduler}-{n}" for n in range(_NODES)):
        yield objects.node(name, _CPUS, labels={"pool": scheduler})
        yield objects.resource_slice(name, _CPU, [objects.device(f"cpudev{n:03}") for n in range(_CPUS)])


def _gpu_nodes(pool: str, count: int) -> Iterator[Json]:
    for name in (f"{pool}-{n}" for n in range(count)):
        yield objects.node(name, labels={"pool": pool})
        yield objects.resource_slice(name, _GPU, [objects.device(f"gpu-{n}") for n in range(_GPUS)])


def _burst(scheduler: str, pool: str, namespace: str = "default") -> Iterator[Json]:
    where: Json = {"scheduler": scheduler, "namespace": namespace, "nodeSelector": {"pool": pool}}
    for n in range(_PODS):
        yield objects.pod(f"{pool}-claim-{n}", templates=["cpus"], **where)
        yield objects.pod(f"{pool}-plain-{n}", _SIZE, **where)


def _is_bound_or_rejected(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName")) or _REJECTED in sandbox_client.failure(pod)


def _requested(pod: Json) -> int:
    return int(pod["spec"]["containers"][0]["resources"].get("requests", {}).get("cpu", 0))


def _cause(pod: Json) -> str:
    message = sandbox_client.failure(pod)
    ours = re.search(r"Insufficient \S+, counting claims", message)
    return ours[0] if ours else message
