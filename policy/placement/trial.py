"""One node as it would be without some pods."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count

from policy.devices.allocator import NodeDevices
from policy.model.claims import ClaimKey, DeviceResult
from policy.model.slices import DeviceId
from policy.placement.node_info import NodeInfo, PodInfo

HoldersOf = Callable[[ClaimKey], Sequence[PodInfo] | None]
"""The pods whose going would free a claim's devices: none if it is being freed anyway, and None if nothing would."""

_GENERATIONS = count(-1, -1)
"""No real node has one of these, so the forecasts for a trial's devices can be cached too."""


class Trial:
    """Takes pods off a copy of a node, and puts them back. A device comes free only when all its holders have gone.

    Those may run on other nodes. A broken device never comes free, whoever goes.
    """

    def __init__(self, node_info: NodeInfo, holders_of: HoldersOf, promised: Iterable[DeviceResult]) -> None:
        """`promised` are the devices that are held for other pods."""
        self._original, self._copy = node_info, node_info.copy()
        pools = {slice_info.pool.id: slice_info.pool for slice_info in node_info.node_devices.slice_infos}
        used = {use.claim for pool in pools.values() for uses in pool.uses.values() for use in uses}
        self.claims = {key: holders for key in sorted(used) if (holders := holders_of(key)) is not None}
        """The claims on the node's devices that could be freed, and their holders."""
        self._promised = tuple([result for result in promised if result.device.pool in pools])
        broken = [DeviceId(pool.id, name) for pool in pools.values() for name in pool.faulty() if name in pool.uses]
        self._broken = tuple([DeviceResult("", device) for device in broken])
        self._gone: set[str] = set()
        self._released: frozenset[ClaimKey] | None = None

    @property
    def pod_infos(self) -> list[PodInfo]:
        """Everyone whose going could make a difference."""
        elsewhere = {holder.pod.uid: holder for holders in self.claims.values() for holder in holders}
        return list((self._original.holders | elsewhere).values())

    def as_it_is(self) -> NodeInfo:
        """But with the promised devices taken."""
        return self._original.without_claims(set(), self._promised) if self._promised else self._original

    def without(self, pod_infos: Collection[PodInfo]) -> NodeInfo:
        """Valid until the next call."""
        copy, holders = self._copy, self._original.holders
        gone = {pod_info.pod.uid for pod_info in pod_infos}
        for uid in (gone ^ self._gone) & holders.keys():
            copy.remove(uid) if uid in gone else copy.add(holders[uid])
        self._gone = gone
        copy.recompute()
        released = frozenset([key for key, held in self.claims.items() if all(h.pod.uid in gone for h in held)])
        if released != self._released:
            self._released, devices = released, self._original.node_devices
            if released or self._promised:
                promised = self._promised + (self._broken if released else ())
                copy.node_devices = NodeDevices(devices.slice_infos, devices.released | released, promised)
                copy.generation = next(_GENERATIONS)
            else:
                copy.node_devices, copy.generation = devices, self._original.generation
        return copy

    def with_pick(self, pod_infos: Collection[PodInfo], own: set[ClaimKey], pick: Iterable[DeviceResult]) -> NodeInfo:
        """As `without`, once another pod has these devices through its `own` claims."""
        node_info = self.without(pod_infos)
        slice_infos, released, promised, _ = node_info.node_devices
        return replace(
            node_info, node_devices=NodeDevices(slice_infos, released | own, (*promised, *pick)), generation=0
        )
