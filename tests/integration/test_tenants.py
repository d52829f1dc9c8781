"""No tenant's pod or claim, and no request, stops us or hides from the ledger."""

import asyncio
import json

import aiohttp
import psutil
import pytest

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import until
from policy.model import kinds
from tests.support import forking
from tests.support.builders import COSTLY_SELECTORS
from tests.support.cluster import CPU, GPU, LABEL


@pytest.mark.parametrize("limit", ["1e102", "1e999", "9" * 5000, "1e-4294967293"], ids=range(4))
async def test_a_pod_with_an_absurd_limit_is_counted(cluster, limit):
    await cluster.cpu_nodes("n1")
    await cluster.start()
    pod = objects.pod("absurd", 4, nodeName="n1")
    pod["spec"]["containers"][0]["resources"]["limits"] = {"cpu": limit}
    await cluster.create(pod)
    await cluster.holds("n1", 4)
    for n in range(4):
        await cluster.add(f"p{n}", claimed=4)
    await cluster.fills({"n1": 16})
    assert await cluster.metric("skipped_objects_total") == 0


async def test_json_that_only_go_would_accept_does_not_break_a_watch_or_a_list(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start()
    config = [{"opaque": {"driver": CPU, "parameters": {"x": "HERE"}}}]
    for name, odd in {"deep": "[" * 3000 + "]" * 3000, "nested": "[" * 300 + "]" * 300, "half": '"\\ud800"'}.items():
        claim = json.dumps(objects.claim(name, objects.request(CPU, 2), config=config)).replace('"HERE"', odd)
        assert await cluster.post_text(calls.path(kinds.CLAIM, "default"), claim) == 201
        await cluster.place(name, claims=[name])
    huge = objects.pod("huge", 1, nodeName="n1")
    huge["spec"]["containers"][0]["args"] = ["<" * 1_000_000]  # Each is served as six bytes.
    await cluster.create(huge)
    await cluster.holds("n1", 7)
    await cluster.restart_extender()
    await cluster.holds("n1", 7)
    assert await cluster.metric("skipped_objects_total") == 0


@pytest.mark.parametrize("kind", ["Pod", "ResourceClaim"])
async def test_what_cannot_be_read_closes_its_node_until_it_can(cluster, kind):
    await cluster.cpu_nodes("n1", "n2", cpus=8)
    odd = await cluster.allocated_pod("odd", "n1", [0], nodeName="n1")
    proxy = await cluster.proxy()

    def garble(obj):
        if obj.get("metadata", {}).get("name") == "odd" and ("containers" in obj["spec"]) == (kind == "Pod"):
            obj["metadata"]["ownerReferences"] = "nonsense"

    proxy.rewrite_object = garble
    await cluster.start(proxy=proxy)
    assert await cluster.metric("closed_nodes") == 1
    await cluster.add("waits", 1, nodeSelector={"kubernetes.io/hostname": "n1"})
    await cluster.rejected("waits", "Unreadable")
    assert (await cluster.place("other", 1))["spec"]["nodeName"] == "n2"
    through_proxy = cluster.sandbox.write_kubeconfig(server=proxy.url)
    for command in (["nodes"], ["explain", "waits"]):
        assert (
            f"{kind} default/odd cannot be read: ownerReferences"
            in (await cluster.cli(*command, kubeconfig=through_proxy))[1]
        )

    proxy.rewrite_object = None
    await cluster.api.patch(
        calls.path(kinds.BY_NAME[kind], "default", odd["metadata"]["name"]), {"metadata": {"labels": {"a": "b"}}}
    )
    await cluster.bound("waits")
    assert await cluster.metric("closed_nodes") == 0


async def test_a_costly_selector_is_given_up_and_its_pod_and_the_others_are_placed(cluster):
    await cluster.gpu_node("n1", *(objects.device(f"gpu-{n}", {"uuid": f"u{n}"}) for n in range(8)))
    await cluster.start()
    costly = objects.request(GPU, selectors=objects.selectors(COSTLY_SELECTORS["regex"].replace("DRIVER", GPU)))
    await cluster.create(objects.template("costly", costly))
    await cluster.place("costly", templates=["costly"])
    assert await cluster.metric("forecast_uncertain_total") > 0
    await cluster.place("ordinary", templates=["gpu"])


def peak_mib(cluster):
    with open(f"/proc/{cluster.extender.process.child.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


@pytest.mark.long
async def test_no_body_costs_much_more_than_its_size(cluster, monkeypatch):
    # This is a test of memory, and a busy machine can take over a minute for 256 MiB.
    monkeypatch.setitem(forking.CONSTANTS, "extender.verbs.app._LARGE_SECONDS", None)
    await cluster.start_extender()
    pod = json.dumps(objects.pod("p", 1)).encode()

    async def post(verb, *parts):
        async def stream():
            for part in parts:
                yield part

        url = f"{cluster.extender.url}/{verb}"
        async with cluster.http.post(url, data=stream(), timeout=aiohttp.ClientTimeout()) as response:
            return response.status, await response.read()

    start = b'{"Pod":' + pod + b',"Nodes":{"items":['
    assert (await post("filter", start, b"{}," * 7_000_000, b"{}]}}"))[0] == 413
    assert (await post("preempt", b'{"x":[', b"[]," * 7_000_000, b"[]]}"))[0] == 413
    assert (await post("filter", start, b'{"metadata":{"name":"n"}},' * 800_000, b"{}]}}"))[0] == 413
    assert peak_mib(cluster) < 250

    images = [{"names": [f"registry.example.com/image-{n}@sha256:{'0' * 64}"], "sizeBytes": n} for n in range(385)]
    node = objects.node("NAME", labels=LABEL)
    node["status"]["images"] = images
    template = json.dumps(node).encode() + b","
    nodes = [template.replace(b"NAME", b"n%d" % n) for n in range(5000)]
    assert 240 * 2**20 < sum(map(len, nodes)) < 256 * 2**20
    replies = await asyncio.gather(
        *(post("filter", start, *nodes, nodes[0][:-1].replace(b"n0", b"last"), b"]}}") for _ in range(2))
    )
    assert [(status, body.count(b'"kind": "Node"')) for status, body in replies] == [(200, 5001)] * 2
    assert peak_mib(cluster) < 550
    assert (await post("filter", start, *nodes, *nodes[:400]))[0] == 413


async def test_the_selector_process_ends_with_us_and_is_replaced_if_it_dies(cluster):
    await cluster.cpu_nodes("n1", cpus=4)
    await cluster.start_without_gate()
    extender = psutil.Process(cluster.extender.process.child.pid)
    for child in extender.children(recursive=True):
        child.kill()
    await cluster.place("first", claimed=3)
    await cluster.add("second", claimed=1, cpu=2)
    await cluster.rejected("second", "Insufficient cpu")

    async def replaced():
        return len(extender.children(recursive=True)) == 2

    await until(replaced, "the selector process to start")
    helpers = extender.children(recursive=True)
    cluster.extender.process.kill()
    _, alive = await asyncio.to_thread(psutil.wait_procs, helpers, 20)
    assert (len(helpers), [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]) == (2, [])


async def test_an_object_that_the_server_gives_a_verb_and_we_cannot_read_is_our_error(cluster):
    await cluster.cpu_nodes("n1")
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    pod = await cluster.allocated_pod("odd", "n1", [0])
    await cluster.filter(pod, "n1")
    proxy.rewrite_object = lambda obj: obj["metadata"].update(ownerReferences="nonsense") if "spec" in obj else None
    assert "ResourceClaim default/odd cannot be read" in await cluster.bind(pod, "n1")
    await cluster.logged("verb failed")
