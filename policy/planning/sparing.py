"""Takes out of a plan for several pods each victim that turns out not to be needed."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import partial

from policy.planning.fit import Fits
from policy.planning.plan import Placement
from policy.planning.reprieve import Choice
from policy.planning.steps import Steps, step
from policy.planning.victims import VictimUnit
from policy.planning.workload import Member

_MAX_SPARE_NODES = 4
"""For each kind of member, how many of the plan's nodes with room to spare are tried."""


def spare_needless(fits: Fits, chosen: Sequence[tuple[Member, Choice]]) -> Steps[list[tuple[Member, Choice]]]:
    """The scenario has every choice applied. Victims that were chosen for one member may make room for another.

    1. Find the plan's nodes that have room for a further member.
    2. Put the units back one by one, the most important first. One is spared if the members that counted on its going
       still fit, on their own nodes or on those.
    """
    if len(chosen) == 1 or not any(choice.units for _, choice in chosen):
        return list(chosen)
    sparing = _Sparing(fits, chosen)
    yield from sparing.find_spare_room()
    for unit, owner in sorted(sparing.owners.values(), key=lambda owned: owned[0].cost, reverse=True):
        yield False
        yield from sparing.try_without(unit, owner)
    return sparing.chosen()


class _Sparing:
    """A plan that is being thinned out. Members are named by their index."""

    def __init__(self, fits: Fits, chosen: Sequence[tuple[Member, Choice]]) -> None:
        self._fits, self._scenario = fits, fits.scenario
        self._members, self._placements = [m for m, _ in chosen], [choice.placement for _, choice in chosen]
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(self._kind(member), len(numbers)) for member in self._members]
        self.owners = {id(unit): (unit, index) for index, (_, choice) in enumerate(chosen) for unit in choice.units}
        """By its id, each unit that still goes, and the member that it was chosen for."""
        self._alone = {uid for unit, _ in self.owners.values() if unit.part_of for uid in unit.uids}
        self._on_node = defaultdict[str, set[int]](set)
        for index, placement in enumerate(self._placements):
            self._on_node[placement.node].add(index)
        self._spare_nodes = defaultdict[int, list[str]](list)
        self._changed = {node for node, indexes in self._on_node.items() if len(indexes) > 1}
        """The nodes that more than one member's choice has changed. Elsewhere every victim is known to be needed."""
        for unit, owner in self.owners.values():
            self._changed |= unit.nodes if unit.nodes != {self._placements[owner].node} else set()

    def chosen(self) -> list[tuple[Member, Choice]]:
        units = defaultdict[int, list[VictimUnit]](list)
        for unit, owner in self.owners.values():
            near = self._near(unit)
            units[owner if owner in near else min(near, default=owner)].append(unit)
        return [(member, Choice(units[n], self._placements[n])) for n, member in enumerate(self._members)]

    def find_spare_room(self) -> Steps[None]:
        """A member moves only to a node that the plan uses for its kind, so that it keeps to the gang's topology."""
        by_kind = defaultdict[int, dict[str, int]](dict)
        for index, placement in enumerate(self._placements):
            by_kind[self._kinds[index]][placement.node] = index
        for kind, on_node in by_kind.items():
            indexes = list(on_node.values())
            for node, from_elsewhere in zip(on_node, indexes[1:] + indexes[:1], strict=True):
                if len(on_node) > 1 and len(self._spare_nodes[kind]) < _MAX_SPARE_NODES:
                    with self._scenario.trial():
                        self._unplace([from_elsewhere])
                        self._spare_nodes[kind] += [node] if (yield from self._judge(from_elsewhere, node)) else []

    def try_without(self, unit: VictimUnit, owner: int) -> Steps[None]:
        """Most units fail on the members that are on their own nodes, so those are judged first."""
        if id(unit) not in self.owners:
            return
        near = sorted({owner, *self._near(unit)})
        is_needed = self._changed.isdisjoint(unit.nodes) and not self._spare_nodes[self._kinds[owner]]
        placements = None if is_needed else (yield from self._placements_beside(unit, near))
        if placements and (far := [n for n in range(len(self._members)) if n not in near and self._may_need(n, unit)]):
            placements = yield from self._placements_beside(unit, sorted([*near, *far]))
        if placements:
            self._spare(unit, placements)
        elif not unit.part_of and (twice := self._alone & unit.uids):  # Members that went alone go with their gang.
            self.owners = {key: (u, n) for key, (u, n) in self.owners.items() if not (u.part_of and u.uids <= twice)}

    def _near(self, unit: VictimUnit) -> set[int]:
        return set[int]().union(*(self._on_node[node] for node in unit.nodes))

    def _may_need(self, index: int, unit: VictimUnit) -> bool:
        """True if pods on other nodes can matter to the member: by a device that nodes share, or by a filter."""
        around = self._scenario.removed_around(self._placements[index].node)
        repels = any(pod_info.pod.attributes.anti_affinity for pod_info in unit.pod_infos)
        return repels or not around.isdisjoint(unit.uids) or self._fits.of(self._members[index]).is_filtered

    def _placements_beside(self, unit: VictimUnit, indexes: Sequence[int]) -> Steps[dict[int, Placement] | None]:
        """Where these members would go if the unit stayed. It leaves the scenario as it was."""
        placements = {}
        with self._scenario.trial():
            self._restore(unit)
            self._unplace(indexes)
            for index in indexes:
                for node in dict.fromkeys([self._placements[index].node, *self._spare_nodes[self._kinds[index]]]):
                    if placement := (yield from self._judge(index, node)):
                        self._scenario.place(placement.pod_info, placement.claims)
                        placements[index] = placement
                        break
                else:
                    return None
        return placements

    def _spare(self, unit: VictimUnit, placements: dict[int, Placement]) -> None:
        del self.owners[id(unit)]
        self._restore(unit)
        self._unplace(placements)
        for index, placement in placements.items():
            self._scenario.place(placement.pod_info, placement.claims)
            left, self._placements[index] = self._placements[index].node, placement
            if left != placement.node:
                self._on_node[left].remove(index)
                self._on_node[placement.node].add(index)
                self._changed.add(left)
                spare = self._spare_nodes[self._kinds[index]]
                spare[:] = [*spare, left][-_MAX_SPARE_NODES:]

    def _restore(self, unit: VictimUnit) -> None:
        for uid in unit.uids if unit.part_of else unit.uids - self._alone:
            self._scenario.restore(uid)

    def _unplace(self, indexes: Collection[int]) -> None:
        for index in indexes:
            self._scenario.unplace(self._placements[index].pod_info, self._members[index].claims)

    def _judge(self, index: int, node: str) -> Steps[Placement | None]:
        judged = yield from step(partial(self._fits.of(self._members[index]).judge, node, surely=True))
        return judged if isinstance(judged, Placement) else None

    def _kind(self, member: Member) -> Hashable:
        gang = self._scenario.state.gang_of(member.pod)
        return member.signature, bool(gang and member.pod.uid in gang.outside_topology)
