import pytest

from extender.cli.snapshot import Source
from extender.queue.pending import PendingWorkloads
from extender.sandbox import objects
from policy.placement import scoring
from tests.support.builders import DRIVER, allocated, cpu_device, running, subject_claiming, with_devices

CLUSTER = [
    *(
        obj
        for node in ("n1", "n2", "n3")
        for obj in with_devices(cpu_device("d0", 4), cpu_device("d1", 4), cpu=10, node=node)
    ),
    allocated("held", "d0", node="n2"),
    running("claimer", node="n2", claims=["held"]),
    running("plain", 9, node="n3"),
    *subject_claiming(objects.request(DRIVER), cpu=1),
]


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ({"resources": {"cpu": 1}}, [5, 1, 0]),
        ({"resources": {"cpu": 1}, "strategy": "MostAllocated"}, [5, 9, 0]),
        ({}, [7, 5, 0]),
        ({"resources": {"cpu": 3, "memory": 1, "hugepages-2Mi": 9}}, [6, 3, 0]),
    ],
)
def test_requests_and_claims_count_alike_the_incoming_pods_included(offline, settings, scores):
    policy = offline.write({"version": 1, "scoring": settings}, "policy")
    cluster = Source([offline.write(CLUSTER)], policy_file=policy).load().cluster
    evaluators, pod, node_infos = (
        PendingWorkloads(cluster).evaluators,
        cluster.pods.items["default/subject"],
        list(cluster.ledger.node_infos.values()),
    )
    assert (
        scoring.scores(
            node_infos, evaluators.for_pod(pod, evaluators.claims_of(pod)).verdicts(node_infos), cluster.policy.scoring
        )
        == scores
    )


def gpu_node(name, taken):
    held = [allocated(name, *(f"d{n}" for n in range(taken)), node=name)] if taken else []
    return [*with_devices(*(objects.device(f"d{n}") for n in range(4)), node=name), *held]


GPUS = [*gpu_node("a", 0), *gpu_node("c", 2), *gpu_node("b", 2), *gpu_node("d", 3), objects.node("plain")]


def test_nodes_gives_the_whole_nodes_and_the_largest_claim(offline):
    assert offline.json("nodes", objects=GPUS)["totals"]["whole"] == {DRIVER: {"nodes": 1, "largestClaim": 4}}
    cordoned = objects.node("a") | {"spec": {"unschedulable": True}}
    table = offline.run("nodes", objects=[*GPUS, cordoned]).stdout
    assert f"Whole nodes of {DRIVER}: 0. The largest claim that fits: 2." in table
