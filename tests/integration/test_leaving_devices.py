"""Pods leave broken devices, operators take devices out of service, and an uninstall gives none out twice."""

import asyncio
import subprocess
import sys
import time
from datetime import datetime

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, results, until
from policy.model import kinds
from tests.integration.test_health import gets, no_quarantine, withheld
from tests.integration.test_install import apply
from tests.integration.test_preemption import allows
from tests.support import chart
from tests.support.cluster import GPU, budget
from tests.support.sandbox import HOME

pytestmark = pytest.mark.gates("health")
FIRST = f"{GPU}/n1/gpu-0"


def evicting(**rules):
    return {"health": {"eviction": {"enabled": True, "after": "1s", **rules}}}


async def events_saying(cluster, reason, text):
    return [event for event in await cluster.events(reason) if text in event["message"]]


async def moved_to(cluster, app, count=1):
    async def there():
        pods = await cluster.all(kinds.POD, "default", labelSelector=f"app={app}")
        pods = [pod for pod in pods if pod["spec"].get("nodeName") and "deletionTimestamp" not in pod["metadata"]]
        devices = [device for pod in pods for device in await cluster.devices_of(pod)]
        return len(pods) == count and "gpu-0" not in devices and devices

    return await until(there, f"{app} to leave gpu-0")


async def test_replicas_that_share_a_claim_wait_for_their_budget_and_move_together(cluster):
    await cluster.gpu_nodes("n1", gpus=3)
    await cluster.create(objects.claim("shared", objects.request(GPU)))
    await cluster.start_usual(policy=evicting())
    await cluster.deploy("replicas", 2, claims=["shared"])
    first, _ = await cluster.running(2)
    await cluster.deploy("neighbour", 1, templates=["gpus-1"])
    await cluster.running(3)
    guard = await cluster.create(budget("b", {"app": "replicas"}, minAvailable=1))
    await allows(cluster, "b", 1)
    await cluster.report(first, "Unhealthy")
    await cluster.reaches("pods_on_broken_devices", 2, cause="Budget")
    assert (await cluster.terminating(), await cluster.metric("broken_device", node="n1", device="gpu-0")) == ([], 1)

    await cluster.restart_extender()
    async with cluster.kubelets(graces=(0, 2)) as ended:
        await cluster.api.patch(path_of(guard), {"spec": {"minAvailable": 0}})
        assert await moved_to(cluster, "replicas", 2) == ["gpu-2"] * 2
    assert {pod["metadata"]["labels"]["app"] for pod in ended} == {"replicas"}
    assert len(await cluster.events("EvictedFromDevice")) == 2


async def test_the_breaker_outlasts_a_restart_and_observing_only_counts(cluster):
    await cluster.gpu_nodes("n1", "n2", gpus=1)
    await cluster.start("--observe", policy=evicting(maxNodes=1))
    await cluster.deploy("workers", 2, templates=["gpus-1"], scheduler=HOME)
    first, second = await cluster.running(2)
    await cluster.report(first, "Unhealthy")
    await cluster.reaches("would_evict_pods", 1)
    assert await cluster.all(kinds.CLAIM, HOME) == []

    await cluster.report(second, "Unhealthy")
    cluster.extender.process.argv.remove("--observe")
    await cluster.restart_extender()
    await cluster.reaches("pods_on_broken_devices", 2, cause="Breaker")
    await cluster.report(second, "Healthy")
    await cluster.reaches("quarantines", 1)
    await cluster.restart_extender()
    await cluster.reaches("pods_on_broken_devices", 1, cause="Breaker")
    assert (await cluster.metric("eviction_breaker_open", driver=GPU), await cluster.terminating()) == (1, [])

    # Events are sent in order, so any repeat has been by the time that this later one arrives.
    await cluster.delete(next(q for q in await cluster.quarantines()))
    (ended,) = await until(lambda: events_saying(cluster, "QuarantineEnded", "deleted"), "the Event")
    told = [
        event["involvedObject"]["name"]
        for r in ("DeviceUnhealthy", "StaysOnDevice")
        for event in await cluster.events(r)
    ]
    assert (ended["type"], told.count(first["metadata"]["name"]), told.count(first["spec"]["nodeName"])) == (
        "Warning",
        2,
        1,
    )


async def test_a_job_that_an_eviction_would_fail_keeps_its_pod_and_the_others_heal(cluster):
    await cluster.gpu_nodes("n1", gpus=8)
    await cluster.start(policy=evicting())
    ignoring = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    specs = {
        "no-retry": {"backoffLimit": 0},
        "ignoring": {"backoffLimit": 0, "podFailurePolicy": ignoring},
        "one-retry": {"backoffLimit": 1, "parallelism": 2, "completions": 2},
    }
    template = {"spec": objects.pod("", templates=["gpus-1"], restartPolicy="Never")["spec"]}
    for name, spec in specs.items():
        metadata = {"name": name, "namespace": "default"}
        await cluster.create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}
        )
    await cluster.running(4)
    assert (await cluster.cli("quarantine", *(f"{GPU}/n1/gpu-{n}" for n in range(4)), "--fault", "--reason=x"))[0] == 0
    await cluster.reaches("pods_on_broken_devices", 2, cause="WouldFailJob")

    async def both_evicted():
        return len(await cluster.terminating()) == 2

    await until(both_evicted, "the evictions")
    for name in await cluster.terminating():
        await cluster.set_status(await cluster.pod(name), {"phase": "Failed"})
    await cluster.running(4, fieldSelector="status.phase!=Failed")
    jobs = await cluster.all(kinds.JOB, "default")
    assert [job["status"].get("conditions") for job in jobs] == [None] * 3
    stayed = await events_saying(cluster, "StaysOnDevice", "podFailurePolicy")
    assert sorted(event["involvedObject"]["name"][:8] for event in stayed) == ["no-retry", "one-retr"]


async def test_each_flap_has_its_events_and_doubles_the_quarantine(cluster):
    await cluster.gpu_node("n1")
    await cluster.start(policy={"health": {"quarantineFor": "1h"}})
    pod = await cluster.place("p", templates=["gpu"])

    async def has(reason, count):
        return len(await cluster.events(reason)) == count

    for flap in (1, 2, 3):
        await cluster.report(pod, "Unhealthy")
        await until(lambda flap=flap: has("QuarantineStarted", flap), "the start")
        await cluster.report(pod, "Healthy" if flap < 3 else "Unknown")
        await until(lambda flap=flap: has("QuarantineEnded", min(flap, 2)), "the end")

    async def ending():
        (found,) = (await cluster.cli_json("devices", "--out-of-service"))["devices"]
        return found["quarantine"]["expires"] and found

    found = await until(ending, "the quarantine to get an end")
    hours = (datetime.fromisoformat(found["quarantine"]["expires"]).timestamp() - time.time()) / 3600
    assert (found["faults"], round(hours), bool(found["brokenSince"]), await has("DeviceUnhealthy", 6)) == (
        3,
        4,
        True,
        True,
    )


async def test_never_outlasts_a_healthy_report_until_release(cluster):
    await cluster.gpu_node("n1")
    await cluster.start(policy={"health": {"quarantineFor": "never"}})
    pod = await cluster.place("p", templates=["gpu"])
    await cluster.report(pod, "Unhealthy")
    await withheld(cluster)
    await cluster.report(pod, "Healthy")

    async def held_for_good():
        return "in quarantine until it is released" in (await cluster.cli("devices"))[1]

    await until(held_for_good, "the report to be gone")
    await cluster.remove(pod)
    assert await gets(cluster, "second") == ["gpu-1"]
    assert (await cluster.cli("release", FIRST))[0] == 0
    assert await gets(cluster, "third") == ["gpu-0"]


async def test_a_node_is_emptied_for_maintenance_and_given_back(cluster):
    await cluster.gpu_nodes("n1", gpus=2)
    await cluster.start(policy=evicting(maxNodes=0))
    await cluster.deploy("workers", 2, templates=["gpus-1"], scheduler=HOME)
    await cluster.running(2)
    await cluster.gpu_nodes("n2", gpus=2)
    command = ("quarantine", "--node=n1", "--reason=firmware", "--evict", "--wait")
    code, _, error = await cluster.cli(*command)
    assert (code, "health.eviction" in error, await cluster.quarantines()) == (2, True, [])
    code, _, error = await cluster.cli(*command[:3], "--wait", "--timeout=1s")
    assert (code, "still hold devices" in error) == (1, True)
    async with cluster.kubelets(graces=(1, 3)):
        code, said, _ = await cluster.cli(*command, "--policy", cluster.policy_file)
    assert (code, "Waiting for default/workers-" in said, said.splitlines()[-1]) == (0, True, "All 2 devices are free.")
    assert {pod["spec"]["nodeName"] for pod in await cluster.running(2)} == {"n2"}
    assert (await cluster.cli("release", "--node=n1"))[1].count("Released") == 2
    await no_quarantine(cluster)


async def test_a_handler_with_the_charts_role_declares_a_fault_and_can_do_nothing_else(own_cluster):
    cluster = own_cluster
    rendered = chart.render("faultHandler.subjects[0].kind=User,faultHandler.subjects[0].name=dcgm")
    apply(cluster, [obj for obj in rendered if obj["metadata"]["name"].endswith("fault-handler")])
    handler = cluster.sandbox.write_kubeconfig(cluster.sandbox.certified("dcgm"))
    await cluster.gpu_node("n1", *(objects.device(f"gpu-{n}", {"uuid": f"GPU-{n}"}) for n in range(3)))
    await cluster.start(policy=evicting())
    await cluster.deploy("worker", 1, templates=["gpu"], scheduler=HOME)
    await cluster.running(1)
    for _ in range(2):
        command = ("quarantine", "GPU-0", "GPU-off-the-bus", "GPU-1", "--fault", "--reason=XID 48", "--for=6h")
        code, _, error = await cluster.cli(*command, kubeconfig=handler)
        assert (code, error.count("there is no device"), "GPU-off-the-bus" in error) == (2, 1, True)
    await cluster.reaches("devices", 2, health="Unhealthy")
    assert await moved_to(cluster, "worker") == ["gpu-2"]
    assert await cluster.events("DeviceUnhealthy")
    for command in (["nodes"], ["release", "GPU-0"]):
        assert "forbidden" in (await cluster.cli(*command, kubeconfig=handler))[2]


async def uninstall(cluster):
    """Leaves the scheduler's set of taken devices as it was."""
    cluster.extender.process.kill()
    return await cluster.cli("release", "--all")


async def only_one_more_fits(cluster):
    for name in ("second", "third"):
        await cluster.add(name, templates=["gpu"], scheduler="stock")
    await cluster.all_tried()
    assert sorted([device for pod in await cluster.pods() for device in await cluster.devices_of(pod)]) == [
        "gpu-0",
        "gpu-1",
    ]


async def test_an_uninstall_with_a_report_standing_gives_no_device_out_twice(cluster):
    await cluster.gpu_node("n1")
    cluster.start_scheduler("stock", extenders=[])
    await cluster.start_extender()
    await cluster.report(await cluster.place("first", templates=["gpu"], scheduler="stock"), "Unhealthy")
    await cluster.cli("quarantine", f"{GPU}/n1/gpu-1", "--reason=idle")
    await cluster.reaches("quarantines", 1)
    assert ((await uninstall(cluster))[0], await cluster.all(kinds.CLAIM, HOME)) == (0, [])
    await only_one_more_fits(cluster)


async def test_after_an_upgrade_it_leaves_the_earlier_releases_placeholder_while_that_is_unsafe(cluster, tmp_path):
    archive = subprocess.run(["git", "archive", "adb2bf6", "extender", "policy"], cwd=chart.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the release is not in this checkout")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    await cluster.gpu_node("n1")
    cluster.start_scheduler("stock", extenders=[])
    first = await cluster.place("first", templates=["gpu"], scheduler="stock")
    released = [
        sys.executable,
        "-m",
        "extender",
        "quarantine",
        FIRST,
        "--reason=x",
        "--policy",  # That release cannot read today's ConfigMap.
        cluster.sandbox.write("presets.yaml", "version: 1"),
        "--kubeconfig",
        cluster.sandbox.kubeconfig,
    ]
    await asyncio.to_thread(subprocess.run, released, cwd=tmp_path, check=True)
    await cluster.start_extender()
    await cluster.reaches("devices_in_maintenance", 1)

    code, _, error = await uninstall(cluster)
    assert (code, "default/first" in error, [len(results(q)) for q in await cluster.quarantines()]) == (1, True, [1])
    await only_one_more_fits(cluster)
    for pod in (*[p for p in await cluster.pods() if not p["spec"].get("nodeName")], first):
        await cluster.remove(pod)
    assert ((await cluster.cli("release", "--all"))[0], await cluster.quarantines()) == (0, [])
