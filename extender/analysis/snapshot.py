"""What a command asks to have read, and what it gets."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from extender.cache.cluster import Cluster
from policy.model import kinds
from policy.model.fields import Json
from policy.model.kinds import Kind

HOME = "dra-extender"
LEDGER_KINDS = (kinds.NODE, kinds.CLASS, kinds.SLICE, kinds.CLAIM, kinds.POD)
FOR_VERDICTS = (kinds.TAINT_RULE, kinds.TEMPLATE, kinds.QUOTA, kinds.BUDGET, *kinds.OPTIONAL)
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
    """The workloads, PriorityClasses, RuntimeClasses and other objects that bear on a new pod, unparsed."""
    schedulers: tuple[str, ...] = (HOME,)
    """Those that are known to call the extender."""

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
    optional: Collection[Kind] = ()
    """Those of `extra` that it can do without."""
    in_files: Collection[Kind] = ()
    """Nodes, slices or both, if its answer would look sound when files have left them out."""
