"""The scheduler's filters that look at a pod's volumes.

Each follows the plugin of the same name in kubernetes/pkg/scheduler/framework/plugins.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

from policy.model import kinds, matching
from policy.model.claims import ClaimKey
from policy.model.nodes import Node
from policy.model.pending import VolumeRef
from policy.model.pods import Pod
from policy.model.volumes import INLINE_DISK, ZONE_LABELS, VolumeClaim
from policy.state.cluster_state import Storage
from policy.state.node_info import NodeInfo

BINDING, ZONE, LIMITS, RESTRICTIONS = "VolumeBinding", "VolumeZone", "NodeVolumeLimits", "VolumeRestrictions"
MEANINGS = {
    BINDING: "a volume is missing or out of reach",
    ZONE: "a volume is in another zone",
    LIMITS: "the node can attach no more volumes",
    RESTRICTIONS: "another pod uses a ReadWriteOncePod volume",
}


class VolumeFilters:
    """Says which filter rules a node out for one pod. What we cannot see rules nothing out, and `unknown` names it."""

    def __init__(self, pod: Pod, storage: Storage, is_used: Callable[[ClaimKey], bool]) -> None:
        """`is_used` says whether another pod has a volume claim."""
        self._pod, self._storage, self._is_used = pod, storage, is_used
        self._claims = {ref.name: self._claim(pod, ref) for ref in pod.volumes}

    def unknown(self) -> list[str]:
        """What the scheduler will check for this pod, and we cannot."""
        return list(dict.fromkeys(filter(None, map(self._doubt, self._claims.values()))))

    def excluded_by(self, node_info: NodeInfo) -> str:
        """The first filter that fails, or ""."""
        claims, node = self._claims, node_info.node
        if any(c and c.once_pod and self._is_used((self._pod.namespace, name)) for name, c in claims.items()):
            return RESTRICTIONS
        if not all(self._reaches(claim, node) for claim in claims.values()):
            return BINDING
        if not all(self._is_in_zone(claim, node) for claim in claims.values() if claim):
            return ZONE
        return LIMITS if claims and self._passes_limit(node_info) else ""

    def _claim(self, pod: Pod, ref: VolumeRef) -> VolumeClaim | None:
        return self._storage.claims.get((pod.namespace, ref.name), ref.template)

    def _is_unusable(self, claim: VolumeClaim | None) -> bool:
        """True if we know that no node will do. A manifest's claim has yet to be given its class and its volume."""
        storage = self._storage
        if not claim:
            return storage.is_listed(kinds.VOLUME_CLAIM.name)
        if claim.terminating or claim.phase == "Lost":
            return True
        if claim.volume:
            is_missing = claim.volume not in storage.volumes and storage.is_listed(kinds.VOLUME.name)
            return is_missing or claim.phase == "Pending"
        if storage_class := storage.classes.get(claim.storage_class):
            # An ephemeral volume's claim is bound soon after it is made.
            return not (storage_class.waits_for_consumer or any(claim is ref.template for ref in self._pod.volumes))
        return claim.phase == "Pending" and (not claim.storage_class or storage.is_listed(kinds.STORAGE_CLASS.name))

    def _doubt(self, claim: VolumeClaim | None) -> str:
        storage = self._storage
        if self._is_unusable(claim):
            return ""
        if not claim:
            return "volume claims, which were not read"
        if claim == INLINE_DISK:
            return "disks that the pod names without a claim"
        if claim.volume:
            return "" if claim.volume in storage.volumes else "volumes, which were not read"
        if not (storage_class := storage.classes.get(claim.storage_class)):
            return "volumes whose StorageClass is not known"
        if not storage_class.provisioner:
            return "which existing volume an unbound claim would get"
        return "the storage capacity for new volumes" if storage.tracks_capacity.get(storage_class.provisioner) else ""

    def _reaches(self, claim: VolumeClaim | None, node: Node) -> bool:
        storage = self._storage
        if (is_unusable := self._is_unusable(claim)) or not claim:
            return not is_unusable
        if claim.volume:
            volume = storage.volumes.get(claim.volume)
            return not volume or matching.selects_node(volume.reach, node.name, node.labels)
        if not ((storage_class := storage.classes.get(claim.storage_class)) and storage_class.waits_for_consumer):
            return True
        chosen = claim.selected_node in ("", node.name)
        return chosen and matching.selects_node(storage_class.topologies, node.name, node.labels)

    def _is_in_zone(self, claim: VolumeClaim, node: Node) -> bool:
        """A node with no such label at all is in every zone."""
        volume, labels = self._storage.volumes.get(claim.volume), node.labels
        if not volume or labels.keys().isdisjoint(ZONE_LABELS):
            return True
        return all(zone.holds(labels.get(zone.key, labels.get(ZONE_LABELS[zone.key]))) for zone in volume.zones)

    def _passes_limit(self, node_info: NodeInfo) -> bool:
        if not (limits := self._storage.attach_limits.get(node_info.node.name)):
            return False
        attached = self._by_driver(pod_info.pod for pod_info in node_info.pods.values())
        return any(
            driver in limits and len(attached.get(driver, set()) | own) > limits[driver]
            for driver, own in self._own_by_driver.items()
            if not own <= attached.get(driver, set())
        )

    @cached_property
    def _own_by_driver(self) -> dict[str, set[ClaimKey]]:
        return self._by_driver([self._pod])

    def _by_driver(self, pods: Iterable[Pod]) -> dict[str, set[ClaimKey]]:
        storage, found = self._storage, dict[str, set[ClaimKey]]()
        for pod in pods:
            for ref in pod.volumes:
                if claim := self._claim(pod, ref):
                    volume, storage_class = storage.volumes.get(claim.volume), storage.classes.get(claim.storage_class)
                    driver = volume.driver if volume else storage_class.provisioner if storage_class else ""
                    found.setdefault(driver, set()).add((pod.namespace, ref.name))
        return found
