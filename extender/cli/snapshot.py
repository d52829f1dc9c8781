"""Fills the cache once, from a cluster, from files, or from both."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from extender.analysis.snapshot import HOME, PRESETS, Reading, Snapshot, Wanted
from extender.cache.cluster import Cluster
from extender.cli import files as reading
from extender.cli.files import Parsed
from policy.model import kinds
from policy.model.kinds import Kind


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

    def load(self, extra: Collection[Kind] = ()) -> Snapshot:
        """A live cluster is asked for the ledger's kinds and the `extra` ones, and nothing is written."""
        return self.read(Wanted(extra)).snapshot

    def read(self, wanted: Wanted) -> Reading:
        policy = reading.read_policy(self.policy_file)
        manifests = reading.read_manifests(self.files)
        named = f"the file {self.policy_file}" if self.policy_file else PRESETS
        if self.files and not (self.kubeconfig or self.context):
            policy = replace(policy, enforces_quota=policy.enforces_quota or wanted.counts_quota)
            found = Reading(Snapshot(Cluster(policy, [self.namespace or HOME])), named)
        else:
            # The Kubernetes client takes longer to import than most offline commands take to run.
            from extender.cli import live

            found = asyncio.run(live.read(self, wanted, policy, named))
        stored_only = kinds.BY_NAME.keys() - {kinds.JOB.name}
        unparsed = [*found.objects, *(raw for _, raw in manifests if raw["kind"] not in stored_only)]
        _apply(found.cluster, reading.parse_objects(manifests, unparsed, self.scope))
        return found._replace(objects=unparsed)


def _apply(cluster: Cluster, objects: list[Parsed]) -> None:
    """Pods are keyed by UID, but here one replaces its namesake."""
    uids = {str(pod): uid for uid, pod in cluster.pods.items.items()} if objects else {}
    order = list(kinds.BY_NAME.values())
    for kind, key, value in sorted(objects, key=lambda parsed: order.index(parsed.kind)):
        if kind is kinds.POD:
            cluster.pods.drop(uids.get(str(value), ""))
            if key in cluster.pods.items:  # A copy of another pod's manifest, with its UID left in.
                key = value.uid = str(value)
            uids[str(value)] = key
        cluster.stores[kind.name].put(key, value)
