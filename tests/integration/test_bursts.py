"""No overcommit and no wasted room, with the real scheduler."""

import asyncio

import pytest

from extender.sandbox import objects
from extender.sandbox.client import until
from tests.support.cluster import CPU, LABEL
from tests.support.sandbox import GATE_ON, SHORT_OF_CPU
from tests.support.scenarios import ANNOTATION

NODES = [f"n{n}" for n in range(10)]
FULL = dict.fromkeys(NODES, 16)


async def test_the_stock_scheduler_sells_every_cpu_twice(cluster):
    cluster.start_scheduler(extenders=[])
    await cluster.cpu_nodes("n1", "n2")
    await cluster.burst(8)
    await cluster.fills({"n1": 32, "n2": 32})
    report = await cluster.cli_json("nodes")
    cpu = {"allocatable": "16", "requested": "16", "claimed": "16", "free": "-16", "kept": "0", "overcommitted": True}
    assert [node["resources"]["cpu"] for node in report["nodes"]] == [cpu, cpu]


async def test_whole_nodes_work_as_names_do(cluster):
    await cluster.cpu_nodes(*NODES)
    await cluster.start_extender()
    cluster.start_scheduler(nodeCacheCapable=False)
    await cluster.burst(30)
    await cluster.fills(FULL)


async def test_kill_9_in_mid_burst(cluster):
    await cluster.cpu_nodes(*NODES)
    await cluster.start()
    await cluster.place("warm", 4)
    burst = asyncio.create_task(cluster.burst(40))

    async def under_way():
        return await cluster.metric("binds_total", result="bound") >= 5

    await until(under_way, "the first binds")
    cluster.extender.process.kill()
    await burst
    assert sum((await cluster.usage()).values()) < 160
    await cluster.restart_extender()
    await cluster.fills(FULL)


async def test_pods_bound_behind_our_back_are_counted_and_annotated(cluster):
    await cluster.cpu_nodes("n1", "n2")
    await cluster.start()
    cluster.start_scheduler("other", extenders=[])
    await cluster.add("pinned", 4, nodeName="n1")
    await cluster.place("foreign", claimed=8, scheduler="other", nodeSelector={"kubernetes.io/hostname": "n2"})
    await cluster.holds("n2", 8)
    await cluster.burst(10)
    await cluster.fills({"n1": 16, "n2": 16})

    async def annotated():
        return (await cluster.pod("foreign"))["metadata"].get("annotations", {}).get(ANNOTATION)

    assert '"quantity":"8"' in await until(annotated, "the annotation")
    assert await cluster.metric("foreign_binds_total") == 1


async def test_a_pod_stays_counted_when_its_device_leaves_the_slice(cluster):
    big = {"name": "big.example.com", "selector": 'device.attributes["big.example.com"].big'}
    rule = big | {"nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": 6}}}}
    published = objects.resource_slice("n1", big["name"], [objects.device("d0", {"big": True})])
    setting = [objects.device_class(big["name"]), objects.template("big", objects.request(big["name"]))]
    await cluster.create_all([objects.node("n1", 8, labels=LABEL), published, *setting])
    await cluster.start(policy={"drivers": [rule]})
    await cluster.place("holder", templates=["big"])
    await cluster.delete(published)
    await cluster.restart_extender()
    await cluster.add("plain", 3)
    await cluster.rejected("plain", SHORT_OF_CPU)


@pytest.mark.usefixtures("patient_filter")
async def test_a_refused_pod_goes_on_to_another_node_without_looping(cluster):
    """The library lacks two-variable comprehensions, so filter cannot tell that the pod will get the large device."""
    driver = "sizes.example.com"
    rules = [
        {
            "name": driver,
            "selector": f'device.attributes["{driver}"].size == {size}',
            "nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": size}}},
        }
        for size in (1, 12)
    ]
    devices = [objects.device("small", {"size": 1}), objects.device("large", {"size": 12})]
    large = objects.selectors(f'[12].all(i, size, size == device.attributes["{driver}"].size)')
    await cluster.create_all(
        [
            *(objects.node(name, cpus, labels=LABEL) for name, cpus in (("tight", 8), ("roomy", 16))),
            *(objects.resource_slice(name, driver, devices) for name in ("tight", "roomy")),
            objects.device_class(driver),
            objects.template("large", objects.request(driver, selectors=large)),
        ]
    )
    await cluster.start(policy={"drivers": rules})
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["tight"]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}
    pod = await cluster.place("first", templates=["large"], affinity={"nodeAffinity": preferred})
    assert pod["spec"]["nodeName"] == "roomy"
    assert await cluster.metric("binds_total", result="refused") == 1
    assert await cluster.metric("forecast_uncertain_total", cause="selector") > 0
    (event,) = await until(lambda: cluster.events("BindRefused"), "the Event")
    assert "Insufficient cpu: needs 12 (0 requested + 12 claimed), 8 free" in event["message"]

    await cluster.add("second", templates=["large"])
    second = await cluster.rejected("second", "Insufficient cpu, counting claims")
    await cluster.tried_again("second")
    assert await cluster.metric("binds_total", result="refused") == 2
    assert await cluster.devices_of(second) == []


async def test_a_claim_of_cpus_serves_one_pod(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.create(objects.claim("shared", objects.request(CPU, 2)))
    await cluster.start()
    await asyncio.gather(*(cluster.add(name, claims=["shared"]) for name in "ab"))

    async def one_left():
        return len(waiting := await cluster.waiting()) == 1 and waiting

    (loser,) = await until(one_left, "one pod to be bound")
    await cluster.rejected(loser, "already used by another pod" if GATE_ON else "SharedClaim")
    await cluster.delete(await cluster.pod("a" if loser == "b" else "b"))
    await cluster.bound(loser)


async def test_a_mirrored_claim_is_charged_once(cluster):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.start()
    await cluster.place("mirrors", 4, claimed=4)
    await cluster.place("forgot", claimed=4)
    await cluster.holds("n1", 8)
    await cluster.add("plain", "1m")
    await cluster.rejected("plain", SHORT_OF_CPU)


async def test_plain_pods_prefer_the_node_that_claims_have_not_filled(cluster):
    await cluster.cpu_nodes("n1", "n2")
    await cluster.start()
    await cluster.place("holder", claimed=14, nodeSelector={"kubernetes.io/hostname": "n1"})
    assert [(await cluster.place(f"p{n}", 1))["spec"]["nodeName"] for n in range(3)] == ["n2"] * 3


@pytest.mark.usefixtures("patient_filter")
async def test_a_long_reply_to_prioritize_names_only_the_better_nodes_and_still_steers(cluster):
    small, large = [f"n{n:03}" for n in range(0, 300, 30)], [f"n{n:03}" for n in range(300) if n % 30]
    for name in sorted(small + large):
        await cluster.cpu_nodes(name, cpus=4 if name in small else 64, devices=3)
    await cluster.start(policy={"scoring": {"strategy": "MostAllocated", "resources": {"cpu": 1}}})
    reply = await cluster.call("prioritize", {"Pod": objects.pod("p", 3), "NodeNames": small + large})
    assert reply == [{"Host": name, "Score": 7} for name in small]
    for n in range(3):
        assert (await cluster.place(f"p{n}", claimed=3))["spec"]["nodeName"] in small
