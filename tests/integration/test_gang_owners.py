"""Reading the kinds that declare gangs, with the shipped permissions, as CRDs and faults come and go."""

import asyncio
import math
from contextlib import asynccontextmanager

import pytest

from extender.analysis.snapshot import FOR_VERDICTS
from extender.cache.cluster import Cluster
from extender.cli.snapshot import Source
from extender.controllers import gang_owners
from extender.kube import api as calls
from extender.kube.informer import Informer
from extender.sandbox.client import path_of, until
from policy.config import settings
from policy.model import gang_declarations, kinds
from tests.support import chart, gangs
from tests.support import proxy as faults
from tests.support.sandbox import MINOR

MPI_JOBS = "/apis/kubeflow.org/v2beta1/mpijobs"
SCHEMA = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "mpijobs.kubeflow.org"},
    "spec": {
        "group": "kubeflow.org",
        "scope": "Namespaced",
        "names": {"kind": "MPIJob", "plural": "mpijobs"},
        "versions": [{"name": "v2beta1", "served": True, "storage": True, "schema": SCHEMA}],
    },
}


@asynccontextmanager
async def watching(cluster, server=""):
    """Yields the gangs of a cache that is kept as the extender keeps it."""
    cache = Cluster(settings.parse_policy())
    kubeconfig = cluster.sandbox.write_kubeconfig({"token": await cluster.token()}, server)
    async with calls.connect(str(kubeconfig)) as api, asyncio.TaskGroup() as tasks:
        pods = Informer(api, kinds.POD, cache.pods, lambda: calls.path(kinds.POD))
        jobs = [tasks.create_task(job) for job in (gang_owners.watch(api, cache.gangs, pytest.fail), pods.run())]
        yield cache.gangs
        for job in jobs:
            job.cancel()


async def become(known, *wanted):
    async def there():
        return [(gang.name, len(gang.members), gang.size, bool(gang.problem)) for gang in known] == list(wanted)

    await until(there, f"the gangs to be {wanted}", 20)


async def test_a_crd_that_comes_late_fails_and_is_forbidden(cluster):
    anchor = await cluster.create(gangs.member("anchor"))
    controller = {"apiVersion": "v1", "kind": "Pod", "name": "anchor", "uid": anchor["metadata"]["uid"]}

    async def add(role, index=0):
        pod = gangs.mpi_pod(role, index)
        pod["metadata"]["ownerReferences"] = [controller | {"controller": True}]
        return kinds.POD.parse(await cluster.create(pod))

    async def doctor():
        return (await cluster.cli_json("doctor", "gangs"))["checks"][0]

    proxy, released = await cluster.proxy(), asyncio.Event()
    async with watching(cluster, proxy.url) as known:
        known.released.add(lambda pod: released.set())
        launcher = await add("launcher")
        await asyncio.wait_for(released.wait(), 20)
        assert known.of(launcher) is None
        assert "some pods name mpijobs.kubeflow.org" in (await doctor())["message"]

        await cluster.create(CRD)
        try:
            await until(lambda: cluster.api.find(MPI_JOBS), "the CRD to be served")
            await until(lambda: cluster.api.find(MPI_JOBS.removesuffix("/mpijobs")), "the CRD to be listed")
            await cluster.create(gangs.mpi_job(2))
            failing = proxy.on("GET", MPI_JOBS, faults.status(500), math.inf)
            assert known.of(await add("worker")).problem
            await cluster.start_extender(proxy=proxy)
            await become(known, ("mpijob/mpi", 1, 1, True))

            failing.times = 0
            await become(known, ("mpijob/mpi", 2, 3, False))
            read = await asyncio.to_thread(Source(kubeconfig=str(cluster.sandbox.kubeconfig)).load, FOR_VERDICTS)
            assert [gang[:3] for gang in read.cluster.gangs] == [gang[:3] for gang in known]
            assert (await doctor())["status"] == "ok"

            proxy.on("GET", MPI_JOBS, faults.status(403), math.inf)
            proxy.cut("mpijobs")
            await become(known)
        finally:
            await cluster.delete(CRD)


@pytest.mark.skipif(MINOR != 36, reason="the sandbox serves PodGroups as 1.36 does")
@pytest.mark.gates("gangs")
async def test_a_podgroup_is_read_in_the_version_that_is_served(cluster):
    async with watching(cluster) as known:
        await cluster.create(gangs.member("p", schedulingGroup={"podGroupName": "late"}))
        await become(known, ("podgroup/late", 1, 1, True))
        group = await cluster.create(gangs.pod_group("late", 3))
        await become(known, ("podgroup/late", 1, 3, False))
        await cluster.delete(group)


async def test_every_key_that_may_declare_a_gang_reaches_a_webhook_that_routes_only_claims(cluster):
    await cluster.start_webhook("--scheduler-name=ours")
    (hook,) = chart.only(chart.render("webhook.route=claims"), "MutatingWebhookConfiguration")["webhooks"]
    patch = {"webhooks": [{"name": hook["name"], "matchConditions": hook["matchConditions"]}]}
    await cluster.api.patch(path_of(cluster.webhooks[0]), patch, calls.STRATEGIC)

    async def plain_pods_pass_by():
        before = await cluster.metric("webhook_admissions_total", cluster.extenders[0])
        await cluster.dry_run(gangs.member("plain"))
        return before == await cluster.metric("webhook_admissions_total", cluster.extenders[0])

    await until(plain_pods_pass_by, "the match condition to apply")
    for key in (key for key in gang_declarations.DECLARING_KEYS if not key.startswith(gang_declarations.SPEC_FIELDS)):
        for place in ("labels", "annotations"):
            marks = {key: "2", f"{gangs.KUBEFLOW}operator-name": "mpi-operator"}
            pod = await cluster.dry_run(gangs.member("p", scheduler=None, **{place: marks}))
            assert pod["spec"]["schedulerName"] == "ours", key
