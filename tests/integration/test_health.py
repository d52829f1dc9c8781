"""Health and quarantine, with the real allocator."""

import asyncio

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, results, until
from policy.model import kinds
from tests.support import proxy as faults
from tests.support.stage import GPU, LABEL, QUIET_SECONDS, taint_rule

BY_CONDITION = {"drivers": [{"name": GPU, "unhealthyConditions": [{"type": "Ready", "status": "False"}]}]}
BY_SELECTOR = {"drivers": [{"name": GPU, "unhealthySelector": f'device.attributes["{GPU}"].broken'}]}
XID = {"key": f"{GPU}/xid", "value": "48", "effect": "NoSchedule"}


async def gets(world, name, template="gpu"):
    return await world.devices_of(await world.place(name, templates=[template]))


async def set_ready(world, pod, status):
    (claim,) = await world.claims_of(pod)
    device = {key: results(claim)[0][key] for key in ("driver", "pool", "device")}
    condition = {"type": "Ready", "status": status, "reason": "Fell", "message": "off the bus"}
    condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    await world.set_status(claim, {"devices": [device | {"conditions": [condition]}]})


async def republish(world, *devices):
    await world.api.patch(path_of(objects.resource_slice("n1", GPU, [])), {"spec": {"devices": devices}})


async def withheld(world):
    async def allocated():
        found = await world.quarantines()
        return [q for q in found if results(q) or "taint" in q["spec"]]

    return await until(allocated, "the quarantine")


async def no_quarantine(world):
    async def none():
        return not await world.quarantines()

    await until(none, "the quarantine to end")


async def test_with_default_gates_a_quarantine_outlives_its_pod_and_a_restart(world):
    await world.gpu_node("n1")
    await world.start(policy=BY_CONDITION)
    first = await world.place("first", templates=["gpu"])
    await set_ready(world, first, "False")
    await withheld(world)
    assert await world.terminating() == []
    code, _, error = await world.cli("release", f"{GPU}/n1/gpu-0")
    assert (code, error) == (1, f"Error: {GPU}/n1/gpu-0 is still Unhealthy: Ready=False: off the bus\n")

    world.extender.process.kill()
    await world.remove(first)
    await world.restart_extender()
    assert await gets(world, "second") == ["gpu-1"]
    await world.add("third", templates=["gpu"])
    await world.rejected("third", "")

    code, out, _ = await world.cli("explain", "third")
    assert code == 1
    assert f"DeviceUnhealthy: device {GPU}/n1/gpu-0: quarantined: Ready=False: off the bus" in out
    (listed,) = (await world.cli_json("devices", "--health=Unhealthy"))["devices"]
    assert (listed["device"], listed["holders"], listed["quarantine"]["method"]) == ("gpu-0", [], "Placeholder")

    assert await world.cli("release", f"{GPU}/n1/gpu-0") == (0, f"Released {GPU}/n1/gpu-0.\n", "")
    assert await world.devices_of(await world.bound("third")) == ["gpu-0"]
    assert [len(await world.events(f"Quarantine{edge}")) for edge in ("Started", "Ended")] == [1, 1]


@pytest.mark.gates("health")
async def test_when_the_allocator_wins_the_race_bind_refuses_and_the_pod_gets_the_neighbour(world):
    await world.gpu_node("n1")
    proxy, release = await world.proxy(), asyncio.Event()
    await world.start(proxy=proxy)
    first = await world.place("first", templates=["gpu"])
    proxy.pause("pods")
    await world.report(first, "Unhealthy")
    proxy.pause("resourceclaims")
    await world.remove(first)

    # Filter passes on its old cache, and the report arrives while bind reads the new claim.
    proxy.on("GET", "/resourceclaims/second", faults.delay(0))
    held = proxy.on("GET", "/resourceclaims/second", faults.held_until(release))
    await world.create(objects.claim("second", objects.request(GPU)))
    await world.add("second", claims=["second"])

    async def binding():
        return held.hits

    await until(binding, "bind to read the claim")
    assert await world.devices_of(await world.pod("second")) == ["gpu-0"]
    proxy.resume("pods")
    await withheld(world)
    proxy.resume("resourceclaims")
    await world.reaches("quarantines", 1)
    release.set()
    assert await world.devices_of(await world.bound("second")) == ["gpu-1"]
    (event,) = await until(lambda: world.events("BindRefused"), "the Event")
    assert f"DeviceUnhealthy: device {GPU}/n1/gpu-0" in event["message"]


@pytest.mark.gates("health")
async def test_a_healthy_report_ends_it_and_the_held_device_still_goes_to_nobody_else(world):
    await world.gpu_node("n1")
    await world.start()
    first = await world.place("first", templates=["gpu"])
    await world.report(first, "Unhealthy")
    await withheld(world)
    await world.report(first, "Healthy")
    await world.reaches("quarantines", 0)
    await until(lambda: world.events("QuarantineEnded"), "the Event")
    assert await gets(world, "second") == ["gpu-1"]
    await world.add("third", templates=["gpu"])
    await world.rejected("third", "")
    assert await world.metric("binds_total", result="refused") == 0
    await world.remove(first)
    assert await world.devices_of(await world.bound("third")) == ["gpu-0"]
    await no_quarantine(world)


@pytest.mark.gates("health")
async def test_a_quarantine_runs_out_only_after_the_report_has_gone(world):
    await world.gpu_node("n1", objects.device("gpu-0"))
    await world.start(policy={"health": {"quarantineFor": "2s"}})
    first = await world.place("first", templates=["gpu"])
    await world.report(first, "Unhealthy")
    await withheld(world)
    await asyncio.sleep(4)
    assert await world.metric("quarantines") == 1
    await world.remove(first)
    assert await gets(world, "second") == ["gpu-0"]
    await no_quarantine(world)


@pytest.mark.gates("health")
async def test_a_report_that_could_mean_several_devices_condemns_none(world):
    await world.gpu_node("n1")
    await world.create(objects.template("both", objects.request(GPU, 2)))
    await world.start()
    pod = await world.place("p", templates=["both"])
    await world.set_status(pod, objects.health_status("both", "k8s.gpu.example.com/gpu=common", "Unhealthy"))
    await world.reaches("ambiguous_health_reports", 1)
    report = await world.cli_json("devices")
    assert [device["health"] for device in report["devices"]] == ["Unknown", "Unknown"]
    assert "could be any of" in report["ambiguousReports"][0]
    assert await world.quarantines() == []


async def test_a_selector_condemns_an_idle_device_and_recovery_frees_it_at_once(world):
    devices = [objects.device(f"gpu-{n}", {"broken": n == 0}) for n in range(2)]
    await world.gpu_node("n1", *devices)
    await world.start(policy=BY_SELECTOR)
    assert await gets(world, "first") == ["gpu-1"]
    await world.add("second", templates=["gpu"])
    await world.rejected("second", "")
    await republish(world, objects.device("gpu-0", {"broken": False}), devices[1])
    assert await world.devices_of(await world.bound("second")) == ["gpu-0"]


@pytest.mark.gates("beta")
@pytest.mark.parametrize("method", ["Placeholder", "TaintRule"])
async def test_a_shareable_device_is_withheld_while_others_still_use_it(world, method):
    shared = {"allowMultipleAllocations": True, "capacity": {"shares": {"value": "4"}}}
    await world.gpu_node("n1", objects.device("gpu-0", **shared), objects.device("gpu-1", **shared))
    await world.create(objects.template("share", objects.request(GPU, capacity={"requests": {"shares": "1"}})))
    await world.start(policy={"health": {"method": method}})
    first, second = [await world.place(name, templates=["share"]) for name in ("first", "second")]
    assert await world.devices_of(second) == ["gpu-0"]
    await world.report(first, "Unhealthy")
    (found,) = await withheld(world)
    assert ("taint" in found["spec"]) == (method == "TaintRule")
    await world.remove(first)
    await world.restart_extender()
    assert await gets(world, "third", "share") == ["gpu-1"]
    assert await world.terminating() == []
    assert (await world.cli("release", f"{GPU}/n1/gpu-0"))[0] == 0
    await world.reaches("quarantines", 0)
    assert await gets(world, "fourth", "share") == ["gpu-0"]


@pytest.mark.gates("beta")
async def test_a_claim_allocated_before_its_device_was_tainted_is_not_used_unless_it_tolerates(world):
    await world.gpu_node("n1")
    tolerant = objects.request(GPU, tolerations=[{"key": XID["key"], "operator": "Exists"}])
    await world.create_all([objects.claim("strict", objects.request(GPU)), objects.claim("tolerant", tolerant)])
    await world.start()
    for name in ("strict", "tolerant"):
        await world.place(f"{name}-1", claims=[name])
    await republish(world, *(objects.device(f"gpu-{n}", taints=[XID]) for n in range(2)))
    await world.reaches("devices", 2, health="Unhealthy")
    await world.place("tolerant-2", claims=["tolerant"])
    await world.add("strict-2", claims=["strict"])
    await world.rejected("strict-2", "DeviceTainted")
    assert await world.quarantines() == []
    await republish(world, objects.device("gpu-0"), objects.device("gpu-1"))
    await world.bound("strict-2")


@pytest.mark.gates("beta")
async def test_a_taint_rule_blocks_in_whichever_version_is_served(world):
    await world.gpu_node("n1")
    await world.create(objects.claim("c", objects.request(GPU)))
    await world.start()
    await world.place("first", claims=["c"])
    version = (await world.taint_rules()).split("/")[3]
    rule = await world.create(taint_rule("broken", {"driver": GPU, "device": "gpu-0"}, version=version))
    await world.reaches("devices", 1, health="Unhealthy")
    await world.add("second", claims=["c"])
    await world.rejected("second", "DeviceTainted")
    await world.delete(rule)
    await world.bound("second")


async def test_healthy_devices_are_preferred_to_unknown_ones(world):
    for name, attributes in (("a-unknown", {}), ("healthy", {"broken": False}), ("z-unknown", {})):
        await world.gpu_node(name, *(objects.device(f"gpu-{n}", attributes) for n in range(4)))
    await world.start(policy=BY_SELECTOR)
    placed = [await world.place(f"p{n}", templates=["gpu"]) for n in range(3)]
    assert [pod["spec"]["nodeName"] for pod in placed] == ["healthy"] * 3


async def test_a_tenant_cannot_forge_a_quarantine(world):
    await world.gpu_node("n1", objects.device("gpu-0", {"broken": True}), objects.device("gpu-1", {"broken": False}))
    await world.start_extender(policy=BY_SELECTOR)
    (ours,) = await withheld(world)
    copied = {key: ours["metadata"][key] for key in ("name", "labels", "annotations")}
    forged = objects.claim("", objects.request(GPU)) | {"metadata": copied | {"namespace": "team"}}
    await world.create(forged)
    await republish(world, objects.device("gpu-0", {"broken": False}))
    await world.reaches("devices", 1, health="Healthy")
    await world.reaches("quarantines", 0)
    await asyncio.sleep(QUIET_SECONDS)
    assert await world.metric("devices", health="Unhealthy") == 0
    assert [claim["metadata"]["namespace"] for claim in await world.all(kinds.CLAIM)] == ["team"]


async def test_on_devices_that_differ_in_worth_pods_created_one_at_a_time_see_no_refusal(world):
    driver, sizes = "sizes.example.com", [1, 8, 2, 6, 4]
    rules = [
        {
            "name": driver,
            "selector": f'device.attributes["{driver}"].size == {size}',
            "nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": size}}},
        }
        for size in sizes
    ]
    for n in range(4):
        devices = [objects.device(f"d{size}", {"size": size}) for size in sizes[n:] + sizes[:n]]
        await world.create_all(
            [objects.node(f"n{n}", 10, labels=LABEL), objects.resource_slice(f"n{n}", driver, devices)]
        )
    await world.create_all([objects.device_class(driver), objects.template("any", objects.request(driver))])
    await world.start(policy={"drivers": rules})
    # First fit gives 1+8, 8+2, 2+6 and 6+4; each node's next device is too large.
    for n in range(8):
        await world.place(f"p{n}", templates=["any"])
    await world.add("last", templates=["any"])
    await world.rejected("last", "4 Insufficient cpu, counting claims")
    assert [await world.metric("node_claimed", node=f"n{n}", resource="cpu") for n in range(4)] == [9, 10, 8, 10]
    assert (await world.metric("binds_total", result="refused"), await world.metric("forecast_misses_total")) == (0, 0)


@pytest.mark.gates("beta")
async def test_an_extended_resource_backed_by_dra_is_charged_for_its_devices(world):
    driver = "cores.example.com"
    published = objects.resource_slice("n1", driver, [objects.device(f"d{n}") for n in range(4)])
    backed = objects.device_class(driver, extendedResourceName="example.com/core")
    await world.create_all([objects.node("n1", 10, labels=LABEL), published, backed])
    rule = {"name": driver, "nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": 4}}}}
    await world.start(policy={"drivers": [rule]})
    await world.place("first", requests={"example.com/core": "2"})
    await world.holds("n1", 8)
    await world.add("second", requests={"example.com/core": "1"})
    await world.rejected("second", "Insufficient cpu, counting claims")
    assert await world.metric("binds_total", result="refused") == 0
