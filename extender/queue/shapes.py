"""Groups the unschedulable pods that would fare alike on any node, so that freed room wakes only those it can serve."""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from policy.model.claims import Claim
from policy.model.pods import Pod
from policy.placement import demand


class Place(NamedTuple):
    """A pod's place in the scheduler's order."""

    negated_priority: int
    created: str
    uid: str


class Shape(NamedTuple):
    """All of a pod that its verdicts and its choice of victims depend on. Its name and labels are no part of it."""

    namespace: str
    parts: Hashable


def shape_of(pod: Pod, claims: Sequence[Claim]) -> Shape | None:
    """None if an allocation or a PodGroup sets the pod apart."""
    own, likeness = pod.attributes, demand.demand_of(pod, claims, {}).likeness()
    if own.group or not (likeness and pod.pending):
        return None
    scopes = (own.priority_class, own.has_deadline, own.crosses_namespaces)
    return Shape(
        pod.namespace,
        (likeness, pod.constraints, own.scheduler, own.priority, own.preempts, own.daemon, scopes),
    )


@dataclass(slots=True)
class ShapeGroup:
    """The pods of one shape, in the scheduler's order."""

    shape: Shape
    members: list[Place] = field(default_factory=list)
    nodes: Sequence[str] = ()
    """Those changed in this round that may yet serve a member. Once there are none, the rest are left asleep."""
    woken: bool = False
    """A member has heard of them."""

    def before(self, place: Place) -> str:
        """The UID of the member ahead of this one, or ""."""
        index = bisect_left(self.members, place)
        return self.members[index - 1].uid if index else ""

    def turns(self) -> Iterator[Place]:
        """Members may come and go between two turns."""
        index = 0
        while self.nodes and index < len(self.members):
            yield (place := self.members[index])
            index = bisect_right(self.members, place)
        self.nodes = ()


class ShapeGroups:
    """Every queued pod: in the group of its shape, or else alone. Only `PendingPods` writes it."""

    def __init__(self) -> None:
        self.alone: set[str] = set()
        self._groups: dict[Shape, ShapeGroup] = {}
        self._members: dict[str, tuple[ShapeGroup, Place]] = {}

    def of(self, uid: str) -> ShapeGroup | None:
        return self._members[uid][0] if uid in self._members else None

    def set(self, place: Place, shape: Shape | None) -> None:
        if (group := self.of(place.uid)) and group.shape == shape:
            return
        self.discard(place.uid)
        if shape:
            group = self._groups.setdefault(shape, ShapeGroup(shape))
            insort(group.members, place)
            self._members[place.uid] = group, place
        else:
            self.alone.add(place.uid)

    def discard(self, uid: str) -> None:
        self.alone.discard(uid)
        if uid in self._members:
            group, place = self._members.pop(uid)
            del group.members[bisect_left(group.members, place)]
            if not group.members:
                del self._groups[group.shape]

    def round(self, due: Iterable[Place], changed: Callable[[str], Sequence[str]]) -> Iterator[str]:
        """The due pods and, for as long as it has nodes, each group's. `changed` gives the nodes for a namespace."""
        for group in self._groups.values():
            group.nodes, group.woken = changed(group.shape.namespace), False
        turns = [group.turns() for group in self._groups.values() if group.nodes]
        return (place.uid for place in heapq.merge(sorted(due), *turns))
