"""`pending`: who waits, for what, and who would get the room that is free."""

import re
import time

import pytest

from extender.sandbox import objects
from policy.model.pending import HOLD_CONDITION
from policy.model.pods import seconds
from tests.support.builders import DRIVER, allocated, running, with_devices

FITS, OVERTAKEN = "fits now, but scheduler dra-extender has refused it", "the free room goes to pods ahead"


@pytest.fixture(autouse=True)
def noon(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: seconds("2026-01-01T12:00:00Z"))


def nodes(*names, gpus=2):
    devices = [objects.device(f"d{n}") for n in range(gpus)]
    templates = [
        objects.template(f"gpus-{count}", objects.request(DRIVER, count), namespace=namespace)
        for count in (1, 2)
        for namespace in ("default", "team")
    ]
    return [*(obj for name in names for obj in with_devices(*devices, node=name)), *templates]


def waits(name, since="11:00", gpus=1, gang=None, holds=None, **more):
    """A pod that the scheduler has tried."""
    pod = objects.pod(name, templates=[f"gpus-{gpus}"], **more)
    pod["metadata"]["creationTimestamp"] = f"2026-01-01T{since}:00Z"
    if gang:
        pod["metadata"] |= {
            "labels": {"dra-extender/gang": gang[0]},
            "annotations": {"dra-extender/gang-size": gang[1]},
        }
    conditions = [{"type": "PodScheduled", "status": "False", "message": "no"}]
    conditions += [{"type": HOLD_CONDITION, "status": "True", "message": f"node={holds}"}] if holds else []
    return pod | {"status": {"conditions": conditions}}


def causes(offline, made, *flags, **more):
    groups = offline.json("pending", *flags, objects=made, **more)["groups"]
    return {group["cause"]: [pod.partition("/")[2] for pod in group["pods"]] for group in groups}


def test_free_room_goes_to_one_pod_by_priority_and_then_by_age(offline):
    pods = [waits("a-new", "11:30"), waits("b-old", "10:00"), waits("urgent", "11:59", priority=5, namespace="team")]
    assert causes(offline, [*nodes("n1"), *pods]) == {FITS: ["b-old", "urgent"], OVERTAKEN: ["a-new"]}
    assert causes(offline, [*nodes("n1"), *pods], "-n", "default") == {FITS: ["b-old"], OVERTAKEN: ["a-new"]}


def test_like_pods_get_the_room_on_every_node(offline):
    made = [*nodes(*(f"n{n}" for n in range(60)), gpus=1), *(waits(f"p{n}") for n in range(62))]
    assert {cause: len(pods) for cause, pods in causes(offline, made).items()} == {FITS: 60, OVERTAKEN: 2}


def test_a_row_has_the_age_priority_namespaces_and_devices_of_its_pods(offline):
    made = [*nodes("n1", gpus=1), waits("a", "09:00", gpus=2), waits("b", gpus=2, priority=7, namespace="team")]
    (group,) = offline.json("pending", objects=made)["groups"]
    figures = {"ageSeconds": 3 * 3600, "priority": 7, "namespaces": ["default", "team"], "devices": {DRIVER: 4}}
    assert {key: group[key] for key in figures} == figures
    own = {"pod": "team/b", "namespace": "team", "priority": 7, "ageSeconds": 3600, "devices": {DRIVER: 2}}
    assert group["details"][1] == own
    assert f"default, team 7 3h {DRIVER} 4" in " ".join(offline.run("pending", objects=made).stdout.split())


def test_a_gang_is_one_row_and_takes_its_room_whole_or_not_at_all(offline):
    def gang(name, since, size, members):
        return [waits(f"{name}-{n}", since, gang=(name, str(size))) for n in range(members)]

    made = [*gang("huge", "08:00", 5, 5), *gang("part", "09:00", 3, 2), *gang("first", "10:00", 3, 3)]
    made += [*gang("second", "11:00", 2, 2), waits("alone", "11:30"), waits("last", "11:40")]
    assert causes(offline, [*nodes("n1", "n2"), *made]) == {
        "gang/huge: room for 4 of 5": [f"huge-{n}" for n in range(5)],
        "gang/first: fits now": ["first-0", "first-1", "first-2"],
        "gang/part: 2 of 3 members exist": ["part-0", "part-1"],
        f"gang/second: {OVERTAKEN}": ["second-0", "second-1"],
        FITS: ["alone"],
        OVERTAKEN: ["last"],
    }


def test_a_pod_that_holds_a_node_says_whom_it_keeps_out(offline):
    made = [*nodes("n1"), allocated("c", "d0"), running("r", claims=["c"]), waits("small", "11:30")]
    made.append(waits("large", gpus=2, holds="n1"))
    groups = offline.json("pending", objects=made, policy={"queueing": {"holdAfter": "1m"}})["groups"]
    small, large = sorted(groups, key=lambda group: bool(group["hold"]))
    assert large["hold"] == {"nodes": ["n1"], "keepsOut": ["default/small"]}
    assert large["message"] == "It holds n1. That keeps out default/small."
    assert small["cause"].startswith("NodeHeld")


def test_rows_sort_by_their_age_whatever_its_unit(offline):
    made = [*nodes("n1", gpus=1), waits("hours", "09:00"), waits("minutes", "11:30"), waits("large", "11:59", gpus=2)]
    rows = offline.run("pending", "--sort-by=age", "--no-headers", objects=made).stdout.splitlines()
    assert [re.search(r"default/(\w+)", row)[1] for row in rows] == ["large", "minutes", "hours"]
