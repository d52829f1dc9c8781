"""Fills the cache once, from a cluster, from files, or from both."""

import asyncio
from collections.abc import Collection, Sequence
from typing import NamedTuple

from extender.cache.cluster import Cluster
from extender.cli import files as reading
from extender.cli.files import Parsed
from policy.config.settings import Policy
from policy.model import kinds
from policy.model.kinds import Kind

HOME = "dra-extender"
LEDGER_KINDS = (kinds.NODE, kinds.CLASS, kinds.SLICE, kinds.CLAIM, kinds.POD)


class Snapshot(NamedTuple):
    """A cache that has been filled once, and what the server that filled it offers."""

    cluster: Cluster
    namespace: str = "default"
    taint_rules: Kind | None = None


class Source(NamedTuple):
    """Where a command gets its objects and its policy."""

    files: Sequence[str] = ()
    kubeconfig: str | None = None
    policy_file: str | None = None
    namespace: str | None = None

    def load(self, extra: Collection[Kind] = ()) -> Snapshot:
        """A live cluster is asked for the ledger's kinds and the `extra` ones, and nothing is written."""
        policy = reading.read_policy(self.policy_file)
        objects = reading.read_objects(self.files)
        if self.files and not self.kubeconfig:
            snapshot = Snapshot(Cluster(policy, [self.namespace or HOME]))
        else:
            snapshot = asyncio.run(self._read_cluster(policy, extra))
        _apply(snapshot.cluster, objects)
        return snapshot

    async def _read_cluster(self, policy: Policy, extra: Collection[Kind]) -> Snapshot:
        # The Kubernetes client takes longer to import than most offline commands take to run.
        from extender.kube import api as calls
        from extender.kube import discovery, listing
        from extender.telemetry import logs

        logs.configure("warning")
        async with calls.connect(self.kubeconfig) as api:
            server = await discovery.discover(api)
            cluster = Cluster(policy, [self.namespace] if self.namespace else [HOME, api.namespace], server.minor)
            for kind in kinds.BY_NAME.values():
                wanted = kind in (*LEDGER_KINDS, *extra) and (kind is not kinds.QUOTA or policy.enforces_quota)
                if wanted and (where := server.path(kind)):
                    await listing.replace(api, kind, where, cluster.stores[kind.name])
            return Snapshot(cluster, api.namespace, server.taint_rules)


def _apply(cluster: Cluster, objects: list[Parsed]) -> None:
    """Pods are keyed by UID, but here one replaces its namesake."""
    uids = {str(pod): uid for uid, pod in cluster.pods.items.items()} if objects else {}
    for kind, key, value in objects:
        if kind is kinds.POD:
            cluster.pods.drop(uids.get(str(value), ""))
            if key in cluster.pods.items:  # A copy of another pod's manifest, with its UID left in.
                key = value.uid = str(value)
            uids[str(value)] = key
        cluster.stores[kind.name].put(key, value)
