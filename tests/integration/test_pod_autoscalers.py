"""The pods that the webhook leaves unmirrored for an autoscaler's or a quota's sake, under the chart's roles."""

import pytest

from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import until
from policy.model import kinds
from tests.integration.test_install import apply
from tests.integration.test_quota import limit
from tests.support import chart
from tests.support.admission import hpa, utilisation
from tests.support.sandbox import HOME, STOCK

VPA_DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": "verticalpodautoscalers.autoscaling.k8s.io",
        "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
    },
    "spec": {
        "group": "autoscaling.k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "VerticalPodAutoscaler", "plural": "verticalpodautoscalers"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


@pytest.mark.gates("workloads")
async def test_autoscaled_pods_are_left_a_late_autoscaler_is_told_and_no_quota_is_passed(own_cluster):
    cluster = own_cluster
    roles = [obj for obj in chart.render(flags=()) if obj["kind"].startswith(("ClusterRole", "ServiceAccount"))]
    apply(cluster, [*roles, VPA_DEFINITION])
    webhook, doctor = [
        cluster.sandbox.write_kubeconfig({"token": await cluster.token(f"{HOME}-{name}")})
        for name in ("webhook", "doctor")
    ]
    await cluster.cpu_nodes("n1")
    await cluster.start_webhook("--scheduler-name", HOME, kubeconfig=webhook)

    async def mirrored(name):
        async def both():
            pods = await cluster.all(kinds.POD, "default", labelSelector=f"app={name}")
            return len(pods) == 2 and pods

        pods = await until(both, f"the pods of {name}")
        assert {pod["spec"]["schedulerName"] for pod in pods} == {HOME}
        return ["resources" in pod["spec"] for pod in pods]

    # The HPA follows its workload, as in one file.
    await cluster.deploy("together", 2, 1, claimed=4)
    await cluster.create(hpa(utilisation("cpu"), name="together"))
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "vertical"}
    vpa = {"apiVersion": "autoscaling.k8s.io/v1", "kind": "VerticalPodAutoscaler", "spec": {"targetRef": target}}
    await cluster.create(vpa | {"metadata": {"name": "vertical", "namespace": "default"}})
    await cluster.deploy("vertical", 2, 1, claimed=4)
    await cluster.deploy("late", 2, 1, claimed=4)
    assert [await mirrored(name) for name in ("together", "vertical", "late")] == [[False] * 2, [False] * 2, [True] * 2]

    await cluster.create(hpa(name="late"))  # With no metric, the API server gives it CPU utilisation.
    (event,) = await until(lambda: cluster.events("PodsMirrored"), "the Event")
    assert (event["involvedObject"]["name"], "rollout restart" in event["message"]) == ("late", True)
    _, said, _ = await cluster.cli("doctor", "autoscalers", "-o", "json", kubeconfig=doctor)
    assert ("deployment/late in default" in said, "together" in said) == (True, False)
    selected = objects.pod("by-label", 1, templates=["cpus-4"], labels={"app": "late"}, scheduler=STOCK)
    assert "resources" not in (await cluster.dry_run(selected))["spec"]

    await limit(cluster, {"limits.cpu": "2"}, namespace="default")
    with pytest.raises(ApiError, match=r"must specify limits\.cpu"):
        await cluster.add("unlimited", 1, claimed=4)
