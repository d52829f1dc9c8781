"""The commands against a real API server: credentials, the installed policy, tenants and `doctor`."""

import asyncio
import json
import os
import pty
import subprocess
import sys
import time

import pytest

from extender.kube import installation
from extender.sandbox import objects
from extender.sandbox.client import path_of
from policy.model import quarantines
from tests.integration.test_quota import limit
from tests.support import chart
from tests.support.cluster import CPU, LABEL
from tests.support.sandbox import HOME, MINOR
from tests.unit.test_questions import workload

RBAC = "rbac.authorization.k8s.io"


async def install_policy(cluster, text):
    where = f"/api/v1/namespaces/{HOME}/configmaps/{installation.NAME}"
    await cluster.api.patch(where, {"data": {"policy.yaml": text}})


async def test_an_exec_plugin_speaks_for_itself_and_is_found_beside_its_kubeconfig(cluster):
    async def run_with(script, command="./plugin", **more):
        plugin = cluster.sandbox.directory / "plugin"
        plugin.write_text(f"#!{sys.executable}\nimport json, sys\n{script}")
        plugin.chmod(0o700)
        user = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": command, **more}}
        return await cluster.cli("nodes", kubeconfig=cluster.sandbox.write_kubeconfig(user))

    prompt = "print('Open the browser', file=sys.stderr)"
    assert (await run_with(f"{prompt}; print(json.dumps({{'status': {{'token': '{cluster.sandbox.token}'}}}}))"))[
        ::2
    ] == (0, "Open the browser\n")
    for script, options, said in [
        ("sys.exit('Your session has expired')", {}, ["Your session has expired", "failed with exit status 1"]),
        ("print('s3cret')", {}, ["printed no ExecCredential"]),
        ("", {"command": "no-such-plugin", "installHint": "Install it first"}, ["no-such-plugin", "Install it first"]),
    ]:
        code, _, error = await run_with(script, **options)
        assert (code, [text in error for text in (*said, "s3cret")]) == (2, [True] * len(said) + [False])


async def test_questions_on_200_nodes_use_the_installed_policy_and_a_tenant_gets_what_can_be_told(own_cluster):
    cluster = own_cluster
    await cluster.cpu_nodes(*(f"n{n:03}" for n in range(200)), cpus=4)
    await limit(cluster, {"cpu": "4"})
    policy = {"quota": {"enforce": True}}
    await install_policy(cluster, json.dumps({"version": 1, **policy}))
    await cluster.start(policy=policy)
    first = await cluster.place("first", 1, claimed=3, namespace="team")
    await cluster.add("second", 1, claimed=3, namespace="team")
    await cluster.rejected("second", "QuotaExceeded", "team")

    code, said, _ = await cluster.cli("explain", "second", "--namespace", "team", "--context", "s")
    assert (code, len(said.splitlines()) < 12, f"Policy: the ConfigMap {HOME}/dra-extender." in said) == (1, True, True)
    assert (await cluster.cli("explain", "team/second", "--policy", "/dev/null", "--context", "absent"))[0] == 2
    deployment = workload("Deployment", cpu=3, priorityClassName="high")
    deployment["metadata"]["namespace"] = "default"
    deployment["spec"] |= {"selector": {"matchLabels": {"a": "b"}}}
    deployment["spec"]["template"]["metadata"] = {"labels": {"a": "b"}}
    await cluster.create(deployment)
    report = await cluster.cli_json("explain", "deploy/w")
    assert (report["room"], [n["preemption"]["victims"] for n in report["nodes"] if not n["fits"]]) == (
        199,
        [["team/first"]],
    )
    moves = (await cluster.cli_json("drain-check", first["spec"]["nodeName"]))["moves"]
    assert [move["pod"] for move in moves] == ["team/first"]

    terminal, its_end = pty.openpty()
    argv = [sys.executable, "-m", "extender", "nodes", "--kubeconfig", cluster.sandbox.kubeconfig]
    await asyncio.to_thread(subprocess.run, argv, stdout=subprocess.DEVNULL, stderr=its_end, check=True)
    os.close(its_end)
    with os.fdopen(terminal, "rb") as shown:
        assert b"Reading nodes: 200" in shown.read1()

    named = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": "tenant", "namespace": "team"}}
    rule = {"apiGroups": ["", "resource.k8s.io"], "resources": ["*"], "verbs": ["get", "list"]}
    await cluster.create(named | {"kind": "Role", "rules": [rule]})
    role, group = ({"apiGroup": RBAC, "kind": kind, "name": "tenant"} for kind in ("Role", "Group"))
    await cluster.create(named | {"kind": "RoleBinding", "roleRef": role, "subjects": [group]})
    user = {"token": cluster.sandbox.token, "as": "someone", "as-groups": ["other", "tenant"]}
    tenant = cluster.sandbox.write_kubeconfig(user, namespace="team")
    code, _, error = await cluster.cli("nodes", kubeconfig=tenant)
    assert (code, '"someone"' in error) == (2, True)
    code, said, _ = await cluster.cli("explain", "second", kubeconfig=tenant)
    assert (code, "QuotaExceeded: cpu of quota" in said, "No node was judged" in said) == (1, True, True)
    (team,) = json.loads((await cluster.cli("usage", "-o", "json", kubeconfig=tenant))[1])["namespaces"]
    assert (team["resources"]["cpu"]["claimed"], team["quotas"][0]["used"]) == ("2", "3")


@pytest.mark.gates("beta")
async def test_doctor_finds_each_fault_gives_its_fix_and_writes_nothing(own_cluster):
    cluster, proxy = own_cluster, await own_cluster.proxy()

    async def findings():
        code, said, _ = await cluster.cli("doctor", "-o", "json")
        checks = {check["name"]: check for check in json.loads(said)["checks"]}
        assert code == any(check["status"] == "fail" for check in checks.values())
        assert all(bool(check["fix"]) == (check["status"] != "ok") for check in checks.values())
        return checks

    before = await findings()
    assert [before[name]["status"] for name in ("leader", "policy", "drivers", "autoscalers")] == [
        "fail",
        "ok",
        "ok",
        "ok",
    ]

    template = chart.only(chart.installed(), "Deployment")["spec"]["template"]
    template["spec"]["containers"][0]["image"] = "kube-scheduler:v1.31.0"
    template["spec"]["containers"][0]["command"].append("--feature-gates=DRAConsumableCapacity=false")
    template["metadata"] |= {"name": "ours", "namespace": HOME}
    await cluster.run(await cluster.create({"apiVersion": "v1", "kind": "Pod", **template}))
    renewed = quarantines.timestamp(time.time()).replace("Z", ".000000Z")
    lease = {"holderIdentity": "ours_1", "leaseDurationSeconds": 60, "renewTime": renewed}
    metadata = {"name": HOME, "namespace": HOME}
    await cluster.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": lease})
    await install_policy(cluster, "version: 1\nquotas: {}")
    autoscaler = workload("Deployment") | {"metadata": {"name": "ca", "namespace": "default"}}
    autoscaler["spec"] |= {"selector": {"matchLabels": LABEL}}
    autoscaler["spec"]["template"]["metadata"] = {"labels": LABEL}
    flags = {"image": "cluster-autoscaler:1", "args": ["--allowed-scheduler-names=default-scheduler"]}
    autoscaler["spec"]["template"]["spec"]["containers"][0] |= flags
    await cluster.cpu_nodes("n1", cpus=2, devices=4)
    shared = [objects.device(name, allowMultipleAllocations=True) for name in "ab"]
    await cluster.create_all([autoscaler, objects.resource_slice("n1", "new.example.com", shared)])
    pod = await cluster.allocated_pod("p", "n1", [0, 1, 2])
    await cluster.api.post(path_of(pod, subresource="binding"), {"metadata": {"name": "p"}, "target": {"name": "n1"}})
    hook = chart.only(chart.render("webhook.enabled=true"), "MutatingWebhookConfiguration")
    await cluster.create(hook)

    after = await findings()
    assert {name: check["status"] for name, check in after.items()} == {
        **dict.fromkeys(("versions", "gates", "webhook", "policy", "autoscalers"), "fail"),
        **dict.fromkeys(("calls", "drivers", "nodes", "hidden-claims", "health-sources"), "warn"),
        **dict.fromkeys(("leader", "routing", "pools", "devices", "kueue", "gangs"), "ok"),
        "known-bugs": "warn" if MINOR == 34 else "ok",
    }
    assert "scheduler.featureGates.DRAConsumableCapacity=true" in after["gates"]["fix"]
    await cluster.cli("doctor", kubeconfig=cluster.sandbox.write_kubeconfig(server=proxy.tls_url))
    assert (proxy.count("GET", "/leases/"), proxy.writes()) == (1, [])


@pytest.mark.gates("beta")
async def test_explain_warns_exactly_where_the_scheduler_leaves_a_second_shared_device_idle(cluster):
    shared = {"allowMultipleAllocations": True, "capacity": {f"{CPU}/cpu": {"value": "4"}}}
    devices = [objects.device(f"cpudevnuma00{n}", **shared) for n in range(2)]
    await cluster.create_all([objects.node("n1", labels=LABEL), objects.resource_slice("n1", CPU, devices)])
    await cluster.create(objects.device_class(CPU))
    await cluster.create(objects.template("four", objects.request(CPU, capacity={"requests": {f"{CPU}/cpu": "4"}})))
    await cluster.start()
    await cluster.place("first", templates=["four"])
    assert (await cluster.cli_json("explain", "first"))["knownBugs"] == []
    await cluster.add("second", templates=["four"])
    await (cluster.rejected("second", "cannot allocate all claims") if MINOR == 34 else cluster.bound("second"))
    assert bool((await cluster.cli_json("explain", "second"))["knownBugs"]) == (MINOR == 34)
