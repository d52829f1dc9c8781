import pytest

from extender.sandbox import objects
from policy.devices import quarantine
from policy.model import claims, classes
from policy.model.quarantines import Record, parse_device
from tests.support.builders import DRIVER, allocated, running, sample, with_devices
from tests.support.cluster import taint_rule

PLACEHOLDER = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "ResourceClaim",
    "metadata": {
        "name": "quarantine-188d700547d48db140d6",
        "namespace": "dra-extender",
        "labels": {"dra-extender/quarantine": "true"},
        "annotations": {
            "dra-extender/device": "test.example.com/n1/d0",
            "dra-extender/source": "pod",
            "dra-extender/message": "reported by pod default/old",
            "dra-extender/expires": "2030-01-01T00:00:00Z",
        },
    },
}


def states(offline, cluster, *flags, **inputs):
    return {d["device"]: d["health"] for d in offline.json("devices", *flags, objects=cluster, **inputs)["devices"]}


def test_nvidias_taints(offline):
    found = offline.json("devices", objects=sample("nvidia-gpu"))["devices"]
    assert [(d["health"], d["message"]) for d in found] == [
        ("Unhealthy", "tainted gpu.nvidia.com/xid=48:NoSchedule"),
        ("Healthy", "tainted gpu.nvidia.com/xid=31:None"),
        ("Unknown", "tainted gpu.nvidia.com/unmonitored:None"),
        ("Unknown", ""),
    ]
    identity = {
        "uuid": "GPU-7e15b3c8-94d2-6a0f-b871-3d5c29e4a100",
        "model": "NVIDIA A100-SXM4-80GB",
        "driverVersion": "580.95.5",
    }
    assert identity.items() <= found[0].items()
    assert [(holder["pod"], holder["node"]) for holder in found[0]["holders"]] == [("default/trainer", "n1")]


def test_a_device_that_has_left_its_slice_keeps_its_holder_and_identity(offline):
    cluster = [obj for obj in sample("example-gpu") if obj["kind"] != "ResourceSlice"]
    (found,) = offline.json("devices", objects=cluster)["devices"]
    assert (found["listed"], found["node"], found["model"], found["driverVersion"]) == (
        False,
        "n1",
        "LATEST-GPU-MODEL",
        "1.0.0",
    )


def test_filters(offline):
    cluster = [*sample("example-gpu"), *with_devices(objects.device("d0"), node="n2")]
    assert states(offline, cluster, "--health=unhealthy") == {"gpu-1": "Unhealthy"}
    assert states(offline, cluster, "--node=n2") == states(offline, cluster, f"--driver={DRIVER}") == {"d0": "Unknown"}


def test_it_says_what_is_not_counted_and_that_nothing_reports_health(offline):
    printed = offline.run("devices", objects=with_devices(objects.device("d0"))).output
    assert f"Not counted, as nothing says what their devices are worth: {DRIVER}" in printed
    assert "no health source" in printed


@pytest.mark.parametrize(
    ("resource_id", "unhealthy"),
    [
        (f"{DRIVER}/n1/d1", ["d1"]),
        ("k8s.test/device=d1", ["d1"]),
        ("k8s.test/claim=uid-d1", ["d1"]),
        ("k8s.test/claim=uid-d10", ["d10"]),
        ("k8s.test/cpu=claim-uid", []),
    ],
)
def test_a_reports_id_is_mapped_back_to_one_device(offline, resource_id, unhealthy):
    claim = allocated("c", "d1", "d10")
    claim["metadata"]["uid"] = "uid"
    pod = running("p", claims=["c"], status=objects.health_status("c", resource_id, "Unhealthy"))
    cluster = [*with_devices(objects.device("d1"), objects.device("d10")), claim, pod]
    assert list(states(offline, cluster, "--health=Unhealthy")) == unhealthy


def test_conditions_count_only_when_the_policy_asks(offline):
    claim = allocated("c", "d0")
    conditions = [{"type": "Ready", "status": "False"}]
    claim["status"]["devices"] = [{"driver": DRIVER, "pool": "n1", "device": "d0", "conditions": conditions}]
    cluster = [*with_devices(objects.device("d0")), claim]
    assert states(offline, cluster) == {"d0": "Unknown"}
    assert states(offline, cluster, policy={"drivers": [{"name": DRIVER, "unhealthyConditions": conditions}]}) == {
        "d0": "Unhealthy"
    }


@pytest.mark.parametrize(
    ("selector", "effect", "reason"),
    [
        ({}, "NoExecute", "DeviceTainted"),
        ({"driver": DRIVER, "pool": "n1", "device": "d0"}, "NoSchedule", "DeviceTainted"),
        ({"deviceClassName": DRIVER}, "NoSchedule", "DeviceTainted"),
        ({"device": "d1"}, "NoSchedule", None),
        (None, "NoSchedule", "DeviceTainted"),
        ({}, "None", None),
        ({}, "SomethingNew", None),
    ],
)
def test_taint_rules(offline, selector, effect, reason):
    cluster = [*with_devices(objects.device("d0")), allocated("c", "d0"), objects.pod("subject", claims=["c"])]
    assert offline.explain(*cluster, taint_rule("r", selector, effect))["reason"] == reason


@pytest.mark.parametrize(
    ("result", "reason"),
    [({"tolerations": [{"operator": "Exists"}]}, "DeviceUnhealthy"), ({"adminAccess": True}, None)],
)
def test_only_admin_access_bypasses_ill_health(offline, result, reason):
    cluster = [
        *with_devices(objects.device("d0")),
        allocated("c", "d0", **result),
        objects.pod("subject", claims=["c"]),
    ]
    assert (
        offline.explain(*cluster, policy={"drivers": [{"name": DRIVER, "unhealthySelector": "true"}]})["reason"]
        == reason
    )


def test_the_stored_form_of_a_quarantine_is_read_whole(offline):
    for parse in (claims.parse_claim, classes.parse_taint_rule):
        want = Record(parse_device(f"{DRIVER}/n1/d0"), "pod", "reported by pod default/old", 1893456000)
        assert parse(PLACEHOLDER).quarantine.record == want
    assert states(offline, [*with_devices(objects.device("d0")), PLACEHOLDER]) == {"d0": "Unhealthy"}


@pytest.mark.parametrize(
    ("maintenance", "fault", "end"), [(10, 20, 20), (20, 10, 20), (10, None, None), (None, 10, None)]
)
def test_a_fault_declared_during_maintenance_keeps_the_device_out_until_both_are_over(maintenance, fault, end):
    device = parse_device(f"{DRIVER}/n1/d0")
    written = quarantine.by_hand(
        Record(device, "fault", "xid", fault), Record(device, "maintenance", "fans", maintenance)
    )
    assert written == Record(device, "maintenance", "fans", end)
