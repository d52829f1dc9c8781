"""Groups the waiting workloads that would fare alike on any node, so that freed room wakes only those it can serve."""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from policy.planning.workload import Workload
from policy.queue.queued import NO_NODES, Nodes, union


class Place(NamedTuple):
    """A workload's place in the queue: by priority, and then by age."""

    negated_priority: int
    created: str
    name: str
    key: Any


class SchedulingSignature(NamedTuple):
    """All of a workload that its verdicts and its choice of victims depend on. Names and labels are no part of it."""

    namespace: str
    parts: Hashable

    @classmethod
    def of(cls, workload: Workload, evicts: bool) -> "SchedulingSignature":
        own, gang = workload.pod.attributes, workload.gang
        kinds = tuple([(members[0].signature, len(members)) for members in workload.by_signature()])
        topology = gang and (gang.required_topology or gang.preferred_topology) and gang.key
        parts = (kinds, workload.size, topology, own.scheduler, workload.priority, workload.preempts, own.group, evicts)
        return cls(workload.pod.namespace, parts)


@dataclass(slots=True)
class SignatureGroup:
    """The workloads of one signature, in the queue's order, and what their searches have shown."""

    signature: SchedulingSignature
    members: list[Place] = field(default_factory=list)
    useful: Nodes = None
    """No other node can serve a member until it changes."""
    fresh: Nodes = NO_NODES
    """The useful nodes that have changed for this round. Once there are none, the other members are left asleep."""
    rescued_at: float = float("-inf")
    """When consolidation or a hold on whole nodes last failed to help a member."""

    def worth_trying(self, nodes: Collection[str]) -> list[str]:
        return sorted(nodes if self.useful is None else self.useful.intersection(nodes))

    def rule_out(self, nodes: Collection[str] | None, besides: Collection[str]) -> None:
        """A member has searched these nodes in vain, or all of them."""
        if nodes is None:
            self.useful = frozenset(besides)
            self.fresh = self.useful if self.fresh is None else self.fresh & self.useful
        else:
            hopeless = set(nodes).difference(besides)
            self.useful, self.fresh = self.useful and self.useful - hopeless, self.fresh and self.fresh - hopeless

    def turns(self) -> Iterator[Place]:
        """Members may come and go between two turns."""
        index = 0
        while self.fresh != NO_NODES and index < len(self.members):
            yield (place := self.members[index])
            index = bisect_right(self.members, place)
        self.fresh = NO_NODES


class SignatureGroups:
    """The group of every workload that looks for room."""

    def __init__(self) -> None:
        self._groups: dict[SchedulingSignature, SignatureGroup] = {}
        self._members: dict[Hashable, tuple[SignatureGroup, Place]] = {}

    def of(self, key: Hashable) -> SignatureGroup | None:
        return self._members[key][0] if key in self._members else None

    def put(self, place: Place, signature: SchedulingSignature) -> None:
        if (group := self.of(place.key)) and (group.signature, self._members[place.key][1]) == (signature, place):
            return
        self.discard(place.key)
        group = self._groups.setdefault(signature, SignatureGroup(signature))
        insort(group.members, place)
        self._members[place.key] = group, place

    def discard(self, key: Hashable) -> None:
        if key in self._members:
            group, place = self._members.pop(key)
            del group.members[bisect_left(group.members, place)]
            if not group.members:
                del self._groups[group.signature]

    def round(self, due: Iterable[Place], changed: Callable[[str], Nodes]) -> Iterator[Hashable]:
        """The due workloads and, for as long as it has fresh nodes, each group's. `changed` gives a namespace's."""
        for group in self._groups.values():
            group.fresh = changed(group.signature.namespace)
            group.useful = union(group.useful, group.fresh)
        turns = [group.turns() for group in self._groups.values() if group.fresh != NO_NODES]
        last = None
        for place in heapq.merge(sorted(due), *turns):
            if place != last:
                yield (last := place).key
