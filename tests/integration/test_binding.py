"""The bind verb, called as the scheduler calls it, with a fault at each of its API calls."""

import asyncio
import json

import pytest

from extender.sandbox import objects
from extender.sandbox.client import results, until
from policy.model import claim_statuses, kinds
from tests.support import proxy as faults
from tests.support.shapes import keep_shape


@pytest.fixture
async def proxy(world):
    await world.cpu_nodes("n1", "n2", cpus=10)
    proxy = await world.proxy()
    await world.start_extender(proxy=proxy)
    return proxy


async def node_of(world, name):
    return (await world.pod(name))["spec"].get("nodeName")


async def test_five_pods_of_three_bind_exactly_three_on_a_node_of_ten(world, proxy):
    pods = [await world.add(f"p{n}", 3) for n in range(5)]
    assert [(await world.filter(pod, "n1"))["NodeNames"] for pod in pods] == [["n1"]] * 5
    assert await world.metric("reservations") == 0
    proxy.pause("pods")
    errors = await asyncio.gather(*(world.bind(pod, "n1") for pod in pods))
    assert errors.count("") == 3
    assert all("Insufficient cpu: needs 3 (3 requested + 0 claimed), 1 free" in e for e in errors if e)
    assert await world.usage() == {"n1": 9}


@pytest.mark.parametrize("late", ["pods", "resourceclaims"])
async def test_a_pod_is_counted_exactly_once_whichever_watch_is_late(world, proxy, late):
    proxy.pause(late)
    pod = await world.allocated_pod("holder", "n1", range(6))
    assert await world.bind(pod, "n1") == ""
    four, five = objects.pod("four", 4), objects.pod("five", 5)

    async def check():
        assert [(await world.filter(p, "n1"))["NodeNames"] for p in (four, five)] == [["n1"], []]

    for _ in range(5):
        await check()
        await asyncio.sleep(0.1)
    assert await world.metric("reservations") == 1
    proxy.resume(late)
    while await world.metric("reservations"):
        await check()
    await check()


async def test_binding_twice_changes_nothing_and_another_node_is_refused(world, proxy):
    pod = await world.allocated_pod("p", "n1", range(6))
    assert await asyncio.gather(world.bind(pod, "n1"), world.bind(pod, "n1")) == ["", ""]
    assert await world.bind(pod, "n1") == ""
    assert "already bound to node n1" in await world.bind(pod, "n2")
    assert proxy.count("POST", "/binding") == 1
    await world.holds("n1", 6)


async def test_bind_makes_one_call_and_one_more_for_each_claim(world, proxy):
    await world.bind(await world.allocated_pod("learns-the-shape", "n2", [0]), "n2")
    for pod, wanted in (
        (await world.add("plain", 1), ["POST"]),
        (await world.allocated_pod("c", "n1", [0]), ["GET", "POST"]),
    ):
        await asyncio.sleep(0.5)
        await world.filter(pod, "n1")
        proxy.calls.clear()
        assert await world.bind(pod, "n1") == ""
        assert [method for method, path, _ in proxy.calls if "watch=true" not in path] == wanted


async def test_a_definite_failure_at_any_call_leaves_nothing_behind(world):
    await world.cpu_nodes("n1", cpus=10)
    proxy = keep_shape(await world.proxy(), "1.37")
    await world.start_extender(proxy=proxy)
    proxy.pause("pods")
    pod = await world.allocated_pod("p", "n1", range(10))
    calls = [("GET", "/pods/p$"), ("GET", "/resourceclaims/p$"), ("PATCH", "/pods/p/status"), ("POST", "/p/binding")]
    for method, pattern in calls:
        for fault in (faults.status(403), faults.status(429), faults.status(500), faults.lose_request):
            # aiohttp sends a GET again if its kept connection was closed.
            rule = proxy.on(method, pattern, fault, times=2 if method == "GET" else 1)
            assert await world.bind(pod, "n1"), (method, pattern)
            assert rule.hits
            proxy.rules.clear()
            assert await world.metric("reservations") == 0
            seen = await world.pod("p")
            proxy.rewrite_object(seen)
            assert (seen["spec"].get("nodeName"), seen["status"].get(claim_statuses.FIELD) or []) == (None, [])
    assert await world.bind(pod, "n1") == ""
    assert await world.usage() == {"n1": 10}


async def test_a_binding_whose_reply_is_lost_counts_as_bound(world, proxy):
    pod = await world.add("p", 10)
    proxy.pause("pods")
    proxy.on("POST", "/binding", faults.lose_reply)
    assert await world.bind(pod, "n1") == ""
    assert "Insufficient" in await world.bind(await world.add("late", 1), "n1")


async def test_an_unknown_outcome_keeps_its_room_until_it_is_known(world, proxy):
    first, second = await world.add("first", 10), await world.add("second", 10)
    await world.filter(first, "n1")
    lost = proxy.on("POST", "/first/binding", faults.lose_request)
    unreadable = proxy.on("GET", "/pods/first$", faults.status(503), times=float("inf"))
    attempt = asyncio.create_task(world.bind(first, "n1"))
    await asyncio.sleep(5)
    assert lost.hits and unreadable.hits
    assert "Insufficient" in await world.bind(second, "n1")
    proxy.rules.clear()
    assert "lost the connection" in await attempt
    assert await world.bind(second, "n1") == ""


async def test_a_slow_bind_delays_no_other(world, proxy):
    release = asyncio.Event()
    proxy.on("GET", "/resourceclaims/slow$", faults.held_until(release))
    slow = asyncio.create_task(world.bind(await world.allocated_pod("slow", "n1", [0]), "n1"))
    assert [await world.bind(await world.add(node, 1), node) for node in ("n1", "n2")] == ["", ""]
    assert not slow.done()
    release.set()
    assert await slow == ""


async def test_a_pod_that_comes_and_goes_unseen_frees_its_room(world, proxy):
    proxy.pause("pods")
    pod = await world.add("brief", 10)
    assert await world.bind(pod, "n1") == ""
    await world.delete(pod)
    assert await world.metric("reservations") == 1
    await world.reaches("reservations", 0)
    assert await world.bind(await world.add("next", 10), "n1") == ""


async def test_a_namesake_is_neither_bound_nor_charged_for_the_old_pod(world, proxy):
    old = await world.add("p", 10)
    await world.filter(old, "n1")
    proxy.pause("pods")
    await world.delete(old)
    new = await world.add("p", 4)
    assert await world.bind(old, "n1")
    assert await node_of(world, "p") is None
    assert await world.bind(new, "n1") == ""
    proxy.resume("pods")
    await world.reaches("reservations", 0)
    await world.holds("n1", 4)


async def test_a_refusal_frees_the_claim_before_it_answers(world, proxy):
    assert await world.bind(await world.add("plain", 8), "n1") == ""
    pod = await world.allocated_pod("p", "n1", range(4))
    assert "needs 4 (0 requested + 4 claimed), 2 free" in await world.bind(pod, "n1")
    claim = await world.get(kinds.CLAIM, "p", "default")
    assert (results(claim), claim["status"].get("reservedFor")) == ([], None)
    (event,) = await until(lambda: world.events("BindRefused"), "the Event")
    assert event["involvedObject"]["uid"] == pod["metadata"]["uid"]


async def test_a_refusal_stands_when_freeing_the_claim_fails(world, proxy):
    assert await world.bind(await world.add("plain", 8), "n1") == ""
    proxy.on("PATCH", "/resourceclaims/p/status", faults.status(500))
    assert "Insufficient" in await world.bind(await world.allocated_pod("p", "n1", range(4)), "n1")
    assert await node_of(world, "p") is None


async def test_a_device_that_another_pod_holds_is_refused(world, proxy):
    assert await world.bind(await world.allocated_pod("first", "n1", [0]), "n1") == ""
    error = await world.bind(await world.allocated_pod("second", "n1", [0]), "n1")
    assert "dra.cpu/n1/cpudev000 is held by another pod" in error
    assert await world.usage() == {"n1": 1}


async def test_filter_tells_resolvable_from_unresolvable(world, proxy):
    await world.cpu_nodes("tiny", cpus=2)
    await world.bind(await world.allocated_pod("holder", "n1", range(8)), "n1")
    await world.reaches("node_allocatable", 2, node="tiny", resource="cpu")
    message = "Insufficient cpu, counting claims"
    assert await world.filter(objects.pod("p", 4), "n1", "n2", "tiny") == {
        "NodeNames": ["n2"],
        "FailedNodes": {"n1": message},
        "FailedAndUnresolvableNodes": {"tiny": message},
        "Error": "",
    }
    scores = await world.call("prioritize", {"Pod": objects.pod("p", 2), "NodeNames": ["n1", "n2"]})
    assert scores == [{"Host": "n1", "Score": 5}, {"Host": "n2", "Score": 9}]


async def test_the_body_limit_fits_5000_whole_nodes_and_refuses_more_at_once(world, proxy):
    node = objects.node("n1", 10)
    node["status"]["images"] = [{"names": ["x" * 400]}] * 50
    reply = await world.call("filter", {"Pod": objects.pod("p", 1), "Nodes": {"items": [node] * 5000}})
    assert len(reply["Nodes"]["items"]) == 5000

    reader, writer = await asyncio.open_connection("127.0.0.1", int(world.extender.url.rpartition(":")[2]))
    writer.write(b"POST /filter HTTP/1.1\r\nHost: x\r\nContent-Length: 300000000\r\n\r\n")
    assert b" 413 " in await reader.readuntil(b"\r\n\r\n")
    assert "256 MiB" in json.loads(await reader.readuntil(b"}"))["Error"]
    writer.close()
