"""The webhook behind the real API server, alone and with both schedulers."""

import asyncio
import base64
import json
import random
import re
import ssl
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from extender.kube import api as calls
from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from extender.webhook import certificates, rotation
from policy.model.pod_resources import MARK
from tests.integration.test_install import apply
from tests.integration.test_quota import limit
from tests.support import chart, random_pods
from tests.support.admission import container
from tests.support.cluster import CPU
from tests.support.sandbox import HOME, MINOR, READY_LEASE, STOCK


async def both_schedulers(cluster):
    await cluster.start()
    cluster.start_scheduler(STOCK, extenders=[])
    await cluster.start_webhook("--scheduler-name", HOME)


async def test_with_the_stock_scheduler_alone_a_burst_fills_every_node_and_quota_counts_claims(cluster):
    await cluster.cpu_nodes("n1", "n2", "n3")
    await cluster.start_webhook()
    cluster.start_scheduler(extenders=[])
    quota = await limit(cluster, {"cpu": "100"}, namespace="default")
    for n in range(10):
        await cluster.add(f"claim-{n}", claimed=4)
        await cluster.add(f"plain-{n}", 4)
    await cluster.fills({"n1": 16, "n2": 16, "n3": 16})
    assert (await cluster.api.get(path_of(quota)))["status"]["used"] == {"cpu": "80"}
    with pytest.raises(ApiError, match="exceeded quota"):
        await cluster.add("over", claimed=21)
    assert [node["hidden"] for node in (await cluster.cli_json("nodes"))["nodes"]] == [{}] * 3


@pytest.mark.gates("workloads")
async def test_an_unedited_deployment_is_routed_and_mirrored(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes("n1", cpus=8)
    keeps_the_charts_pods_off = {"spec": {"taints": [{"key": "test", "effect": "NoSchedule"}]}}
    await cluster.api.patch(path_of(objects.node("n1")), keeps_the_charts_pods_off)
    await both_schedulers(cluster)
    spec = objects.pod("x", templates=["cpus"], tolerations=[{"key": "test"}])["spec"]
    del spec["schedulerName"]
    template = {"metadata": {"labels": {"a": "b"}}, "spec": spec}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d", "namespace": "default"}}
    await cluster.create(objects.template("cpus", objects.request(CPU, 3)))
    await cluster.create(
        deployment | {"spec": {"replicas": 2, "selector": {"matchLabels": {"a": "b"}}, "template": template}}
    )
    await cluster.reaches("binds_total", 2, result="bound")
    assert [(p["spec"]["schedulerName"], p["spec"]["resources"]["requests"]["cpu"]) for p in await cluster.pods()] == [
        (HOME, "3")
    ] * 2
    assert (await cluster.place("fits", 2, scheduler=STOCK))["spec"]["schedulerName"] == STOCK
    await cluster.add("waits", 1, scheduler=STOCK)
    await cluster.rejected("waits", "Insufficient cpu")
    await cluster.holds("n1", 8)
    assert (await cluster.metric("foreign_binds_total"), await cluster.metric("node_hidden")) == (0, 0)


@pytest.mark.parametrize(("low", "high"), [("claimed", "cpu"), ("cpu", "claimed")])
async def test_the_schedulers_own_preemption_works_across_the_two(cluster, low, high):
    await cluster.cpu_nodes("n1", "n2", cpus=4)
    await both_schedulers(cluster)
    for name, priority in (("low", "low"), ("mid", "mid")):
        await cluster.run(await cluster.place(name, priorityClassName=priority, scheduler=STOCK, **{low: 4}))
    await cluster.add("high", priorityClassName="high", scheduler=STOCK, **{high: 4})
    await cluster.evicted("low")
    victim = await cluster.pod("low")
    await cluster.delete(victim)
    placed = (await cluster.bound("high"))["spec"]
    assert (placed["nodeName"], await cluster.metric("evictions_total")) == (victim["spec"]["nodeName"], 0)
    assert {placed["schedulerName"], victim["spec"]["schedulerName"]} == {HOME, STOCK}


async def test_killed_in_mid_burst_it_blocks_no_pod_and_those_that_it_missed_show_as_hidden(cluster):
    await cluster.cpu_nodes("n1", "n2", "n3")
    await cluster.start()
    webhook = await cluster.start_webhook()
    await cluster.burst(3, prefix="before-")
    burst = asyncio.create_task(cluster.burst(9, prefix="during-"))
    webhook.process.kill()
    await burst
    await cluster.fills({"n1": 16, "n2": 16, "n3": 16})
    bound = [pod for pod in await cluster.pods() if pod["spec"].get("nodeName") and "resourceClaims" in pod["spec"]]
    missed = sorted(f"default/{pod['metadata']['name']}" for pod in bound if MARK not in pod["metadata"]["annotations"])
    assert (len(await cluster.pods()), 0 < len(missed) < len(bound)) == (24, True)
    assert sorted(pod for node in (await cluster.cli_json("nodes"))["nodes"] for pod in node["hiddenPods"]) == missed
    await cluster.reaches("node_hidden", 4 * len(missed))


async def test_a_template_made_a_moment_before_its_pod_is_found_and_a_missing_one_is_a_warning(cluster):
    await cluster.cpu_nodes("n1")
    proxy = await cluster.proxy()
    webhook = await cluster.start_webhook("--scheduler-name", HOME, proxy=proxy)
    proxy.pause("resourceclaimtemplates")
    assert (await cluster.add("p", claimed=5))["spec"]["resources"]["requests"]["cpu"] == "5"
    pod = objects.pod("orphan", templates=["absent"], scheduler=STOCK)
    assert "ResourceClaimTemplate absent does not exist" in await asyncio.to_thread(apply, cluster, [pod], False)
    spec = (await cluster.pod("orphan"))["spec"]
    assert (spec["schedulerName"], "resources" in spec) == (HOME, False)
    assert await cluster.metric("webhook_unmirrored_total", webhook, cause="Missing") == 1


async def test_bad_reviews_name_their_cause(cluster):
    webhook, trust = await cluster.start_webhook(), ssl.create_default_context(cafile=cluster.sandbox.ca)
    for body, status, text in [
        (b"[", 400, "not a JSON object"),
        (b"{}", 400, "uid: is required"),
        (b"[" + b"{}," * 1_000_000 + b"{}]", 413, "far more values"),
        (b" " * 5 * 2**20, 413, "size"),
        (
            b'{"request": {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": {"spec": 7}}}',
            200,
            '"allowed":true',
        ),
    ]:
        async with cluster.http.post(f"{webhook.url}/mutate", data=body, ssl=trust) as response:
            assert (response.status, text in await response.text()) == (status, True)


async def inject_sidecars(cluster):
    """A webhook that runs after ours, and gives a sidecar to each pod labelled with its resources."""

    async def mutate(request):
        review = await request.json()
        pod, response = review["request"]["object"], {"uid": review["request"]["uid"], "allowed": True}
        size = random_pods.SIDECARS.get(pod["metadata"].get("labels", {}).get("sidecar"))
        if size and all(c["name"] != "injected" for c in pod["spec"]["containers"]):
            patch = [{"op": "add", "path": "/spec/containers/-", "value": container("injected", *size)}]
            response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
        return web.json_response({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})

    app, port, context = web.Application(), cluster.sandbox.port(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    app.router.add_post("/mutate", mutate)
    cluster.sandbox.authority.issue_cert("127.0.0.1").configure_cert(context)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()
    await cluster.create(
        objects.webhook_configuration("zzz", f"https://127.0.0.1:{port}", cluster.sandbox.ca.read_bytes(), "default")
    )

    async def called():
        return len((await cluster.dry_run(objects.pod("p", labels={"sidecar": "plain"})))["spec"]["containers"]) == 2

    await until(called, "the sidecar webhook to be called")
    return runner


@pytest.mark.gates("beta")
@pytest.mark.long
async def test_whatever_the_server_admits_without_us_it_admits_with_us(own_cluster):
    cluster, chance = own_cluster, random.Random(1)
    await cluster.create_all(random_pods.CLUSTER)
    runner = await inject_sidecars(cluster)
    without = {}
    for n in range(600):
        pod = random_pods.pod(chance, f"p{n}")
        try:
            without[n] = (pod, await cluster.dry_run(pod))
        except ApiError as error:
            assert error.status == 422
    await cluster.start_webhook("--scheduler-name", HOME, policy=random_pods.POLICY)
    seen = Counter()
    for pod, before in without.values():
        after = await cluster.dry_run(pod)
        classes = (before["status"]["qosClass"], after["status"]["qosClass"])
        assert classes[0] == classes[1] or classes == ("BestEffort", "Burstable"), pod
        ours = (
            ("resources", "schedulerName") if MARK in after["metadata"].get("annotations", {}) else ("schedulerName",)
        )
        assert {k: v for k, v in after["spec"].items() if k not in ours} == {
            k: v for k, v in before["spec"].items() if k not in ours
        }
        again = await cluster.dry_run({key: after[key] for key in ("apiVersion", "kind", "metadata", "spec")})
        assert (again["spec"], again["metadata"].get("annotations")) == (
            after["spec"],
            after["metadata"].get("annotations"),
        )
        if "resources" in ours:
            written = [f"{part}.{name}" for part, amounts in after["spec"]["resources"].items() for name in amounts]
            assert sorted(after["metadata"]["annotations"][MARK].split(",")) == sorted(written)
            seen.update([classes[0], pod["metadata"]["labels"].get("sidecar"), *written])
    await runner.cleanup()
    assert len(without) > 400
    assert all(
        seen[what] for what in ("BestEffort", "Burstable", "Guaranteed", *random_pods.SIDECARS, "limits.hugepages-2Mi")
    ), seen


@pytest.mark.gates("gangs" if MINOR == 36 else "default")
async def test_the_charts_webhook_makes_shares_and_rotates_its_certificate_under_its_own_roles(own_cluster):
    cluster, rendered = own_cluster, chart.render("webhook.route=claims")
    apply(cluster, rendered, registers=True)
    await cluster.cpu_nodes("n1")
    (deployment,) = (
        obj for obj in rendered if (obj["kind"], obj["metadata"]["name"]) == ("Deployment", "dra-extender-webhook")
    )
    template = deployment["spec"]["template"]
    await cluster.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "own", "namespace": HOME}, "spec": template["spec"]}
    )
    flags = [arg for arg in template["spec"]["containers"][0]["args"][1:] if not arg.startswith("--policy")]
    kubeconfig = cluster.sandbox.write_kubeconfig(
        {"token": await cluster.token("dra-extender-webhook")}, namespace=HOME
    )
    where = calls.path(rotation.CONFIGURATION, "", "zz-dra-extender")

    async def aim_at(url):  # The sandbox has no Services.
        hook = {"name": "pods.dra-extender.webhook", "clientConfig": {"service": None, "url": f"{url}/mutate"}}
        await cluster.api.patch(where, {"webhooks": [hook]}, calls.STRATEGIC)

    async def called(replica):
        async def admitted():
            before = await cluster.metric("webhook_admissions_total", replica, result="mirrored")
            await cluster.dry_run(objects.pod("p", templates=["t"]))
            return await cluster.metric("webhook_admissions_total", replica, result="mirrored") > before

        await aim_at(replica.url)
        await until(admitted, "the replica to be called")

    await aim_at("https://127.0.0.1:1")
    await cluster.create(objects.template("t", objects.request(CPU)))
    replicas = [
        cluster.sandbox.start_webhook(*(part for flag in flags for part in flag.split("=")), kubeconfig=kubeconfig)
        for _ in range(2)
    ]
    cluster.extenders += replicas
    for replica in replicas:
        await cluster.ready(replica)
        await called(replica)

    calls_before = await cluster.metric("webhook_admissions_total", replicas[1])
    await cluster.dry_run(objects.pod("plain", 1))
    await cluster.dry_run(objects.pod("exempt", templates=["t"], namespace="kube-system"))
    await cluster.dry_run(objects.pod("extended", requests={"example.com/gpu": "1"}))
    await cluster.dry_run(objects.pod("launcher", schedulingGroup={"podGroupName": "g"}))  # 1.34 drops the field.
    assert await cluster.metric("webhook_admissions_total", replicas[1]) == calls_before + 1 + (MINOR == 36)
    assert await cluster.metric("webhook_scheduler_live", replicas[1]) == 0, "it may read that there is no Lease"

    old = certificates.renewed({}, {"127.0.0.1"}, datetime.now(UTC) - timedelta(days=300))
    secret = calls.path(rotation.SECRET, HOME, "dra-extender-webhook")
    await cluster.api.patch(secret, {"data": {key: base64.b64encode(value).decode() for key, value in old.items()}})

    async def rotated():
        data = {key: base64.b64decode(value) for key, value in (await cluster.api.get(secret))["data"].items()}
        bundle = base64.b64decode((await cluster.api.get(where))["webhooks"][0]["clientConfig"]["caBundle"])
        return data.get("previous.crt") == old["tls.crt"] and bundle == data["tls.crt"] + old["tls.crt"]

    await until(rotated, "a new certificate beside the old")
    for replica in replicas:
        await called(replica)

    await cluster.api.call("DELETE", secret)
    hook = {"name": "pods.dra-extender.webhook", "clientConfig": {"caBundle": None}}
    await cluster.api.patch(where, {"webhooks": [hook]}, calls.STRATEGIC)
    for replica in replicas:
        await cluster.reaches("webhook_certificate_kept", 0, replica)
        await called(replica)
    await cluster.create(chart.only(rendered, "Secret"))
    for replica in replicas:
        await cluster.reaches("webhook_certificate_kept", 1, replica)
        await called(replica)


@pytest.mark.parametrize(
    ("settings", "leases"),
    [
        ([], [READY_LEASE]),
        (["extender.observe=true", "webhook.route=all"], [READY_LEASE]),
        (["extender.enabled=false"], [f"{HOME}/{HOME}"]),
        (["admission.validate=true", "admission.validationActions={Warn}"], [READY_LEASE]),
        (["admission.validate=true", "extender.observe=true"], [READY_LEASE]),
        (["admission.validate=true"], []),
        (["webhook.divertWhenDown=false"], []),
        (["webhook.route=none"], []),
        (["mode=selfManaged"], []),
    ],
)
def test_the_lease_that_the_chart_gives_the_webhook(settings, leases):
    assert re.findall("--scheduler-lease=(.*)", chart.render_text(*settings)) == leases


def test_the_chart_renders_the_same_twice_and_with_a_released_installs_values():
    text = chart.render_text()
    assert text == chart.render_text()
    nulled = [
        f"webhook.{key}=null"
        for key in (
            "observe",
            "route",
            "divertWhenDown",
            "replicas",
            "namespaceLabels",
            "exemptNamespaces",
            "annotations",
            "certificate",
            "resources",
        )
    ]
    assert text == chart.render_text(*nulled)
    assert chart.render_text("webhook=null") == chart.render_text()


def test_the_charts_other_webhook_settings():
    def parts(*settings):
        rendered = chart.render(*settings)
        pods = [obj["spec"]["template"]["spec"] for obj in rendered if obj["kind"] == "Deployment"]
        (hook,) = chart.only(rendered, "MutatingWebhookConfiguration")["webhooks"]
        return [obj["kind"] for obj in rendered], pods[-1]["containers"][0]["args"][3:], hook

    kinds, args, hook = parts(
        "mode=webhookOnly", "webhook.certificate.existingSecret=s", "webhook.certificate.caBundle=x"
    )
    assert (kinds.count("Deployment"), kinds.count("ClusterRole"), "Secret" in kinds, "Role" in kinds) == (
        1,
        1,
        False,
        False,
    )
    assert (args, hook["clientConfig"]["caBundle"]) == (
        ["--tls-cert=/etc/tls/tls.crt", "--tls-key=/etc/tls/tls.key"],
        "eA==",
    )
    _, args, hook = parts(
        "webhook.route=all",
        "webhook.namespaceLabels.dra=true",
        "scheduler.featureGates.DRANodeAllocatableResources=true",
    )
    assert args[3:] == [
        "--route-all",
        "--pool-taint=dra-extender/pool",
        "--node-allocatable-gate",
        f"--scheduler-lease={READY_LEASE}",
    ]
    assert ("matchConditions" in hook, hook["namespaceSelector"]["matchLabels"]) == (False, {"dra": "true"})
