"""The cluster as it would be if some pods left and others were placed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from policy.devices.allocator import NodeDevices
from policy.devices.pools import DeviceInfo, SliceInfo
from policy.model.claims import Claim, ClaimKey, DeviceResult
from policy.model.pods import Pod
from policy.model.slices import DeviceId, PoolId
from policy.state.cluster_state import ClusterState
from policy.state.node_info import NodeInfo, PodInfo

Frees = Callable[[DeviceInfo], bool]
"""Says whether a plan may count on a device once its holders have gone."""


class Scenario:
    """A copy-on-write view of the cluster. It changes nothing, so dropping it undoes it.

    It stores only the differences, and `node` applies them to the node as it is at that moment.
    """

    def __init__(self, state: ClusterState, holds: Iterable[PodInfo] = ()) -> None:
        self.state = state
        self.removed: dict[str, PodInfo] = {}
        self.placed: dict[tuple[str, str], PodInfo] = {}
        """By UID and node, as a preemptor may hold room on two."""
        self.journal: list[tuple[PodInfo, int]] = []
        """Every change so far, undone ones too: 1 for a pod that came, and -1 for one that went."""
        self.frees: Frees | None = None
        """While this is None, devices stay allocated although their holders have been removed."""
        self.gives_way: Callable[[Pod], bool] = lambda pod: False
        """Says whether bind will refuse an unbound pod that has reserved a claim, and so free the claim."""
        self._claims: dict[ClaimKey, Claim] = {}
        self._deallocated: dict[ClaimKey, None] = {}
        self._removed_on: dict[str, set[str]] = {}
        self._placed_on: dict[str, dict[str, PodInfo]] = {}
        self._promised: dict[PoolId, dict[tuple[str, str], PodInfo]] = defaultdict(dict)
        self._undo: list[Callable[[], object]] = []
        for hold in holds:
            is_current = not hold.results or self._lacks_allocation(hold.pod)
            self._set_placed(hold if is_current else replace(hold, results=()), True)

    def remove(self, pod_info: PodInfo) -> None:
        if pod_info.pod.uid not in self.removed:
            self._set_removed(pod_info, True)
            self._undo.append(partial(self._set_removed, pod_info, False))

    def restore(self, uid: str) -> None:
        if pod_info := self.removed.get(uid):
            self._set_removed(pod_info, False)
            self._undo.append(partial(self._set_removed, pod_info, True))

    def place(self, pod_info: PodInfo, claims: Collection[Claim] = ()) -> None:
        """Gives the pod its room and the devices in its `results`. `claims` are its claims as they would then be."""
        self._set_placed(pod_info, True)
        self._undo.append(partial(self._set_placed, pod_info, False))
        for claim in claims:
            self._put(self._claims, claim.key, claim)

    def unplace(self, pod_info: PodInfo, claims: Collection[Claim] = ()) -> None:
        """`claims` are the pod's claims as they were before."""
        self._set_placed(pod_info, False)
        self._undo.append(partial(self._set_placed, pod_info, True))
        for claim in claims:
            self._put(self._claims, claim.key, claim)

    def deallocate(self, key: ClaimKey) -> None:
        """Frees the devices that a claim really has."""
        self._put(self._deallocated, key, None)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undoes, at its end, every change that was made inside it."""
        mark, frees = len(self._undo), self.frees
        try:
            yield
        finally:
            self.frees = frees
            while len(self._undo) > mark:
                self._undo.pop()()

    def claim(self, claim: Claim) -> Claim:
        """The claim with the allocation that a placed pod has given it, if any."""
        return self._claims.get(claim.key, claim)

    def room(self, name: str) -> NodeInfo | None:
        """The node with the scenario's pods, and with the devices that they are promised taken. None if it has gone."""
        if not (node_info := self.state.nodes().get(name)):
            return None
        placed, removed = self._placed_on.get(name), self._removed_on.get(name)
        if placed or removed:
            gone = node_info.pods.keys() & {*(placed or ()), *(removed or ())}
            node_info = node_info.copy((placed or {}).values(), gone)
        slice_infos = node_info.node_devices.slice_infos
        promised = self._promised_in(slice_infos) if self._promised else ()
        if promised or (self._deallocated and slice_infos):
            return _with_devices(node_info, NodeDevices(slice_infos, frozenset(self._deallocated), promised))
        return node_info

    def node(self, name: str) -> NodeInfo | None:
        """As `room`, and with the devices free whose holders have all gone. A broken device never comes free."""
        if not (node_info := self.room(name)) or not (frees := self.frees):
            return node_info
        slice_infos = node_info.node_devices.slice_infos + self.state.unlisted(name)
        is_free: dict[ClaimKey, bool] = dict.fromkeys(self._deallocated, True)
        kept = []
        for pool in {slice_info.pool for slice_info in slice_infos}:
            faulty = pool.faulty() if pool.uses else ()
            for device, uses in pool.uses.items():
                for use in uses:
                    if use.claim not in is_free:
                        is_free[use.claim] = self.holders_of(use.claim) == []
                    if is_free[use.claim] and (
                        device in faulty or not frees(self.state.find(DeviceId(pool.id, device)))
                    ):
                        kept.append(DeviceResult("", DeviceId(pool.id, device), use.consumed, use.consumed is None))
        released = frozenset([key for key, free in is_free.items() if free])
        return _with_devices(node_info, NodeDevices(slice_infos, released, (*self._promised_in(slice_infos), *kept)))

    def removed_around(self, name: str) -> frozenset[str]:
        """The UIDs of the removed pods that run on a node, or hold a device that it shares with others."""
        uids = set(self._removed_on.get(name, ()))
        node_info = self.state.nodes().get(name)
        for pool, source, *_ in node_info.node_devices.slice_infos if node_info else ():
            claims = () if source.node else {use.claim for uses in pool.uses.values() for use in uses}
            uids.update(uid for claim in claims for uid in self.state.users.get(claim, ()) if uid in self.removed)
        return frozenset(uids)

    def holders_of(self, key: ClaimKey) -> list[PodInfo] | None:
        """The pods whose going would free a claim: none if it is being freed anyway, and None if nothing would.

        A claim is freed a moment after its last pod has gone, unless something else reserves it, such as a PodGroup.
        """
        state, placed = self.state, self.state.pod_infos
        if key in self._deallocated:
            return []
        if not (claim := state.claims.get(key)) or claim.quarantine or key in self._claims:
            return None
        for consumer in claim.consumers:
            other = None if consumer.uid in placed else state.pods.get(consumer.uid)
            if not consumer.is_pod or (other and not other.finished and not self.gives_way(other)):
                return None
        holders = [placed[uid] for uid in state.users.get(key, ()) if uid in placed]
        if not (holders or (claim.protected and claim.consumers)):
            return None
        return [holder for holder in holders if holder.pod.uid not in self.removed]

    def _lacks_allocation(self, pod: Pod) -> bool:
        """Once the scheduler has allocated a pod's claims, the devices that its hold names are out of date."""
        for ref in pod.claims:
            if not (claim := self.state.claims.get((pod.namespace, ref.name))) or claim.results is None:
                return True
        return not pod.claims or bool(pod.node)

    def _promised_in(self, slice_infos: Iterable[SliceInfo]) -> tuple[DeviceResult, ...]:
        return tuple(
            result
            for pool in {slice_info.pool.id for slice_info in slice_infos}
            for pod_info in self._promised.get(pool, {}).values()
            for result in pod_info.results
            if result.device.pool == pool
        )

    def _set_removed(self, pod_info: PodInfo, removed: bool) -> None:
        uid, uids = pod_info.pod.uid, self._removed_on.setdefault(pod_info.node, set())
        if removed:
            self.removed[uid] = pod_info
            uids.add(uid)
        else:
            del self.removed[uid]
            uids.remove(uid)
        self.journal.append((pod_info, -1 if removed else 1))

    def _set_placed(self, pod_info: PodInfo, placed: bool) -> None:
        key = (pod_info.pod.uid, pod_info.node)
        on_node = self._placed_on.setdefault(pod_info.node, {})
        if placed:
            self.placed[key] = on_node[key[0]] = pod_info
            for result in pod_info.results:
                self._promised[result.device.pool][key] = pod_info
        else:
            self.placed.pop(key, None)
            on_node.pop(key[0], None)
            for result in pod_info.results:
                self._promised[result.device.pool].pop(key, None)
        self.journal.append((pod_info, 1 if placed else -1))

    def _put(self, entries: dict[ClaimKey, Any], key: ClaimKey, value: object) -> None:
        undo = partial(entries.__setitem__, key, entries[key]) if key in entries else partial(entries.pop, key)
        self._undo.append(undo)
        entries[key] = value


def _with_devices(node_info: NodeInfo, node_devices: NodeDevices) -> NodeInfo:
    return replace(node_info, node_devices=node_devices, generation=0)
