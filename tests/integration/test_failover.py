"""Two replicas, each with a real leader-elected scheduler."""

import asyncio
import signal
import socket

import pytest

from extender.sandbox import objects
from extender.sandbox.client import until
from extender.verbs import configuration
from tests.support import proxy as faults
from tests.support.sandbox import HOME

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{HOME}/leases"
FOLLOW = f"--follow-lease={HOME}/{HOME}"


async def hand_lease_to(cluster, holder):
    spec = {"holderIdentity": f"{holder}_1234", "leaseDurationSeconds": 600}
    if await cluster.api.find(f"{LEASE}/{HOME}"):
        await cluster.api.patch(f"{LEASE}/{HOME}", {"spec": spec})
    else:
        await cluster.api.post(LEASE, {"metadata": {"name": HOME}, "spec": spec})


async def start_replica(cluster, name, *flags, usual_timing=False):
    """Both schedulers run on this host, so each one's proxy gives its host name another spelling in the Lease."""
    real, shown = f'"{socket.gethostname()}_'.encode(), f'"{name}_'.encode()
    proxy = await cluster.proxy()
    proxy.rewrite_request = lambda request, body: body.replace(real, shown)

    def restore(obj):
        if holder := obj.get("spec", {}).get("holderIdentity"):
            obj["spec"]["holderIdentity"] = f'"{holder}'.encode().replace(shown, real).decode()[1:]

    proxy.rewrite_object = restore
    extender = await cluster.start_extender(FOLLOW, f"--identity={name}", *flags)
    config = configuration.scheduler(HOME, [configuration.extender(extender.url)])
    if not usual_timing:
        config["leaderElection"] |= {"leaseDuration": "10s", "renewDeadline": "8s", "retryPeriod": "1s"}
    config["clientConnection"] = {"contentType": "application/json"}
    kubeconfig = cluster.sandbox.write_kubeconfig(server=proxy.tls_url)
    return extender, cluster.start_scheduler(config=config, kubeconfig=kubeconfig)


@pytest.mark.long
async def test_the_leader_is_killed_in_mid_burst_there_and_back(bookmarks, own_cluster):
    cluster, nodes = own_cluster, [f"n{n}" for n in range(12)]
    await cluster.cpu_nodes(*nodes)
    a = await start_replica(cluster, "a")
    await cluster.reaches("leader", 1, a[0])
    b = await start_replica(cluster, "b")
    for turn, ((leader, scheduler), (standby, _)) in enumerate([(a, b), (b, a)]):
        await cluster.ready(standby)
        assert "standby" in (await cluster.filter(objects.pod("p", 1), "n1", extender=standby))["Error"]
        burst = asyncio.create_task(cluster.burst(15, prefix=f"turn-{turn}-"))

        async def under_way(leader=leader):
            return await cluster.metric("binds_total", leader) >= 3

        await until(under_way, "some binds")
        for process in (scheduler, leader.process):
            process.kill()
        await burst
        await cluster.reaches("leader", 1, standby)
        for process in (leader.process, scheduler):
            process.start()
    await cluster.burst(5, prefix="last-")
    await cluster.fills(dict.fromkeys(nodes, 16))


async def test_a_new_leader_catches_up_with_binds_that_its_watch_has_not_shown(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await hand_lease_to(cluster, "a")
    a = await cluster.start_extender(FOLLOW, "--identity=a")
    proxy = await cluster.proxy()
    b = await cluster.start_extender(FOLLOW, "--identity=b", proxy=proxy)
    await cluster.reaches("leader", 1, a)
    for plural in ("pods", "resourceclaims"):
        proxy.pause(plural)
    assert await cluster.bind(await cluster.allocated_pod("first", "n1", range(6)), "n1", a) == ""
    second = await cluster.add("second", 4)
    assert "standby" in await cluster.bind(second, "n1", b)
    assert proxy.writes() == []

    await hand_lease_to(cluster, "b")
    await cluster.reaches("leader", 0, a)
    assert "standby" in await cluster.bind(second, "n1", a)
    await cluster.reaches("leader", 1, b)
    assert "Insufficient cpu" in await cluster.bind(second, "n1", b)


async def test_a_warm_standby_takes_over_through_its_watches_and_lists_nothing(bookmarks, own_cluster):
    cluster, proxy = own_cluster, await own_cluster.proxy()
    await cluster.cpu_nodes("n1", cpus=8)
    await hand_lease_to(cluster, "b")
    await cluster.start_extender(FOLLOW, "--identity=a", proxy=proxy)
    lists = proxy.count("GET", r"\?limit=\d\d")
    proxy.pause("pods")
    await cluster.add("bound-by-b", 8, nodeName="n1")
    pod = await cluster.add("p", 1)
    await hand_lease_to(cluster, "a")

    async def asked_for_the_version():
        return proxy.count("GET", r"/v1/pods\?limit=1$")

    await until(asked_for_the_version, "a consistent read")
    await asyncio.sleep(0.5)
    assert "catching up" in await cluster.bind(pod, "n1")
    proxy.resume("pods")
    await cluster.reaches("leader", 1)
    assert "Insufficient cpu" in await cluster.bind(pod, "n1")
    assert proxy.count("GET", r"\?limit=\d\d") == lists > 0


async def test_catching_up_in_one_term_says_nothing_about_the_next(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await hand_lease_to(cluster, "b")
    proxy, release = await cluster.proxy(), asyncio.Event()
    await cluster.start_extender(FOLLOW, "--identity=a", proxy=proxy)
    proxy.pause("pods")

    async def answer_late(request, forward):
        answer = await forward()
        listed.set()
        await release.wait()
        return answer

    listed = asyncio.Event()
    proxy.on("GET", r"/v1/pods\?limit", answer_late)
    await hand_lease_to(cluster, "a")
    await listed.wait()
    await hand_lease_to(cluster, "b")
    await cluster.add("bound-by-b", 8, nodeName="n1")
    await hand_lease_to(cluster, "a")
    await asyncio.sleep(0.5)
    release.set()
    await cluster.reaches("leader", 1)
    assert "Insufficient cpu" in await cluster.bind(await cluster.add("p", 1), "n1")


async def test_a_bind_does_not_outlive_its_term_and_a_standby_reports_no_blocked_pod(cluster):
    await cluster.cpu_nodes("n1", cpus=4)
    await hand_lease_to(cluster, "a")
    proxy, release = await cluster.proxy(), asyncio.Event()
    await cluster.start_extender(FOLLOW, "--identity=a", proxy=proxy)
    await cluster.reaches("leader", 1)
    await cluster.filter(await cluster.add("huge", 9), "n1")
    assert await cluster.metric("blocked_pods") == 1
    proxy.on("PATCH", "/pods/p/status", faults.held_until(release))
    binding = asyncio.create_task(cluster.bind(await cluster.allocated_pod("p", "n1", range(3)), "n1"))
    await cluster.reaches("reservations", 1)
    await hand_lease_to(cluster, "b")
    await cluster.reaches("blocked_pods", 0)
    await cluster.add("bound-by-b", 4, nodeName="n1")
    await hand_lease_to(cluster, "a")
    await asyncio.wait([binding, asyncio.create_task(cluster.reaches("leader", 1))], return_when="FIRST_COMPLETED")
    release.set()
    assert (bool(await binding), await cluster.usage()) == (True, {"n1": 4})


async def test_sigterm_finishes_the_binds_in_flight(cluster):
    await cluster.cpu_nodes("n1")
    proxy, release = await cluster.proxy(), asyncio.Event()
    extender = await cluster.start_extender(proxy=proxy)
    held = proxy.on("GET", "/resourceclaims/p$", faults.held_until(release))
    binding = asyncio.create_task(cluster.bind(await cluster.allocated_pod("p", "n1", [0]), "n1"))

    async def in_flight():
        return held.hits

    await until(in_flight, "the bind to begin")
    extender.process.child.send_signal(signal.SIGTERM)
    await cluster.logged("stopping")
    release.set()
    assert await binding == ""
    assert await asyncio.to_thread(extender.process.child.wait, 30) == 0
    assert await cluster.usage() == {"n1": 1}
