"""Fills the cache once, from a cluster, from files, or from both."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from extender.cache.cluster import Cluster
from extender.cli import files as reading
from extender.cli.files import Parsed
from policy.model import kinds
from policy.model.fields import Json
from policy.model.kinds import Kind

HOME = "dra-extender"
LEDGER_KINDS = (kinds.NODE, kinds.CLASS, kinds.SLICE, kinds.CLAIM, kinds.POD)
PRESETS = "the presets alone"


class Snapshot(NamedTuple):
    """A cache that has been filled once, and what the server that filled it offers."""

    cluster: Cluster
    namespace: str = "default"
    taint_rules: Kind | None = None


class Reading(NamedTuple):
    """A snapshot, and where it came from."""

    snapshot: Snapshot
    policy: str
    """Which policy it was judged by, in words."""
    home: str = HOME
    live: bool = False
    forbidden: tuple[str, ...] = ()
    """The kinds that we may not list across the cluster. Those in a namespace come from one namespace."""
    objects: Sequence[Json] = ()
    """The workloads, PriorityClasses and RuntimeClasses that were read, unparsed."""

    @property
    def cluster(self) -> Cluster:
        return self.snapshot.cluster


class Wanted(NamedTuple):
    """What a command needs from a cluster beyond the ledger's kinds."""

    extra: Collection[Kind] = ()
    subject: str | None = None
    """The pod or workload that is asked about."""
    partial: bool = False
    """It can answer a user who may read only one namespace."""
    counts_quota: bool = False
    """Quotas are counted even if the policy does not enforce them."""
    any_policy: bool = False
    """A bad installed policy gives way to the presets."""
    only_slices: bool = False
    """It can do with no more than the slices, and the claims of the extender's own namespace."""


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
        unparsed = [*found.objects, *(raw for _, raw in manifests if raw["kind"] not in kinds.BY_NAME)]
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
