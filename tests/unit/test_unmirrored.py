"""The pods that mirroring would harm: those that an autoscaler sizes, and those that a quota would refuse."""

import asyncio

import pytest

from extender.cache import pod_autoscalers
from policy.admission.routing import Routing
from policy.model.pod_resources import MARK
from tests.support.admission import Admitter, container, hpa, utilisation
from tests.support.cluster import quota
from tests.unit.test_mirroring import RULES, SIZE, devices, pod, template, wants

APP = container("app", SIZE, claims=["t"])
OPTED_IN = {"labels": {"dra-extender/mirror": "true"}}
CPU, MEMORY = utilisation("cpu"), utilisation("memory")


def admitter(*made):
    listed = [*devices("four"), template(wants("four"))]
    return Admitter(*listed, *made, policy={"drivers": RULES}, routing=Routing("ours"))


def owned(made, owner="ReplicaSet/web-5d9f"):
    kind, name = owner.split("/")
    made["metadata"]["ownerReferences"] = [{"kind": kind, "name": name, "controller": True}]
    return made


def vpa(target="Deployment", **spec):
    spec["targetRef"] = {"apiVersion": "apps/v1", "kind": target, "name": "web"}
    return {"kind": "VerticalPodAutoscaler", "metadata": {"name": "web"}, "spec": spec}


def is_mirrored(admitted):
    assert admitted["spec"]["schedulerName"] == "ours"
    assert ("resources" in admitted["spec"]) == (MARK in admitted["metadata"].get("annotations", {}))
    return "resources" in admitted["spec"]


AVERAGE = {"type": "Resource", "resource": {"name": "cpu", "target": {"type": "AverageValue", "averageValue": "1"}}}
ONE_CONTAINER = {"type": "ContainerResource", "containerResource": CPU["resource"] | {"container": "app"}}
ROLLOUT = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
ALL_OFF = {"containerName": "*", "mode": "Off"}
AUTOSCALED = {
    "cpu": (hpa(CPU), owned(pod(APP)), False),
    "the-second-metric": (hpa(MEMORY, CPU), owned(pod(APP)), False),
    "memory-that-claims-do-not-raise": (hpa(MEMORY), owned(pod(APP)), True),
    "memory-that-an-init-container-raises": (
        hpa(MEMORY),
        owned(pod(APP, init=[container("init", {"memory": "2Gi"})])),
        False,
    ),
    "memory-with-overhead": (hpa(MEMORY), owned(pod(APP, overhead={"memory": "1Mi"})), False),
    "an-average-value": (hpa(AVERAGE), owned(pod(APP)), True),
    "one-container": (hpa(ONE_CONTAINER), owned(pod(APP)), True),
    "opted-in": (hpa(CPU), owned(pod(APP, **OPTED_IN)), True),
    "another-namespace": (hpa(CPU, namespace="team"), owned(pod(APP)), True),
    "a-deployment-with-a-longer-name": (hpa(CPU), owned(pod(APP), "ReplicaSet/web-api-5d9f"), True),
    "another-kind": (hpa(CPU), owned(pod(APP), "StatefulSet/web"), True),
    "a-stateful-set": (hpa(CPU, kind="StatefulSet"), owned(pod(APP), "StatefulSet/web"), False),
    "an-operators-kind": (hpa(CPU, **ROLLOUT), owned(pod(APP)), False),
    "another-of-an-operators-kind": (hpa(CPU, **ROLLOUT), owned(pod(APP), "ReplicaSet/website-5d9f"), True),
    "vpa": (vpa(), owned(pod(APP)), False),
    "vpa-of-a-cron-job": (vpa("CronJob"), owned(pod(APP), "Job/web-29000"), False),
    "vpa-that-only-recommends": (vpa(updatePolicy={"updateMode": "Off"}), owned(pod(APP)), True),
    "vpa-off-for-all": (vpa(resourcePolicy={"containerPolicies": [ALL_OFF]}), owned(pod(APP)), True),
    "vpa-on-for-one": (
        vpa(resourcePolicy={"containerPolicies": [ALL_OFF, {"containerName": "app"}]}),
        owned(pod(APP)),
        False,
    ),
}


@pytest.mark.parametrize(("autoscaler", "came", "mirrored"), AUTOSCALED.values(), ids=AUTOSCALED)
async def test_a_pod_is_left_only_if_its_autoscaler_would_misread_it(monkeypatch, autoscaler, came, mirrored):
    monkeypatch.setattr(pod_autoscalers, "LATE_SECONDS", 0)
    admitted, warning = await admitter(autoscaler).admit(came)
    assert (is_mirrored(admitted), f"{autoscaler['kind']} web" in warning) == (mirrored, not mirrored)


async def test_a_new_controllers_pod_waits_for_an_autoscaler_and_no_other_pod_does():
    webhook = admitter()
    first = asyncio.create_task(webhook.admit(owned(pod(APP))))
    for other in (pod(APP), owned(pod(APP), "Job/j"), owned(pod(APP, **OPTED_IN)), owned(pod(templates=[]))):
        await asyncio.sleep(0)
        await webhook.admit(other)
    assert not first.done()
    webhook.put(hpa(CPU))
    assert not is_mirrored((await first)[0])


async def test_a_pod_is_mirrored_again_once_its_autoscaler_reads_something_else(monkeypatch):
    monkeypatch.setattr(pod_autoscalers, "LATE_SECONDS", 0)
    assert is_mirrored((await admitter(hpa(CPU), hpa(AVERAGE)).admit(owned(pod(APP))))[0])


LIMITED = container("app", SIZE, {"cpu": "2"}, ["t"])
BARE = container("app", claims=["t"])
QUOTAS = {
    "no-limit": ({"limits.cpu": "2"}, {}, pod(APP), False),
    "a-limit": ({"limits.cpu": "2"}, {}, pod(LIMITED), True),
    "another-limit": ({"limits.memory": "2Gi"}, {}, pod(LIMITED), False),
    "an-init-container-with-none": ({"limits.cpu": "2"}, {}, pod(LIMITED, init=[container("init")]), False),
    "opted-in": ({"limits.cpu": "2"}, {}, pod(APP, **OPTED_IN), True),
    "out-of-scope": ({"limits.cpu": "2"}, {"scopes": ["Terminating"]}, pod(APP), True),
    "a-request-that-claims-make": ({"requests.cpu": "8", "cpu": "8"}, {}, pod(BARE), True),
    "a-request-that-nothing-makes": ({"memory": "1Gi"}, {}, pod(BARE), False),
    "not-insisted-on": ({"limits.ephemeral-storage": "1Gi", "requests.a.io/dra.cpu": "1"}, {}, pod(BARE), True),
}


@pytest.mark.parametrize(("hard", "spec", "came", "mirrored"), QUOTAS.values(), ids=QUOTAS)
async def test_no_figure_gets_a_pod_past_a_quota_that_would_refuse_it(hard, spec, came, mirrored):
    admitted, warning = await admitter(quota("q", hard, "default", **spec)).admit(came)
    assert (is_mirrored(admitted), "ResourceQuota q" in warning) == (mirrored, not mirrored)
