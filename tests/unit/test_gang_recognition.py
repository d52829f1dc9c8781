"""Which pods are a gang, of what size, and when their declaration cannot be followed."""

import random
import sys

import pytest

from extender.cache.cluster import Cluster
from extender.cache.gangs import Gangs
from extender.cache.store import Store
from extender.doctor import gang_checks
from extender.sandbox import objects
from policy.config import settings
from policy.model import gang_declarations, gang_owners, kinds
from tests.support import gangs as make
from tests.support.gangs import (
    GANG,
    PLAIN,
    PREFERRED,
    REQUIRED,
    job,
    job_set,
    job_set_pod,
    leader_worker_set,
    lws_pod,
    member,
    members,
    mpi_job,
    mpi_pod,
    pod_group,
    pytorch_job,
    pytorch_pod,
    replicated,
)

LABELLED, BOUND, DONE = {"labels": {GANG: "g"}}, {"nodeName": "n1"}, {"nodeName": "n1", "phase": "Succeeded"}
GROUPED = {"schedulingGroup": {"podGroupName": "g"}}
KUEUE, OLD = "kueue.x-k8s.io/", "pod-group.scheduling.sigs.k8s.io"
KOORDINATOR = "gang.scheduling.koordinator.sh/"
COSCHEDULED = {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}
EXCLUSIVE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}


class Cache:
    def __init__(self, *raws, readable=gang_owners.KINDS):
        self.stores = {kind.name: Store() for kind in (kinds.POD, kinds.JOB, kinds.CLASS)}
        self.gangs = Gangs(*self.stores.values())
        self.stores |= self.gangs.stores
        for kind in readable:
            self.gangs.mark_readable(kind)
        self.heard, self.released = [], []
        self.gangs.changed.add(self.heard.append)
        self.gangs.released.add(lambda pod: self.released.append(pod.name))
        self.put(*raws)

    def put(self, *raws):
        for raw in raws:
            kind = gang_owners.kind_of(raw) or kinds.BY_NAME[raw["kind"]]
            self.stores[kind.name].put(kind.key(raw["metadata"]), kind.parse(raw))

    def drop(self, *raws):
        for raw in raws:
            kind = gang_owners.kind_of(raw) or kinds.BY_NAME[raw["kind"]]
            self.stores[kind.name].drop(kind.key(raw["metadata"]))

    def of(self, raw):
        return self.gangs.of(kinds.POD.parse(raw))

    def summary(self):
        """Of each gang: its name, how many members count, and its size."""
        assert [gang.problem for gang in self.gangs if gang.problem] == []
        return sorted((gang.name, len(gang.members) + gang.succeeded, gang.size) for gang in self.gangs)


def workload(policy):
    return make.owner("scheduling.k8s.io/v1alpha1", "Workload", "w", {"podGroups": [{"name": "a", "policy": policy}]})


def workload_pod(name, key=None):
    return member(name, workloadRef={"name": "w", "podGroup": "a", "podGroupReplicaKey": key})


def coscheduling(group, size):
    return make.owner(f"{group}/v1alpha1", "PodGroup", "g", {"minMember": size})


def stateful_set(**spec):
    return make.owner("apps/v1", "StatefulSet", "db", spec)


def kueue_pod(name, size=3, annotations=None, labels=None, **more):
    annotations = {f"{KUEUE}pod-group-total-count": str(size)} | (annotations or {})
    return member(name, labels={f"{KUEUE}pod-group-name": "k"} | (labels or {}), annotations=annotations, **more)


EXTENDED = {"spec": objects.pod("p", requests={"example.com/gpu": "1"})["spec"]}
DECLARED = {
    "a-plain-job": ([job("a", 4), *members(4, "p", "Job/a")], []),
    "an-annotated-job": (members(3, "p", "Job/a", "4"), [("job/a", 3, 4)]),
    "as-typed": ([member("p", "Job/a", 4), member("q", "Job/a", " 04\n")], [("job/a", 2, 4)]),
    "two-controllers": ([member("p", "Job/a", "2"), member("q", "Job/b", "2")], [("job/a", 1, 2), ("job/b", 1, 2)]),
    "a-label-over-two": ([member("p", "Job/a", "3", **LABELLED), member("q", "Job/b", **LABELLED)], [("gang/g", 2, 3)]),
    "a-label-in-two-namespaces": (
        [member("p", size="2", **LABELLED), member("p", size="2", namespace="team", **LABELLED)],
        [("gang/g", 1, 2)] * 2,
    ),
    "a-size-of-one": ([member("p", "Job/a", "1"), member("q", size="1"), member("r", size="1", **LABELLED)], []),
    "the-largest": ([member("p", "Job/a", "4095")], [("job/a", 1, 4095)]),
    "a-topology-alone": (members(2, "p", "Job/a", annotations={REQUIRED: "rack"}), [("job/a", 2, 1)]),
    "failed": ([member("p", "Job/a", "2"), member("q", "Job/a", "2", phase="Failed")], [("job/a", 1, 2)]),
    "a-last-wave": ([member("q", "Job/a", "4"), *members(4, "p", "Job/a", "4", **DONE)], [("job/a", 5, 4)]),
    "a-last-wave-after-deletion": ([job("a", 4, 5, succeeded=4), member("q", "Job/a", "4")], [("job/a", 5, 4)]),
    "indexes-that-failed-for-good": (
        [job("a", 4, 4, failedIndexes="0,2-3"), member("q", "Job/a", "4")],
        [("job/a", 4, 4)],
    ),
    "an-earlier-job-of-the-name": (
        [make.owner("batch/v1", "Job", "a", {}, uid="old") | {"status": {"succeeded": 4}}, member("q", "Job/a", "4")],
        [("job/a", 1, 4)],
    ),
    "a-label-after-a-run-that-ended": (
        [
            job("a", 2, succeeded=2),
            *members(2, "p", "Job/a", "2", **LABELLED, **DONE),
            job("b", 2),
            member("q", "Job/b", "2", **LABELLED),
        ],
        [("gang/g", 1, 2)],
    ),
    "a-label-of-bare-pods-after-a-run": (
        [*members(2, size="2", **LABELLED, **DONE), member("q", size="2", **LABELLED)],
        [("gang/g", 1, 2)],
    ),
    "a-label-during-another-run": (
        [
            job("a", 2),
            *members(2, "p", "Job/a", "2", **LABELLED, **BOUND),
            job("b", 3),
            member("q", "Job/b", "3", **LABELLED),
        ],
        [("gang/g", 1, 3), ("gang/g", 2, 2)],
    ),
    "a-launcher-beside-enough-workers": (
        [job("a", 3), job("b", 1), *members(3, "p", "Job/a", "2", **LABELLED), member("q", "Job/b", "2", **LABELLED)],
        [("gang/g", 4, 2)],
    ),
    "a-rollout-to-a-new-size": (
        [member("p", "StatefulSet/db", "2", **BOUND), member("q", "StatefulSet/db", "3")],
        [("statefulset/db", 2, 3)],
    ),
    "a-member-bound-by-another-scheduler": (
        [member("p", "Job/a", "2", scheduler="other", **BOUND), member("q", "Job/a", "2")],
        [("job/a", 2, 2)],
    ),
    "podgroup-1.36": ([pod_group("g", 3), member("p", **GROUPED)], [("podgroup/g", 1, 3)]),
    "podgroup-1.37": ([pod_group("g", 3, "v1beta1"), member("p", size="2", **GROUPED)], [("podgroup/g", 1, 3)]),
    "podgroup-basic": ([pod_group("g", None), *members(2, **GROUPED)], []),
    "workload": (
        [workload({"gang": {"minCount": 2}}), workload_pod("p", "x"), workload_pod("q", "x"), workload_pod("r", "y")],
        [("workload/w-a", 1, 2), ("workload/w-a", 2, 2)],
    ),
    "workload-basic": ([workload({"basic": {}}), workload_pod("p")], []),
    "kueue": ([kueue_pod("p"), kueue_pod("q", **DONE)], [("pod-group/k", 2, 3)]),
    "kueue-by-annotation": ([kueue_pod("p", annotations={f"{KUEUE}pod-group-name": "a"})], [("pod-group/a", 1, 3)]),
    "coscheduling": ([coscheduling("scheduling.x-k8s.io", 3), member("p", **COSCHEDULED)], [("podgroup/g", 1, 3)]),
    "coscheduling-0.24": (
        [coscheduling("scheduling.sigs.k8s.io", 3), member("p", labels={OLD: "g"})],
        [("podgroup/g", 1, 3)],
    ),
    "coscheduling-0.18": (
        [member("p", labels={f"{OLD}/name": "g", f"{OLD}/min-available": "3"})],
        [("podgroup/g", 1, 3)],
    ),
    "koordinator": (
        [member("p", annotations={f"{KOORDINATOR}name": "g", f"{KOORDINATOR}min-available": "3"})],
        [("gang/g", 1, 3)],
    ),
    "lws": (
        [leader_worker_set(3), lws_pod(0, 3), lws_pod(1, 3), lws_pod(0, 3, group=1)],
        [("leaderworkerset/llm-0", 2, 3), ("leaderworkerset/llm-1", 1, 3)],
    ),
    "lws-in-a-rollout": (
        [leader_worker_set(3), lws_pod(1, 2, **BOUND), lws_pod(0, 3, revision="r2")],
        [("leaderworkerset/llm-0", 1, 2), ("leaderworkerset/llm-0", 1, 3)],
    ),
    "lws-without-devices": ([leader_worker_set(3, PLAIN), lws_pod(0, 3)], []),
    "lws-without-devices-annotated": (
        [leader_worker_set(3, PLAIN), lws_pod(0, 3, size="3"), lws_pod(1, 3, size="3")],
        [("leaderworkerset/llm-0", 2, 3)],
    ),
    "lws-opted-out": ([leader_worker_set(2), lws_pod(0, 2, size="1"), lws_pod(1, 2, size="1")], []),
    "pytorch": ([pytorch_job(3), pytorch_pod("master")], [("pytorchjob/torch", 1, 4)]),
    "pytorch-without-devices": ([pytorch_job(3, PLAIN), pytorch_pod("master")], []),
    "pytorch-with-a-device-plugin": ([pytorch_job(3, EXTENDED), pytorch_pod("master")], []),
    "pytorch-with-extended-resources-of-dra": (
        [
            pytorch_job(3, EXTENDED),
            pytorch_pod("master"),
            objects.device_class("gpu", extendedResourceName="example.com/gpu"),
        ],
        [("pytorchjob/torch", 1, 4)],
    ),
    "pytorch-elastic": (
        [pytorch_job(7, elasticPolicy={"minReplicas": 2}), pytorch_pod("worker")],
        [("pytorchjob/torch", 1, 2)],
    ),
    "mpi-launcher-before-any-worker": ([mpi_job(2), mpi_pod("launcher")], [("mpijob/mpi", 1, 3)]),
    "mpi-least": (
        [mpi_job(4, runPolicy={"schedulingPolicy": {"minAvailable": 3}}), mpi_pod("worker")],
        [("mpijob/mpi", 1, 3)],
    ),
    "mpi-whose-launcher-opts-out": (
        [mpi_job(2), mpi_pod("launcher", size="1"), mpi_pod("worker")],
        [("mpijob/mpi", 1, 2)],
    ),
    "mpi-whose-workers-opt-out": (
        [mpi_job(2), mpi_pod("launcher"), mpi_pod("worker", size="1"), mpi_pod("worker", 1, size="1")],
        [],
    ),
    "trainjob": (
        [job_set(replicated("launcher", 1, 1, PLAIN), replicated("node", 1, 3)), job_set_pod("launcher")],
        [("trainjob/set", 1, 4)],
    ),
    "trainjob-restarted": (
        [job_set(replicated("node", 1, 2)), job_set_pod("node", **BOUND), job_set_pod("node", attempt=1)],
        [("trainjob/set", 1, 2)] * 2,
    ),
    "trainjob-of-too-many-jobs": ([job_set(*(replicated(str(n), 1, 2) for n in range(65))), job_set_pod("0")], []),
    "a-plain-jobset": ([job_set(replicated("node", 2, 2), trains=False), job_set_pod("node")], []),
    "a-jobset-annotated-whole": (
        [job_set(replicated("node", 2, 2), trains=False), *(job_set_pod("node", n, size="4") for n in (0, 1))],
        [("jobset/set", 2, 4)],
    ),
    "a-jobset-annotated-by-job": (
        [job_set(replicated("node", 2, 2), trains=False), *(job_set_pod("node", n, size="2") for n in (0, 1))],
        [("job/set-node-0", 1, 2), ("job/set-node-1", 1, 2)],
    ),
}


@pytest.mark.parametrize(("raws", "wanted"), DECLARED.values(), ids=DECLARED)
def test_the_gangs_that_are_declared_in_whatever_order_we_hear_of_them(raws, wanted):
    for seed in range(6):
        cache = Cache(*random.Random(seed).sample(raws, len(raws)))
        assert cache.summary() == wanted
        cache.drop(*raws)
        assert not [name for name, value in vars(cache.gangs).items() if _holds_pods(name, value)]


def _holds_pods(name, value):
    return (
        any(value.values()) if name == "_dependents" else name in ("_entries", "_rosters", "_gangs", "_keys") and value
    )


def lws_waves(**more):
    return [[lws_pod(0, 3, **more)], [lws_pod(1, 3, **more), lws_pod(2, 3, **more)]]


def mpi_waves(**more):
    return [[mpi_pod("worker", n, **more) for n in (0, 1)], [mpi_pod("launcher", **more)]]


def exclusive_waves(**more):
    return [[job_set_pod("node", r, i, **more) for r in (0, 1) for i in indexes] for indexes in ([0], [1, 2])]


LATE_LAUNCHER = mpi_job(2, launcherCreationPolicy="WaitForWorkersReady")
NODES = [job_set_pod("node", 0, n) for n in (0, 1)]
WAVES = {
    # Each wave is made only after the one before has started.
    "lws-leader-ready": ([leader_worker_set(3, startupPolicy="LeaderReady")], lws_waves()),
    "lws-leader-ready-annotated": ([leader_worker_set(3, PLAIN, startupPolicy="LeaderReady")], lws_waves(size="3")),
    "lws-leader-ready-under-kueue": (
        [leader_worker_set(3, startupPolicy="LeaderReady")],
        lws_waves(annotations={f"{KUEUE}pod-group-name": "k", f"{KUEUE}pod-group-total-count": "3"}),
    ),
    "lws-exclusive": ([leader_worker_set(3, annotations={f"{make.LWS}exclusive-topology": "rack"})], lws_waves()),
    "jobset-exclusive": ([job_set(replicated("node", 2, 3), annotations=EXCLUSIVE)], exclusive_waves()),
    "jobset-exclusive-annotated": (
        [job_set(replicated("node", 2, 3), trains=False, annotations=EXCLUSIVE)],
        exclusive_waves(size="6"),
    ),
    "jobset-exclusive-annotated-by-job": (
        [job_set(replicated("node", 1, 3), trains=False, annotations=EXCLUSIVE)],
        [[job_set_pod("node", 0, i, size="3") for i in indexes] for indexes in ([0], [1, 2])],
    ),
    "jobset-exclusive-by-node-selector": (
        [job_set(replicated("node", 1, 2), annotations=EXCLUSIVE | {"alpha.jobset.sigs.k8s.io/node-selector": ""})],
        [NODES],
    ),
    "jobset-depends-on-ready": (
        [job_set(replicated("node", 1, 2), replicated("launcher", 1, 1, PLAIN, node="Ready"))],
        [NODES, [job_set_pod("launcher")]],
    ),
    "jobset-in-order": (
        [job_set(replicated("head", 1, 1), replicated("node", 1, 2), startupPolicy={"startupPolicyOrder": "InOrder"})],
        [[job_set_pod("head")], NODES],
    ),
    "mpi-wait-for-workers": ([LATE_LAUNCHER], mpi_waves()),
    "mpi-wait-for-workers-coscheduled": (
        [LATE_LAUNCHER, coscheduling("scheduling.x-k8s.io", 3)],
        mpi_waves(**COSCHEDULED),
    ),
    "statefulset-ordered": ([stateful_set()], [[pod] for pod in members(3, "db", "StatefulSet/db", "3")]),
    "statefulset-parallel": ([stateful_set(podManagementPolicy="Parallel")], [members(3, "db", "StatefulSet/db", "3")]),
}


@pytest.mark.parametrize(("owners", "waves"), WAVES.values(), ids=WAVES)
def test_a_gang_waits_for_the_pods_made_with_it_and_never_for_later_ones(owners, waves):
    cache = Cache(*owners)
    for wave in waves:
        for pod in wave:
            cache.put(pod)
            ((_, present, size),) = cache.summary()
            assert (present >= size) == (pod is wave[-1])
        cache.put(*(pod | {"spec": pod["spec"] | BOUND} for pod in wave))
    assert present == size == sum(map(len, waves))


def test_jobs_that_must_complete_first_are_no_part_of_the_gang():
    jobs = [replicated("data", 1, 2, PLAIN), replicated("node", 1, 2, data="Complete")]
    cache = Cache(job_set(*jobs, replicated("launcher", 1, 1, PLAIN, node="Ready")), job_set_pod("data"))
    assert cache.summary() == []
    cache.put(job_set_pod("data", **DONE), NODES[0])
    assert cache.summary() == [("trainjob/set", 1, 2)]
    cache.put(NODES[1], job_set_pod("launcher"))
    assert cache.summary() == [("trainjob/set", 3, 3)]


def disagreeing(key, first, second):
    return [member(name, "Job/a", "2", annotations={key: value}) for name, value in (("p", first), ("q", second))]


PROBLEMS = {
    **{
        repr(size): ([member("p", "Job/a", size)], f'gang-size is "{shown}", which is not a positive integer')
        for size, shown in [("0", "0"), ("-1", "-1"), ("", ""), ("4.0", "4.0"), ("٤", "٤"), ("a\x1bb", r"a\x1bb")]
    },
    "a-list": ([member("p", "Job/a", [4])], "not a positive integer"),
    "too-large": ([member("p", "Job/a", "4096")], "is 4096, and a gang can have at most 4,095 members"),
    "far-too-large": ([member("p", "Job/a", "9" * 10_000)], "at most 4,095 members"),
    "an-owner-too-large": ([mpi_job(4095), mpi_pod("worker")], "its size is 4096"),
    "sizes": (disagreeing(make.SIZE, "3", "2"), "disagree on the annotation dra-extender/gang-size: 2 and 3"),
    "one-of-a-label": ([member("p", size="1", **LABELLED), member("q", size="2", **LABELLED)], ": 1 and 2"),
    "kueue-sizes": ([kueue_pod("p", 2), kueue_pod("q", 3)], "disagree on its size: 2 and 3"),
    "required": (disagreeing(REQUIRED, "zone", "rack"), "disagree on its required topology: rack and zone"),
    "preferred": (disagreeing(PREFERRED, "zone", "rack"), "disagree on its preferred topology: rack and zone"),
    "schedulers": (
        [member("p", "Job/a", "2"), member("q", "Job/a", "2", scheduler="other")],
        "disagree on their scheduler: dra-extender and other",
    ),
    "no-size": ([member("p", **LABELLED)], "none of its members has the annotation dra-extender/gang-size"),
    "no-peers": ([member("p", size="2")], "neither a controller nor the label dra-extender/gang"),
    "no-podgroup": ([member("p", **GROUPED)], "its PodGroup g does not exist, or has not been read yet"),
    "an-earlier-owner-of-the-name": (
        [pytorch_job(1) | {"metadata": {"name": "torch", "uid": "old"}}, pytorch_pod("master")],
        "its PyTorchJob torch does not exist",
    ),
}


@pytest.mark.parametrize(("raws", "wanted"), PROBLEMS.values(), ids=PROBLEMS)
def test_a_declaration_that_cannot_be_followed_names_its_cause(raws, wanted):
    (forwards,), (backwards,) = Cache(*raws).gangs, Cache(*raws[::-1]).gangs
    assert wanted in forwards.problem == backwards.problem
    assert len(forwards.problem) < 200


def test_a_podgroup_gives_its_topology_and_priority():
    group = pod_group("g", 2, priority=7, schedulingConstraints={"topology": [{"key": "rack"}]})
    gang = Cache(group).of(member("p", **GROUPED))
    assert (gang.native, gang.required_topology, gang.priority) == (True, "rack", 7)
    gang = Cache(workload({"gang": {"minCount": 2}})).of(workload_pod("p"))
    assert (gang.native, gang.priority) == (False, None)


def test_our_topology_binds_every_member_and_kueues_binds_one_pod_set():
    def topology(*pods):
        (gang,) = Cache(*pods).gangs
        return gang.required_topology, gang.preferred_topology, sorted(gang.outside_topology), gang.problem

    rack, zone = {f"{KUEUE}podset-required-topology": "rack"}, {f"{KUEUE}podset-preferred-topology": "zone"}
    workers = [kueue_pod(name, annotations=rack, labels={f"{KUEUE}podset": "workers"}) for name in "ab"]
    outside = ("rack", "", ["default/c"], "")
    assert topology(*workers, kueue_pod("c")) == outside
    assert topology(*workers, kueue_pod("c", annotations=rack, labels={f"{KUEUE}podset": "z"})) == outside
    assert topology(kueue_pod("a", annotations=zone), kueue_pod("b", annotations=zone)) == ("", "zone", [], "")
    assert topology(*workers, kueue_pod("c", annotations={REQUIRED: "r", PREFERRED: "p"})) == ("r", "p", [], "")


def test_a_pod_that_the_watch_has_not_shown_has_its_gang():
    cache = Cache(member("p", "Job/a", "2"))
    assert [pod.name for pod in cache.of(member("q", "Job/a", "2")).members] == ["p"]
    assert "disagree" in cache.of(member("q", "Job/a", "3")).problem
    assert cache.of(member("q", "Job/b", "3"))[1:4] == ("job/b", 3, ())
    assert cache.of(member("q", "Job/a")) is None


def test_a_pod_waits_for_its_owner_and_is_released_if_that_makes_no_gang():
    cache = Cache(launcher := mpi_pod("launcher"))
    assert "MPIJob mpi does not exist" in cache.of(launcher).problem
    cache.put(mpi_job(2, PLAIN))
    assert (cache.of(launcher), cache.released) == (None, ["mpi-launcher-0"])
    del launcher["metadata"]["ownerReferences"]
    assert Cache(launcher).of(launcher) is None


def test_a_kind_that_we_cannot_read_makes_no_gang_once_we_have_asked_again():
    kind, first, second = gang_declarations.MPI_JOB, mpi_pod("launcher"), mpi_pod("worker")
    cache, wanted = Cache(mpi_job(2), first), []
    cache.gangs.kind_wanted.add(wanted.append)
    cache.gangs.mark_unreadable(kind)
    assert (cache.of(first), cache.released) == (None, ["mpi-launcher-0"])
    asked_before = cache.gangs.asking_for(kind)
    assert cache.of(second).problem
    cache.put(second)
    cache.put(second | {"status": {"nominatedNodeName": "n1"}})
    cache.gangs.mark_unreadable(kind, asked_before)
    assert (wanted, cache.of(first), bool(cache.of(second).problem)) == ([kind], None, True)
    cache.gangs.mark_unreadable(kind, cache.gangs.asking_for(kind))
    assert cache.of(second) is None


def test_only_our_annotation_waits_for_pods_whose_order_we_may_not_read():
    grouped = {f"{KUEUE}pod-group-name": "k", f"{KUEUE}pod-group-total-count": "3"}
    pods = [mpi_pod("worker", annotations=grouped), kueue_pod("db-0", owner="StatefulSet/db"), lws_pod(0, 3, size="3")]
    assert [Cache(pod, readable=()).of(pod).size for pod in pods] == [1, 1, 3]


@pytest.mark.parametrize(
    ("rule", "status"),
    [
        ({}, "ok"),
        ({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]}, "ok"),
        ({"verbs": ["list"]}, "warn"),
        ({"apiGroups": ["scheduling.x-k8s.io"]}, "warn"),
        ({"resourceNames": ["g"]}, "warn"),
    ],
)
def test_doctor_warns_of_a_served_kind_that_the_extender_may_not_watch(rule, status):
    rule = {"verbs": ["list", "watch"], "apiGroups": ["scheduling.k8s.io"], "resources": ["podgroups"]} | rule
    found = gang_checks.GangKinds((gang_owners.KINDS[gang_declarations.POD_GROUP],), (rule,))
    assert gang_checks.check(found, Cluster(settings.parse_policy())).status == status


def test_subscribers_hear_of_what_matters_and_members_stay_fresh():
    pod = member("p", "Job/a", "2")
    cache = Cache(job("a", 2, 3), pod)
    gang = cache.of(pod)
    assert cache.of(pod) is gang
    cache.put(pod | {"status": {"nominatedNodeName": "n1"}})
    assert (cache.heard, cache.of(pod).members[0].pending.nominated) == ([gang.key], "n1")
    cache.put(job("a", 2, 3, succeeded=2))
    assert cache.of(pod).succeeded == 2
    cache.put(pod := member("p", "Job/a", "2", **BOUND))
    pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    cache.put(pod)
    assert (cache.heard, cache.gangs.get(gang.key), cache.of(pod)) == ([gang.key] * 4, None, None)


def test_the_members_of_an_indexed_job_share_their_declaration():
    pods = [kinds.POD.parse(job_set_pod("node", 0, index, size="4")) for index in (1, 2)]
    assert pods[0].attributes.gang is pods[1].attributes.gang
    one, other = (kinds.POD.parse(member("p", annotations={"id": n})) for n in "12")
    assert one.attributes is other.attributes


def test_a_change_takes_as_many_steps_in_a_large_gang_as_in_a_small_one():
    def steps(size):
        cache, counted = Cache(job("a", size), *members(size, "p", "Job/a", str(size))), []

        def trace(*event):
            counted.append(None)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            cache.put(pod := member("p-1", "Job/a", str(size), **DONE), job("a", size, succeeded=1))
            assert len(cache.of(pod).members) == size - 1
        finally:
            sys.settrace(previous)
        return len(counted)

    assert steps(1000) < 1.2 * steps(10)
