"""Takes out of a plan for several pods each victim that turns out not to be needed."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from policy.planning.fit import Fits, Misfit
from policy.planning.reprieve import Choice
from policy.planning.steps import Steps, step
from policy.planning.victims import VictimUnit
from policy.planning.workload import Member


def spare_needless(fits: Fits, chosen: Sequence[tuple[Member, Choice]]) -> Steps[list[tuple[Member, Choice]]]:
    """The scenario has every choice applied. Victims that were chosen for one member may make room for another.

    So where two choices meet on a node, its units are put back one by one, the most important first.
    """
    result, meeting = list(chosen), defaultdict[str, set[int]](set)
    for index, (_, choice) in enumerate(chosen):
        for node in {choice.placement.node}.union(*(unit.nodes for unit in choice.units)):
            meeting[node].add(index)
    units = [(unit, index) for index, (_, choice) in enumerate(chosen) for unit in choice.units]
    for unit, owner in sorted(units, key=lambda pair: pair[0].cost, reverse=True):
        others = set[int]().union(*(meeting[node] for node in unit.nodes))
        if len(others) > 1 and (yield from _put_back(fits, unit, sorted(others), result)):
            member, choice = result[owner]
            result[owner] = member, choice._replace(units=[other for other in choice.units if other is not unit])
    return result


def _put_back(fits: Fits, unit: VictimUnit, affected: list[int], chosen: list[tuple[Member, Choice]]) -> Steps[bool]:
    """If the affected members still fit their nodes with the unit in place, the scenario and `chosen` keep that."""
    scenario, placements = fits.scenario, []

    def undo_choices() -> None:
        for pod_info in unit.pod_infos:
            scenario.restore(pod_info.pod.uid)
        for member, choice in map(chosen.__getitem__, affected):
            scenario.unplace(choice.placement.pod_info, member.claims)

    with scenario.trial():
        undo_choices()
        for member, choice in map(chosen.__getitem__, affected):
            placement = yield from step(partial(fits.of(member).judge, choice.placement.node, surely=True))
            if isinstance(placement, Misfit):
                return False
            scenario.place(placement.pod_info, placement.claims)
            placements.append(placement)
    undo_choices()
    for index, placement in zip(affected, placements, strict=True):
        scenario.place(placement.pod_info, placement.claims)
        chosen[index] = chosen[index][0], chosen[index][1]._replace(placement=placement)
    return True
