import json

import pytest
from kubernetes.utils import parse_quantity

from extender.sandbox import objects
from policy.model.claim_statuses import ANNOTATION, FIELD
from tests.support.builders import DATA, DRIVER, allocated, cpu_device, running, sample, with_devices

CASES = json.loads((DATA / "accounting.json").read_text())
MIRRORED = {
    "drivers": [
        {
            "name": DRIVER,
            "accounting": "mirrored",
            "nodeAllocatableResources": cpu_device("", 2)["nodeAllocatableResources"],
        }
    ]
}


def by_value(document, key=""):
    if isinstance(document, dict):
        return {k: by_value(v, k) for k, v in document.items()}
    if isinstance(document, list):
        return [by_value(item, key) for item in document]
    is_amount = key in ("quantity", "perPod", "perContainer", "cpu", "memory") or key.startswith("hugepages-")
    return parse_quantity(document) if is_amount else document


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_case(offline, case):
    result = offline.run("explain", "default/subject", "-o", "json", objects=case["objects"])
    (node,) = (node for node in json.loads(result.stdout)["nodes"] if node["name"] == "n1")
    assert by_value({key: node[key] for key in case["expect"]}) == by_value(case["expect"]), case["why"]
    assert result.exit_code == (0 if case["expect"]["fits"] else 1)


@pytest.mark.parametrize("published", [True, False], ids=["as-published", "gate-off"])
@pytest.mark.parametrize(
    ("name", "pod", "total"),
    [
        ("dra-cpu-grouped", "solver", {"cpu": "4", "memory": "1Gi"}),
        ("dra-cpu-individual", "poller", {"cpu": "2001m", "memory": "512Mi"}),
        ("dra-memory", "router", {"cpu": "1", "hugepages-2Mi": "512Mi", "memory": "2Gi"}),
        ("example-cpu", "cruncher", {"cpu": "3"}),
        ("example-gpu", "render", {}),
        ("nri-topology-aware", "feeder", {"cpu": "3", "memory": "256Mi"}),
        ("nvidia-gpu", "trainer", {"cpu": "2", "memory": "8Gi"}),
    ],
)
def test_a_real_drivers_pod_costs_what_its_sample_says(offline, name, pod, total, published):
    found = sample(name)
    for device in () if published else (d for o in found if o["kind"] == "ResourceSlice" for d in o["spec"]["devices"]):
        device.pop("nodeAllocatableResources", None)
        device.pop("nodeAllocatableResourceMappings", None)
    if pod == "poller" and not published:
        total = total | {"cpu": "2"}  # The preset takes its 1m to mirror part of the claim.
    verdict = offline.explain(*found, pod=pod)
    assert (verdict["requests"], verdict["reason"]) == (total, None)


def container(name, cpu, *claims, **more):
    return {"name": name, "resources": {"requests": {"cpu": cpu}, "claims": [{"name": c} for c in claims]}, **more}


@pytest.mark.parametrize(
    ("spec", "total", "recorded"),
    [
        pytest.param({"containers": [container("x", 4, "a")]}, "6", {"b": "2"}, id="mirrored"),
        pytest.param({"containers": [container("x", 1, "a")]}, "6", {"a": "3", "b": "2"}, id="partly"),
        pytest.param({"containers": [container("x", 4)]}, "10", {"a": "4", "b": "2"}, id="not-named"),
        pytest.param(
            {"containers": [container("x", 5, "b", "a")]}, "6", {"b": "1"}, id="each-request-once-in-name-order"
        ),
        pytest.param({"containers": [container("x", 9, "a", "b")]}, "9", {}, id="more-than-the-claims"),
        pytest.param(
            {
                "containers": [container("x", 1, "a")],
                "initContainers": [container("s", 3, "a", restartPolicy="Always")],
            },
            "6",
            {"b": "2"},
            id="sidecars-offset",
        ),
        pytest.param(
            {"containers": [container("x", 0)], "initContainers": [container("i", 4, "a")]},
            "10",
            {"a": "4", "b": "2"},
            id="init-containers-do-not",
        ),
    ],
)
def test_mirroring(offline, spec, total, recorded):
    pod = objects.pod("subject", claims=["a", "b"], **spec)
    setting = with_devices(*map(objects.device, "xyz"))
    verdict = offline.explain(*setting, allocated("a", "x", "y"), allocated("b", "z"), pod, policy=MIRRORED)
    assert verdict["requests"] == {"cpu": total}
    assert {e["resourceClaimName"]: e["mapping"][0]["quantity"] for e in verdict["statuses"]} == recorded


def test_a_slices_own_mapping_beats_a_rule_and_is_additive(offline):
    pod = objects.pod("subject", 3, claims=["a"])
    assert offline.explain(*with_devices(cpu_device("x", 3)), allocated("a", "x"), pod, policy=MIRRORED)[
        "requests"
    ] == {"cpu": "6"}


def test_each_key_comes_from_the_first_rule_that_sets_it_and_presets_come_last(offline):
    double = {"nodeAllocatableResources": {"cpu": {"mapping": {"deviceMultiplier": 2}}}}
    rules = [{"name": "dra.cpu", "selector": 'device.attributes["dra.cpu"].big', **double}]
    setting = with_devices(objects.device("big", {"big": True}), objects.device("bare"), driver="dra.cpu")
    held = [*setting, allocated("a", "big", "bare", driver="dra.cpu"), objects.pod("subject", 1, claims=["a"])]
    assert offline.explain(*held, policy={"drivers": rules})["requests"] == {"cpu": "3"}
    additive = [*rules, {"name": "dra.cpu", "accounting": "additive"}]
    assert offline.explain(*held, policy={"drivers": additive})["requests"] == {"cpu": "4"}


def entry(claim, cpus):
    return {"resourceClaimName": claim, "mapping": [{"name": "cpu", "quantity": str(cpus)}]}


@pytest.mark.parametrize(
    ("device", "status", "annotation", "claimed"),
    [
        pytest.param("x", [entry("a", 5)], [entry("a", 9)], "5", id="status-first"),
        pytest.param("x", [], [entry("a", 1)], "3", id="then-the-allocation"),
        pytest.param("gone", [], [entry("a", 9)], "9", id="then-the-annotation"),
        pytest.param("gone", [], [entry("other", 9)], "0", id="never-for-a-claim-it-does-not-hold"),
        pytest.param("gone", [], [entry("a", -9)], "0", id="nonsense-counts-as-nothing"),
    ],
)
def test_a_bound_pods_charge(offline, device, status, annotation, claimed):
    pod = running(
        "p", claims=["a"], status={FIELD: status}, metadata={"annotations": {ANNOTATION: json.dumps(annotation)}}
    )
    (node,) = offline.json("nodes", objects=[*with_devices(cpu_device("x", 3)), allocated("a", device), pod])["nodes"]
    assert node["resources"]["cpu"]["claimed"] == claimed


def test_memory_stays_counted_when_its_driver_renames_every_device(offline):
    claim = allocated("a", "memory-oldone", driver="dra.memory", consumedCapacity={"size": "2Gi"})
    (node,) = offline.json("nodes", objects=[*sample("dra-memory"), claim, running("p", claims=["a"])])["nodes"]
    assert node["resources"]["memory"]["claimed"] == "2Gi"


def test_amounts_are_exact_and_rounded_once(offline):
    devices = [cpu_device(f"d{n}", "0.0001") for n in range(11)]
    pod = objects.pod("subject", "0.1", claims=["a"])
    verdict = offline.explain(*with_devices(*devices), allocated("a", *(d["name"] for d in devices)), pod)
    assert (verdict["requests"], verdict["statuses"][0]["mapping"][0]["quantity"]) == ({"cpu": "102m"}, "1100u")
