"""Free means allocatable, in every command that counts devices."""

import pytest

from extender.sandbox import objects
from tests.support.builders import DRIVER, allocated, running, subject_claiming, with_devices
from tests.support.partitions import partitioned

CLASS = objects.device_class(DRIVER)
TAINT = {"taints": [{"key": "broken", "effect": "NoSchedule"}]}


def holding(*devices, **result):
    return [allocated("held", *devices, **result), running("holder", claims=["held"])]


def shared(**policy):
    capacity = {"memory": {"value": "80Gi", **({"requestPolicy": policy} if policy else {})}}
    return with_devices(objects.device("d0", allowMultipleAllocations=True, capacity=capacity))


def with_counters(**draws):
    """One card with 8 of memory and 7 of compute."""
    devices = [
        objects.device(name, consumesCounters=[{"counterSet": "card", "counters": amounts(*own)}])
        for name, own in draws.items()
    ]
    return with_devices(*devices, sharedCounters=[{"name": "card", "counters": amounts(8, 7, 1)}])


def amounts(memory, compute, decoders):
    return {name: {"value": str(n)} for name, n in {"memory": memory, "compute": compute, "decoders": decoders}.items()}


def cut_in_advance(**sizes):
    parent = {"parentUUID": "GPU-1"}
    return with_devices(*(objects.device(n, parent, capacity={"memory": {"value": s}}) for n, s in sizes.items()))


def tainted(made, *names):
    made[1]["spec"]["devices"] = [d | TAINT if d["name"] in names else d for d in made[1]["spec"]["devices"]]
    return made


CASES = {
    "plain": ([*with_devices(objects.device("d0"), objects.device("d1")), *holding("d0")], (2, 1, 1), 1),
    "broken": (with_devices(objects.device("d0", **TAINT), objects.device("d1")), (2, 0, 1), 1),
    "idle-card": (partitioned("n1", parts=4), (1, 0, 1), 4),
    "one-part-held": ([*partitioned("n1", parts=4), *holding("card-0-part-1")], (1, 0.25, 0.75), 3),
    "card-held": ([*partitioned("n1", 2), *holding("card-0")], (2, 1, 1), 2),
    "broken-card": (tainted(partitioned("n1", 2), "card-0", "card-0-part-0", "card-0-part-1"), (2, 0, 1), 2),
    "rest-is-no-partition": ([*with_counters(whole=(8, 7, 1), big=(4, 4, 0)), *holding("big")], (1, 0.571, 0), 0),
    "cut-in-advance": ([*cut_in_advance(a="30Gi", b="10Gi"), *holding("a")], (1, 0.75, 0.25), 1),
    "capacity": ([*shared(), *holding("d0", consumedCapacity={"memory": "20Gi"})], (1, 0.25, 0.75), 0),
    "less-than-the-minimum": (
        [*shared(default="20Gi", validRange={"min": "20Gi"}), *holding("d0", consumedCapacity={"memory": "70Gi"})],
        (1, 0.875, 0),
        0,
    ),
    "admin-access": ([*partitioned("n1"), *holding("card-0", adminAccess=True)], (1, 0, 1), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_nodes_devices_and_usage_agree_on_what_is_used_and_free(offline, case):
    made, (total, used, free), largest_claim = CASES[case]
    totals = offline.json("nodes", objects=made)["totals"]
    assert totals["cards"] == {DRIVER: {"total": total, "used": used, "free": free}}
    assert totals["whole"] == {DRIVER: {"nodes": free == total, "largestClaim": largest_claim}}
    assert totals["devices"][DRIVER]["free"] == largest_claim
    assert sum(n["devices"].get(DRIVER, 0) for n in offline.json("usage", objects=made)["namespaces"]) == used
    assert any(device["free"] for device in offline.json("devices", objects=made)["devices"]) == (free > 0)


def test_the_tables_show_cards_and_what_overlaps(offline):
    made = [*partitioned("n1"), *holding("card-0-part-0")]
    found = {d["device"]: (d["free"], d["overlappedBy"]) for d in offline.json("devices", objects=made)["devices"]}
    assert found == {"card-0": (False, ["card-0-part-0"]), "card-0-part-0": (False, []), "card-0-part-1": (True, [])}
    assert "(overlaps card-0-part-0)" in offline.run("devices", objects=made).stdout
    assert (
        f"Total cards/{DRIVER}: 1 allocatable, 0 requested, 0.5 claimed, 0.5 free."
        in offline.run("nodes", objects=made).stdout
    )


@pytest.mark.parametrize(
    ("held", "count", "cause", "message"),
    [
        (holding("card-0"), 1, "the devices are taken", "needs 1, 0 free, 1 taken, 2 overlapping others"),
        (holding("card-0-part-0"), 2, "the devices are taken", "needs 2, 1 free, 1 taken, 1 overlapping others"),
        ([], 3, "no free devices meet", "needs 3, 2 free, 1 overlapping others"),
    ],
)
def test_pending_does_not_call_overlapping_devices_free(offline, held, count, cause, message):
    made = [*partitioned("n1"), CLASS, *held, *subject_claiming(objects.request(DRIVER, count))]
    (group,) = offline.json("pending", objects=made)["groups"]
    assert group["cause"].startswith(cause)
    assert group["message"].endswith(message)
