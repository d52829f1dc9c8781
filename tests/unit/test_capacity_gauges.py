"""How full we are, who has the cards, and who waits."""

from extender.cli.snapshot import Source
from extender.controllers import capacity_gauges
from extender.pacing import Pacer
from extender.sandbox import objects
from policy.model.pods import seconds
from tests.support.builders import DRIVER, allocated, running, with_devices
from tests.support.partitions import partitioned

NOON = seconds("2026-01-01T12:00:00Z")


def by_name(gauges):
    return {gauge.name: dict(gauge.samples) for gauge in gauges}


def two_cards(node, **first):
    return with_devices(objects.device("d0", **first), objects.device("d1"), node=node)


def pending(name, created, metadata=None, **more):
    pod = objects.pod(name, **more)
    pod["metadata"] |= {"creationTimestamp": f"2026-01-01T{created}:00Z", **(metadata or {})}
    return pod


async def test_cards_are_allocated_free_stranded_or_none_of_these(offline):
    teams = allocated("half", "card-0-part-0", node="cut")
    teams["metadata"]["namespace"] = "team"
    made = [
        *(obj for node in ("whole", "cordoned", "no-cpu", "no-memory") for obj in two_cards(node)),
        objects.node("cordoned") | {"spec": {"unschedulable": True}},
        *two_cards("broken", taints=[{"key": "broken", "effect": "NoSchedule"}]),
        allocated("one", "d0", node="no-cpu"),
        running("cpu", "15500m", node="no-cpu", claims=["one"]),
        allocated("other", "d0", node="no-memory"),
        running("memory", node="no-memory", requests={"memory": "64Gi"}),
        *partitioned("cut"),
        teams,
    ]
    gauges = await capacity_gauges.of_cards(Source([offline.write(made)]).load().cluster, Pacer())
    assert by_name(gauges) == {
        "devices_allocated": {(DRIVER,): 2.5},
        "devices_free": {(DRIVER,): 7.5},
        "devices_stranded": {(DRIVER,): 2},
        "whole_nodes": {(DRIVER,): 1},
        "namespace_devices": {("default", DRIVER): 2, ("team", DRIVER): 0.5},
    }


async def test_every_pod_without_a_node_or_a_gate_waits(offline):
    gang = {"annotations": {"dra-extender/gang-size": "2"}, "labels": {"dra-extender/gang": "train"}}
    big = objects.device_class(DRIVER, extendedResourceName="example.com/gpu") | {"metadata": {"name": "big"}}
    made = [
        *two_cards("n1"),
        big,
        objects.template("eight", objects.request("big", 8)),
        objects.claim("shared", objects.request(DRIVER, 2), objects.request("missing", name="other")),
        pending("starving", "11:00", templates=["eight"]),
        *(pending(f"worker-{n}", f"11:5{n}", gang, claims=["shared"]) for n in range(2)),
        pending("extended", "11:59", requests={"example.com/gpu": "3"}),
        pending("gated", "01:00", templates=["eight"], schedulingGates=[{"name": "queue"}]),
        pending("bound", "01:00", nodeName="n1"),
    ]
    gauges = await capacity_gauges.of_waiting(Source([offline.write(made)]).load().cluster, NOON, Pacer())
    assert by_name(gauges) == {
        "waiting_pods": {(): 4},
        "longest_blocked_seconds": {(): 3600},
        "waiting_devices": {(DRIVER,): 13},
        "waiting_gangs": {(): 1},
        "longest_gang_wait_seconds": {(): 600},
    }
