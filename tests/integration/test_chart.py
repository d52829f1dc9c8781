"""What the chart renders, and what it refuses."""

import json
import re
import subprocess
from importlib.metadata import version

import pytest
import yaml

from extender.kube.api import STRATEGIC
from extender.sandbox import objects
from extender.sandbox.client import path_of, until
from policy.config import settings as policies
from policy.model import kinds
from policy.queue import backoff
from tests.integration.test_install import apply, container, scheduler_config
from tests.support import chart
from tests.support.builders import DATA

DIGEST = "sha256:" + "a" * 64
EXTRAS = ["networkPolicy.enabled=true", "monitoring.dashboard.enabled=true"]


def with_values(tmp_path, values, *settings):
    (path := tmp_path / "values.yaml").write_text(json.dumps(values))
    return chart.render(*settings, flags=[f"--values={path}"])


def policy_of(rendered):
    return policies.parse_policy(chart.only(rendered, "ConfigMap")["data"]["policy.yaml"].encode())


def test_with_no_value_set_all_pods_are_routed_and_quota_is_enforced():
    rendered = chart.load((chart.MANIFESTS / "install.yaml").read_text())
    (hook,) = chart.only(rendered, "MutatingWebhookConfiguration")["webhooks"]
    assert "matchConditions" not in hook
    assert {"--route-all", "--scheduler-name=dra-extender"} <= set(container(rendered, "webhook")["args"])
    policy = policy_of(rendered)
    assert (policy.enforces_quota, policy.victim_schedulers) == (True, {"default-scheduler"})


@pytest.mark.parametrize(
    ("values", "victims"),
    [
        ({"policy": {"preemption": {"devices": True}}}, {"default-scheduler"}),
        ({"policy": {"preemption": {"victimSchedulers": None}}}, {"default-scheduler"}),
        ({"extender": {"observe": True}}, {"default-scheduler"}),
        ({"policy": {"preemption": {"victimSchedulers": []}}}, set()),
        ({"policy": {"preemption": {"victimSchedulers": ["other"]}}}, {"other"}),
        ({"webhook": {"route": "claims"}}, set()),
        ({"webhook": {"enabled": False}}, set()),
        ({"webhook": {"observe": True}}, set()),
        ({"webhook": {"namespaceLabels": {"a": "b"}}}, set()),
        ({"mode": "selfManaged"}, set()),
    ],
)
def test_the_default_schedulers_pods_are_victims_only_where_all_pods_are_routed(tmp_path, values, victims):
    assert policy_of(with_values(tmp_path, values)).victim_schedulers == victims


def test_one_switch_observes_everything():
    rendered = chart.render("extender.observe=true", "admission.validate=true", "admission.mutate=true")
    assert all("--observe" in container(rendered, name)["args"] for name in ("extender", "webhook"))
    assert chart.only(rendered, "ValidatingAdmissionPolicyBinding")["spec"]["validationActions"] == ["Warn", "Audit"]
    assert "MutatingAdmissionPolicy" not in {obj["kind"] for obj in rendered}


def test_the_gpu_values_pack_every_accelerator_that_has_a_preset_and_their_comments_are_valid(tmp_path):
    path = chart.MANIFESTS / "chart/gpu.yaml"
    policy = policy_of(chart.render(flags=[f"--values={path}"]))
    accelerators = {rule.driver for rule in policy.rules if rule.driver.startswith(("gpu.", "tpu.", "gaudi."))}
    assert (policy.packed_drivers, policy.preempts_for_devices, policy.eviction.enabled) == (accelerators, True, True)
    assert (policy.consolidation.enabled, policy.hold_after) == (False, float("inf"))
    policy = policy_of(with_values(tmp_path, yaml.safe_load(re.sub(r"# (\w+: \{)", r"\1", path.read_text()))))
    assert (policy.consolidation.enabled, policy.hold_after) == (True, 1800)


RESTS = backoff.FEATURE_GATES
GANGS = "GangScheduling=true GenericWorkload=true"


@pytest.mark.parametrize(
    ("version", "served", "settings", "gates"),
    [
        ("1.34", "", "", RESTS),
        ("1.37", "", "scheduler.featureGates.SchedulerPopFromBackoffQ=true", "SchedulerPopFromBackoffQ=true"),
        ("1.37", "", "extender.enabled=false", ""),
        ("1.38", "", "", ""),
        ("1.38", "", "scheduler.image.tag=v1.37.2", RESTS),
        ("1.38", "", f"scheduler.featureGates.{RESTS}", RESTS),
        ("1.35", "v1alpha1/Workload", "", f"{GANGS} {RESTS}"),
        ("1.36", "v1alpha2/PodGroup", "", f"{GANGS} {RESTS}"),
        ("1.36", "v1alpha2/PodGroup", "scheduler.featureGates.GenericWorkload=false", f"GenericWorkload=false {RESTS}"),
        (
            "1.36",
            "",
            "scheduler.featureGates.WorkloadAwarePreemption=true",
            f"{GANGS} {RESTS} WorkloadAwarePreemption=true",
        ),
        ("1.37", "", "scheduler.featureGates.GangScheduling=true", f"GenericWorkload=true {RESTS}"),
    ],
)
def test_the_scheduler_gets_gates_that_its_version_starts_with(version, served, settings, gates):
    rendered = chart.render(*settings.split(), version=version, flags=[f"--api-versions=scheduling.k8s.io/{served}"])
    assert container(rendered, "kube-scheduler")["command"][2:] == [f"--feature-gates={g}" for g in gates.split()]


def test_the_extender_and_doctor_may_read_every_optional_kind_and_nobody_may_patch_a_pods_spec():
    def allowed(role, verb):
        rules = [rule for rule in role["rules"] if verb in rule["verbs"] and "resourceNames" not in rule]
        return {(g, r) for rule in rules for g in rule.get("apiGroups", []) for r in rule["resources"]}

    rendered = chart.render(flags=())
    for name in ("dra-extender", "dra-extender-doctor"):
        role = chart.named(rendered, "ClusterRole", name)
        assert {(kind.group, kind.plural) for kind in kinds.OPTIONAL} <= allowed(role, "list")
    for role in (obj for obj in rendered if obj["kind"].endswith("Role")):
        assert ("", "pods") not in allowed(role, "patch") | allowed(role, "update")


def test_the_policys_schema_is_current():
    assert chart.SCHEMA.read_text() == chart.values_schema(), "run `make manifests`"


@pytest.mark.parametrize(
    "setting",
    [
        "extender.obsreve=true",
        "replica=1",
        "scheduler.image.tags=1",
        "admission.validationActions={Deny,Warn}",
        "policy.quota.enforced=true",
        "policy.version=2",
        "policy.health.quarantineFor=5",
        "policy.reserve.gpu=1",
        "policy.reserve.cpu=lots",
        "policy.scoring.strategy=Most",
        "policy.drivers[0].selector=true",
        "policy.drivers[0].name=d,policy.drivers[0].nodeAllocatableResources.cpu.maping.deviceMultiplier=1",
    ],
)
def test_a_mistyped_key_or_value_is_refused(setting, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        chart.render(setting)
    assert "schema" in capfd.readouterr().err


def test_the_released_values_and_every_key_of_the_policy_are_taken(tmp_path):
    released = subprocess.run(
        ["git", "show", "0d0a4f7:manifests/chart/values.yaml"], cwd=chart.ROOT, capture_output=True
    )
    policy = yaml.safe_load((DATA / "policy.yaml").read_text())
    rendered = with_values(tmp_path, (yaml.safe_load(released.stdout) or {}) | {"policy": policy})
    assert yaml.safe_load(chart.only(rendered, "ConfigMap")["data"]["policy.yaml"]) == policy
    check = chart.only(rendered, "Job")
    assert yaml.safe_load(check["spec"]["template"]["metadata"]["annotations"]["policy"]) == policy


@pytest.mark.parametrize(
    ("version", "tag"), [("1.34", "v1.34.0"), ("1.35.2", "v1.35.2"), ("v1.36.1-gke.100", "v1.36.1")]
)
def test_the_schedulers_tag_follows_any_spelling_of_the_version(version, tag):
    assert container(chart.render(version=version), "kube-scheduler")["image"].endswith(f"/kube-scheduler:{tag}")


async def test_the_scheduler_takes_its_settings_and_packs_as_the_policy_does(cluster, tmp_path):
    scheduler = {
        "profile": {"percentageOfNodesToScore": 40, "plugins": {"score": {"disabled": [{"name": "ImageLocality"}]}}},
        "pluginArgs": {"NodeResourcesFit": {"ignoredResources": ["a.example.com/b"]}},
        "clientConnection": {"qps": 200, "burst": 400},
        "extraArgs": ["--v=2"],
    }
    policy = {"scoring": {"strategy": "MostAllocated"}}
    rendered = with_values(tmp_path, {"scheduler": scheduler, "policy": policy}, "extender.enabled=false")
    config = scheduler_config(rendered)
    assert (config["clientConnection"]["qps"], container(rendered, "kube-scheduler")["command"][-1]) == (200, "--v=2")
    assert config["profiles"][0]["pluginConfig"][0]["args"]["ignoredResources"] == ["a.example.com/b"]
    await cluster.cpu_nodes("n1", "n2", "n3")
    cluster.start_scheduler(config=config | {"leaderElection": {"leaderElect": False}})
    placed = [await cluster.place(f"p{n}", 2, requests={"memory": "8Gi"}) for n in range(3)]
    assert len({pod["spec"]["nodeName"] for pod in placed}) == 1


async def test_the_optional_objects_and_the_test_pod_are_valid(own_cluster, tmp_path):
    term = {"matchExpressions": [{"key": "infra", "operator": "Exists"}]}
    values = {
        "commonLabels": {"team": 7},
        "podLabels": {"a": "b", "app.kubernetes.io/name": "other"},
        "priorityClassName": "high",
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "extender": {"image": {"digest": DIGEST}},
        "policy": {"reserve": {"cpu": 1}},
    }
    rendered = with_values(tmp_path, values, *EXTRAS)
    apply(own_cluster, rendered, registers=True)
    for pod in (obj["spec"]["template"] for obj in rendered if obj["kind"] == "Deployment"):
        labels, spec = pod["metadata"]["labels"], pod["spec"]
        assert (labels["team"], labels["a"], spec["priorityClassName"]) == ("7", "b", "high")
        assert spec["containers"][-1]["image"].endswith(f"@{DIGEST}")
        assert spec["affinity"].keys() == {"nodeAffinity", "podAntiAffinity"}
    assert {"NetworkPolicy", "Pod", "Job"} <= {obj["kind"] for obj in rendered}
    (dashboard,) = (obj for obj in rendered if obj["metadata"]["name"] == "dra-extender-dashboard")
    assert dashboard["data"]["dra-extender.json"] == (chart.MANIFESTS / "grafana-dashboard.json").read_text()


def test_the_operators_objects_hold_our_alerts_and_select_both_deployments():
    rendered = chart.render(
        "monitoring.podMonitor.enabled=true", "monitoring.prometheusRule.enabled=true", "schedulerName=ours"
    )
    alerts = (chart.MANIFESTS / "alerts.yaml").read_text().replace('scheduler="dra-extender"', 'scheduler="ours"')
    assert chart.only(rendered, "PrometheusRule")["spec"] == yaml.safe_load(alerts)
    (selected,) = chart.only(rendered, "PodMonitor")["spec"]["selector"]["matchExpressions"]
    deployments = [obj for obj in chart.render(*EXTRAS) if obj["kind"] == "Deployment"]
    assert selected["values"] == [obj["spec"]["template"]["metadata"]["labels"][selected["key"]] for obj in deployments]


def test_the_webhook_can_be_reached_on_managed_clusters():
    settings = ("webhook.port=10250", "webhook.metricsPort=9999", "webhook.hostNetwork=true", "mode=webhookOnly")
    made = chart.render(*EXTRAS, *settings)
    pod = chart.only(made, "Deployment")["spec"]["template"]
    (own,) = pod["spec"]["containers"]
    assert {"--listen=:10250", "--metrics-listen=:9999"} <= set(own["args"])
    assert (pod["spec"]["hostNetwork"], pod["metadata"]["annotations"]["prometheus.io/port"]) == (True, "9999")
    assert chart.only(made, "Service")["spec"]["ports"][0]["targetPort"] == 10250
    assert chart.only(made, "NetworkPolicy")["spec"]["ingress"][0]["ports"][0]["port"] == 10250
    annotations = chart.only(made, "MutatingWebhookConfiguration")["metadata"]["annotations"]
    assert annotations == {"admissions.enforcer/disabled": "true"}


async def test_a_device_class_that_is_requested_with_no_limit_reaches_the_webhook(cluster):
    await cluster.cpu_nodes("n1")
    await cluster.start_webhook("--scheduler-name=ours")
    (hook,) = chart.only(chart.render("webhook.route=claims"), "MutatingWebhookConfiguration")["webhooks"]
    patch = {"webhooks": [{"name": hook["name"], "matchConditions": hook["matchConditions"]}]}
    await cluster.api.patch(path_of(cluster.webhooks[0]), patch, STRATEGIC)

    async def plain_pods_pass_by():
        before = await cluster.metric("webhook_admissions_total", cluster.extenders[0])
        await cluster.dry_run(objects.pod("plain", 1))
        return before == await cluster.metric("webhook_admissions_total", cluster.extenders[0])

    await until(plain_pods_pass_by, "the match condition to apply")
    pod = objects.pod("p", scheduler=None)
    pod["spec"]["containers"][0]["resources"] = {"requests": {"deviceclass.resource.kubernetes.io/dra.cpu": "2"}}
    spec = (await cluster.dry_run(pod))["spec"]
    assert (spec["schedulerName"], spec["resources"]["requests"]["cpu"]) == ("ours", "2")


def test_every_manifest_names_the_packages_version():
    texts = [chart.render_text(), *(path.read_text() for path in chart.MANIFESTS.glob("**/*.yaml"))]
    assert set(re.findall(r'image: "?dra-extender:([0-9.]+)', "".join(texts))) == {version("dra-extender")}


def test_prioritize_can_be_left_out_unless_the_policy_packs():
    assert "prioritizeVerb" in scheduler_config(chart.render())["extenders"][0]
    assert "prioritizeVerb" not in scheduler_config(chart.render("extender.prioritize=false"))["extenders"][0]
    with pytest.raises(subprocess.CalledProcessError):
        chart.render("extender.prioritize=false", "policy.scoring.pack={gpu.nvidia.com}")
