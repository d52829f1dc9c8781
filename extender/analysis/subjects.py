"""Finds the pod that `explain` is asked about, or the pods that a workload would make."""

from extender.analysis.snapshot import Reading
from extender.cache.cluster import Cluster
from policy.model import fields, kinds, workloads
from policy.model.fields import Json, Malformed
from policy.model.pods import Pod


def find_pod(cluster: Cluster, name: str, namespace: str) -> Pod:
    namesakes = {str(pod): pod for pod in cluster.pods.items.values() if name in (pod.name, str(pod))}
    if len(namesakes) == 1:
        return namesakes.popitem()[1]
    if pod := namesakes.get(f"{namespace}/{name}"):
        return pod
    raise Malformed(f"which pod: {' or '.join(sorted(namesakes))}?" if namesakes else f"there is no pod {name}")


def find(reading: Reading, name: str, scope: str | None, home: str | None) -> dict[str, Pod]:
    """By the path of their template, if an operator's workload has them. `NS/POD` wins wherever such a pod exists."""
    cluster, (prefix, _, bare) = reading.cluster, name.rpartition("/")
    pods = set(map(str, cluster.pods.items.values()))
    kind = None if name in pods else workloads.kind_named(prefix)
    # From habit, people give `--namespace` for `-n`.
    namespace = home if f"{home}/{bare}" in pods else reading.snapshot.namespace
    custom = [raw for raw in reading.objects if name not in pods and workloads.is_called(raw, prefix)]
    if custom and not kind:
        return _of_workload(reading, custom[0]["kind"], bare, scope)
    if kind and kind.name != kinds.POD.name:
        return _of_workload(reading, kind.name, bare, scope)
    name = bare if kind else name
    return {"": find_pod(cluster, f"{scope}/{name}" if scope and "/" not in name else name, namespace or "")}


def _of_workload(reading: Reading, kind: str, name: str, scope: str | None) -> dict[str, Pod]:
    found: dict[str, Json] = {}
    for raw in reading.objects:
        metadata = fields.section(raw, "metadata")
        if (raw["kind"], metadata.get("name")) == (kind, name):
            namespace = fields.text(metadata, "namespace") or scope or "default"
            found[namespace] = raw | {"metadata": metadata | {"namespace": namespace}}
    workload = found.get(scope or (min(found) if len(found) == 1 else reading.snapshot.namespace))
    if not workload:
        raise Malformed(f"there is no {kind} {name} that you may read here: name its namespace with -n")
    classes = workloads.index_classes(reading.objects)
    try:
        return {
            path: kinds.POD.parse(workloads.admit(pod, classes)) for path, pod in workloads.pods_of(workload).items()
        }
    except Malformed as error:
        raise Malformed(f"{kind} {name}: {error}") from None
