"""Workloads that are gangs, and their pods as each operator labels them."""

from extender.sandbox import objects

SIZE, GANG = "dra-extender/gang-size", "dra-extender/gang"
REQUIRED, PREFERRED = "dra-extender/required-topology", "dra-extender/preferred-topology"
LWS, JOBSET, KUBEFLOW = "leaderworkerset.sigs.k8s.io/", "jobset.sigs.k8s.io/", "training.kubeflow.org/"
PLAIN = {"spec": objects.pod("p")["spec"]}
CLAIMING = {"spec": objects.pod("p", templates=["gpu"])["spec"]}


def member(name, owner=None, size=None, labels=None, annotations=None, phase=None, **spec):
    """`owner` is as `Job/train`."""
    pod = objects.pod(name, labels=labels, **spec)
    pod["metadata"]["annotations"] = ({} if size is None else {SIZE: size}) | (annotations or {})
    if owner:
        kind, _, owner_name = owner.partition("/")
        pod["metadata"]["ownerReferences"] = [
            {"kind": kind, "name": owner_name, "uid": f"uid-{owner_name}", "controller": True}
        ]
    return pod | ({"status": {"phase": phase}} if phase else {})


def members(count, prefix="p", *args, **more):
    return [member(f"{prefix}-{n}", *args, **more) for n in range(count)]


def owner(api_version, kind, name, spec, **metadata):
    metadata = {"name": name, "namespace": "default", "uid": f"uid-{name}", **metadata}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def job(name, parallelism, completions=None, **status):
    spec = {"parallelism": parallelism, "completions": completions, "template": PLAIN}
    return owner("batch/v1", "Job", name, spec) | {"status": status}


def pod_group(name, size, version="v1alpha2", **spec):
    policy = {"gang": {"minCount": size}} if size else {"basic": {}}
    return owner(f"scheduling.k8s.io/{version}", "PodGroup", name, {"schedulingPolicy": policy, **spec})


def leader_worker_set(size, template=CLAIMING, annotations=None, **spec):
    spec["leaderWorkerTemplate"] = {"size": size, "leaderTemplate": PLAIN, "workerTemplate": template}
    return owner("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "llm", spec, annotations=annotations)


def lws_pod(index, of, group=0, revision="r1", annotations=None, **more):
    labels = {"name": "llm", "group-index": str(group), "worker-index": str(index), "template-revision-hash": revision}
    return member(
        f"llm-{group}-{index}" if index else f"llm-{group}",
        f"StatefulSet/llm-{group}" if index else "StatefulSet/llm",
        labels={LWS + key: value for key, value in labels.items()},
        annotations={f"{LWS}size": str(of)} | (annotations or {}),
        **more,
    )


def pytorch_job(workers, template=CLAIMING, **spec):
    spec["pytorchReplicaSpecs"] = {"Master": {"template": PLAIN}, "Worker": {"replicas": workers, "template": template}}
    return owner("kubeflow.org/v1", "PyTorchJob", "torch", spec)


def pytorch_pod(role, index=0, **more):
    labels = {"job-name": "torch", "operator-name": "pytorchjob-controller", "replica-type": role}
    return member(f"torch-{role}-{index}", "PyTorchJob/torch", labels=_prefixed(KUBEFLOW, labels), **more)


def mpi_job(workers, template=CLAIMING, **spec):
    spec["mpiReplicaSpecs"] = {"Launcher": {"template": PLAIN}, "Worker": {"replicas": workers, "template": template}}
    return owner("kubeflow.org/v2beta1", "MPIJob", "mpi", spec)


def mpi_pod(role, index=0, labels=None, **more):
    own = _prefixed(KUBEFLOW, {"job-name": "mpi", "operator-name": "mpi-operator", "job-role": role})
    controller = "Job/mpi-launcher" if role == "launcher" else "MPIJob/mpi"
    return member(f"mpi-{role}-{index}", controller, labels=own | (labels or {}), **more)


def replicated(name, replicas, parallelism, template=CLAIMING, **after):
    spec = {"parallelism": parallelism, "completions": parallelism, "template": template}
    depends = [{"name": other, "status": status} for other, status in after.items()]
    return {"name": name, "replicas": replicas, "template": {"spec": spec}, "dependsOn": depends}


def job_set(*jobs, trains=True, annotations=None, **spec):
    metadata = {"annotations": annotations, "ownerReferences": [{"kind": "TrainJob", "name": "set"}] if trains else []}
    return owner("jobset.x-k8s.io/v1alpha2", "JobSet", "set", {"replicatedJobs": list(jobs), **spec}, **metadata)


def job_set_pod(role, replica=0, index=0, attempt=0, **more):
    labels = _prefixed(JOBSET, {"jobset-name": "set", "replicatedjob-name": role, "restart-attempt": str(attempt)})
    labels["batch.kubernetes.io/job-completion-index"] = str(index)
    return member(f"{role}-{replica}-{index}-{attempt}", f"Job/set-{role}-{replica}", labels=labels, **more)


def _prefixed(prefix, labels):
    return {prefix + key: value for key, value in labels.items()}
