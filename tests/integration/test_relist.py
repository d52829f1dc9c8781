"""Binds go on during a relist, and take no room that the cache has yet to see taken."""

import asyncio

import pytest

from extender.sandbox import objects
from extender.sandbox.client import until
from policy.model import kinds
from tests.support import proxy as faults
from tests.support.cluster import CPU

CONFIRMS = r"/v1/pods\?fieldSelector=spec.nodeName"


async def relisting(proxy, *plurals):
    """Each list is read now, and its answer held back until the event that this returns is set."""
    release, read = asyncio.Event(), []

    async def answer_late(request, forward):
        answer = await forward()
        read.append(request.path)
        await release.wait()
        return answer

    for plural in plurals:
        proxy.on("GET", rf"/{plural}\?watch", faults.status(410))
        proxy.on("GET", rf"/{plural}\?limit", answer_late)
        proxy.cut(plural)

    async def all_read():
        return len(read) == len(plurals)

    await until(all_read, "the relists to begin")
    return release


@pytest.fixture
async def proxy(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start_extender(proxy=(proxy := await cluster.proxy()))

    async def watching():
        return proxy.count("GET", r"/pods\?watch")

    await until(watching, "the watch of pods")
    return proxy


@pytest.mark.parametrize("behind", [["pods"], ["resourceclaims"], ["pods", "resourceclaims"]], ids="+".join)
async def test_what_another_scheduler_binds_meanwhile_is_counted(cluster, proxy, behind):
    release = await relisting(proxy, *behind)
    foreign = await cluster.allocated_pod("foreign", "n1", range(5), nodeName="n1")
    large, small = await cluster.add("large", 4), await cluster.add("small", 3)
    assert "Insufficient cpu: needs 4 (4 requested + 0 claimed), 3 free" in await cluster.bind(large, "n1")
    assert (await cluster.filter(large, "n1"))["NodeNames"] == []
    assert await cluster.bind(small, "n1") == ""

    release.set()  # The pages are older than all of that.
    await cluster.reaches("reservations", 0)
    await cluster.holds("n1", 8)
    await cluster.remove(foreign)
    await cluster.holds("n1", 3)

    async def confirms_no_more():
        before, pod = proxy.count("GET", CONFIRMS), await cluster.add(f"p{len(proxy.calls)}")
        assert await cluster.bind(pod, "n1") == ""
        return proxy.count("GET", CONFIRMS) == before

    await until(confirms_no_more, "bind to trust the cache again")


async def test_room_freed_meanwhile_is_used_and_a_pod_that_came_and_went_is_forgotten(cluster, proxy):
    old = await cluster.add("old", 8, nodeName="n1")
    await cluster.holds("n1", 8)
    release = await relisting(proxy, "pods")
    await cluster.delete(old)
    brief = await cluster.add("brief", 2, nodeName="n1")
    assert await cluster.bind(await cluster.add("new", 6), "n1") == ""
    await cluster.delete(brief)
    release.set()
    await cluster.holds("n1", 6)


async def test_a_node_or_its_devices_changed_meanwhile_take_no_pod_until_the_list_is_in(cluster, proxy):
    await cluster.cpu_nodes("n2", "n3", cpus=8)
    await cluster.reaches("devices", 24, driver=CPU)
    release = await relisting(proxy, "nodes", "resourceslices")
    await cluster.set_status(objects.node("n1"), {"allocatable": {"cpu": "2"}})
    await cluster.api.patch(f"/apis/{objects.DRA}/{kinds.SLICE.plural}/n2-{CPU}", {"spec": {"pool": {"generation": 2}}})
    pod = await cluster.add("p", 4)
    assert "node n1 has changed" in await cluster.bind(pod, "n1")
    assert "the devices of node n2 have changed" in await cluster.bind(pod, "n2")
    assert await cluster.bind(pod, "n3") == ""
    release.set()


async def test_nobody_is_evicted_on_the_word_of_a_cache_that_is_behind(cluster, proxy):
    await cluster.run(await cluster.allocated_pod("low", "n1", range(8), nodeName="n1", priorityClassName="low"))
    await cluster.holds("n1", 8)
    release = await relisting(proxy, "resourceclaims")
    cluster.start_scheduler_without_gate()
    await cluster.add("high", 4, priorityClassName="high")
    await cluster.rejected("high", "counting claims")
    await cluster.tried_again("high")
    assert await cluster.terminating() == []
    release.set()
    await until(cluster.terminating, "the eviction")
