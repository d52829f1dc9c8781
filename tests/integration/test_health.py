"""Health and quarantine, with the real allocator."""

import asyncio

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, results, until
from policy.model import kinds
from tests.support import proxy as faults
from tests.support.cluster import GPU, LABEL, taint_rule
from tests.support.sandbox import HOME, MINOR

BY_CONDITION = {"drivers": [{"name": GPU, "unhealthyConditions": [{"type": "Ready", "status": "False"}]}]}
BY_SELECTOR = {"drivers": [{"name": GPU, "unhealthySelector": f'device.attributes["{GPU}"].broken'}]}
XID = {"key": f"{GPU}/xid", "value": "48", "effect": "NoSchedule"}


async def gets(cluster, name, template="gpu"):
    return await cluster.devices_of(await cluster.place(name, templates=[template]))


async def set_ready(cluster, pod, status):
    (claim,) = await cluster.claims_of(pod)
    device = {key: results(claim)[0][key] for key in ("driver", "pool", "device")}
    condition = {"type": "Ready", "status": status, "reason": "Fell", "message": "off the bus"}
    condition["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    await cluster.set_status(claim, {"devices": [device | {"conditions": [condition]}]})


async def republish(cluster, *devices):
    await cluster.api.patch(path_of(objects.resource_slice("n1", GPU, [])), {"spec": {"devices": devices}})


async def withheld(cluster):
    """A placeholder is allocated unless a real claim has the device to itself."""

    async def allocated():
        claims = [claim for claim in await cluster.all(kinds.CLAIM, "default") if results(claim)]
        held = {result["device"] for claim in claims for result in results(claim) if "shareID" not in result}
        found = await cluster.quarantines()
        device = "dra-extender/device"
        return [
            q
            for q in found
            if results(q) or "taint" in q["spec"] or q["metadata"]["annotations"][device].split("/")[-1] in held
        ]

    return await until(allocated, "the quarantine")


async def no_quarantine(cluster):
    async def none():
        return not await cluster.quarantines()

    await until(none, "the quarantine to end")


async def test_with_default_gates_a_quarantine_outlives_its_pod_and_a_restart(cluster):
    await cluster.gpu_node("n1")
    await cluster.start(policy=BY_CONDITION)
    first = await cluster.place("first", templates=["gpu"])
    await set_ready(cluster, first, "False")
    await withheld(cluster)
    assert await cluster.terminating() == []
    code, _, error = await cluster.cli("release", f"{GPU}/n1/gpu-0")
    assert (code, error) == (1, f"Error: {GPU}/n1/gpu-0 is still Unhealthy: Ready=False: off the bus\n")

    cluster.extender.process.kill()
    await cluster.remove(first)
    await cluster.restart_extender()
    assert await gets(cluster, "second") == ["gpu-1"]
    await cluster.add("third", templates=["gpu"])
    await cluster.rejected("third", "")

    code, out, _ = await cluster.cli("explain", "third")
    assert code == 1
    assert f"DeviceUnhealthy: device {GPU}/n1/gpu-0: quarantined: Ready=False: off the bus" in out
    (listed,) = (await cluster.cli_json("devices", "--health=Unhealthy"))["devices"]
    assert (listed["device"], listed["holders"], listed["quarantine"]["method"]) == ("gpu-0", [], "Placeholder")

    assert await cluster.cli("release", f"{GPU}/n1/gpu-0") == (0, f"Released {GPU}/n1/gpu-0.\n", "")
    assert await cluster.devices_of(await cluster.bound("third")) == ["gpu-0"]
    assert [len(await cluster.events(f"Quarantine{edge}")) for edge in ("Started", "Ended")] == [1, 1]


@pytest.mark.gates("health")
async def test_when_the_allocator_wins_the_race_bind_refuses_and_the_pod_gets_the_neighbour(cluster):
    await cluster.gpu_node("n1")
    proxy, release = await cluster.proxy(), asyncio.Event()
    await cluster.start(proxy=proxy)
    first = await cluster.place("first", templates=["gpu"])
    proxy.pause("pods")
    await cluster.report(first, "Unhealthy")
    proxy.pause("resourceclaims")
    await cluster.remove(first)

    # Filter passes on its old cache, and the report arrives while bind reads the new claim.
    proxy.on("GET", "/resourceclaims/second", faults.delay(0))
    held = proxy.on("GET", "/resourceclaims/second", faults.held_until(release))
    await cluster.create(objects.claim("second", objects.request(GPU)))
    await cluster.add("second", claims=["second"])

    async def binding():
        return held.hits

    await until(binding, "bind to read the claim")
    assert await cluster.devices_of(await cluster.pod("second")) == ["gpu-0"]
    proxy.resume("pods")
    await withheld(cluster)
    proxy.resume("resourceclaims")
    await cluster.reaches("quarantines", 1)
    release.set()
    assert await cluster.devices_of(await cluster.bound("second")) == ["gpu-1"]
    (event,) = await until(lambda: cluster.events("BindRefused"), "the Event")
    assert f"DeviceUnhealthy: device {GPU}/n1/gpu-0" in event["message"]


@pytest.mark.gates("health")
async def test_a_healthy_report_ends_it_and_the_held_device_still_goes_to_nobody_else(cluster):
    await cluster.gpu_node("n1")
    await cluster.start()
    first = await cluster.place("first", templates=["gpu"])
    await cluster.report(first, "Unhealthy")
    await withheld(cluster)
    await cluster.report(first, "Healthy")
    await cluster.reaches("quarantines", 0)
    await until(lambda: cluster.events("QuarantineEnded"), "the Event")
    assert await gets(cluster, "second") == ["gpu-1"]
    await cluster.add("third", templates=["gpu"])
    await cluster.rejected("third", "")
    assert await cluster.metric("binds_total", result="refused") == 0
    await cluster.remove(first)
    assert await cluster.devices_of(await cluster.bound("third")) == ["gpu-0"]
    await no_quarantine(cluster)


@pytest.mark.gates("health")
async def test_a_quarantine_runs_out_only_after_the_report_has_gone(cluster):
    await cluster.gpu_node("n1", objects.device("gpu-0"))
    await cluster.start(policy={"health": {"quarantineFor": "2s"}})
    first = await cluster.place("first", templates=["gpu"])
    await cluster.report(first, "Unhealthy")
    await withheld(cluster)
    await cluster.gpu_node("n2", objects.device("later"))
    await cluster.cli("quarantine", f"{GPU}/n2/later", "--reason=to run out first", "--for=4s")
    (ended,) = await until(lambda: cluster.events("QuarantineEnded"), "a later and longer quarantine to end")
    await cluster.delete(await cluster.get(kinds.NODE, "n2"))
    await cluster.api.call("DELETE", path_of(ended | {"apiVersion": "v1", "kind": "Event"}))
    assert "n2/later" in ended["message"]
    await cluster.reaches("quarantines", 1)
    await cluster.remove(first)
    assert await gets(cluster, "second") == ["gpu-0"]
    await no_quarantine(cluster)
    (event,) = await until(lambda: cluster.events("QuarantineEnded"), "the Event")
    assert "nothing has confirmed that it works" in event["message"]


@pytest.mark.gates("health")
async def test_a_report_that_could_mean_several_devices_condemns_none(cluster):
    await cluster.gpu_node("n1")
    await cluster.create(objects.template("both", objects.request(GPU, 2)))
    await cluster.start()
    pod = await cluster.place("p", templates=["both"])
    await cluster.set_status(pod, objects.health_status("both", "k8s.gpu.example.com/gpu=common", "Unhealthy"))
    await cluster.reaches("ambiguous_health_reports", 1)
    report = await cluster.cli_json("devices")
    assert [device["health"] for device in report["devices"]] == ["Unknown", "Unknown"]
    assert "could be any of" in report["ambiguousReports"][0]
    assert await cluster.quarantines() == []


async def test_a_selector_condemns_an_idle_device_and_recovery_frees_it_at_once(cluster):
    devices = [objects.device(f"gpu-{n}", {"broken": n == 0}) for n in range(2)]
    await cluster.gpu_node("n1", *devices)
    await cluster.start(policy=BY_SELECTOR)
    assert await gets(cluster, "first") == ["gpu-1"]
    await cluster.add("second", templates=["gpu"])
    await cluster.rejected("second", "")
    await republish(cluster, objects.device("gpu-0", {"broken": False}), devices[1])
    assert await cluster.devices_of(await cluster.bound("second")) == ["gpu-0"]


@pytest.mark.gates("beta")
@pytest.mark.parametrize("method", ["Placeholder", "TaintRule"])
async def test_a_shareable_device_is_withheld_while_others_still_use_it(cluster, method):
    shared = {"allowMultipleAllocations": True, "capacity": {"shares": {"value": "4"}}}
    await cluster.gpu_node("n1", objects.device("gpu-0", **shared), objects.device("gpu-1", **shared))
    await cluster.create(objects.template("share", objects.request(GPU, capacity={"requests": {"shares": "1"}})))
    await cluster.start(policy={"health": {"method": method}})
    first, second = [await cluster.place(name, templates=["share"]) for name in ("first", "second")]
    assert await cluster.devices_of(second) == ["gpu-0"]
    await cluster.report(first, "Unhealthy")
    (found,) = await withheld(cluster)
    assert ("taint" in found["spec"]) == (method == "TaintRule")
    await cluster.remove(first)
    await cluster.restart_extender()
    assert await gets(cluster, "third", "share") == ["gpu-1"]
    assert await cluster.terminating() == []
    assert (await cluster.cli("release", f"{GPU}/n1/gpu-0"))[0] == 0
    await cluster.reaches("quarantines", 0)
    assert await gets(cluster, "fourth", "share") == ["gpu-0"]


@pytest.mark.gates("beta")
async def test_a_claim_allocated_before_its_device_was_tainted_is_not_used_unless_it_tolerates(cluster):
    await cluster.gpu_node("n1")
    tolerant = objects.request(GPU, tolerations=[{"key": XID["key"], "operator": "Exists"}])
    await cluster.create_all([objects.claim("strict", objects.request(GPU)), objects.claim("tolerant", tolerant)])
    await cluster.start()
    for name in ("strict", "tolerant"):
        await cluster.place(f"{name}-1", claims=[name])
    await republish(cluster, *(objects.device(f"gpu-{n}", taints=[XID]) for n in range(2)))
    await cluster.reaches("devices", 2, health="Unhealthy")
    await cluster.place("tolerant-2", claims=["tolerant"])
    await cluster.add("strict-2", claims=["strict"])
    await cluster.rejected("strict-2", "DeviceTainted")
    assert await cluster.quarantines() == []
    await republish(cluster, objects.device("gpu-0"), objects.device("gpu-1"))
    await cluster.bound("strict-2")


@pytest.mark.gates("beta")
async def test_a_taint_rule_blocks_in_whichever_version_is_served(cluster):
    await cluster.gpu_node("n1")
    await cluster.create(objects.claim("c", objects.request(GPU)))
    await cluster.start()
    await cluster.place("first", claims=["c"])
    version = (await cluster.taint_rules()).split("/")[3]
    rule = await cluster.create(taint_rule("broken", {"driver": GPU, "device": "gpu-0"}, version=version))
    await cluster.reaches("devices", 1, health="Unhealthy")
    await cluster.add("second", claims=["c"])
    await cluster.rejected("second", "DeviceTainted")
    await cluster.delete(rule)
    await cluster.bound("second")

    # Until 1.38 the scheduler applies a rule with no selector to every device. None is Unhealthy for that.
    await cluster.create(taint_rule("everything", None, version=version))
    await cluster.add("third", claims=["c"])
    await cluster.rejected("third", "DeviceTainted")
    await cluster.add("fourth", templates=["gpu"])
    await cluster.rejected("fourth", "" if MINOR == 36 else "cannot allocate all claims")  # 1.36.2 ignores all rules.
    assert await cluster.metric("devices", health="Unhealthy") == 0


async def test_two_nodes_that_publish_one_pool_name_are_both_used(cluster):
    await cluster.ensure(objects.device_class(GPU))
    await cluster.ensure(objects.template("gpu", objects.request(GPU)))
    for n, name in enumerate(("n1", "n2")):
        devices = [objects.device(f"{name}-sound", {"broken": False}), objects.device("both", {"broken": True})]
        pool = {"name": "shared", "generation": n + 1, "resourceSliceCount": 1}
        await cluster.create_all(
            [objects.node(name, labels=LABEL), objects.resource_slice(name, GPU, devices, pool=pool)]
        )
    await cluster.start(policy=BY_SELECTOR)  # The broken device makes filter search each node.
    assert sorted([*await gets(cluster, "first"), *await gets(cluster, "second")]) == ["n1-sound", "n2-sound"]


async def test_a_device_that_was_allocated_twice_goes_to_nobody_else(cluster):
    """The first is freed by bind, with a write that fails, and the second by a hand that we never see."""
    await cluster.cpu_nodes("n1", devices=3)
    cluster.start_scheduler("stock", extenders=[])
    proxy = await cluster.proxy()
    await cluster.start_extender(proxy=proxy)
    holder = await cluster.place("holder", claimed=3, scheduler="stock")
    await cluster.holds("n1", 3)
    proxy.on("POST", f"/namespaces/{HOME}/resourceclaims", faults.status(503))
    refused = await cluster.allocated_pod("refused", "n1", [0, 1])
    assert "refused" in await cluster.bind(refused, "n1")
    await cluster.remove(await cluster.allocated_pod("deleted", "n1", [2]))

    async def reminded():
        return [len(results(found)) for found in await cluster.quarantines()] == [1] * 3

    await until(reminded, "a placeholder on each device")
    await cluster.add("next", claimed=1, scheduler="stock")
    await cluster.rejected("next", "cannot allocate all claims")
    await cluster.remove(holder)
    await cluster.remove(await cluster.bound("next"))
    await no_quarantine(cluster)
    assert await cluster.events("QuarantineEnded") == []


@pytest.mark.usefixtures("patient_filter")
async def test_healthy_devices_are_preferred_to_unknown_ones(cluster):
    for name, attributes in (("a-unknown", {}), ("healthy", {"broken": False}), ("z-unknown", {})):
        await cluster.gpu_node(name, *(objects.device(f"gpu-{n}", attributes) for n in range(4)))
    await cluster.start(policy=BY_SELECTOR)
    placed = [await cluster.place(f"p{n}", templates=["gpu"]) for n in range(3)]
    assert [pod["spec"]["nodeName"] for pod in placed] == ["healthy"] * 3


async def test_a_tenant_cannot_forge_a_quarantine(cluster):
    await cluster.gpu_node("n1", objects.device("gpu-0", {"broken": True}), objects.device("gpu-1", {"broken": False}))
    await cluster.start_extender(policy=BY_SELECTOR)
    (ours,) = await withheld(cluster)
    copied = {key: ours["metadata"][key] for key in ("name", "labels", "annotations")}
    forged = objects.claim("", objects.request(GPU)) | {"metadata": copied | {"namespace": "team"}}
    await cluster.create(forged)
    await republish(cluster, objects.device("gpu-0", {"broken": False}))
    await cluster.reaches("devices", 1, health="Healthy")
    await cluster.reaches("quarantines", 0)
    for later, count in ((("quarantine", "--reason=later"), 1), (("release",), 0)):
        assert (await cluster.cli(*later, f"{GPU}/n1/gpu-0"))[::2] == (0, "")
        await cluster.reaches("devices_in_maintenance", count)
    assert await cluster.metric("devices", health="Unhealthy") == 0
    assert [claim["metadata"]["namespace"] for claim in await cluster.quarantines()] == ["team"]


@pytest.mark.usefixtures("patient_filter")
async def test_on_devices_that_differ_in_worth_pods_created_one_at_a_time_see_no_refusal(cluster):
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
        await cluster.create_all(
            [objects.node(f"n{n}", 10, labels=LABEL), objects.resource_slice(f"n{n}", driver, devices)]
        )
    await cluster.create_all([objects.device_class(driver), objects.template("any", objects.request(driver))])
    await cluster.start(policy={"drivers": rules})
    # First fit gives 1+8, 8+2, 2+6 and 6+4; each node's next device is too large.
    for n in range(8):
        await cluster.place(f"p{n}", templates=["any"])
    await cluster.add("last", templates=["any"])
    await cluster.rejected("last", "4 Insufficient cpu, counting claims")
    assert [await cluster.metric("node_claimed", node=f"n{n}", resource="cpu") for n in range(4)] == [9, 10, 8, 10]
    assert (await cluster.metric("binds_total", result="refused"), await cluster.metric("forecast_misses_total")) == (
        0,
        0,
    )


@pytest.mark.gates("beta")
async def test_an_extended_resource_backed_by_dra_is_charged_for_its_devices(cluster):
    driver = "cores.example.com"
    published = objects.resource_slice("n1", driver, [objects.device(f"d{n}") for n in range(4)])
    backed = objects.device_class(driver, extendedResourceName="example.com/core")
    await cluster.create_all([objects.node("n1", 10, labels=LABEL), published, backed])
    rule = {"name": driver, "nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": 4}}}}
    await cluster.start(policy={"drivers": [rule]})
    await cluster.place("first", requests={"example.com/core": "2"})
    await cluster.holds("n1", 8)
    await cluster.add("second", requests={"example.com/core": "1"})
    await cluster.rejected("second", "Insufficient cpu, counting claims")
    assert await cluster.metric("binds_total", result="refused") == 0


@pytest.mark.gates("health")
async def test_a_pod_whose_device_turns_unhealthy_gets_one_event_and_so_does_its_node(cluster):
    await cluster.gpu_node("n1")
    await cluster.start()
    first, _ = [await cluster.place(name, templates=["gpu"]) for name in ("first", "second")]
    await cluster.report(first, "Unhealthy")
    await withheld(cluster)
    await until(lambda: cluster.events("QuarantineStarted"), "the later Event")
    told = [event["involvedObject"] for event in await cluster.events("DeviceUnhealthy")]
    assert sorted((subject["kind"], subject["name"]) for subject in told) == [("Node", "n1"), ("Pod", "first")]


@pytest.mark.gates("beta")
async def test_a_scheduler_that_ignores_taint_rules_gets_a_placeholder_too(cluster):
    await cluster.gpu_node("n1")
    await cluster.start_extender(policy={"health": {"method": "TaintRule"}})
    scheduler = cluster.start_scheduler()
    scheduler.kill()
    scheduler.argv.append("--feature-gates=DRADeviceTaints=false" + ",DRADeviceTaintRules=false" * (MINOR > 34))
    scheduler.start()
    first = await cluster.place("first", templates=["gpu"])
    await cluster.report(first, "Unhealthy")
    await withheld(cluster)
    await cluster.remove(first)
    assert await gets(cluster, "second") == ["gpu-1"]
    assert sorted("taint" in found["spec"] for found in await cluster.quarantines()) == [False, True]
    assert (await cluster.cli("release", f"{GPU}/n1/gpu-0"))[0] == 0
    assert await gets(cluster, "third") == ["gpu-0"]


@pytest.mark.gates("health")
async def test_maintenance_raises_no_alarm_and_outlasts_a_healthy_report(cluster):
    await cluster.gpu_node("n1", *(objects.device(f"gpu-{n}", {"uuid": f"GPU-{n}"}) for n in range(3)))
    await cluster.start()
    first = await cluster.place("first", templates=["gpu"])
    code, said, _ = await cluster.cli("quarantine", "GPU-0", "--reason", "new firmware")
    assert (code, said.splitlines()[1]) == (0, "It is still held by default/first.")
    await cluster.reaches("devices_in_maintenance", 1)
    await cluster.report(first, "Healthy")
    await cluster.reaches("devices", 1, health="Healthy")
    await cluster.remove(first)
    assert await gets(cluster, "second") == ["gpu-1"]
    assert [await cluster.metric("devices", health="Unhealthy"), await cluster.metric("quarantines")] == [0, 0]
    assert (await cluster.cli("release", "GPU-0"))[0] == 0
    assert await gets(cluster, "third") == ["gpu-0"]
    assert (await cluster.cli("quarantine", f"{GPU}/n1/gpu-2", "--reason=dust", "--for=1s"))[0] == 0
    assert await gets(cluster, "fourth") == ["gpu-2"]
    assert await cluster.events("DeviceUnhealthy") == []
