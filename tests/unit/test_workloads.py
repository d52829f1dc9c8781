"""The pods that a workload would have, and what `explain` says of them."""

import pytest

from extender.analysis import subjects
from extender.analysis.snapshot import Wanted
from extender.cli.snapshot import Source
from extender.sandbox import objects
from policy.model.fields import Malformed
from tests.support.builders import DRIVER, allocated, running, subject_claiming, with_devices

LWS, JOB_SET, KUBEFLOW = "leaderworkerset.sigs.k8s.io/", "jobset.sigs.k8s.io/", "training.kubeflow.org/"
VERSIONS = {
    "Job": "batch/v1",
    "CronJob": "batch/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    "RayCluster": "ray.io/v1",
    "Other": "example.com/v1",
}


def template(cpu=1, **spec):
    return {"metadata": {"labels": {"app": "w"}}, "spec": objects.pod("-", cpu, **spec)["spec"]}


def workload(kind, status=None, metadata=None, **spec):
    identity = {"apiVersion": VERSIONS.get(kind, "apps/v1"), "kind": kind, "metadata": {"name": "w"} | (metadata or {})}
    return identity | {"spec": spec, "status": status}


def found(offline, raw, *others):
    reading = Source([offline.write([raw, *others])]).read(Wanted())
    return subjects.find(reading, f"{raw['kind']}/w", None, None, None)


def replicated(name, replicas, parallelism):
    return {"name": name, "replicas": replicas, "template": {"spec": {"parallelism": parallelism, "template": T}}}


def roles(**counts):
    return {role: {"replicas": count, "template": T} for role, count in counts.items()}


T = template()
MEMBERS = {
    "job": (workload("Job", parallelism=3, template=T), "job-name", "w w w"),
    "last wave": (workload("Job", {"succeeded": 4}, parallelism=3, completions=6, template=T), "job-name", "w w"),
    "indexed": (
        workload("Job", parallelism=3, completions=2, completionMode="Indexed", template=T),
        "batch.kubernetes.io/job-completion-index",
        "0 1",
    ),
    "cron job": (
        workload("CronJob", jobTemplate={"spec": {"parallelism": 2, "template": T}}),
        "batch.kubernetes.io/job-name",
        "w-next w-next",
    ),
    "deployment": (workload("Deployment", replicas=2, template=T), "pod-template-hash", "next next"),
    "stateful set": (
        workload("StatefulSet", replicas=2, ordinals={"start": 5}, template=T),
        "statefulset.kubernetes.io/pod-name",
        "w-5 w-6",
    ),
    "job set": (
        workload("JobSet", replicatedJobs=[replicated("a", 1, 1), replicated("b", 2, 2)]),
        f"{JOB_SET}job-global-index",
        "0 1 1 2 2",
    ),
    "leaders without a template": (
        workload("LeaderWorkerSet", replicas=2, leaderWorkerTemplate={"size": 3, "workerTemplate": T}),
        f"{LWS}worker-index",
        "0 1 2 0 1 2",
    ),
    "leaders and workers": (
        workload(
            "LeaderWorkerSet", replicas=2, leaderWorkerTemplate={"size": 3, "leaderTemplate": T, "workerTemplate": T}
        ),
        f"{LWS}group-index",
        "0 1 0 0 1 1",
    ),
    "pytorch": (
        workload("PyTorchJob", pytorchReplicaSpecs=roles(Master=1, Worker=2)),
        f"{KUBEFLOW}replica-type",
        "master worker worker",
    ),
    "mpi": (
        workload("MPIJob", mpiReplicaSpecs=roles(Launcher=None, Worker=1)),
        f"{KUBEFLOW}operator-name",
        "mpi-operator mpi-operator",
    ),
    "ray": (
        workload(
            "RayCluster",
            headGroupSpec={"template": T},
            workerGroupSpecs=[{"groupName": "g", "replicas": 2, "numOfHosts": 2, "template": T}],
        ),
        "ray.io/group",
        "headgroup g g g g",
    ),
    "unknown operator": (
        workload("Other", a={"x": {"replicas": 2, "template": T}}, b={"x": {"template": T}}),
        "app",
        "w w w",
    ),
}


@pytest.mark.parametrize(("raw", "label", "values"), MEMBERS.values(), ids=MEMBERS)
def test_a_workload_has_the_pods_that_its_controller_would_make(offline, raw, label, values):
    pods = subjects.members(found(offline, raw))
    assert [pod.attributes.labels[label] for pod in pods] == values.split()
    assert len({pod.uid for pod in pods}) == len({pod.name for pod in pods}) == len(pods)
    assert all(pod.attributes.controller and pod.attributes.labels["app"] == "w" for pod in pods)


def test_a_huge_workload_has_a_next_pod_but_no_list_of_members(offline):
    huge = found(offline, workload("Job", parallelism=2**31 - 1, template=T))
    with pytest.raises(Malformed, match="at most 10,000"):
        subjects.members(huge)


def replica_set(revision, raw_template):
    return workload("ReplicaSet", metadata={"name": f"w-{revision}"}, template=raw_template)


@pytest.mark.parametrize(
    ("uid", "replica_sets", "revision"),
    [
        ("", [replica_set("old", template(2)), replica_set("same", template(dnsPolicy="ClusterFirst"))], "same"),
        ("", [replica_set("same", T), replica_set("more", template(hostNetwork=True))], "same"),
        ("stored", [replica_set("old", template(2))], "next"),
        ("stored", [], "old"),
        ("", [], "next"),
    ],
)
def test_a_deployments_pod_joins_the_revision_that_has_its_template(offline, uid, replica_sets, revision):
    pod = running("w-old-x", labels={"app": "w", "pod-template-hash": "old"})
    (subject,) = found(offline, workload("Deployment", metadata={"uid": uid}, template=T), pod, *replica_sets)
    assert subject.pod.attributes.labels["pod-template-hash"] == revision


def test_a_stateful_sets_next_pod_gets_the_volume_claim_that_was_kept_for_it(offline):
    raw = workload("StatefulSet", replicas=3, template=T, volumeClaimTemplates=[{"metadata": {"name": "data"}}])
    kept = {"kind": "PersistentVolumeClaim", "metadata": {"name": "data-w-1"}}
    (subject,) = found(offline, raw, running("w-0"), kept)
    assert subject.pod.volumes == (("data-w-1", None),)
    assert subject.replica(2).volumes[0].template is not None


@pytest.mark.parametrize(("effect", "room"), [("NoSchedule", 2), ("NoExecute", 0)])
def test_a_template_that_names_a_node_is_judged_there_as_by_the_kubelet(offline, effect, room):
    tainted = objects.node("n1", 2) | {"spec": {"taints": [{"key": "k", "effect": effect}]}}
    cluster = [tainted, objects.node("n2"), workload("Deployment", template=template(nodeName="n1"))]
    assert offline.json("explain", "deploy/w", objects=cluster)["room"] == room


def test_nothing_allocates_the_claims_of_a_template_that_names_a_node(offline):
    cluster = [*with_devices(objects.device("d")), objects.template("t", objects.request(DRIVER))]
    result = offline.run(
        "explain", "job/w", objects=[*cluster, workload("Job", template=template(nodeName="n1", templates=["t"]))]
    )
    assert (result.exit_code, "nothing allocates its claims" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    "spec",
    [{"template": {"spec": {"containers": [{"name": "main"}]}}}, {"podOverrides": [T]}],
    ids=["no image", "named"],
)
def test_a_part_of_a_pod_is_not_taken_for_the_whole(offline, spec):
    result = offline.run("explain", "other/w", objects=[objects.node("n1"), workload("Other", **spec)])
    assert (result.exit_code, "only a part of a pod" in result.stderr) == (2, True)


def test_from_files_explain_says_that_admission_was_not_checked(offline):
    cluster = [objects.node("n1"), workload("Job", template=template(priorityClassName="high"))]
    stored = running("p", metadata={"creationTimestamp": "2026-01-01T00:00:00Z"})
    said = offline.run("explain", "job/w", objects=cluster).stdout
    assert "quotas, LimitRanges and webhooks; the PriorityClass high, which was not seen" in said
    assert offline.json("explain", "p", objects=[*cluster, stored])["notChecked"] == []


@pytest.mark.parametrize(("status", "waits"), [("False", True), ("True", False)])
def test_only_a_binding_condition_that_is_not_met_is_named(offline, status, waits):
    claim = allocated("c", "d", bindingConditions=["Attached"])
    reported = {"driver": DRIVER, "pool": "n1", "device": "d", "conditions": [{"type": "Attached", "status": status}]}
    claim["status"] |= {"reservedFor": [{"name": "subject"}], "devices": [reported]}
    cluster = [*with_devices(objects.device("d")), *subject_claiming(), claim]
    assert bool(offline.json("explain", "subject", objects=cluster)["waiting"]) == waits
    assert ("Attached" in offline.run("explain", "subject", objects=cluster).stdout) == waits
    assert ("Attached" in offline.run("pending", objects=cluster).stdout) == waits


def test_a_pod_that_was_bound_away_from_its_devices_never_starts(offline):
    claim = allocated("c", "d")
    on_n1 = {"key": "metadata.name", "operator": "In", "values": ["n1"]}
    claim["status"]["allocation"]["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": [on_n1]}]}
    cluster = [*with_devices(objects.device("d")), objects.node("n2"), claim]
    said = [
        offline.json("explain", "p", objects=[*cluster, objects.pod("p", claims=["c"], nodeName=node)])["waiting"]
        for node in ("n1", "n2")
    ]
    assert (said[0], said[1]["cause"]) == (None, "bound, but a claim's devices are elsewhere")
