"""The findings that a sandbox cannot give, as it has no pods to reach."""

import pytest
from prometheus_client.samples import Sample

from extender.cache.cluster import Cluster
from extender.cli import doctor
from extender.doctor.facts import Facts
from extender.kube.installation import Installation
from extender.sandbox import objects
from policy.config import settings
from policy.model import kinds
from tests.support.builders import DRIVER, allocated, published, running, with_devices

CALLING = "profiles: [{schedulerName: ours}]\nextenders: [{}]"
WEBHOOK = {"webhooks": [{"clientConfig": {"caBundle": "eA=="}}]}


def finding(check, config=CALLING, pod=None, pods=(), made=(), minor=37, policy="version: 1", **facts):
    cluster = Cluster(settings.parse_policy(policy.encode()), minor=minor)
    for raw in made:
        kind = kinds.BY_NAME[raw["kind"]]
        cluster.stores[kind.name].put(kind.key(raw["metadata"]), kind.parse(raw))
    for parsed in map(kinds.POD.parse, [pod] if pod else pods):
        cluster.pods.put(parsed.uid, parsed)
    installed = Installation("home", {"scheduler.yaml": config, "policy.yaml": policy} if config else {})
    (found,) = doctor.run(Facts(installed, 1000, **facts), cluster, (check,))
    return found["status"], found["message"] + found["fix"]


@pytest.mark.parametrize(
    ("metrics", "status", "text"),
    [
        ({"verb_duration_seconds_count": 3, "binds_total": 1}, "ok", "answered 1 binds"),
        ({"pods_bound_total": 2}, "fail", "bound 2 pods without calling"),
        ({"observing": 1, "verb_duration_seconds_count": 3}, "warn", "extender.observe=false"),
        ({"binds_total": 0}, "warn", "not been called yet"),
    ],
)
def test_whether_the_leader_is_called(metrics, status, text):
    samples = [Sample(f"dra_extender_{name}", {"scheduler": "ours"}, value) for name, value in metrics.items()]
    found, said = finding("calls", extender_metrics=samples)
    assert (found, text in said) == (status, True)


@pytest.mark.parametrize(("created", "status"), [("00:01:00", "fail"), ("00:16:30", "warn")])
def test_a_pod_that_the_scheduler_has_long_left_untried_is_a_failure(created, status):
    pod = objects.pod("p", scheduler="ours")
    pod["metadata"]["creationTimestamp"] = f"1970-01-01T{created}Z"
    assert finding("calls", pod=pod)[0] == status


def test_the_emergency_exit_is_a_failure_and_a_webhook_alone_needs_no_leader():
    assert finding("calls", "profiles: [{schedulerName: ours}]")[0] == "fail"
    assert [finding(check, "", webhook=WEBHOOK)[0] for check in ("leader", "calls", "webhook")] == ["ok"] * 3


@pytest.mark.parametrize(("error", "status"), [("no endpoints available", "fail"), ("forbidden", "warn")])
def test_a_webhook_that_does_not_answer(error, status):
    assert finding("webhook", webhook=WEBHOOK, webhook_error=error)[0] == status


@pytest.mark.parametrize(("value", "status"), [(None, "warn"), ("true", "warn"), ("false", "ok")])
def test_karpenter_must_not_ignore_claims(value, status):
    container = {"image": "karpenter/controller:1", "env": [{"name": "IGNORE_DRA_REQUESTS", "value": value}]}
    assert finding("autoscalers", autoscalers=[container])[0] == status


@pytest.mark.parametrize(
    ("args", "namespace", "status"),
    [
        (["--scheduler-name=ours"], "team", "warn"),
        (["--scheduler-name=ours"], "kube-system", "ok"),
        (["--scheduler-name=ours", "--route-all"], "team", "ok"),
        (["--scheduler-name=ours", "--route-all", "--observe"], "team", "warn"),
        ([], "team", "ok"),
    ],
)
def test_routing_only_claims_is_a_risk_where_pods_have_several_priorities(args, namespace, status):
    pods = [objects.pod("a"), objects.pod("b", priority=5, namespace=namespace)]
    assert finding("routing", pods=pods, webhook_pod={"spec": {"containers": [{"args": args}]}})[0] == status


GATE_ON = [Sample("kubernetes_feature_enabled", {"name": "ResourceHealthStatus"}, 1)]


def held(state):
    status = objects.health_status("a", f"{DRIVER}/n1/d0", state)
    return [*with_devices(objects.device("d0")), allocated("a", "d0"), running("a", claims=["a"], status=status)]


@pytest.mark.parametrize(
    ("minor", "metrics", "advice"),
    [(36, GATE_ON, "Use a driver that streams"), (35, [], "Turn on Resource"), (34, [], "ContainerCreating")],
)
def test_reports_that_are_all_unknown_are_no_source(minor, metrics, advice):
    status, said = finding("health-sources", made=held("Unknown"), minor=minor, server_metrics=metrics)
    assert (status, advice in said) == ("warn", True)


def test_what_the_health_gate_breaks_on_134():
    assert "ContainerCreating" in finding("known-bugs", made=held("Healthy"), minor=34, server_metrics=GATE_ON)[1]


def test_devices_that_are_broken_or_held_twice(offline):
    twice = [*held("Healthy"), allocated("b", "d0"), running("b", claims=["b"])]
    found = [finding("devices", made=made) for made in (held("Healthy"), held("Unhealthy"), twice)]
    assert [status for status, _ in found] == ["ok", "warn", "fail"]
    assert ("d0 on node n1" in found[1][1], "default/a and default/b" in found[2][1]) == (True, True)
    assert "HELD TWICE" in offline.run("devices", objects=twice).stdout


def scheduler(tag, *args):
    return {"spec": {"containers": [{"name": "kube-scheduler", "image": f"kube-scheduler:{tag}", "args": list(args)}]}}


@pytest.mark.parametrize(
    ("minor", "gate", "stage", "on_server", "given", "status"),
    [
        (36, "GangScheduling", "ALPHA", 1, "", "fail"),
        (36, "GangScheduling", "ALPHA", 1, "true", "ok"),
        (36, "GangScheduling", "ALPHA", 0, "true", "ok"),
        (36, "WorkloadAwarePreemption", "ALPHA", 1, "", "fail"),
        (37, "DRANodeAllocatableResources", "BETA", 0, "", "fail"),
        (38, "DRANodeAllocatableResources", "BETA", 0, "", "warn"),
        (37, "SchedulerPopFromBackoffQ", "BETA", 1, "false", "ok"),
        (38, "SchedulerPopFromBackoffQ", "BETA", 1, "", "warn"),
        (38, "SchedulerPopFromBackoffQ", "", 1, "", "ok"),
    ],
)
def test_the_schedulers_gates(minor, gate, stage, on_server, given, status):
    samples = [Sample("kubernetes_feature_enabled", {"name": gate, "stage": stage}, on_server)]
    pod = scheduler(f"v1.{minor}.0", *([f"--feature-gates={gate}={given}"] if given else []))
    assert finding("gates", minor=minor, server_metrics=samples, scheduler=pod)[0] == status


def test_a_newer_kubernetes_is_only_a_warning():
    assert finding("versions", minor=40, scheduler=scheduler("v1.37.0"))[0] == "warn"


@pytest.mark.parametrize(("pack", "status"), [("[]", "ok"), (f"[a.io, {DRIVER}]", "ok"), ("[a.io, b.io]", "warn")])
def test_packing_needs_a_driver_that_publishes_devices(pack, status):
    found, said = finding("policy", made=held("Healthy"), policy=f"version: 1\nscoring: {{pack: {pack}}}")
    assert (found, DRIVER in said) == (status, status == "warn")


def test_two_gates_are_off_although_they_are_beta():
    gates = [("GenericWorkload", 0), ("DRAWorkloadResourceClaims", 0), ("DRAPrioritizedList", 1)]
    samples = [Sample("kubernetes_feature_enabled", {"name": name, "stage": "BETA"}, on) for name, on in gates]
    assert finding("gates", server_metrics=samples, scheduler=scheduler("v1.37.0"))[0] == "ok"


@pytest.mark.parametrize(
    ("program", "args", "status"), [("36", (), "warn"), ("36", ("--emulated-version=1.35",), "ok"), ("35", (), "fail")]
)
def test_a_scheduler_may_have_the_version_of_a_server_that_emulates_an_older_one(program, args, status):
    facts = {"version": {"minor": program}, "scheduler": scheduler("v1.36.2", *args)}
    assert finding("versions", minor=35, **facts)[0] == status


@pytest.mark.parametrize(
    ("name", "webhook", "status"), [("cpu", WEBHOOK, "warn"), ("cpu", {}, "ok"), ("a/b", WEBHOOK, "ok")]
)
def test_kueues_mapping_that_charges_twice(name, webhook, status):
    kueue = {"resources": {"deviceClassMappings": [{"name": name, "deviceClassNames": ["dra.cpu"]}]}}
    assert finding("kueue", kueue=kueue, webhook=webhook)[0] == status


@pytest.mark.parametrize(("name", "status"), [("dra.memory", "ok"), ("dra.memory-incomplete-pool", "warn")])
def test_an_incomplete_pool_is_named(name, status):
    found, said = finding("pools", made=published(name))
    assert (found, "dra.memory/n0" in said) == (status, status == "warn")
