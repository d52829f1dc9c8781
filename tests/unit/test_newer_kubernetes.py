"""Newer allocator features, older API versions, and what real kubelets write."""

import json

import pytest
from structlog.testing import capture_logs

from extender.kube.statuses import StatusWriter
from extender.sandbox import objects
from policy.model import claim_statuses, kinds
from tests.support.builders import DRIVER, allocated, cpu_device, running, subject_claiming, with_devices

CPU = "dra.cpu"


def picks(verdict):
    return [device["device"] for device in verdict["devices"]]


def wanting(expression, count=1, **more):
    return subject_claiming(objects.request(DRIVER, count, selectors=objects.selectors(expression), **more))


@pytest.mark.parametrize(
    ("attributes", "wish", "expected"),
    [
        ([{"x": 1}, {}], {}, ["d0"]),
        ([{}, {"x": 1}], {}, None),
        ([{"x": 0}, {}, {"x": 1}], {}, None),
        ([{"x": 1}, {}], {"count": 2}, None),
        ([{"x": 1}, {}], {"allocationMode": "All"}, None),
    ],
)
def test_a_failing_selector_stops_the_allocator_only_if_it_gets_that_far(offline, attributes, wish, expected):
    devices = [cpu_device(f"d{n}", 1, found) for n, found in enumerate(attributes)]
    expression = f'device.attributes["{DRIVER}"].x == 1'
    verdict = offline.explain(*with_devices(*devices), *wanting(expression, **wish))
    assert (picks(verdict) or None, verdict["uncertain"]) == (expected, None)
    assert expected or f'the selector `{expression}` fails: no such key: "x"' in verdict["message"]


def test_a_taken_device_is_not_evaluated(offline):
    setting = [*with_devices(cpu_device("d0", 1), cpu_device("d1", 1, {"x": 1})), allocated("other", "d0")]
    assert picks(offline.explain(*setting, *wanting(f'device.attributes["{DRIVER}"].x == 1'))) == ["d1"]


@pytest.mark.parametrize("where", ["device", "slice", "request", "claim"])
def test_a_field_that_we_do_not_know_makes_the_pick_uncertain_and_the_node_pass(offline, where):
    def new(place):
        return {"novelty": True} if where == place else {}

    setting = with_devices(cpu_device("d0", 99, **new("device")), **new("slice"))
    claim, pod = subject_claiming(objects.request(DRIVER, **new("request")), **new("claim"))
    verdict = offline.explain(*setting, claim, pod)
    assert (verdict["fits"], verdict["uncertain"]) == (True, "a claim or a device has a field that we do not know")


@pytest.mark.parametrize(("held", "next_pick"), [(["a"], "d2"), (["a", "b"], "d1"), ([], "d3")])
def test_devices_on_one_counter_set_share_a_compatibility_group_or_have_none(offline, held, next_pick):
    def device(name, groups):
        uses = {"counterSet": "chip", "counters": {"m": {"value": "1"}}, "compatibilityGroups": groups}
        return cpu_device(name, 1, consumesCounters=[uses])

    devices = [device(f"d{n}", groups) for n, groups in enumerate([held, ["b"], ["a"], []])]
    counters = [{"name": "chip", "counters": {"m": {"value": "8"}}}]
    setting = [*with_devices(*devices, sharedCounters=counters), allocated("other", "d0")]
    assert picks(offline.explain(*setting, *subject_claiming(objects.request(DRIVER)))) == [next_pick]


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1beta1"])
@pytest.mark.parametrize("as_template", [False, True])
def test_each_api_version_gives_the_same_verdict(offline, version, as_template):
    node, listed, device_class = with_devices(cpu_device("d0", 1, {"x": 0}), cpu_device("d1", 3, {"x": 1}))
    request = objects.request(DRIVER, selectors=objects.selectors(f'device.attributes["{DRIVER}"].x == 1'))
    if version == "v1beta1":
        request = {"name": "r", **request["exactly"]}
        listed["spec"]["devices"] = [{"name": d.pop("name"), "basic": d} for d in listed["spec"]["devices"]]
    claim = (objects.template if as_template else objects.claim)("c", request)
    pod = objects.pod("subject", **{"templates" if as_template else "claims": ["c"]})
    older = [obj | {"apiVersion": f"resource.k8s.io/{version}"} for obj in (listed, device_class, claim)]
    verdict = offline.explain(node, *older, pod)
    assert (picks(verdict), verdict["requests"]) == (["d1"], {"cpu": "3"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"apiVersion": "resource.k8s.io/v1alpha3"}, "resource.k8s.io/v1alpha3 is not one that we read"),
        ({"apiVersion": "resource.k8s.io/v2"}, "resource.k8s.io/v2 is not one that we read"),
        ({"spec": {"driver": "d", "pool": {"name": "p"}, "devices": [{"name": "d", "basic": {}}]}}, "basic: only"),
    ],
)
def test_a_version_that_we_do_not_know_is_refused_by_name(offline, change, cause):
    result = offline.run("nodes", objects=[objects.resource_slice("n1", DRIVER, []) | change])
    assert (result.exit_code, cause in result.output) == (2, True)


def test_a_lists_version_is_its_items_and_another_projects_kind_is_not_ours(offline):
    device = {"name": "d0", "basic": {"attributes": {"uuid": {"string": "U"}}}}
    item = {key: objects.resource_slice("n1", DRIVER, [device])[key] for key in ("metadata", "spec")}
    listed = {"apiVersion": "resource.k8s.io/v1beta1", "kind": "ResourceSliceList", "items": [item]}
    foreign = objects.node("n2") | {"apiVersion": "longhorn.io/v1beta2"}
    assert offline.json("devices", objects=[listed])["devices"][0]["uuid"] == "U"
    assert [node["name"] for node in offline.json("nodes", objects=[foreign, objects.node("a")])["nodes"]] == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_have_surrogate_pairs_tabs_and_exact_decimals(offline, encoding):
    node = objects.node("n1", labels={"mood": "\U0001f600"})
    node["status"]["allocatable"]["cpu"] = 0.1
    path = offline.write(json.dumps(node, indent="\t").encode(encoding))
    (group,) = offline.json("nodes", "-f", path, "--by", "mood")["groups"]
    assert (group["name"], group["resources"]["cpu"]["allocatable"]) == ("\U0001f600", "100m")


def resizing(name, wanted, held, reason, **more):
    container = {"name": "app", "allocatedResources": {"cpu": held}, "resources": {"requests": {"cpu": held}}}
    conditions = [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else []
    status = {"containerStatuses": [container], "conditions": conditions, **more.pop("status", {})}
    return running(name, wanted, status=status, **more)


def test_a_deferred_resize_counts_for_fit_but_is_no_overcommit(offline):
    setting = [objects.node("n1", 2), running("other", "800m"), resizing("growing", "1500m", "400m", "Deferred")]
    (node,) = offline.json("nodes", objects=setting)["nodes"]
    assert (node["overcommitted"], node["resources"]["cpu"]["requested"]) == (False, "2300m")
    assert offline.explain(*setting, objects.pod("subject", "100m"))["reason"] == "Insufficient"
    assert offline.json("nodes", objects=[*setting, running("more", 1)])["nodes"][0]["overcommitted"]


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    ("wanted", "held", "reason", "total"),
    [("64", "1", "Infeasible", 4), ("1", "1", "", 4), ("1", "2", "", 4), ("6", "2", "Deferred", 6)],
)
def test_no_resize_takes_a_pod_below_its_mirrored_claim(offline, wanted, held, reason, total, recorded):
    names = [f"cpudev{n:03}" for n in range(4)]
    entry = {"resourceClaimName": "c", "containers": ["app"], "mapping": [{"name": "cpu", "quantity": "2"}]}
    status = {"nodeAllocatableResourceClaimStatuses": [entry]} if recorded else {}
    setting = [*with_devices(*map(objects.device, names), driver=CPU), allocated("c", *names, driver=CPU)]
    (node,) = offline.json(
        "nodes", objects=[*setting, resizing("p", wanted, held, reason, claims=["c"], status=status)]
    )["nodes"]
    # The kubelet adds a recorded entry to whatever the container now requests.
    assert 16 - int(node["resources"]["cpu"]["free"]) == (8 if recorded and total == 6 else total)


def test_a_sidecars_health_report_counts_and_a_finished_init_containers_does_not(offline):
    def health_with(container, state):
        (status,) = objects.health_status("c", f"{DRIVER}/n1/d0", "Unhealthy")["containerStatuses"]
        status = {"initContainerStatuses": [status | {"name": "first", "state": state}]}
        pod = running("p", claims=["c"], initContainers=[{"name": "first", **container}], status=status)
        setting = [*with_devices(objects.device("d0")), allocated("c", "d0"), pod]
        return offline.json("devices", objects=setting)["devices"][0]["health"]

    assert health_with({"restartPolicy": "Always"}, {"running": {}}) == "Unhealthy"
    assert health_with({}, {"terminated": {"exitCode": 0}}) == "Unknown"


def member(name, cpu, group, **more):
    return running(name, cpu, schedulingGroup={"podGroupName": group}, **more)


@pytest.mark.parametrize(("cpus", "reason"), [(0, None), (2, "SharedClaim")])
def test_members_share_their_groups_claim_unless_it_maps_to_node_resources(offline, cpus, reason):
    claim = allocated("c", "d0")
    claim["status"]["reservedFor"] = [
        {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "crew", "uid": "g"}
    ]
    setting = [*with_devices(cpu_device("d0", cpus) if cpus else objects.device("d0")), claim]
    subject = objects.pod("subject", claims=["c"], schedulingGroup={"podGroupName": "crew"})
    assert offline.explain(*setting, subject)["reason"] is None
    assert offline.explain(*setting, member("first", 0, "crew", claims=["c"]), subject)["reason"] == reason


@pytest.mark.parametrize(("minor", "lines"), [(37, 0), (38, 1)])
async def test_a_newer_server_that_keeps_no_claim_statuses_is_logged_once(minor, lines):
    class Dropping:
        async def patch(self, where, body):
            return {}

    writer, pod = StatusWriter(Dropping(), minor=lambda: minor), kinds.POD.parse(objects.pod("p", claims=["c"]))
    entry = {"resourceClaimName": "c", "containers": ["app"], "mapping": [{"name": "cpu", "quantity": "1"}]}
    with capture_logs() as logs:
        for _ in range(2):
            await writer.write(pod, claim_statuses.parse_entries({claim_statuses.FIELD: [entry]}))
    assert len(logs) == lines
