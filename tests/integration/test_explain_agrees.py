"""Live `explain` and the real scheduler are given the same pods."""

import json
import random
from collections import Counter

import pytest

from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import failure, path_of, until
from tests.support.cluster import GPU, LABEL, budget, quota

MODEL = f'device.attributes["{GPU}"].model'


async def add_nodes(cluster, chance):
    """n0's devices lack an attribute, and n1's pool is incomplete. It has a driver of its own, as 1.34 would use it."""
    for n in range(6):
        more = {} if n == 0 else {"fabric": 1}
        attributes = [{"model": chance.choice("aab"), "numa": d // 2, **more} for d in range(chance.choice([2, 4, 6]))]
        devices = [objects.device(f"gpu-{d}", own) for d, own in enumerate(attributes)]
        node = objects.node(f"n{n}", 8, labels=LABEL | {"zone": "ab"[n > 1]})
        await cluster.create_all([node, objects.resource_slice(f"n{n}", GPU, devices)])
    pool = {"name": "n1", "generation": 1, "resourceSliceCount": 2}
    await cluster.create(objects.resource_slice("n1", "other.example.com", [objects.device("x")], pool=pool))
    await cluster.ensure(objects.device_class(GPU))


def wanted(chance):
    expressions = [(), (f'{MODEL} == "a"',), (f'{MODEL} == "z"',), (f'device.attributes["{GPU}"].fabric == 1',)]
    amount = chance.choices(
        [{"count": 1}, {"count": 2}, {"count": 5}, {"count": 33}, {"allocationMode": "All"}], [6, 4, 1, 0.3, 2]
    )
    return {
        "deviceClassName": chance.choices([GPU, "missing.example.com"], [12, 1])[0],
        "selectors": objects.selectors(*chance.choices(expressions, [5, 3, 0.5, 2])[0]),
        **amount[0],
    }


def claim(chance, name):
    requests = [
        {"name": f"r{n}", "exactly": wanted(chance)}
        if chance.random() < 0.75
        else {"name": f"r{n}", "firstAvailable": [wanted(chance) | {"name": option} for option in "ab"]}
        for n in range(chance.choice([1, 1, 2]))
    ]
    constraints = [{"matchAttribute": f"{GPU}/numa"}] if chance.random() < 0.25 else []
    return objects.claim(name, *requests, constraints=constraints)


async def outcome(cluster, name):
    async def decided():
        pod = await cluster.pod(name)
        return (pod["spec"].get("nodeName") or (failure(pod) and "scheduling gates" not in failure(pod))) and pod

    return await until(decided, f"the scheduler to try {name}")


@pytest.mark.long
@pytest.mark.parametrize("seed", [1])
async def test_explain_says_fits_of_exactly_the_pods_that_the_scheduler_binds(cluster, patient_filter, seed):
    chance, seen, running = random.Random(seed), Counter(), []
    await add_nodes(cluster, chance)
    await cluster.start()
    for name in (f"p{n}" for n in range(50)):
        spec = {"nodeSelector": chance.choice([{}, {"zone": "b"}]), "schedulingGates": [{"name": "a/b"}]}
        await cluster.create(claim(chance, name))
        pod = await cluster.create(objects.pod(name, chance.choice([0, 1, 3, 9]), claims=[name], **spec))
        report = await cluster.cli_json("explain", name)
        await cluster.api.patch(path_of(pod), {"spec": {"schedulingGates": None}})
        pod = await outcome(cluster, name)
        fitting = [node["name"] for node in report["nodes"] if node["fits"] and node["eligible"]]
        if fitting:
            pod = await cluster.bound(name, seconds=20)
        assert pod["spec"].get("nodeName") in (fitting or [None]), (name, failure(pod), report["nodes"])
        seen.update({node["cause"] for node in report["nodes"] if not fitting} or ["bound"])
        running.append(pod) if fitting else await cluster.delete(pod)
        if len(running) > 4:
            await cluster.remove(running.pop(0))
    assert (seen["bound"] >= 10, len(seen) >= 5) == (True, True), seen


async def test_pods_that_kubernetes_never_tries_are_explained_and_grouped(cluster):
    await cluster.gpu_nodes("n1")
    await cluster.start()
    doomed = objects.claim("doomed", objects.request(GPU))
    doomed["metadata"]["finalizers"] = ["example.com/keep"]
    await cluster.delete(doomed := await cluster.create(doomed))
    limit = {f"{GPU}.deviceclass.resource.k8s.io/devices": "2"}
    made = await cluster.create(quota("gpus", limit, "default"))
    await cluster.set_status(made, {"hard": limit, "used": dict.fromkeys(limit, "1")})
    await cluster.add("deleting", claims=["doomed"])
    await cluster.add("over", templates=["gpus-2"])
    await cluster.add("lost", scheduler="typo")
    await until(lambda: cluster.events("FailedResourceClaimCreation"), "the claim to be refused")
    await cluster.place("within", templates=["gpus-1"])
    groups = (await cluster.cli_json("pending"))["groups"]
    await cluster.api.patch(path_of(doomed), {"metadata": {"finalizers": None}})
    assert {group["pods"][0]: group["cause"] for group in groups} == {
        "default/deleting": "NoDevices: a claim is being deleted",
        "default/over": f"QuotaExceeded: {next(iter(limit))} of quota gpus",
        "default/lost": "not tried by scheduler typo",
    }


async def test_a_pod_that_drain_check_calls_blocked_cannot_be_evicted(cluster):
    await cluster.cpu_nodes("n1", "n2")
    pod = await cluster.run(await cluster.add("p", 1, nodeName="n1", labels={"app": "a"}))
    made = await cluster.create(budget("b", {"app": "a"}, minAvailable=1))
    await cluster.set_status(
        made,
        {"observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1},
    )
    code, said, _ = await cluster.cli("drain-check", "n1", "--strict")
    assert (code, "default/p would be blocked: budget b allows no disruption" in said) == (1, True)
    with pytest.raises(ApiError, match="429"):
        await cluster.api.post(
            path_of(pod, subresource="eviction"),
            {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "p"}},
        )


async def test_an_operators_workload_is_found_by_any_of_its_names(cluster):
    await cluster.gpu_nodes("n1", gpus=2)
    names = {"kind": "TrainJob", "plural": "trainjobs", "shortNames": ["tj"]}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "example.com", "scope": "Namespaced", "names": names}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    await cluster.api.post(definitions, {"metadata": {"name": "trainjobs.example.com"}, "spec": spec})
    await until(lambda: cluster.api.find("/apis/example.com/v1"), "the kind to be served")
    roles = {role: {"spec": objects.pod("-", cpu, templates=["gpus-2"])["spec"]} for role, cpu in (("a", 1), ("b", 99))}
    await cluster.create(
        {
            "apiVersion": "example.com/v1",
            "kind": "TrainJob",
            "metadata": {"name": "w", "namespace": "default"},
            "spec": roles,
        }
    )
    for spelling in ("tj", "TrainJob", "trainjobs.example.com"):
        code, said, _ = await cluster.cli("explain", f"{spelling}/w", "-o", "json")
        assert (code, [(t["template"], t["placeable"]) for t in json.loads(said)["templates"]]) == (
            1,
            [("a", True), ("b", False)],
        )
    await cluster.api.call("DELETE", f"{definitions}/trainjobs.example.com")
