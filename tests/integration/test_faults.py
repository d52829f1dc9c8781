"""The API server and the cluster misbehave: nothing is overcommitted, and we recover without a restart."""

import asyncio
import base64
import json
import random
import sys

import pytest

from extender.kube import api as calls
from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from policy.model import kinds
from tests.support import proxy as faults
from tests.support.cluster import CPU
from tests.support.sandbox import HOME, LEAST_PRIVILEGED, SHORT_OF_CPU

NODES = ["n1", "n2", "n3"]
FULL = dict.fromkeys(NODES, 16)
FOREVER = float("inf")


async def readiness(cluster):
    async with cluster.http.get(f"{cluster.extender.url}/readyz") as response:
        return response.status


async def test_nothing_is_answered_until_every_list_is_in(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.add("full", 16, nodeName="n1")
    pod = await cluster.add("p", 1)
    proxy, release = await cluster.proxy(), asyncio.Event()
    proxy.on("GET", r"/v1/pods\?limit", faults.held_until(release))
    await cluster.start_extender(proxy=proxy, ready=False)

    async def listing():
        return proxy.count("GET", r"/v1/pods\?limit")

    await until(listing, "the list of pods")
    assert await readiness(cluster) == 503
    assert "still reading" in (await cluster.filter(pod, "n1"))["Error"]
    assert "still reading" in await cluster.bind(pod, "n1")
    release.set()
    await cluster.ready()
    assert (await cluster.filter(pod, "n1"))["NodeNames"] == []


async def test_lists_are_paged(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.create_all(objects.pod(f"p{n}", "10m", nodeName="n1") for n in range(600))
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    await cluster.holds("n1", 6)
    assert proxy.count("GET", r"/v1/pods\?.*continue=") >= 2


async def gone_in_the_stream(request, forward):
    event = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}
    return faults.web.Response(text=json.dumps(event) + "\n")


@pytest.mark.parametrize("gone", [faults.status(410), gone_in_the_stream], ids=["status", "stream"])
async def test_410_relists_and_forgets_what_was_deleted_meanwhile(cluster, gone):
    await cluster.cpu_nodes("n1")
    old = await cluster.add("old", 16, nodeName="n1")
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    proxy.pause("pods")
    await cluster.delete(old)
    await cluster.add("new", 3, nodeName="n1")
    proxy.on("GET", r"/pods\?watch", gone)
    proxy.cut("pods")
    await cluster.holds("n1", 3)
    assert proxy.count("GET", r"/v1/pods\?limit") == 2


@pytest.mark.long
async def test_the_api_server_is_killed_in_mid_burst_and_etcd_compacted(own_cluster):
    cluster, sandbox = own_cluster, own_cluster.sandbox
    await cluster.cpu_nodes(*NODES)
    await cluster.start()
    await cluster.place("warm", 4)
    await cluster.burst(4, prefix="before-")
    sandbox.apiserver.kill()
    key = base64.b64encode(b"/compaction").decode()
    async with cluster.http.post(f"{sandbox.etcd_url}/v3/kv/put", json={"key": key}) as answer:
        revision = (await answer.json(content_type=None))["header"]["revision"]
    async with cluster.http.post(f"{sandbox.etcd_url}/v3/kv/compaction", json={"revision": revision}) as answer:
        assert answer.status == 200
    sandbox.apiserver.start()
    await asyncio.to_thread(sandbox.wait_for_apiserver)
    await cluster.burst(10, prefix="after-")
    await cluster.fills(FULL, seconds=180)
    await cluster.logged("too old resource version")


@pytest.mark.long
async def test_a_silent_watch_goes_stale_and_a_quiet_one_does_not(cluster):
    await cluster.cpu_nodes("n1")
    quiet = await cluster.start_extender(ready=False)
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    proxy.pause("pods")
    pod = objects.pod("p", 1)

    async def stale():
        return "stale" in (await cluster.filter(pod, "n1"))["Error"]

    await until(stale, "the cache to go stale", 120)
    assert await readiness(cluster) == 503
    assert await cluster.metric("cache_age_seconds", kind="Pod") > 60
    assert proxy.count("GET", r"/pods\?watch") > 1, "the silent connection was never given up"
    assert (await cluster.filter(pod, "n1", extender=quiet))["NodeNames"] == ["n1"]
    await cluster.add("meanwhile", 5, nodeName="n1")
    proxy.resume("pods")
    await cluster.holds("n1", 5)


@pytest.mark.parametrize(
    "fault",
    [faults.status(429, **{"Retry-After": "1"}), faults.status(503), faults.delay(1.5), faults.lose_reply],
    ids=["429", "503", "slow", "lost-reply"],
)
async def test_a_burst_with_a_fault_on_one_call_in_four(cluster, fault):
    await cluster.cpu_nodes(*NODES)
    proxy, chance = await cluster.proxy(), random.Random(7)
    await cluster.start(proxy=proxy)
    struck = []

    async def sometimes(request, forward):
        if request.query.get("watch") or chance.random() > 0.25:
            return await forward()
        struck.append(request.path)
        return await fault(request, forward)

    for method in ("GET", "POST", "PATCH"):
        proxy.on(method, "", sometimes, FOREVER)
    await cluster.burst(12)
    await cluster.fills(FULL, seconds=240)
    assert struck
    await cluster.reaches("reservations", 0)


async def test_retry_after_is_obeyed(cluster):
    proxy, times = await cluster.proxy(), []

    async def throttle(request, forward):
        times.append(asyncio.get_running_loop().time())
        return await faults.status(429, **{"Retry-After": "2"})(request, forward)

    proxy.on("GET", r"/nodes\?limit", throttle, times=2)
    await cluster.start_extender(proxy=proxy)
    assert times[1] - times[0] > 1.9


async def test_one_odd_object_is_logged_and_the_stream_goes_on(cluster):
    await cluster.cpu_nodes("n1")
    proxy = await cluster.proxy()

    def mutate(obj):
        if obj.get("metadata", {}).get("name", "").startswith("odd"):
            obj["spec"]["containers"] = "none"

    proxy.rewrite_object = mutate
    await cluster.add("odd-listed", 1, nodeName="n1")
    await cluster.start_extender(proxy=proxy)
    await cluster.add("odd-watched", 1, nodeName="n1")
    await cluster.add("sound", 4, nodeName="n1")
    await cluster.holds("n1", 4)
    assert await cluster.metric("skipped_objects_total", kind="Pod") == 2
    await cluster.logged("containers: expected a list")


async def test_a_node_that_is_deleted_and_added_again_keeps_its_pods(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start()
    await cluster.place("holder", claimed=6)
    await cluster.api.call("DELETE", calls.path(kinds.NODE, name="n1"))
    await cluster.reaches("node_allocatable", None, node="n1")
    await cluster.cpu_nodes("n1", cpus=8, devices=0)
    await cluster.burst(2, size=2)
    await cluster.fills({"n1": 8})


async def test_a_driver_restarts_and_publishes_again(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start()
    await cluster.place("holder", claimed=4)
    (published,) = await cluster.all(kinds.SLICE)
    await cluster.delete(published)
    await cluster.reaches("devices", 0, driver=CPU)
    await cluster.add("too-large", 5)
    await cluster.add("claimer", claimed=4)
    await cluster.rejected("too-large", SHORT_OF_CPU)
    pool = {"name": "n1", "generation": 2, "resourceSliceCount": 1}
    await cluster.create(objects.resource_slice("n1", CPU, published["spec"]["devices"], pool=pool))
    await cluster.fills({"n1": 8})


@pytest.mark.parametrize("source", ["tokenFile", "exec"])
async def test_a_rotated_token_is_picked_up_and_never_logged(cluster, source):
    await cluster.cpu_nodes("n1")
    old = await cluster.token()
    stored = cluster.sandbox.write("token", old)
    version = "client.authentication.k8s.io/v1"
    answer = f"dict(apiVersion={version!r}, kind='ExecCredential', status=dict(token=open({str(stored)!r}).read()))"
    plugin = {
        "apiVersion": version,
        "command": sys.executable,
        "args": ["-c", f"import json; print(json.dumps({answer}))"],
    }
    proxy = await cluster.proxy()
    user = {"tokenFile": str(stored)} if source == "tokenFile" else {"exec": plugin}
    await cluster.start_extender("--log-level=debug", proxy=proxy, user=user)

    async def expire(request, forward):
        return await (faults.status(401)(request, forward) if old in request.headers["Authorization"] else forward())

    stored.write_text(new := await cluster.token())
    assert new != old
    for method in ("GET", "POST"):
        proxy.on(method, "", expire, FOREVER)
    proxy.cut("pods")
    assert await cluster.bind(await cluster.add("p", 2), "n1") == ""
    await cluster.reaches("reservations", 0)
    log = cluster.extender.process.log.read_text()
    assert old not in log and new not in log


async def test_a_missing_permission_is_named_at_start(own_cluster):
    cluster = own_cluster
    role = await cluster.api.get(f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{HOME}")
    rules = [rule for rule in role["rules"] if "pods/binding" not in rule["resources"]]
    await cluster.api.patch(path_of(role), {"rules": rules})
    kubeconfig = cluster.sandbox.write_kubeconfig({"token": await cluster.token(LEAST_PRIVILEGED)}, namespace=HOME)
    listen = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
    code, _, error = await cluster.cli("serve", *listen, kubeconfig=kubeconfig)
    assert (code, error) == (2, "Error: forbidden: dra-extender lacks the permission to create pods/binding\n")


async def test_an_unreachable_or_forbidding_server_gives_one_line(cluster):
    sandbox = cluster.sandbox
    cases = {
        "cannot reach the API server": sandbox.write_kubeconfig(server=f"https://127.0.0.1:{sandbox.port()}"),
        "401": sandbox.write_kubeconfig({"token": "wrong"}),
        "403": sandbox.write_kubeconfig({}),
        "not a valid kubeconfig": sandbox.write("kubeconfig", "users: [token: secret"),
        "there is no kubeconfig": sandbox.directory / "absent",
    }
    for cause, kubeconfig in cases.items():
        for command in (["nodes"], ["serve", "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]):
            code, _, error = await cluster.cli(*command, kubeconfig=kubeconfig)
            assert (code, error.count("\n"), cause in error, "secret" in error) == (2, 1, True, False), error
