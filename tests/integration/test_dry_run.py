"""`explain` judges the pod that the API server would make, and says so if it would make none."""

import asyncio
import json

import pytest

from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from policy.model import kinds, replicas, workloads
from tests.support.cluster import LABEL, quota
from tests.support.sandbox import STOCK
from tests.unit.test_workloads import template, workload

RBAC = "rbac.authorization.k8s.io"


def limit_range(**limits):
    return {"apiVersion": "v1", "kind": "LimitRange", "spec": {"limits": [{"type": "Container", **limits}]}}


def too_small(hard):
    return quota("q", hard) | {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}}


CASES = {
    "cpu-quota": (too_small({"requests.cpu": "500m"}), template(), "exceeded quota"),
    "pod-quota": (too_small({"pods": "0"}), template(), "exceeded quota"),
    "maximum": (limit_range(max={"cpu": "500m"}), template(), "must be less than or equal to cpu limit"),
    "default-request": (limit_range(defaultRequest={"cpu": "20"}), template(0), "Insufficient cpu: needs 20"),
    "priority": (None, template(priorityClassName="absent"), "no PriorityClass with name absent"),
    "runtime": (None, template(runtimeClassName="absent"), 'RuntimeClass "absent" not found'),
}


def deployment(namespace, raw_template):
    selector = {"matchLabels": {"app": "w"}}
    return workload(
        "Deployment", metadata={"namespace": namespace}, replicas=0, selector=selector, template=raw_template
    )


def namespace_named(name):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


async def test_explain_says_what_admission_would_do(cluster, tmp_path):
    await cluster.create(objects.node("n1", labels=LABEL))
    for name, (guard, raw_template, _) in CASES.items():
        await cluster.ensure(namespace_named(name))
        await cluster.create(deployment(name, raw_template))
        if guard:
            stored = await cluster.create(guard | {"metadata": {"name": "q", "namespace": name}})
            if "status" in guard:
                await cluster.set_status(stored, guard["status"])
    answers = await asyncio.gather(*(cluster.cli("explain", "deploy/w", "-n", name) for name in CASES))
    for (name, (_, _, words)), (code, said, error) in zip(CASES.items(), answers, strict=True):
        assert (code, words in said, "not checked" in said) == (1, True, False), (name, said, error)

    async def from_file(subject, *content):
        (path := tmp_path / "objects.json").write_text(json.dumps(content))
        return await cluster.cli_json("explain", subject, "-f", str(path))

    # The API server adds this toleration, and can decode the port only as a number.
    taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}
    pod = objects.pod("p", 1)
    pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80}]
    report = await from_file("p", objects.node("n1") | {"spec": {"taints": [taint]}}, pod)
    assert (report["placeable"], report["notChecked"]) == (True, [])

    priority = {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "absent"},
        "value": 1,
    }
    for content in (
        [priority, deployment("priority", CASES["priority"][1])],
        [namespace_named("new"), deployment("new", template())],
    ):
        report = await from_file("deploy/w", *content)
        assert (report["placeable"], len(report["notChecked"])) == (True, 1)

    named = {"apiVersion": f"{RBAC}/v1", "metadata": {"name": "only-reads"}}
    rule = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}
    role, user = ({"apiGroup": RBAC, "kind": kind, "name": "only-reads"} for kind in ("ClusterRole", "User"))
    await cluster.ensure(named | {"kind": "ClusterRole", "rules": [rule]})
    await cluster.ensure(named | {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": [user]})
    reader = cluster.sandbox.write_kubeconfig({"token": cluster.sandbox.token, "as": "only-reads"})
    code, said, _ = await cluster.cli("explain", "deploy/w", "-n", "maximum", kubeconfig=reader)
    assert (code, "needs the right to create pods" in said, await cluster.all(kinds.POD)) == (0, True, [])


@pytest.mark.gates("workloads")
async def test_the_foreseen_pod_has_the_real_controllers_labels_and_the_webhooks_toleration(cluster):
    taint = {"key": "example.com/pool", "effect": "NoSchedule"}
    await cluster.create(objects.node("n1", labels=LABEL) | {"spec": {"taints": [taint]}})
    stored = await cluster.create(deployment("default", template(scheduler=STOCK)))
    assert not (await cluster.cli_json("explain", "deploy/w"))["placeable"]
    await cluster.start_webhook("--scheduler-name=dra-extender", "--route-all", f"--pool-taint={taint['key']}")
    assert (await cluster.cli_json("explain", "deploy/w"))["placeable"]

    await cluster.api.patch(path_of(stored), {"spec": {"replicas": 1}})
    indexed = {"completions": 1, "completionMode": "Indexed", "template": template(restartPolicy="Never")}
    job = await cluster.create(workload("Job", metadata={"namespace": "default"}, **indexed))

    async def both():
        pods = await cluster.all(kinds.POD, "default")
        return {pod["metadata"]["ownerReferences"][0]["kind"]: pod for pod in pods} if len(pods) == 2 else None

    real = await until(both, "the controllers' pods")
    existing = replicas.Existing(replica_sets=await cluster.all(workloads.REPLICA_SET, "default"))
    written = [deployment("default", template(scheduler=STOCK)), job | {"spec": indexed}]
    for (pod_set,) in (replicas.pod_sets(raw, existing) for raw in written):
        ours = pod_set.pod(0)["metadata"]
        theirs = real[ours["ownerReferences"][0]["kind"]]["metadata"]
        assert (ours["labels"], ours["ownerReferences"][0]["uid"]) == (
            theirs["labels"],
            theirs["ownerReferences"][0]["uid"],
        )
