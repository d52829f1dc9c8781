"""What is true of the cluster now."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from policy.devices.pools import DeviceInfo, DeviceUse, SliceInfo
from policy.model.claims import Claim, ClaimKey
from policy.model.features import Features
from policy.model.gangs import Gang
from policy.model.jobs import Job
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.model.slices import DeviceId
from policy.model.topology import PodTerm
from policy.model.volumes import StorageClass, Volume, VolumeClaim
from policy.state.node_info import NodeInfo, PodInfo


class Storage(NamedTuple):
    """The objects that the scheduler's volume filters read."""

    claims: Mapping[ClaimKey, VolumeClaim]
    volumes: Mapping[str, Volume]
    classes: Mapping[str, StorageClass]
    attach_limits: Mapping[str, Mapping[str, int]]
    """By node and driver."""
    tracks_capacity: Mapping[str, bool]
    """By driver."""
    is_listed: Callable[[str], bool]
    """Says whether the objects of a kind have been read, so that one which is not there does not exist."""


@dataclass(frozen=True, slots=True)
class ClusterState:
    """A read-only view of the cache. It is not a copy, so it changes whenever the event loop has had a turn."""

    nodes: Callable[[], Mapping[str, NodeInfo]]
    pod_infos: Mapping[str, PodInfo]
    """By UID, the pods that count on a node."""
    terminating: Mapping[str, PodInfo]
    """Those of `pod_infos` that are being deleted."""
    priorities: Collection[int]
    """Each priority that one of `pod_infos` has."""
    anti_affinity: Mapping[tuple[str, PodTerm], Mapping[str, int]]
    """For each namespace and required anti-affinity term, how many pods have it on each node."""
    pods: Mapping[str, Pod]
    claims: Mapping[ClaimKey, Claim]
    users: Mapping[ClaimKey, Collection[str]]
    """The UIDs of the pods that name each claim."""
    budgets: Mapping[ClaimKey, Budget]
    jobs: Mapping[ClaimKey, Job]
    namespaces: Mapping[str, Mapping[str, str]]
    """Their labels."""
    storage: Storage
    find: Callable[[DeviceId], DeviceInfo]
    uses: Callable[[DeviceId], Collection[DeviceUse]]
    unlisted: Callable[[str], tuple[SliceInfo, ...]]
    """The devices of a node that their driver has unlisted while a pod holds them, as they would be listed again."""
    gang_of: Callable[[Pod], Gang | None]
    features: Callable[[], Features]

    def is_listed(self, kind: str) -> bool:
        return self.storage.is_listed(kind)

    def has_left(self, uid: str) -> bool:
        """True if the pod has gone from its node, or is terminating."""
        return uid not in self.pod_infos or uid in self.terminating
