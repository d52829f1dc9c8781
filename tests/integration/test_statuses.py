"""The status patch: on a server of our version with the gate on, or else through a proxy that acts as one."""

import json

import pytest
from kubernetes import client

from extender.sandbox import objects
from extender.sandbox.client import path_of
from policy.model.claim_statuses import ANNOTATION, FIELD
from tests.support.cluster import CPU, GPU
from tests.support.sandbox import ADDED_GATES, MINOR
from tests.support.status_shapes import STORE, keep_shape

OVERHEAD = {"memory": {"overhead": {"perPod": "256Mi", "perContainer": "64Mi"}}}
POLICY = {
    "drivers": [
        {"name": CPU, "nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": 1}}} | OVERHEAD},
        {"name": GPU, "nodeAllocatableResources": OVERHEAD},
    ]
}
SHAPES = {
    "1.36": {"resources": {"cpu": "2", "memory": "640Mi"}},
    "1.37": {
        "mapping": [{"name": "cpu", "quantity": "2"}],
        "overhead": [{"name": "memory", "perPod": "512Mi", "perContainer": "128Mi"}],
    },
}
NATIVE = f"1.{MINOR}"


def entry(name, shape):
    return {"resourceClaimName": name, "containers": ["app"], **SHAPES[shape]}


class Server:
    def __init__(self, cluster, shape, proxy):
        self.cluster, self.shape, self.proxy = cluster, shape, proxy

    async def entries(self, name):
        pod = await self.cluster.pod(name)
        if self.proxy:
            self.proxy.rewrite_object(pod)
        return pod["status"].get(FIELD)

    async def record(self, pod, entries):
        """As a scheduler with the gate on does before it calls bind."""
        stored = {"metadata": {"annotations": {STORE: json.dumps(entries)}}}
        await self.cluster.api.patch(
            path_of(pod, subresource="status"), stored if self.proxy else {"status": {FIELD: entries}}
        )
        await self.cluster.filter(await self.cluster.pod(pod["metadata"]["name"]), "n1")


@pytest.fixture(params=[pytest.param(s, marks=[pytest.mark.gates("gate")] if s == NATIVE else []) for s in SHAPES])
async def server(request, cluster):
    proxy = None if request.param == NATIVE else keep_shape(await cluster.proxy(), request.param)
    await cluster.cpu_nodes("n1")
    await cluster.start_extender(policy=POLICY, proxy=proxy)
    return Server(cluster, request.param, proxy)


async def test_entries_are_written_before_the_binding_in_the_shape_that_the_server_keeps(cluster, server):
    for name, devices in (("first", [0, 1]), ("second", [2, 3])):
        assert await cluster.bind(await cluster.allocated_pod(name, "n1", devices), "n1") == ""
        assert await server.entries(name) == [entry(name, server.shape)]
        assert json.loads((await cluster.pod(name))["metadata"]["annotations"][ANNOTATION]) == [entry(name, "1.37")]
    assert await cluster.metric("status_shape", shape=server.shape) == 1
    await cluster.reaches("reservations", 0)
    await cluster.holds("n1", 4)
    if server.proxy:
        assert [method for method, _ in server.proxy.writes()] == ["PATCH", "POST"] * 2


async def test_matching_entries_are_left_alone_and_stale_ones_replaced(cluster, server):
    right, stale = (
        await cluster.allocated_pod("right", "n1", [0, 1]),
        await cluster.allocated_pod("stale", "n1", [2, 3]),
    )
    await server.record(right, [entry("right", server.shape)])
    await server.record(stale, [json.loads(json.dumps(entry("stale", server.shape)).replace('"2"', '"9"'))])
    assert await cluster.bind(right, "n1") == ""
    assert await cluster.metric("status_shape", shape="unknown") == 1, "a write would have shown the shape"
    assert await cluster.bind(stale, "n1") == ""
    assert [await server.entries(name) for name in ("right", "stale")] == [
        [entry(n, server.shape)] for n in ("right", "stale")
    ]
    await cluster.reaches("reservations", 0)
    await cluster.holds("n1", 4)


async def test_an_entry_that_the_server_would_refuse_is_left_to_the_annotation(cluster, server):
    claim = await cluster.create(objects.claim("unnamed", objects.request(CPU, 2)))
    pod = await cluster.add("p", resourceClaims=[{"name": "c", "resourceClaimName": "unnamed"}])
    await cluster.allocate(claim, pod, "n1", [0, 1])
    assert await cluster.bind(pod, "n1") == ""
    bare = {"resourceClaimName": "unnamed", **SHAPES["1.37"]}
    assert (await server.entries("p") or []) == ([bare] if server.shape == "1.37" else [])
    assert json.loads((await cluster.pod("p"))["metadata"]["annotations"][ANNOTATION]) == [bare]


@pytest.mark.skipif("DRANodeAllocatableResources" in ADDED_GATES, reason="the gate is on")
async def test_with_the_gate_off_we_ask_once_and_keep_to_the_annotation(cluster):
    await cluster.cpu_nodes("n1")
    proxy = await cluster.proxy()
    await cluster.start(policy=POLICY, proxy=proxy)
    for name in "abc":
        pod = await cluster.place(name, claimed=2)
        assert FIELD not in pod["status"]
    assert proxy.count("PATCH", "/pods/.*/status") == 1
    assert await cluster.metric("status_shape", shape="none") == 1

    (written,) = json.loads(pod["metadata"]["annotations"][ANNOTATION])
    model = client.V1PodStatus.from_dict({FIELD: [written]})
    assert client.ApiClient().sanitize_for_serialization(model) == {FIELD: [written]}
    assert written.keys() == {"resourceClaimName", "containers", "mapping", "overhead"}


async def test_a_claim_that_costs_only_overhead_gets_no_entry_that_would_stop_it_being_shared(cluster, server):
    await cluster.gpu_node("gpus")
    await cluster.create(objects.claim("shared", objects.request(GPU)))
    cluster.start_scheduler()
    for name in ("first", "second", "third"):
        pod = await cluster.place(name, claims=["shared"])
        (noted,) = json.loads(pod["metadata"]["annotations"][ANNOTATION])
        assert (await server.entries(name) or []) == ([noted] if server.shape == "1.37" else [])
