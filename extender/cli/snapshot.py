"""Fills the cache once, from a cluster, from files, or from both."""

import asyncio
import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from extender.analysis.snapshot import HOME, PRESETS, Reading, Snapshot, Wanted
from extender.analysis.subjects import Admission
from extender.cache.cluster import Cluster
from extender.cli import files as reading
from extender.cli import output
from extender.cli.files import Parsed
from policy.model import fields, gang_owners, kinds
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind


@contextmanager
def _without_collections() -> Iterator[None]:
    """Reading makes millions of objects and no cycles, and the collector would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Source(NamedTuple):
    """Where a command gets its objects and its policy."""

    files: Sequence[str] = ()
    kubeconfig: str | None = None
    policy_file: str | None = None
    namespace: str | None = None
    """The extender's own."""
    context: str | None = None
    scope: str | None = None
    """The namespace of the pods that are asked about."""
    recursive: bool = False

    def load(self, extra: Collection[Kind] = ()) -> Snapshot:
        """A live cluster is asked for the ledger's kinds and the `extra` ones, and nothing is written."""
        return self.read(Wanted(extra)).snapshot

    @_without_collections()
    def read(self, wanted: Wanted) -> Reading:
        policy = reading.read_policy(self.policy_file)
        manifests = reading.read_manifests(reading.expand(self.files, self.recursive))
        if self.files and not manifests:
            raise Malformed(f"there is no object that we read, such as a Node or a Pod, in {output.some(self.files)}")
        named = f"the file {self.policy_file}" if self.policy_file else PRESETS
        if self.files and not (self.kubeconfig or self.context):
            policy = replace(policy, enforces_quota=policy.enforces_quota or wanted.counts_quota)
            found = Reading(Snapshot(Cluster(policy, [self.namespace or HOME])), named)
        else:
            # The Kubernetes client takes longer to import than most offline commands take to run.
            from extender.cli import live

            found = asyncio.run(live.read(self, wanted, policy, named))
        unparsed = [*found.objects, *(raw for _, raw in manifests if _is_needed_unparsed(raw))]
        _apply(found.cluster, reading.parse_objects(manifests, unparsed, self.scope))
        if not found.live:
            _check_complete(found.cluster, wanted.in_files)
        return found._replace(objects=unparsed)

    def dry_run(self, pods: Sequence[Json]) -> list[Admission]:
        from extender.cli import live

        return asyncio.run(live.dry_run(self, pods))


def _is_needed_unparsed(raw: Json) -> bool:
    """True for workloads, for what admission looks up, and for a pod that no API server has admitted."""
    if raw["kind"] == kinds.POD.name:
        return not fields.section(raw, "metadata").get("creationTimestamp")
    return raw["kind"] in (kinds.JOB.name, kinds.NAMESPACE.name) or raw["kind"] not in kinds.BY_NAME


def _check_complete(cluster: Cluster, needed: Collection[Kind]) -> None:
    """A pod cannot run without its claims. If the files lack them, what the pod holds would count as free."""
    running = [pod for pod in cluster.pods.items.values() if pod.claims and pod.node and pod.phase == "Running"]
    missing = {"/".join(key): pod for pod in running for key in pod.claim_keys() if key not in cluster.claims.items}
    if missing:
        raise Malformed(
            f"running pods, such as {missing[min(missing)]}, use ResourceClaims that the files lack: "
            f"{output.some(sorted(missing))}. Add the output of `kubectl get resourceclaims -A -o json`"
        )
    if kinds.NODE in needed and not cluster.nodes.items:
        raise Malformed("the files have no Node. Add the output of `kubectl get nodes -o json`")
    unpriced = (pod for pod in running if pod.claim_keys() and not (pod.recorded or pod.annotation))
    if kinds.SLICE in needed and not cluster.slices.items and (holder := next(unpriced, None)):
        raise Malformed(
            f"running pods, such as {holder}, hold devices, and the files have no ResourceSlice. "
            "Add the output of `kubectl get resourceslices -o json`"
        )


def _apply(cluster: Cluster, objects: list[Parsed]) -> None:
    """Pods are keyed by UID, but here one replaces its namesake."""
    uids = {str(pod): uid for uid, pod in cluster.pods.items.items()} if objects else {}
    order = [*gang_owners.KINDS.values(), *kinds.BY_NAME.values()]
    for kind, key, value in sorted(objects, key=lambda parsed: order.index(parsed.kind)):
        if kind is kinds.POD:
            cluster.pods.drop(uids.get(str(value), ""))
            if key in cluster.pods.items:  # A copy of another pod's manifest, with its UID left in.
                key = value.uid = str(value)
            uids[str(value)] = key
        cluster.stores[kind.name].put(key, value)
