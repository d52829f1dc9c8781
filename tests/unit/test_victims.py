import pytest

from extender.sandbox import objects
from tests.support.builders import running
from tests.support.cluster import budget

GUARDED = {"labels": {"app": "guarded"}}
LEAVING = {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}


def allowing(count, name="b"):
    return budget(name, GUARDED["labels"]) | {"status": {"disruptionsAllowed": count}}


def pods(**sizes):
    """Each name ends in its priority."""
    return [running(name, cpus, priority=int(name[-1])) for name, cpus in sizes.items()]


CASES = {
    "the-lowest": (4, pods(a1=4, b2=4), ["a1"]),
    "several-low-before-one-higher": (4, pods(a1=2, b1=2, c2=4), ["a1", "b1"]),
    "the-fewest": (4, pods(a1=2, b1=2, c1=4), ["c1"]),
    "a-low-one-that-would-not-help-stays": (4, pods(a1=1, b2=4, c9=3), ["b2"]),
    "never-an-equal": (4, pods(a5=8), None),
    "not-in-vain": (4, pods(a1=3, b9=5), None),
    "never-another-schedulers": (4, [running("a", 8, scheduler="other")], None),
    "never-a-mirror-pod": (4, [running("a", 8, metadata={"annotations": {"kubernetes.io/config.mirror": ""}})], None),
    "those-leaving-count-first": (4, [running("going", 4, **LEAVING), *pods(a1=4)], []),
    "within-a-budget": (4, [running("g", 4, **GUARDED), *pods(a2=4), allowing(1)], ["g"]),
    "around-a-spent-budget": (4, [running("g", 4, **GUARDED), *pods(a2=4), allowing(0)], ["a2"]),
    "a-budget-is-summed": (8, [running("g", 4, **GUARDED), running("h", 4, **GUARDED), allowing(1)], None),
    "two-budgets-forbid": (8, [running("g", 8, **GUARDED), allowing(1), allowing(1, "c")], None),
    "pending-pods-bypass-budgets": (8, [running("g", 8, status={"phase": "Pending"}, **GUARDED), allowing(0)], ["g"]),
}


@pytest.mark.parametrize(("cpus", "cluster", "victims"), CASES.values(), ids=CASES)
def test_whom_priority_5_evicts_from_a_node_of_8(offline, cpus, cluster, victims):
    plan = offline.explain(objects.node("n1", 8), *cluster, objects.pod("subject", cpus, priority=5))["preemption"]
    assert (plan and sorted(name.removeprefix("default/") for name in plan["victims"])) == victims


STOCK = {"scheduler": "default-scheduler"}
DAEMON = {"metadata": {"ownerReferences": [{"kind": "DaemonSet"}]}}


@pytest.mark.parametrize(
    ("cluster", "victims"),
    [
        ([running("theirs", 4, priority=1, **STOCK), *pods(a2=4)], ["default/theirs"]),
        ([*pods(a1=4), running("theirs", 4, priority=1, **STOCK)], ["default/a1"]),
        ([running("theirs", 4, priority=1, **STOCK), *pods(a1=4)], ["default/a1"]),
        ([running("theirs", 8, **STOCK, **DAEMON)], None),
        ([running("theirs", 8, scheduler="unnamed")], None),
    ],
    ids=["priority-ranks", "ours-on-a-tie", "in-either-order", "never-a-daemonsets", "only-those-named"],
)
def test_victims_of_another_scheduler(offline, cluster, victims):
    policy = {"preemption": {"victimSchedulers": ["default-scheduler"]}}
    verdict = offline.explain(objects.node("n1", 8), *cluster, objects.pod("subject", 4, priority=5), policy=policy)
    assert (verdict["preemption"] and verdict["preemption"]["victims"]) == victims


def test_explain_names_the_scheduler_whose_pods_are_in_the_way(offline):
    verdict = offline.explain(objects.node("n1", 8), running("a", 8, **STOCK), objects.pod("subject", 4, priority=5))
    assert "default-scheduler, which preemption.victimSchedulers does not name" in verdict["noPreemption"]


def test_a_priority_class_in_the_files_applies(offline):
    named = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "c"}, "value": 5}
    cluster = [objects.node("n1", 8), *pods(a1=8), objects.pod("subject", 1, priorityClassName="c")]
    assert offline.explain(*cluster, named)["preemption"]["victims"] == ["default/a1"]
    assert offline.explain(*cluster, named | {"preemptionPolicy": "Never"})["preemption"] is None
