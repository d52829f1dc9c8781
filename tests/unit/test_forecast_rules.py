"""The allocator's rules, one at a time. The differential test checks them together against the real one."""

import pytest

from extender.cache.cluster import Cluster
from extender.sandbox import objects
from policy.config import settings
from policy.devices.forecast import Forecaster
from policy.model import classes, nodes, requests, slices
from tests.support.builders import DRIVER, allocated, cpu_device, subject_claiming, with_devices

TAINT = {"key": "k", "effect": "NoSchedule"}


def request(count=1, name="r", **more):
    return objects.request(DRIVER, count, name, **more)


def numa(*nodes):
    return [objects.device(f"d{n}", {"numa": node}) for n, node in enumerate(nodes)]


def shared(name, size, **policy):
    capacity = {"size": {"value": str(size), "requestPolicy": policy}}
    mapped = {"cpu": {"mapping": {"capacityKey": "size", "capacityMultiplier": "1"}}}
    return objects.device(name, allowMultipleAllocations=True, capacity=capacity, nodeAllocatableResources=mapped)


def lanes(name, count):
    return objects.device(name, consumesCounters=[{"counterSet": "chip", "counters": {"lanes": {"value": str(count)}}}])


def first_of(*counts):
    options = [{"name": f"o{count}", "deviceClassName": DRIVER, "count": count} for count in counts]
    return {"name": "first", "firstAvailable": options}


NUMA_1 = objects.selectors(f'device.attributes["{DRIVER}"].numa == 1')
CHIP = [{"name": "chip", "counters": {"lanes": {"value": "4"}}}]
PICKS = {
    "first-free": ([*with_devices(*numa(0, 0, 0)), allocated("x", "d0"), *subject_claiming(request(2))], "d1 d2"),
    "selector": ([*with_devices(*numa(0, 1)), *subject_claiming(request(selectors=NUMA_1))], "d1"),
    "backtracks": (
        [*with_devices(*numa(1, 0)), *subject_claiming(request(), request(name="s", selectors=NUMA_1))],
        "d1 d0",
    ),
    "all": (
        [*with_devices(*numa(1, 0, 1)), *subject_claiming(request(allocationMode="All", selectors=NUMA_1))],
        "d0 d2",
    ),
    "all-but-one-is-taken": (
        [*with_devices(*numa(1, 1)), allocated("x", "d1"), *subject_claiming(request(allocationMode="All"))],
        None,
    ),
    "all-fails-on-a-full-shared-device": (
        [
            *with_devices(shared("d0", 4), shared("d1", 4)),
            allocated("x", "d0", consumedCapacity={"size": "3"}),
            *subject_claiming(request(allocationMode="All")),
        ],
        None,
    ),
    "all-of-none": (
        [*with_devices(*numa(0)), *subject_claiming(request(allocationMode="All", selectors=NUMA_1))],
        None,
    ),
    "a-later-request-forces-the-next-option": (
        [*with_devices(*numa(0, 0)), *subject_claiming(first_of(2, 1), request())],
        "d0 d1",
    ),
    "match": (
        [
            *with_devices(*numa(0, 1, 1)),
            *subject_claiming(request(2), constraints=[{"matchAttribute": f"{DRIVER}/numa"}]),
        ],
        "d1 d2",
    ),
    "distinct": (
        [
            *with_devices(*numa(0, 0, 1, 0, 2)),
            *subject_claiming(request(3), constraints=[{"distinctAttribute": f"{DRIVER}/numa"}]),
        ],
        "d0 d2 d4",
    ),
    "counters": (
        [
            *with_devices(lanes("half", 2), lanes("whole", 4), lanes("other", 2), sharedCounters=CHIP),
            allocated("x", "half"),
            *subject_claiming(request()),
        ],
        "other",
    ),
    "admin-access-pays-the-counters-again": (
        [
            *with_devices(lanes("big", 3), lanes("small", 1), sharedCounters=CHIP),
            objects.claim("work", request()),
            objects.claim("watch", request(adminAccess=True)),
            objects.pod("subject", claims=["work", "watch"]),
        ],
        "big small",
    ),
    "a-shared-device-pays-the-counters-once": (
        [
            *with_devices(lanes("d0", 3) | {"allowMultipleAllocations": True}, lanes("d1", 2), sharedCounters=CHIP),
            *subject_claiming(request(), request(name="s"), request(name="t")),
        ],
        "d0 d0 d0",
    ),
    "taint": (
        [*with_devices(objects.device("d0", taints=[TAINT]), objects.device("d1")), *subject_claiming(request())],
        "d1",
    ),
    "toleration": (
        [
            *with_devices(objects.device("d0", taints=[TAINT])),
            *subject_claiming(request(tolerations=[{"operator": "Exists"}])),
        ],
        "d0",
    ),
    "admin-access": (
        [*with_devices(*numa(0)), allocated("x", "d0"), *subject_claiming(request(adminAccess=True))],
        "d0",
    ),
    "admin-access-takes-nothing": (
        [*with_devices(*numa(0)), allocated("x", "d0", adminAccess=True), *subject_claiming(request())],
        "d0",
    ),
    "incomplete-pool": (
        [*with_devices(*numa(0), pool={"name": "n1", "resourceSliceCount": 2}), *subject_claiming(request())],
        None,
    ),
    "a-full-first-device-blocks-nothing": (
        [
            *with_devices(shared("d0", 4), shared("d1", 4)),
            allocated("x", "d0", consumedCapacity={"size": "3"}),
            *subject_claiming(request(capacity={"requests": {"size": 2}})),
        ],
        "d1",
    ),
    "all-nodes": ([*with_devices(*numa(0), nodeName=None, allNodes=True), *subject_claiming(request())], "d0"),
    "per-device-nodes": (
        [
            *with_devices(
                objects.device("d0", nodeName="n2"),
                objects.device("d1", nodeName="n1"),
                nodeName=None,
                perDeviceNodeSelection=True,
            ),
            *subject_claiming(request()),
        ],
        "d1",
    ),
    "at-most-32": ([*with_devices(*numa(*[0] * 40)), *subject_claiming(request(33))], None),
}


@pytest.mark.parametrize(("cluster", "picked"), PICKS.values(), ids=PICKS)
def test_the_pick(offline, cluster, picked):
    verdict = offline.explain(*cluster)
    names = " ".join(device["device"] for device in verdict["devices"])
    assert (verdict["reason"], names) == ((None, picked) if picked else ("NoDevices", ""))


@pytest.mark.parametrize(
    ("policy", "wanted", "charged"),
    [
        ({}, None, "8"),
        ({}, "1500m", "1500m"),
        ({"default": "2"}, None, "2"),
        ({"validValues": ["2", "6"]}, "3", "6"),
        ({"validValues": ["2", "6"]}, "7", None),
        ({"validRange": {"min": "2"}}, "1", "2"),
        ({"validRange": {"min": "1", "step": "3"}}, "2", "4"),
        ({"validRange": {"min": "1", "step": "500m"}}, "1200m", "2"),
        ({"validRange": {"min": "1", "step": "3", "max": "6"}}, "5", None),
    ],
)
def test_consumable_capacity(offline, policy, wanted, charged):
    asked = request(capacity={"requests": {"size": wanted}}) if wanted else request()
    assert (
        offline.explain(*with_devices(shared("d0", 8, **policy)), *subject_claiming(asked))["requests"].get("cpu")
        == charged
    )


def test_the_pick_decides_even_if_another_device_would_fit(offline):
    verdict = offline.explain(
        *with_devices(cpu_device("large", 12), cpu_device("small", 1), cpu=8), *subject_claiming(request(), cpu=2)
    )
    assert verdict["message"] == "Insufficient cpu: needs 14 (2 requested + 12 claimed), 8 free"


def test_an_uncertain_pick_passes_if_any_possible_one_fits(offline):
    asked = request(selectors=objects.selectors("[1].all(i, v, v == 1)"))
    verdicts = [
        offline.explain(
            *with_devices(cpu_device("large", 12), cpu_device("small", 4), cpu=cpu), *subject_claiming(asked)
        )
        for cpu in (8, 2)
    ]
    assert [(v["fits"], v["uncertain"]) for v in verdicts] == [
        (fits, "a selector cannot be evaluated") for fits in (True, False)
    ]


def test_past_the_bound_the_node_passes(offline):
    pigeons = subject_claiming(request(16), request(1, "s", selectors=NUMA_1))
    assert offline.explain(*with_devices(*numa(*[0] * 100)), *pigeons)["reason"] == "NoDevices"
    pigeons = subject_claiming(request(16), request(10, "s", selectors=NUMA_1))
    verdict = offline.explain(*with_devices(*numa(*[1] * 10, *[0] * 90)), *pigeons)
    assert (verdict["fits"], verdict["uncertain"]) == (True, "the search passed its bound")


def picks_on_1_36(*published, offered):
    """The devices that a claim for one may get on n1."""
    cluster = Cluster(settings.parse_policy(b"version: 1"), minor=36)
    cluster.classes.put(DRIVER, classes.parse_class(objects.device_class(DRIVER)))
    cluster.nodes.put("n1", nodes.parse_node(objects.node("n1")))
    for n, raw in enumerate(published):
        cluster.slices.put(f"s{n}", slices.parse_slice(raw | {"metadata": {"name": f"s{n}"}}))
    spec = requests.parse_spec(objects.claim("c", request())["spec"])
    forecaster = Forecaster([spec], cluster.classes.items, 36, lambda: False, offered=offered)
    forecast = forecaster.search(cluster.ledger.node_infos["n1"].node_devices)
    return [solution[0][0].result.device.name for solution in forecast.solutions]


def in_pool(device, node="n1", count=2, generation=1):
    pool = {"name": "pool", "generation": generation, "resourceSliceCount": count}
    return objects.resource_slice(node, DRIVER, [device], pool=pool)


def worth(name, cpus, **more):
    return objects.device(name, nodeAllocatableResources={"cpu": {"mapping": {"deviceMultiplier": cpus}}}, **more)


@pytest.mark.parametrize(
    ("second", "offered", "want"),
    [
        pytest.param(worth("b", "1"), True, ["a", "b"], id="the older allocator may pick a cheaper one"),
        pytest.param(worth("b", "1"), False, ["a"], id="plans go by the default allocator"),
        pytest.param(worth("b", "8"), True, ["a"], id="no order costs less"),
        pytest.param(worth("b", "1", bindingConditions=["x"]), True, ["a"], id="a newer allocator is in use"),
    ],
)
def test_filter_allows_for_the_allocator_of_1_36_that_does_not_sort_slices(second, offered, want):
    assert picks_on_1_36(in_pool(worth("a", "8")), in_pool(second), offered=offered) == want


@pytest.mark.parametrize(
    ("own", "other", "want"),
    [
        pytest.param({"count": 1}, {"count": 1, "generation": 2}, ["a"], id="complete on each node"),
        pytest.param({"count": 1}, {"count": 3}, ["a"], id="incomplete on the other"),
        pytest.param({"count": 3}, {"count": 1}, [], id="incomplete here"),
        pytest.param({}, {}, ["a"], id="one pool over both"),
        pytest.param({}, {"generation": 2}, [], id="one pool that is being replaced"),
    ],
)
def test_a_pool_name_that_two_nodes_publish(own, other, want):
    published = in_pool(objects.device("a"), **own), in_pool(objects.device("b"), "n2", **other)
    assert picks_on_1_36(*published, offered=True) == want
