"""The bind verb, called as the scheduler calls it, with a fault at each of its API calls."""

import asyncio
import json

import pytest

from extender.sandbox import objects
from extender.sandbox.client import results, until
from policy.model import claim_statuses, kinds
from tests.support import proxy as faults
from tests.support.cluster import CPU
from tests.support.sandbox import GATE_ON
from tests.support.status_shapes import keep_shape


@pytest.fixture
async def proxy(cluster):
    await cluster.cpu_nodes("n1", "n2", cpus=10)
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    return proxy


async def node_of(cluster, name):
    return (await cluster.pod(name))["spec"].get("nodeName")


async def test_five_pods_of_three_bind_exactly_three_on_a_node_of_ten(cluster, proxy):
    pods = [await cluster.add(f"p{n}", 3) for n in range(5)]
    assert [(await cluster.filter(pod, "n1"))["NodeNames"] for pod in pods] == [["n1"]] * 5
    assert await cluster.metric("reservations") == 0
    proxy.pause("pods")
    errors = await asyncio.gather(*(cluster.bind(pod, "n1") for pod in pods))
    assert errors.count("") == 3
    assert all("Insufficient cpu: needs 3 (3 requested + 0 claimed), 1 free" in e for e in errors if e)
    assert await cluster.usage() == {"n1": 9}


@pytest.mark.parametrize("late", ["pods", "resourceclaims"])
async def test_a_pod_is_counted_exactly_once_whichever_watch_is_late(cluster, proxy, late):
    proxy.pause(late)
    pod = await cluster.allocated_pod("holder", "n1", range(6))
    assert await cluster.bind(pod, "n1") == ""
    four, five = objects.pod("four", 4), objects.pod("five", 5)

    async def check():
        assert [(await cluster.filter(p, "n1"))["NodeNames"] for p in (four, five)] == [["n1"], []]

    for _ in range(5):
        await check()
        await asyncio.sleep(0.1)
    assert await cluster.metric("reservations") == 1
    proxy.resume(late)
    while await cluster.metric("reservations"):
        await check()
    await check()


async def test_binding_twice_changes_nothing_and_another_node_is_refused(cluster, proxy):
    pod = await cluster.allocated_pod("p", "n1", range(6))
    assert await asyncio.gather(cluster.bind(pod, "n1"), cluster.bind(pod, "n1")) == ["", ""]
    assert await cluster.bind(pod, "n1") == ""
    assert "already bound to node n1" in await cluster.bind(pod, "n2")
    assert proxy.count("POST", "/binding") == 1
    await cluster.holds("n1", 6)


async def test_a_pod_that_names_another_scheduler_is_refused(cluster, proxy):
    pod = await cluster.add("p", 1, scheduler="another")
    assert "another" in await cluster.bind(pod, "n1")
    assert proxy.count("POST", "/binding") == 0


async def test_bind_makes_one_call_and_one_more_for_each_claim(cluster, proxy):
    await cluster.bind(await cluster.allocated_pod("learns-the-shape", "n2", [0]), "n2")
    for pod, wanted in (
        (await cluster.add("plain", 1), ["POST"]),
        (await cluster.allocated_pod("c", "n1", [0]), ["GET", *["PATCH"] * GATE_ON, "POST"]),
    ):
        await asyncio.sleep(0.5)
        await cluster.filter(pod, "n1")
        proxy.calls.clear()
        assert await cluster.bind(pod, "n1") == ""
        assert [method for method, path, _ in proxy.calls if "watch=true" not in path] == wanted


@pytest.mark.parametrize(("case", "reads"), [("only attempt", 0), ("second attempt", 1), ("unequal devices", 1)])
@pytest.mark.usefixtures("patient_filter")
async def test_bind_trusts_a_cached_allocation_only_where_no_other_could_matter(cluster, case, reads):
    await cluster.cpu_nodes("n1", cpus=10)
    dear = {"name": CPU, "selector": f'"dear" in device.attributes["{CPU}"]'}
    dear["nodeAllocatableResources"] = {"cpu": {"mapping": {"deviceMultiplier": "4"}}}
    if case == "unequal devices":
        more = objects.resource_slice("n1", CPU, [objects.device("large", {"dear": True})])
        more["metadata"]["name"] = more["spec"]["pool"]["name"] = "more"
        await cluster.create(more)
    await cluster.start_extender(proxy=(proxy := await cluster.proxy()), policy={"drivers": [dear]})
    claim, pod = await cluster.create(objects.claim("c", objects.request(CPU))), await cluster.add("p", claims=["c"])
    for _ in range(1 + (case == "second attempt")):
        assert (await cluster.filter(pod, "n1"))["NodeNames"] == ["n1"]
    await cluster.allocate(claim, pod, "n1", [0])
    await cluster.allocated_pod("later", "n1", [1], nodeName="n1")
    await cluster.holds("n1", 1)  # So the watch has shown the earlier allocation too.
    proxy.calls.clear()
    assert (await cluster.bind(pod, "n1"), proxy.count("GET", "/resourceclaims/c$")) == ("", reads)
    await cluster.holds("n1", 2)


async def test_a_definite_failure_at_any_call_leaves_nothing_behind(cluster):
    await cluster.cpu_nodes("n1", cpus=10)
    proxy = keep_shape(await cluster.proxy(), "1.37")
    await cluster.start_extender(proxy=proxy)
    proxy.pause("pods")
    pod = await cluster.allocated_pod("p", "n1", range(10))
    calls = [("GET", "/pods/p$"), ("GET", "/resourceclaims/p$"), ("PATCH", "/pods/p/status"), ("POST", "/p/binding")]
    for method, pattern in calls:
        for fault in (faults.status(403), faults.status(429), faults.status(500), faults.lose_request):
            # aiohttp sends a GET again if its kept connection was closed.
            rule = proxy.on(method, pattern, fault, times=2 if method == "GET" else 1)
            assert await cluster.bind(pod, "n1"), (method, pattern)
            assert rule.hits
            proxy.rules.clear()
            assert await cluster.metric("reservations") == 0
            seen = await cluster.pod("p")
            proxy.rewrite_object(seen)
            assert (seen["spec"].get("nodeName"), seen["status"].get(claim_statuses.FIELD) or []) == (None, [])
    assert await cluster.bind(pod, "n1") == ""
    assert await cluster.usage() == {"n1": 10}


async def test_a_binding_whose_reply_is_lost_counts_as_bound(cluster, proxy):
    pod = await cluster.add("p", 10)
    proxy.pause("pods")
    proxy.on("POST", "/binding", faults.lose_reply)
    assert await cluster.bind(pod, "n1") == ""
    assert "Insufficient" in await cluster.bind(await cluster.add("late", 1), "n1")


async def test_an_unknown_outcome_keeps_its_room_until_it_is_known(cluster, proxy):
    first, second = await cluster.add("first", 10), await cluster.add("second", 10)
    await cluster.filter(first, "n1")
    lost = proxy.on("POST", "/first/binding", faults.lose_request)
    unreadable = proxy.on("GET", "/pods/first$", faults.status(503), times=float("inf"))
    attempt = asyncio.create_task(cluster.bind(first, "n1"))

    async def asked_again_and_again():
        return lost.hits and unreadable.hits > 4

    await until(asked_again_and_again, "bind to keep asking what became of the pod")
    assert "Insufficient" in await cluster.bind(second, "n1")
    proxy.rules.clear()
    assert "lost the connection" in await attempt
    assert await cluster.bind(second, "n1") == ""


async def test_a_slow_bind_delays_no_other(cluster, proxy):
    release = asyncio.Event()
    proxy.on("GET", "/resourceclaims/slow$", faults.held_until(release))
    slow = asyncio.create_task(cluster.bind(await cluster.allocated_pod("slow", "n1", [0]), "n1"))
    assert [await cluster.bind(await cluster.add(node, 1), node) for node in ("n1", "n2")] == ["", ""]
    assert not slow.done()
    release.set()
    assert await slow == ""


async def test_a_pod_that_comes_and_goes_unseen_frees_its_room(cluster, proxy):
    proxy.pause("pods")
    pod = await cluster.add("brief", 10)
    assert await cluster.bind(pod, "n1") == ""
    await cluster.delete(pod)
    assert await cluster.metric("reservations") == 1
    await cluster.reaches("reservations", 0)
    assert await cluster.bind(await cluster.add("next", 10), "n1") == ""


async def test_a_namesake_is_neither_bound_nor_charged_for_the_old_pod(cluster, proxy):
    old = await cluster.add("p", 10)
    await cluster.filter(old, "n1")
    proxy.pause("pods")
    await cluster.delete(old)
    new = await cluster.add("p", 4)
    assert await cluster.bind(old, "n1")
    assert await node_of(cluster, "p") is None
    assert await cluster.bind(new, "n1") == ""
    proxy.resume("pods")
    await cluster.reaches("reservations", 0)
    await cluster.holds("n1", 4)


async def test_a_refusal_frees_the_claim_before_it_answers(cluster, proxy):
    assert await cluster.bind(await cluster.add("plain", 8), "n1") == ""
    pod = await cluster.allocated_pod("p", "n1", range(4))
    assert "needs 4 (0 requested + 4 claimed), 2 free" in await cluster.bind(pod, "n1")
    claim = await cluster.get(kinds.CLAIM, "p", "default")
    assert (results(claim), claim["status"].get("reservedFor")) == ([], None)
    (event,) = await until(lambda: cluster.events("BindRefused"), "the Event")
    assert event["involvedObject"]["uid"] == pod["metadata"]["uid"]


async def test_a_refusal_stands_when_freeing_the_claim_fails(cluster, proxy):
    assert await cluster.bind(await cluster.add("plain", 8), "n1") == ""
    proxy.on("PATCH", "/resourceclaims/p/status", faults.status(500))
    assert "Insufficient" in await cluster.bind(await cluster.allocated_pod("p", "n1", range(4)), "n1")
    assert await node_of(cluster, "p") is None


async def test_a_device_that_another_pod_holds_is_refused(cluster, proxy):
    assert await cluster.bind(await cluster.allocated_pod("first", "n1", [0]), "n1") == ""
    error = await cluster.bind(await cluster.allocated_pod("second", "n1", [0]), "n1")
    assert "dra.cpu/n1/cpudev000 is held by another pod" in error
    assert await cluster.usage() == {"n1": 1}


async def test_filter_leaves_the_scheduler_no_node_to_preempt_on(cluster, proxy):
    await cluster.cpu_nodes("tiny", cpus=2)
    await cluster.bind(await cluster.allocated_pod("holder", "n1", range(8)), "n1")
    await cluster.reaches("node_allocatable", 2, node="tiny", resource="cpu")
    message = "Insufficient cpu, counting claims"
    assert await cluster.filter(objects.pod("p", 4), "n1", "n2", "tiny") == {
        "NodeNames": ["n2"],
        "FailedNodes": {},
        "FailedAndUnresolvableNodes": {"n1": message, "tiny": message},
        "Error": "",
    }
    scores = await cluster.call("prioritize", {"Pod": objects.pod("p", 2), "NodeNames": ["n1", "n2"]})
    assert scores == [{"Host": "n1", "Score": 5}, {"Host": "n2", "Score": 9}]


async def test_the_body_limit_fits_5000_whole_nodes_and_refuses_more_at_once(cluster, proxy):
    node = objects.node("n1", 10)
    node["status"]["images"] = [{"names": ["x" * 400]}] * 50
    reply = await cluster.call("filter", {"Pod": objects.pod("p", 1), "Nodes": {"items": [node] * 5000}})
    assert len(reply["Nodes"]["items"]) == 5000

    reader, writer = await asyncio.open_connection("127.0.0.1", int(cluster.extender.url.rpartition(":")[2]))
    writer.write(b"POST /filter HTTP/1.1\r\nHost: x\r\nContent-Length: 300000000\r\n\r\n")
    assert b" 413 " in await reader.readuntil(b"\r\n\r\n")
    assert "256 MiB" in json.loads(await reader.readuntil(b"}"))["Error"]
    writer.close()
