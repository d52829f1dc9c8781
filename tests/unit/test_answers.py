"""What the commands say of pods that Kubernetes will not start, and of why."""

import pytest

from extender.sandbox import objects
from tests.support.builders import DRIVER, allocated, published, running, subject_claiming, with_devices
from tests.support.cluster import budget, quota, taint_rule

DEVICES = f"{DRIVER}.deviceclass.resource.k8s.io/devices"
CLAIMS = "count/resourceclaims.resource.k8s.io"
BIG = objects.selectors(f'device.attributes["{DRIVER}"].model == "big"')


def gpus(count, node="n1", model="big", **spec):
    return with_devices(*(objects.device(f"d{n}", {"model": model}) for n in range(count)), node=node, **spec)


def request(count=1, name="r", **more):
    return objects.request(DRIVER, count, name, **more)


def everything(**more):
    return {"name": "r", "exactly": {"deviceClassName": DRIVER, "allocationMode": "All", **more}}


def either(*counts):
    return {"name": "r", "firstAvailable": [{"name": f"o{n}", "deviceClassName": DRIVER, "count": n} for n in counts]}


def holder(name, *devices, node="n1"):
    return [allocated(name, *devices, node=node), running(name, node=node, claims=[name])]


def from_template(*requests, name="subject", **more):
    return [objects.template("t", *requests), objects.pod(name, templates=["t"], **more)]


def incomplete(node):
    return gpus(8, node, pool={"name": node, "generation": 1, "resourceSliceCount": 2})


def test_each_kind_of_shortage_has_its_own_row(offline):
    cluster = [*subject_claiming(request(8, selectors=BIG))]
    for n in range(10):
        cluster += [objects.node(f"none-{n}"), *gpus(8, f"model-{n}", "small"), *gpus(4, f"few-{n}")]
        cluster += [*gpus(8, f"taken-{n}"), *holder(f"h{n}", "d0", node=f"taken-{n}"), *incomplete(f"part-{n}")]
        cluster += [*gpus(8, f"broken-{n}"), taint_rule(f"r{n}", {"pool": f"broken-{n}", "device": "d0"})]
        cluster += holder(f"b{n}", "d1", node=f"broken-{n}")
    rows = offline.run("explain", "subject", "--no-headers", objects=cluster).stdout.splitlines()
    assert {row.split("-")[0]: row.partition("NoDevices: ")[2] for row in rows} == {
        "none": f"the node has no devices of {DRIVER}",
        "model": f"none of the 8 devices of {DRIVER} matches the selectors",
        "few": f"{DRIVER}: needs 8, 4 free, of only 4",
        "taken": f"{DRIVER}: needs 8, 7 free, 1 taken; default/h0 holds 1",
        "part": f"{DRIVER}: needs 8, 0 free, 8 in an incomplete pool",
        "broken": f"{DRIVER}: needs 8, 6 free, 1 broken or tainted, 1 taken; default/b0 holds 1",
    }


def test_like_requests_are_summed_and_the_nearest_alternative_counts(offline):
    cluster = [*gpus(4), *holder("h", "d0", "d1")]
    found = [
        offline.explain(*cluster, *subject_claiming(*requests))["shortage"]
        for requests in ([request(2), request(1, "s")], [either(8, 3)])
    ]
    assert found == [{"cause": "Taken", "needs": 3, "free": 2, "holders": [{"holder": "default/h", "devices": 2}]}] * 2


@pytest.mark.parametrize(
    ("faulty", "asked", "said"),
    [
        (incomplete("bad"), {}, "pool test.example.com/bad is incomplete"),
        (gpus(33, "bad"), {}, "33 devices"),
        (
            with_devices(*(objects.device(m, {"model": m}) for m in "ab"), node="bad"),
            {"constraints": [{"matchAttribute": f"{DRIVER}/model"}]},
            "constraint",
        ),
    ],
)
def test_an_error_on_one_node_stops_the_pod_everywhere_unless_the_node_is_ruled_out_first(offline, faulty, asked, said):
    cluster = [*gpus(2), *faulty, *subject_claiming(everything(), cpu=1, **asked)]
    report = offline.json("explain", "subject", "--node=n1", objects=cluster)
    assert (said in report["nodes"][0]["message"], report["placeable"], report["room"]) == (True, False, 0)
    (failing,) = offline.json("explain", "subject", "--node=bad", objects=cluster)["nodes"]
    assert (said in failing["message"], failing["shortage"]) == (True, None)
    assert offline.json("explain", "subject", objects=[*cluster, running("full", 16, "bad")])["placeable"]


@pytest.mark.parametrize(
    ("hard", "asked", "room"),
    [
        ({DEVICES: "7"}, request(2), 3),
        ({DEVICES: "7"}, either(4, 1), 1),
        ({DEVICES: "32"}, everything(), 0),
        ({CLAIMS: "3"}, request(), 2),
        ({"requests.example.com/gpu": "2"}, request(), 1),
    ],
)
def test_kubernetes_own_quota_on_claims_limits_the_room_and_shows_in_usage(offline, hard, asked, room):
    extended = objects.device_class(DRIVER, extendedResourceName="example.com/gpu")
    cluster = [*gpus(16), extended, objects.claim("unused", request()), quota("q", hard, "default")]
    assert offline.json("explain", "subject", objects=[*cluster, *from_template(asked)])["room"] == room
    (line,) = offline.json("usage", objects=cluster)["namespaces"][0]["quotas"]
    assert (line["resource"], line["used"]) == (*hard, "1")


def test_a_pod_made_again_gives_its_claims_quota_back(offline):
    status = {"resourceClaimStatuses": [{"name": "t", "resourceClaimName": "own"}]}
    cluster = [*gpus(2), *gpus(2, "n2"), allocated("own", "d0"), running("p", templates=["t"], status=status)]
    cluster += [quota("q", {DEVICES: "1"}, "default")]
    for count, stranded in ((1, 0), (2, 1)):
        report = offline.json("drain-check", "n1", objects=[*cluster, objects.template("t", request(count))])
        assert len(report["stranded"]) == stranded


def test_objects_with_the_same_generated_name_are_distinct(offline):
    pods = [running("", 6) | {"metadata": {"generateName": "w-"}} for _ in range(2)]
    assert offline.json("nodes", objects=[objects.node("n1"), *pods])["nodes"][0]["resources"]["cpu"]["free"] == "4"
    assert offline.explain(objects.node("n1"), *pods, pod="w-")["fits"]


def template_of(count):
    return {"spec": objects.pod("-", templates=[f"gpus-{count}"])["spec"]}


SMALL, LARGE = template_of(1), template_of(4)
OPERATORS = {
    "JobSet": {
        "replicatedJobs": [{"name": n, "template": {"spec": {"template": t}}} for n, t in (("a", SMALL), ("b", LARGE))]
    },
    "LeaderWorkerSet": {"leaderWorkerTemplate": {"leaderTemplate": SMALL, "workerTemplate": LARGE}},
    "MPIJob": {"mpiReplicaSpecs": {"Launcher": {"template": SMALL}, "Worker": {"template": LARGE}}},
    "PyTorchJob": {"pytorchReplicaSpecs": {"Master": {"template": SMALL}, "Worker": {"template": LARGE}}},
    "RayJob": {
        "rayClusterSpec": {
            "headGroupSpec": {"template": SMALL},
            "workerGroupSpecs": [{"groupName": "g", "template": LARGE}],
        }
    },
}


@pytest.mark.parametrize("kind", OPERATORS)
@pytest.mark.parametrize(("devices", "code"), [(2, 1), (4, 0)])
def test_each_template_of_an_operators_workload_is_judged(offline, kind, devices, code):
    workload = {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "w"}, "spec": OPERATORS[kind]}
    cluster = [*gpus(devices), workload, *(objects.template(f"gpus-{n}", request(n)) for n in (1, 4))]
    report = offline.json("explain", f"{kind.lower()}s.example.com/w", objects=cluster)
    assert [one["placeable"] for one in report["templates"]] == [True, not code]
    result = offline.run("explain", f"{kind}/w", objects=cluster)
    assert (result.exit_code, result.stdout.count("Template "), report["nodes"][0]["fits"]) == (code, 2, not code)


def real(pod, failure=None):
    pod["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    conditions = [{"type": "PodScheduled", "status": "False", "message": failure}] if failure else []
    return pod | {"status": {"conditions": conditions}}


GATED = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}


@pytest.mark.parametrize(
    ("pod", "said"),
    [
        (real(objects.pod("p", **GATED), "blocked by gates"), "scheduling gate kueue.x-k8s.io/admission"),
        (real(objects.pod("p", scheduler="typo")), "Scheduler typo has not tried it, for 2"),
        (real(objects.pod("p"), "1 node(s) had no available disk"), "says: 1 node(s) had no available disk"),
        (real(objects.pod("p", 99), "1 Insufficient cpu, counting claims"), "fits 0 of 1"),
    ],
)
def test_explain_leads_with_what_stops_a_real_pod_now(offline, pod, said):
    assert said in offline.run("explain", "p", objects=[objects.node("n1"), pod]).stdout.splitlines()[0]


def test_pending_groups_pods_by_cause_with_the_largest_first(offline):
    cluster = [*gpus(2), *holder("h", "d0", "d1"), *(objects.node(f"plain-{n}") for n in range(5))]
    cluster += [objects.template("t", request()), objects.template("bad", objects.request("nothing"))]
    cluster += [real(objects.pod(f"gpu-{n}", templates=["t"]), "no") for n in range(4)]
    cluster += [real(objects.pod(f"cpu-{n}", 20 + n), "no") for n in range(3)]
    cluster += [real(objects.pod(f"gated-{n}", 99, **GATED)) for n in range(2)]
    cluster += [real(objects.pod("a", claims=["gone"])), real(objects.pod("b", templates=["bad"]))]
    cluster += [real(objects.pod("c", 99, scheduler="typo")), real(objects.pod("d"), "odd")]
    assert [(group["cause"], len(group["pods"])) for group in offline.json("pending", objects=cluster)["groups"]] == [
        ("the devices are taken", 4),
        ("Insufficient cpu", 3),
        ("scheduling gate kueue.x-k8s.io/admission", 2),
        ("NoDevices: the DeviceClass nothing is missing", 1),
        ("fits now, but scheduler dra-extender has refused it", 1),
        ("not tried by scheduler typo", 1),
        ("the ResourceClaim default/gone is missing", 1),
    ]


def allowing(count, name="b"):
    return budget(name, {"app": "a"}) | {"status": {"disruptionsAllowed": count}}


@pytest.mark.parametrize(
    ("budgets", "elsewhere", "owned", "blocked"),
    [
        ([allowing(0)], 16, True, 3),
        ([allowing(1)], 16, True, 0),
        ([allowing(1)], 16, False, 2),
        ([allowing(1)], 2, True, 2),
        ([allowing(9), allowing(9, "c")], 16, True, 3),
        ([budget("b", {"app": "a"}, minAvailable="100%")], 16, True, 3),
        ([budget("b", {"app": "a"}, minAvailable=2)], 16, True, 0),
        ([budget("b", {"app": "a"}, maxUnavailable="0")], 16, True, 3),
    ],
)
def test_a_drain_is_blocked_where_a_budget_would_never_fill_again(offline, budgets, elsewhere, owned, blocked):
    owner = {"ownerReferences": [{"kind": "ReplicaSet", "name": "rs", "controller": owned}]}
    pods = [running(f"p{n}", 1, labels={"app": "a"}, metadata=owner) for n in range(3)]
    cluster = [objects.node("n1"), objects.node("n2", elsewhere), *pods, *budgets]
    assert len(offline.json("drain-check", "n1", objects=cluster)["blocked"]) == blocked
    codes = [offline.run("drain-check", "n1", *flags, objects=cluster).exit_code for flags in ((), ("--strict",))]
    assert codes == [elsewhere < 3, bool(blocked)]


def test_nodes_says_what_is_free_only_on_cordoned_nodes(offline):
    cluster = [
        *gpus(2),
        *gpus(4, "n2"),
        objects.node("n2", 8) | {"spec": {"unschedulable": True}},
        running("p", 3, "n2"),
    ]
    said = offline.run("nodes", objects=cluster).stdout
    assert {line.split()[0] for line in said.splitlines() if "CORDONED" in line} == {"n2"}
    assert f"1 cordoned node: cpu 5, memory 64Gi, devices/{DRIVER} 4." in said


def test_a_taint_rule_with_no_selector_says_nothing_of_health(offline):
    (device,) = offline.json("devices", objects=[*gpus(1), taint_rule("r", None)])["devices"]
    assert device["health"] == "Unknown"


@pytest.mark.parametrize(
    ("name", "asked", "cost"),
    [
        ("cpu.example.com", {"capacity": {"requests": {"cpu.example.com/cpu": "3"}}}, {"cpu": "3"}),
        ("cpu.example.com-1.36-mapping", {"capacity": {"requests": {"cpu.example.com/cpu": "3"}}}, {"cpu": "3"}),
        ("dra.cpu-grouped-machine", {"capacity": {"requests": {"dra.cpu/cpu": "10"}}}, {"cpu": "10"}),
        ("dra.cpu-grouped-numanode", {"capacity": {"requests": {"dra.cpu/cpu": "10"}}}, {"cpu": "10"}),
        ("dra.cpu-grouped-socket", {"capacity": {"requests": {"dra.cpu/cpu": "10"}}}, {"cpu": "10"}),
        ("dra.cpu-individual", {"count": 5}, {"cpu": "5"}),
        ("dra.memory", {"selectors": "4Ki", "capacity": {"requests": {"size": "1Gi"}}}, {"memory": "1Gi"}),
        ("dra.memory", {"selectors": "2Mi", "capacity": {"requests": {"size": "3Mi"}}}, {"hugepages-2Mi": "4Mi"}),
        ("gpu.example.com", {"count": 2}, {}),
        ("gpu.example.com-partitions", {"count": 2}, {}),
        ("net.example.com", {}, {}),
    ],
)
def test_the_presets_price_what_real_drivers_publish(offline, name, asked, cost):
    slices = published(name)
    driver = slices[0]["spec"]["driver"]
    if size := asked.get("selectors"):
        asked = asked | {
            "selectors": objects.selectors(f'device.attributes["resource.kubernetes.io"].pageSize == "{size}"')
        }
    cluster = [objects.node("n0", 32, **{"hugepages-2Mi": "1Gi"}), *slices, objects.device_class(driver)]
    verdict = offline.explain(*cluster, *subject_claiming(objects.request(driver, **asked)))
    assert (verdict["fits"], verdict["requests"]) == (True, cost)
    assert offline.json("nodes", objects=cluster)["unmappedDrivers"] == []
