"""Finds the pod that `explain` is asked about, or the pods that a workload would make."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from extender.analysis.snapshot import Reading
from extender.cache.cluster import Cluster
from policy.model import fields, kinds, replicas, workloads
from policy.model.fields import Json, Malformed
from policy.model.pods import Pod, parse_pod
from policy.model.replicas import Existing, PodSet

MAX_MEMBERS = 10_000
_ADMISSION = "the API server's own quotas, LimitRanges and webhooks"
_CLASSES = {workloads.PRIORITY_CLASS.name: "priorityClassName", workloads.RUNTIME_CLASS.name: "runtimeClassName"}


class Admission(NamedTuple):
    """The API server's answer to a dry run of a pod's creation. With neither field, it could not be asked."""

    pod: Json | None = None
    refusal: str = ""


DryRun = Callable[[Sequence[Json]], list[Admission]]


class Subject(NamedTuple):
    """A pod that exists, or the next one that a template would give."""

    pod: Pod
    path: str = ""
    """Where the template is in an operator's workload."""
    refusal: str = ""
    """Why the pod would never be made, or never start, on any node."""
    unchecked: tuple[str, ...] = ()
    replicas: int = 0
    """How many pods the workload runs from this template at once. It is 0 for a subject that is a pod."""
    replica: Callable[[int], Pod] | None = None
    """Makes the one with this index. Its name and UID have the form `KIND/NAME`, as no real pod's can."""


def members(found: Sequence[Subject]) -> list[Pod]:
    """All the pods that a workload would have at once. They are unbound, and in no store."""
    if (total := sum(subject.replicas for subject in found)) > MAX_MEMBERS:
        raise Malformed(f"{found[0].pod.name} has {total:,} pods, and at most {MAX_MEMBERS:,} can be judged together")
    return [subject.replica(index) for subject in found if subject.replica for index in range(subject.replicas)]


def find_pod(cluster: Cluster, name: str, namespace: str) -> Pod:
    namesakes = {str(pod): pod for pod in cluster.pods.items.values() if name in (pod.name, str(pod))}
    if len(namesakes) == 1:
        return namesakes.popitem()[1]
    if pod := namesakes.get(f"{namespace}/{name}"):
        return pod
    raise Malformed(f"which pod: {' or '.join(sorted(namesakes))}?" if namesakes else f"there is no pod {name}")


def find(reading: Reading, name: str, scope: str | None, home: str | None, dry_run: DryRun | None) -> list[Subject]:
    """A workload gives one for each template. `NS/POD` wins wherever such a pod exists."""
    cluster, (prefix, _, bare) = reading.cluster, name.rpartition("/")
    pods = set(map(str, cluster.pods.items.values()))
    kind = None if name in pods else workloads.kind_named(prefix)
    # From habit, people give `--namespace` for `-n`.
    namespace = home if f"{home}/{bare}" in pods else reading.snapshot.namespace
    custom = [raw for raw in reading.objects if name not in pods and workloads.is_called(raw, prefix)]
    if custom and not kind:
        return _of_workload(reading, custom[0]["kind"], bare, scope, dry_run)
    if kind and kind.name != kinds.POD.name:
        return _of_workload(reading, kind.name, bare, scope, dry_run)
    name = bare if kind else name
    pod = find_pod(cluster, f"{scope}/{name}" if scope and "/" not in name else name, namespace or "")
    written = _named(reading, kinds.POD.name, pod.name, scope).get(pod.namespace)
    return [_of_manifest(reading, pod, written, dry_run) if written and not pod.node else Subject(pod)]


def _named(reading: Reading, kind: str, name: str, scope: str | None) -> dict[str, Json]:
    """By their namespace."""
    found = {}
    for raw in reading.objects:
        metadata = fields.section(raw, "metadata")
        if raw["kind"] == kind and fields.text(metadata, "name") == name:
            namespace = fields.text(metadata, "namespace") or scope or "default"
            found[namespace] = raw | {"metadata": metadata | {"name": name, "namespace": namespace}}
    return found


def _of_manifest(reading: Reading, pod: Pod, written: Json, dry_run: DryRun | None) -> Subject:
    """A pod from a file, which no API server has seen."""
    (answer,) = _ask(reading, [written], dry_run)
    if answer.pod:
        pod = replace(parse_pod(workloads.admit(_overlaid(written, answer.pod), {})), uid=pod.uid)
        reading.cluster.pods.put(pod.uid, pod)
    return Subject(pod, "", answer.refusal, _unchecked(reading, written, answer))


def _of_workload(reading: Reading, kind: str, name: str, scope: str | None, dry_run: DryRun | None) -> list[Subject]:
    found = _named(reading, kind, name, scope)
    namespace = scope or (min(found) if len(found) == 1 else reading.snapshot.namespace)
    if namespace not in found:
        raise Malformed(f"there is no {kind} {name} that you may read here: name its namespace with -n")
    try:
        sets = replicas.pod_sets(found[namespace], _existing(reading, namespace))
        answers = _ask(reading, [pod_set.pod(pod_set.upcoming) for pod_set in sets], dry_run)
        prefix = kind.partition(".")[0].lower()
        return [_of_template(reading, prefix, name, *pair) for pair in zip(sets, answers, strict=True)]
    except Malformed as error:
        raise Malformed(f"{kind} {name}: {error}") from None


def _existing(reading: Reading, namespace: str) -> Existing:
    cluster, replica_sets = reading.cluster, [r for r in reading.objects if r["kind"] == workloads.REPLICA_SET.name]
    return Existing(
        [pod for pod in cluster.pods.items.values() if pod.namespace == namespace],
        [r for r in replica_sets if fields.text(fields.section(r, "metadata"), "namespace") in ("", namespace)],
        {name for where, name in cluster.volume_claims.items if where == namespace},
    )


def _of_template(reading: Reading, prefix: str, name: str, pod_set: PodSet, answer: Admission) -> Subject:
    classes, upcoming = workloads.index_classes(reading.objects), pod_set.pod(pod_set.upcoming)

    def parse(written: Json, name: str) -> Pod:
        raw = workloads.admit(_overlaid(written, answer.pod) if answer.pod else written, classes)
        spec = workloads.pinned(raw["spec"]) if raw["spec"].get("nodeName") else raw["spec"]
        return parse_pod({"metadata": raw["metadata"] | {"name": f"{prefix}/{name}"}, "spec": spec})

    def replica(index: int) -> Pod:
        written = pod_set.pod(index)
        return parse(written, written["metadata"]["name"])

    pod, refusal = parse(upcoming, name), answer.refusal
    if node := not refusal and fields.text(upcoming["spec"], "nodeName"):
        claims = [reading.cluster.claims.items.get((pod.namespace, ref.name)) for ref in pod.claims]
        if not all(claim and claim.results is not None for claim in claims):
            refusal = f"its template names the node {node}, so no scheduler sees it, and nothing allocates its claims"
    return Subject(pod, pod_set.path, refusal, _unchecked(reading, upcoming, answer), pod_set.replicas, replica)


def _ask(reading: Reading, pods: list[Json], dry_run: DryRun | None) -> list[Admission]:
    """A refusal does not count if it is for want of an object that the files would add to the cluster."""
    answers = dry_run(pods) if dry_run else [Admission()] * len(pods)
    return [
        Admission() if any(wording in answer.refusal for wording in _excuses(reading, pod)) else answer
        for pod, answer in zip(pods, answers, strict=True)
    ]


def _excuses(reading: Reading, pod: Json) -> list[str]:
    """The API server's words for each missing object that the pod needs and that the files have."""
    spec = fields.section(pod, "spec")
    needed = {
        "Namespace": (pod["metadata"]["namespace"], 'namespaces "{}" not found'),
        "ServiceAccount": (fields.text(spec, "serviceAccountName"), 'serviceaccount "{}" not found'),
        "PriorityClass": (fields.text(spec, "priorityClassName"), "no PriorityClass with name {} was found"),
        "RuntimeClass": (fields.text(spec, "runtimeClassName"), 'RuntimeClass "{}" not found'),
    }
    return [wording.format(name) for kind, (name, wording) in needed.items() if _named(reading, kind, name, None)]


def _overlaid(written: Json, admitted: Json) -> Json:
    """The admitted pod, with all that sets this replica apart from the one that the API server was asked about."""
    theirs, own, spec = admitted["metadata"], written["metadata"], fields.section(written, "spec")
    marks = {key: fields.section(theirs, key) | fields.section(own, key) for key in ("labels", "annotations")}
    volumes = {v.get("name"): v for part in (admitted["spec"], spec) for v in fields.sections(part, "volumes")}
    between_pods = {key: rules for key, rules in fields.section(spec, "affinity").items() if key != "nodeAffinity"}
    apart = {"volumes": list(volumes.values()), "affinity": fields.section(admitted["spec"], "affinity") | between_pods}
    return written | {"metadata": own | marks, "spec": admitted["spec"] | apart}


def _unchecked(reading: Reading, pod: Json, answer: Admission) -> tuple[str, ...]:
    if answer.pod or answer.refusal:
        return ()
    spec, classes = fields.section(pod, "spec"), workloads.index_classes(reading.objects)
    named = [(kind, name) for kind, key in _CLASSES.items() if (name := fields.text(spec, key))]
    unseen = [pair for pair in named if pair not in classes and pair[1] not in workloads.BUILT_IN_PRIORITIES]
    why = " (a dry run needs the right to create pods, and a pod that could be applied as it is)" * reading.live
    return (_ADMISSION + why, *(f"the {kind} {name}, which was not seen" for kind, name in unseen))
