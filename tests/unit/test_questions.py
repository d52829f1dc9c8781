"""An operator's questions, put to a cluster of 200 nodes."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from extender.sandbox import objects
from policy.devices import health, quarantine
from policy.devices.health import Finding
from policy.devices.pools import unlisted
from policy.model import label_selectors, matching, quarantines
from policy.model.fields import Malformed
from tests.support.builders import DATA, DRIVER, allocated, cpu_device, running, with_devices
from tests.support.cluster import budget, quota

LONG = "a-node-with-a-name-that-is-much-longer-than-any-terminal-is-wide-" + "x" * 100


@pytest.fixture(scope="module")
def fleet():
    """Each node has 8 CPUs, and 3 devices of 2. Pool a has 150 nodes with 1 CPU free, and pool b 50 with 4."""
    found = [objects.device_class(DRIVER), objects.template("t", objects.request(DRIVER))]
    for n in range(200):
        name, pool = f"n{n:03}", "a" if n < 150 else "b"
        devices = [cpu_device(f"d{d}", 2, {"uuid": f"GPU-{n}-{d}"}) for d in range(3)]
        found += [objects.node(name, 8, labels={"pool": pool}), objects.resource_slice(name, DRIVER, devices)]
        claim = allocated(f"c{n}", "d0", node=name)
        claim["metadata"]["namespace"] = pool
        pod = running(f"p{n}", 5 if pool == "a" else 2, name, claims=[f"c{n}"], namespace=pool, labels={"n": str(n)})
        found += [claim, pod]
    return found


def workload(kind, **pod):
    template = {"template": {"spec": objects.pod("x", **pod)["spec"]}}
    spec = {"jobTemplate": {"spec": template}} if kind == "CronJob" else template
    group = "batch" if kind.endswith("Job") else "apps"
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec}


def test_two_hundred_verdicts_make_a_screen_and_wide_lists_each(offline, fleet):
    setting = [*fleet, objects.pod("subject", templates=["t"])]
    lines = offline.run("explain", "subject", objects=setting).stdout.splitlines()
    assert len(lines) < 15
    assert lines[0] == "Pod default/subject fits 50 of 200 nodes."
    assert [line.split("   ")[0] for line in lines[3:5]] == [
        "n150, n151, n152 and 47 more",
        "n000, n001, n002 and 147 more",
    ]
    assert "Judged from the files alone. Add --kubeconfig or --context to lay them over a cluster." in lines
    assert (
        len(offline.run("explain", "subject", "-o", "wide", "--no-headers", objects=setting).stdout.splitlines()) == 200
    )


@pytest.mark.parametrize(
    ("pod", "more", "room", "limits"),
    [
        ({"cpu": 1}, [], 350, {"Insufficient cpu": 200}),
        (
            {"templates": ["t"]},
            [],
            100,
            {"Insufficient cpu": 150, "NoDevices: the claims cannot be allocated here": 50},
        ),
        ({"cpu": 1, "templates": ["t"]}, [], 50, {"Insufficient cpu": 200}),
        ({"cpu": 1, "nodeSelector": {"pool": "a"}}, [], 150, {"Insufficient cpu": 150}),
        (
            {"cpu": 1},
            [quota("q", {"cpu": "7"}, "default")],
            7,
            {"QuotaExceeded: cpu of quota q": 194, "Insufficient cpu": 6},
        ),
        ({"cpu": 9}, [], 0, {"Insufficient cpu": 200}),
    ],
)
def test_room_says_how_many_fit_and_what_stops_the_next(offline, fleet, pod, more, room, limits):
    setting = [*fleet, *more, objects.pod("subject", **pod)]
    report = offline.json("explain", "subject", objects=setting, policy={"quota": {"enforce": True}})
    assert (report["room"], report["roomLimits"]) == (room, limits)


def test_only_nodes_that_the_pod_may_use_count_for_the_summary_and_the_exit_status(offline):
    cordoned = objects.node("n2", labels={"pool": "a"}) | {"spec": {"unschedulable": True}}
    setting = [objects.node("n1"), cordoned, objects.pod("subject", 1, nodeSelector={"pool": "a"})]
    result = offline.run("explain", "subject", objects=setting)
    assert (result.exit_code, result.stdout.splitlines()[0]) == (
        1,
        "Pod default/subject fits 0 of 0 nodes. It may not use 2 more.",
    )
    assert [(n["fits"], n["eligible"]) for n in offline.json("explain", "subject", objects=setting)["nodes"]] == [
        (True, False)
    ] * 2


def test_a_bound_pod_is_judged_as_new(offline, fleet):
    pod = running("p0", 2, "n000", claims=["c0"], namespace="a", nodeSelector={"pool": "b"})
    nodes = offline.json("explain", "p0", "-n", "a", objects=[*fleet, pod])["nodes"]
    assert [node["name"] for node in nodes if node["fits"] and node["eligible"]] == [f"n{n}" for n in range(150, 200)]
    assert nodes[-1]["devices"] == [{"driver": DRIVER, "pool": "n199", "device": "d1"}]


@pytest.mark.parametrize(
    ("pod", "more", "cause"),
    [
        ({"cpu": 9, "priority": 9}, [], "the node is too small"),
        ({"cpu": 4}, [], "no pod of lower priority could be evicted"),
        ({"cpu": 4, "priority": 9, "preemptionPolicy": "Never"}, [], "the pod's preemptionPolicy is Never"),
        (
            {"cpu": 4, "priority": 9},
            [budget("b", {"a": "b"}, minAvailable=1)],
            "a PodDisruptionBudget protects the victims",
        ),
        ({"cpu": 8, "priority": 9}, [running("high", 1, priority=10)], "pods of lower priority hold too little"),
    ],
)
def test_explain_says_why_preemption_would_not_help(offline, pod, more, cause):
    setting = [objects.node("n1", 8), running("low", 6, labels={"a": "b"}), *more, objects.pod("subject", **pod)]
    assert f"Preemption would not help: {cause} (1 node)." in offline.run("explain", "subject", objects=setting).stdout


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        ("Deployment", "deploy"),
        ("Deployment", "deployments.apps"),
        ("StatefulSet", "sts"),
        ("DaemonSet", "ds"),
        ("ReplicaSet", "rs"),
        ("Job", "Job"),
        ("CronJob", "cj"),
    ],
)
def test_a_workload_is_judged_by_its_template(offline, kind, spelling):
    cordoned = objects.node("n1", 8) | {"spec": {"unschedulable": True}}
    runtime = {"kind": "RuntimeClass", "metadata": {"name": "vm"}, "overhead": {"podFixed": {"cpu": "1"}}}
    setting = [cordoned, runtime, workload(kind, cpu=2, runtimeClassName="vm")]
    verdict = offline.explain(*setting, pod=f"{spelling}/w")
    assert (verdict["requests"], verdict["eligible"]) == ({"cpu": "3"}, kind == "DaemonSet")


def test_a_pod_in_a_namespace_named_like_a_kind_wins(offline):
    setting = [objects.node("n1"), workload("Job", cpu=2), objects.pod("w", 5, namespace="job")]
    assert [offline.explain(*setting, pod=name)["requests"]["cpu"] for name in ("job/w", "jobs/w", "po/w")] == [
        "5",
        "2",
        "5",
    ]


def test_nodes_gives_devices_totals_and_totals_by_label(offline, fleet):
    report = offline.json("nodes", "--by", "pool", objects=fleet)
    assert [(g["name"], g["resources"]["cpu"]["free"], g["pods"]) for g in report["groups"]] == [
        ("a", "150", 150),
        ("b", "200", 50),
    ]
    assert report["totals"]["resources"]["cpu"]["claimed"] == "400"
    assert report["totals"]["devices"] == {DRIVER: {"total": 600, "allocated": 200, "withheld": 0, "free": 400}}


def test_nodes_and_explain_agree_on_what_is_free(offline):
    setting, policy = [objects.node("n1", 8), objects.pod("subject", 1)], {"reserve": {"cpu": "500m"}}
    cpu = offline.json("nodes", objects=setting, policy=policy)["nodes"][0]["resources"]["cpu"]
    assert (cpu["free"], cpu["kept"], offline.explain(*setting, policy=policy)["free"]["cpu"]) == (
        "7500m",
        "500m",
        "7500m",
    )


def test_kubectls_habits(offline, fleet):
    def rows(*args):
        return [line.split() for line in offline.run(*args, "--no-headers", objects=fleet).stdout.splitlines()]

    assert {row[0] for row in rows("nodes", "n007", "n199")} == {"n007", "n199"}
    assert len({row[0] for row in rows("nodes", "-l", "pool notin (a)")}) == 50
    assert [row[4] for row in rows("usage", "--sort-by=-total")] == ["1050", "200", "150", "50"]
    assert [row[1] for row in rows("devices", "gpu-7-1")] == [f"{DRIVER}/n007/d1"]
    assert (len(rows("devices", "-n", "b")), len(rows("devices", "-l", "pool=b"))) == (50, 150)
    assert "there is no column size" in offline.run("nodes", "--sort-by=size", objects=fleet).output


@pytest.mark.parametrize("command", ["nodes", "devices", "usage", "drain-check n1", "explain p"])
def test_yaml_says_what_json_does_and_a_piped_row_is_one_line(offline, command):
    setting = [
        *with_devices(cpu_device("d0", 2)),
        objects.node(LONG),
        allocated("c", "d0"),
        running("p", 1, claims=["c"]),
    ]
    as_yaml = yaml.safe_load(offline.run(*command.split(), "-o", "yaml", objects=setting).stdout)
    assert as_yaml == offline.json(*command.split(), objects=setting)
    rows = offline.run(*command.split(), "--no-headers", objects=setting).stdout.splitlines()
    assert rows and all(row[0] != " " and (LONG[:20] in row) == (LONG in row) for row in rows)


def test_usage_is_by_namespace_and_against_quotas(offline, fleet):
    setting = [*fleet, quota("q", {"requests.cpu": "150"}, "b"), quota("idle", {"cpu": "1"}, "c")]
    a, b, c = offline.json("usage", objects=setting)["namespaces"]
    assert (a["resources"]["cpu"], a["devices"]) == (
        {"requested": "750", "claimed": "300", "total": "1050"},
        {DRIVER: 150},
    )
    assert b["quotas"] == [{"name": "q", "resource": "cpu", "used": "200", "hard": "150", "exceeded": True}]
    assert (c["name"], c["pods"]) == ("c", 0)
    assert [
        (n["name"], n["pods"]) for n in offline.json("usage", "b", "-l", "n>197", objects=setting)["namespaces"]
    ] == [("b", 2)]


def test_drain_check_moves_pods_into_room_that_it_uses_up(offline, fleet):
    drained = [f"n{n}" for n in range(150, 180)]
    daemon = running("daemon", 0, "n150", metadata={"ownerReferences": [{"kind": "DaemonSet"}]})
    result = offline.run("drain-check", *drained, "-o", "json", objects=[*fleet, daemon])
    report = json.loads(result.stdout)
    assert sorted(move["to"] for move in report["moves"]) == [f"n{n}" for n in range(180, 200)]
    assert (result.exit_code, len(report["stranded"]), report["skipped"]) == (1, 10, 1)
    assert report["stranded"][0]["causes"] == {"Insufficient cpu": 170}
    assert offline.run("drain-check", "n150", objects=fleet).exit_code == 0
    assert offline.run("drain-check", "n999", objects=fleet).exit_code == 2


def test_maintenance_outlasts_any_report_and_gives_way_to_a_fault_only_when_its_time_is_up():
    device = quarantines.parse_device("d/p/x")
    record = quarantines.Record(device, health.MAINTENANCE, "firmware", 100)

    def after(state, now, record=record):
        info = unlisted(device, ())._replace(findings=(Finding(state, health.POD), *health.from_quarantine(record)))
        assert (info.health.state, info.fault.state) == (state, health.UNHEALTHY)
        return quarantine.count_down(quarantine.review(record, device, info), info, now, 60)

    assert [after(health.HEALTHY, 99), after(health.UNHEALTHY, 99), after(health.HEALTHY, 100)] == [
        record,
        record,
        None,
    ]
    assert after(health.UNHEALTHY, 100).source == health.POD
    assert after(health.UNKNOWN, 10**9, endless := replace(record, expires=None)) == endless


@pytest.mark.parametrize(
    ("text", "selects"),
    [
        ("", True),
        ("a=1", True),
        ("a==1, b", True),
        ("a!=1", False),
        ("!c,a in (2, 1)", True),
        ("b=", True),
        ("c", False),
    ],
)
def test_label_selectors(text, selects):
    assert matching.selects(label_selectors.parse(text), {"a": "1", "b": ""}) == selects


@pytest.mark.parametrize("text", ["a=1,", "a in 1", "a=b=c", "=1"])
def test_a_bad_label_selector_is_refused(text):
    with pytest.raises(Malformed, match="label selector"):
        label_selectors.parse(text)


def test_it_is_a_kubectl_plugin_and_completes():
    scripts = Path(sys.executable).parent
    assert "drain-check" in subprocess.check_output([scripts / "kubectl-dra_extender", "--help"], text=True)
    asking = {"_DRA_EXTENDER_COMPLETE": "bash_complete", "COMP_WORDS": "dra-extender dr", "COMP_CWORD": "1"}
    assert subprocess.check_output([scripts / "dra-extender"], env=asking, text=True) == "plain,drain-check\n"


def test_the_manuals_examples_are_what_the_commands_print(offline):
    manual = (DATA.parents[1] / "docs/commands.md").read_text()
    examples = re.findall(r"```console\n\$ dra-extender (.*?)\n(.*?)```", manual, re.DOTALL)
    assert len(examples) == 10
    for command, shown in examples:
        of_gpus = re.search("train|mpijob|pending|g1", command)
        cluster = DATA / ("questions-gpus.yaml" if of_gpus else "questions.yaml")
        assert offline.run(*command.split(), "-f", cluster).stdout.startswith(shown)
