"""Whom a pod of priority 5 evicts for devices, as `explain` gives it."""

import pytest

from extender.sandbox import objects
from policy.state.scenario import Scenario
from tests.support.builders import DRIVER, allocated, cpu_device, running, with_devices
from tests.support.cluster import budget, quota, taint_rule
from tests.support.simulation import Simulation

ON = {"preemption": {"devices": True}}
GUARDED = {"labels": {"app": "guarded"}}
PORT = [{"name": "app", "image": "x", "ports": [{"containerPort": 80, "hostPort": 80}]}]
APART = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "guarded"}}}


def gpus(count=4, **more):
    return with_devices(*(objects.device(f"d{n}", {"numa": n // 2, "index": n}, **more) for n in range(count)))


def holder(name, *devices, cpu=0, result=None, **more):
    """The name ends in the pod's priority."""
    claim = allocated(name, *(f"d{n}" for n in devices), **(result or {}))
    return [claim, running(name, cpu, claims=[name], priority=int(name[-1]), **more)]


def wants(count=1, constraints=(), request=None, cpu=0, pod=None, **exactly):
    claim = objects.claim("c", request or objects.request(DRIVER, count, **exactly), constraints=list(constraints))
    return [claim, objects.pod("subject", cpu, claims=["c"], priority=5, **(pod or {}))]


def only(expression):
    return {"selectors": objects.selectors(f'device.attributes["{DRIVER}"].{expression}')}


def share(size):
    return {"result": {"shareID": size, "consumedCapacity": {"m": size}}}


FULL = [*gpus(), *holder("a1", 0), *holder("b2", 1), *holder("c3", 2), *holder("d9", 3)]
SHARED = [*gpus(2), *holder("a1", 0), running("b1", claims=["a1"], priority=1)]
EITHER = {
    "name": "r",
    "firstAvailable": [
        {"name": "best", "deviceClassName": DRIVER, **only("index == 3")},
        {"name": "next", "deviceClassName": DRIVER, **only("index == 1")},
    ],
}
PARTS = with_devices(
    *(
        objects.device(
            f"d{n}", {"index": n}, consumesCounters=[{"counterSet": "s", "counters": {"m": {"value": size}}}]
        )
        for n, size in enumerate("112")
    ),
    sharedCounters=[{"name": "s", "counters": {"m": {"value": "2"}}}],
)
NETWORK = [
    *with_devices(objects.device("d0"), nodeName=None, allNodes=True),
    objects.node("n2"),
    *holder("a1", 0, node="n2"),
]
BROKEN = {"status": objects.health_status("a1", f"{DRIVER}/n1/d0", "Unhealthy")}
QUARANTINED = taint_rule("broken", {"driver": DRIVER, "device": "d0"})
GROUPS = allocated("g", "d0")
GROUPS["status"]["reservedFor"] = [{"resource": "podgroups", "name": "g", "uid": "g"}]

CASES = {
    "the-lowest": ([*FULL, *wants()], ["a1"]),
    "as-many-as-it-lacks": ([*gpus(), *holder("a1", 0), *holder("b2", 1), *wants(3)], ["a1"]),
    "the-fewest": ([*gpus(), *holder("a1", 0), *holder("b1", 1), *holder("c1", 2, 3), *wants(2)], ["c1"]),
    "not-in-vain": ([*FULL, *wants(4)], "hold too little"),
    "by-its-selector": ([*FULL, *wants(**only("index == 2"))], ["c3"]),
    "by-its-constraint": (
        [
            *gpus(),
            *holder("a1", 0),
            *holder("b1", 1),
            *holder("c1", 2),
            *wants(2, [{"matchAttribute": f"{DRIVER}/numa"}]),
        ],
        ["c1"],
    ),
    "in-whatever-order": (
        [
            *gpus(),
            *holder("a1", 0),
            *holder("b1", 2),
            *holder("c1", 3),
            *wants(2, [{"matchAttribute": f"{DRIVER}/numa"}]),
        ],
        ["a1"],
    ),
    "all": ([*FULL, *wants(allocationMode="All", **only("numa == 0"))], ["a1", "b2"]),
    "an-alternative": ([*FULL, *wants(request=EITHER)], ["b2"]),
    "a-share": (
        [
            *gpus(1, allowMultipleAllocations=True, capacity={"m": {"value": "10"}}),
            *holder("a1", 0, **share("2")),
            *holder("b1", 0, **share("5")),
            *wants(capacity={"requests": {"m": "7"}}),
        ],
        ["b1"],
    ),
    "counters": ([*PARTS, *holder("a1", 0), *wants(**only("index == 2"))], ["a1"]),
    "an-extended-resource": (
        [*FULL, objects.pod("subject", requests={f"deviceclass.resource.kubernetes.io/{DRIVER}": "1"}, priority=5)],
        ["a1"],
    ),
    "cpus-and-devices": ([*FULL, running("e1", 16, priority=1), *wants(cpu=4)], ["a1", "e1"]),
    "the-fewest-for-the-cpus-that-its-claim-costs": (
        [
            *with_devices(cpu_device("d0", 4), cpu_device("d1", 4), cpu=24),
            *holder("a1", 0),
            running("b1", 4, priority=1),
            *(running(f"c{n}", 1, priority=1) for n in range(16)),
            *wants(2),
        ],
        ["a1", "b1"],
    ),
    "all-holders-of-a-claim": ([*SHARED, *holder("c9", 1), *wants()], ["a1", "b1"]),
    "one-pod-before-two": ([*SHARED, *holder("c1", 1), *wants()], ["c1"]),
    "or-none-of-them": ([*SHARED, running("e9", claims=["a1"], priority=9), *wants(2)], "hold too little"),
    "a-holder-on-another-node": ([*NETWORK, *wants()], ["a1"]),
    "around-a-budget": (
        [*gpus(2), *holder("a1", 0, **GUARDED), *holder("b2", 1), budget("b", GUARDED["labels"]), *wants()],
        ["b2"],
    ),
    "never-for-a-broken-device": ([*gpus(2), *holder("a1", 0, **BROKEN), *holder("b2", 1), *wants()], ["b2"]),
    "nor-for-a-card-with-a-broken-part": ([*PARTS, *holder("a1", 0, **BROKEN), *wants(**only("index == 2"))], "little"),
    "nor-for-too-few-healthy-ones": ([*gpus(2), *holder("a1", 0, 1, **BROKEN), *wants(2)], "too little"),
    "an-idle-tainted-device-is-not-free": ([*gpus(2), QUARANTINED, *holder("b2", 1), *wants()], ["b2"]),
    "but-for-its-healthy-neighbour": ([*gpus(2), *holder("a1", 0, 1, **BROKEN), *wants()], ["a1"]),
    "never-a-podgroups-claim": ([*gpus(1), GROUPS, running("a1", claims=["g"], priority=1), *wants()], "too little"),
    "never-when-uncertain": (
        [*FULL, *wants(selectors=objects.selectors(f'[1].all(i, v, v == 1) && device.driver == "{DRIVER}"'))],
        "uncertain",
    ),
    "never-past-a-quota": ([*FULL, quota("q", {"cpu": "1"}, "default"), *wants(cpu=2)], "quota"),
    "with-the-holder-of-a-port": (
        [*FULL, running("e1", priority=1, containers=PORT), *wants(pod={"containers": PORT})],
        ["a1", "e1"],
    ),
    "not-where-a-filter-would-refuse": (
        [
            *FULL,
            running("e9", priority=9, **GUARDED),
            *wants(pod={"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}}),
        ],
        "anti-affinity",
    ),
}


@pytest.mark.parametrize(("cluster", "expected"), CASES.values(), ids=CASES)
def test_the_victims_or_why_there_are_none(offline, cluster, expected):
    verdict = offline.explain(*cluster, policy=ON | {"quota": {"enforce": True}})
    if isinstance(expected, str):
        assert (verdict["preemption"], expected in verdict["noPreemption"]) == (None, True), verdict["noPreemption"]
    else:
        assert sorted(name.removeprefix("default/") for name in verdict["preemption"]["victims"]) == expected


def test_an_idle_broken_device_does_not_count_as_free(offline):
    broken = {"drivers": [{"name": DRIVER, "unhealthySelector": f'device.attributes["{DRIVER}"].index == 0'}]}
    verdict = offline.explain(*gpus(2), *holder("b2", 1), *wants(), policy=ON | broken)
    assert verdict["preemption"]["victims"] == ["default/b2"]


def test_a_broken_device_stays_taken_once_its_holder_has_gone():
    """Its quarantine takes it over, and with it the counters that it draws on."""
    sim = Simulation()
    sim.put(*gpus(2), *holder("a1", 0, 1, **BROKEN))
    scenario = Scenario(sim.cache.state)
    scenario.frees = lambda device_info: True
    scenario.remove(sim.cache.state.pod_infos["a1"])
    assert [result.device.name for result in scenario.node("n1").node_devices.promised] == ["d0"]


def test_it_is_off_by_default_and_the_table_names_the_node_and_the_victims(offline):
    assert offline.explain(*FULL, *wants())["noPreemption"] == "preemption.devices is off"
    table = offline.run("explain", "subject", objects=[*FULL, *wants()], policy=ON).stdout
    assert "Preemption would choose node n1. It would evict default/a1." in table
