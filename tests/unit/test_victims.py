import pytest

from extender.sandbox import objects
from tests.support import gangs
from tests.support.builders import running
from tests.support.cluster import budget

GUARDED = {"labels": {"app": "guarded"}}
LEAVING = {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}
DEPLOYED = {"metadata": {"ownerReferences": [{"kind": "ReplicaSet", "name": "web", "uid": "web", "controller": True}]}}
LAST_TRY = {"metadata": {"ownerReferences": [{"kind": "Job", "name": "j", "uid": "j", "controller": True}]}}
NO_RETRY = gangs.owner("batch/v1", "Job", "j", {"backoffLimit": 0, "template": gangs.PLAIN}, uid="j")
DB = {"labels": {"app": "db"}}
BESIDE_DB = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": DB["labels"]}}


def allowing(count, name="b"):
    return budget(name, GUARDED["labels"]) | {"status": {"disruptionsAllowed": count}}


def pods(**sizes):
    """Each name ends in its priority."""
    return [running(name, cpus, priority=int(name[-1])) for name, cpus in sizes.items()]


def member(name, cpus, size, second=0, gang="g", **more):
    """Of a running gang. The name ends in its priority."""
    metadata = {"labels": {gangs.GANG: gang}, "annotations": {gangs.SIZE: str(size)}} | made_at(second)["metadata"]
    return running(name, cpus, priority=int(name[-1]), metadata=metadata, **more)


def made_at(second):
    return {"metadata": {"creationTimestamp": f"2026-01-01T00:00:{second:02}Z"}}


def guarded(**sizes):
    return [running(name, cpus, priority=int(name[-1]), **GUARDED) for name, cpus in sizes.items()]


CASES = {
    "the-youngest": (4, [running("a", 4, **made_at(1)), running("b", 4, **made_at(2))], ["b"]),
    "the-youngest-by-any-name": (4, [running("a", 4, **made_at(2)), running("b", 4, **made_at(1))], ["a"]),
    "not-a-job-with-no-retry": (4, [NO_RETRY, running("a", 4, **DEPLOYED), running("b", 4, **LAST_TRY)], ["a"]),
    "nor-a-pod-with-no-controller": (4, [running("a", 4, **DEPLOYED), running("b", 4)], ["a"]),
    "but-priority-comes-first": (4, [running("a", 4, priority=1, **DEPLOYED), running("b", 4)], ["b"]),
    "a-gang-whole": (4, [member("a1", 4, 2), member("b1", 0, 2), *pods(c2=4)], ["a1", "b1"]),
    "a-gang-at-its-highest": (4, [member("a1", 4, 2), member("b3", 0, 2), *pods(c2=4)], ["c2"]),
    "any-member-beyond-the-size": (4, [member("a1", 6, 2), member("b1", 1, 2, 1), member("c1", 1, 2, 2)], ["a1"]),
    "but-no-more": (6, [member("a1", 4, 2), member("b1", 4, 2), member("c1", 0, 2)], ["a1", "b1", "c1"]),
    "a-budget-spent-where-it-is-enough": (
        5,
        [*guarded(a1=1, b2=3, c3=2), *pods(d4=2), allowing(1)],
        ["b2", "d4"],
    ),
    "a-budget-spent-on-the-lowest-that-is-enough": (
        4,
        [*guarded(a1=1, b1=1, c2=2), *pods(d3=2, e4=2), allowing(1)],
        ["c2", "d3"],
    ),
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


@pytest.mark.parametrize(
    ("cluster", "victims"),
    [
        ([running("a", 4, **DB), running("b", 4, priority=9, **DB)], ["default/a"]),
        ([running("a", 4, **DB), running("b", 4, priority=1, **DB)], ["default/a"]),
        ([running("a", 4, **DB), running("b", 4, priority=1)], ["default/b"]),
        ([running("a", 8, **DB)], None),
    ],
    ids=["another-stays", "another-could-go", "the-only-one", "nobody-else"],
)
def test_a_victim_is_spared_for_the_pods_affinity_only_if_no_other_pod_meets_it(offline, cluster, victims):
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [BESIDE_DB]}}
    verdict = offline.explain(objects.node("n1", 8), *cluster, objects.pod("subject", 4, priority=5, affinity=affinity))
    assert (verdict["preemption"] and verdict["preemption"]["victims"]) == victims


def test_explain_promises_no_eviction_for_a_scheduler_that_does_not_call_us(offline):
    theirs = {"scheduler": "volcano"}
    verdict = offline.explain(
        objects.node("n1", 8), running("a", 8, **theirs), objects.pod("subject", 4, priority=5, **theirs)
    )
    assert verdict["preemption"] is None
    assert verdict["noPreemption"] == "its scheduler, volcano, is not known to call dra-extender"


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


def gang_victims(offline, cluster, *members):
    """For a gang of priority 5. Each member is given by the arguments of its pod."""
    waiting = [
        gangs.member(f"w{n}", None, str(len(members)), {gangs.GANG: "w"}, priority=5, **spec)
        for n, spec in enumerate(members)
    ]
    report = offline.json("explain", "w0", objects=[*cluster, *waiting], policy={"preemption": {"devices": True}})
    return sorted(name.removeprefix("default/") for name in report["gang"]["victims"])


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


TWO_NODES = [objects.node("n1", 4), objects.node("n2", 4)]


def test_a_member_moves_to_room_that_anothers_victim_leaves_and_its_own_is_spared(offline):
    cluster = [
        *TWO_NODES,
        running("a", 2, **DEPLOYED),
        running("stays", 2, priority=9),
        running("b", 4, "n2", priority=1),
    ]
    assert gang_victims(offline, cluster, {"cpu": 2}, {"cpu": 2}) == ["b"]


def test_a_member_that_went_alone_is_not_evicted_again_with_its_gang(offline):
    cluster = [objects.node("n1", 8), member("a1", 4, 2), member("b1", 4, 2), member("c1", 0, 2)]
    assert gang_victims(offline, cluster, {"cpu": 4}, {"cpu": 4}) == ["a1", "b1", "c1"]


def test_a_victim_that_one_member_can_do_without_still_goes_if_it_repels_another(offline):
    """`x` would fit beside the first member once `big` has gone too. But it keeps the last member out of the zone."""
    nodes = [objects.node(f"n{n}", cpus, labels={"zone": "a"}) for n, cpus in ((1, 8), (2, 1))]
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": DB["labels"]}}
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    cluster = [*nodes, running("x", 3, **DB), running("big", 5, priority=1)]
    members = {"cpu": 3, **on("n1")}, {"cpu": 2, **on("n1")}, {"cpu": 1, **on("n2"), **apart}
    assert gang_victims(offline, cluster, *members[:2]) == ["big"]
    assert gang_victims(offline, cluster, *members) == ["big", "x"]
