"""Chooses the victims for one pod on one node, as the scheduler's DefaultPreemption would, but within budgets."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from policy.accounting import footprint
from policy.devices.supply import Supply
from policy.model.claims import ClaimKey
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.model.quantity import NANO
from policy.placement import budgets
from policy.planning.fit import Fit, Misfit
from policy.planning.plan import Placement, PreemptionCost
from policy.planning.steps import Steps, step
from policy.planning.victims import VictimUnit, VictimUnits
from policy.state.node_info import NodeInfo, PodInfo

_MAX_ORDERS = 4
"""How many orders of putting back are tried where it matters which devices come free, and not just how many."""
_MAX_EXCLUSIONS = 12
"""How many sets of candidates are tried where the best victims would break a budget or a gang."""
BUDGET = Misfit(detail="a PodDisruptionBudget protects the victims")


class _Lack(NamedTuple):
    """How much of one resource, or how many devices for one request, a node lacks, and who would give it back."""

    amount: int
    sources: list[tuple[frozenset[str], int]]
    """The UIDs of pods that all have to go, and what that frees."""

    def is_met_by(self, gone: set[str]) -> bool:
        return sum([amount for uids, amount in self.sources if uids <= gone]) >= self.amount


class Choice(NamedTuple):
    """The victims on one node, and the pod's placement once they have gone."""

    units: Sequence[VictimUnit]
    placement: Placement


def cost_of(units: Iterable[VictimUnit]) -> PreemptionCost:
    return PreemptionCost.total([unit.cost for unit in units])


class Reprieve:
    """Finds the cheapest victims that it can for one pod on one node.

    1. Remove every unit that may go. If the pod still does not fit, there is no plan here.
    2. Put the units back one by one, the most important first. Each with which the pod no longer fits is a victim.

    `estimate` does that by counting amounts and devices, which is quick, and as a rule too hopeful. `choose` takes
    the estimate if one verdict confirms it. Otherwise it asks for the whole verdict at each step.
    """

    def __init__(
        self, fit: Fit, node: str, units: VictimUnits | None, allows: Callable[[list[Pod]], list[Pod]]
    ) -> None:
        """`allows` gives those of some pods that the budgets would let go, if asked in that order."""
        self._fit, self._node, self._units, self._allows = fit, node, units, allows
        self._lacks: list[_Lack] = []
        self._ranked: list[VictimUnit] = []
        self._here: dict[int, set[str]] = {}
        """By the id of a unit, the UIDs of those of its pods that matter to this node."""
        self._estimate: list[VictimUnit] = []

    def estimate(self) -> PreemptionCost | None:
        """None if counting shows that no victims would do. It may raise OutOfTime."""
        if not (node_info := self._fit.node(self._node)):
            return None
        supplies = self._fit.fast.estimator.supplies(node_info, self._fit.planner.expired)
        self._lacks = [lack for options in supplies if len(options) == 1 and (lack := self._devices(options[0]))]
        self._lacks += self._amounts(node_info, self._least_needs(node_info))
        if not self._lacks:
            return cost_of(())
        self._rank(node_info, only_sources=True)
        if not self._counts_out(self._ranked):
            return None
        self._estimate = self._count_back(self._ranked)
        if self._units and len(self._units.within_gang_sizes(self._estimate)) < len(self._estimate):
            # More members would go than their gang can spare. Judging a large gang whole on every node would be slow.
            let_go = self._units.within_gang_sizes(self._ranked[::-1])[::-1]
            if self._counts_out(let_go):
                return cost_of(self._count_back(let_go))
        return cost_of(self._estimate)

    def choose(self) -> Steps[Choice | Misfit]:
        """Call `estimate` first."""
        judged = yield from self._judge(self._estimate)
        if isinstance(judged, Placement) and self._are_allowed(self._estimate):
            return Choice(self._estimate, judged)
        if not (self._units and (node_info := self._fit.node(self._node))):
            return judged if isinstance(judged, Misfit) else BUDGET
        self._rank(node_info, only_sources=False)
        if isinstance(emptied := (yield from self._judge_emptied()), Misfit):
            return emptied
        # Only now is it known what the claims would cost here, which changes who frees the most.
        self._lacks += self._amounts(node_info, emptied.pod_info.total.items())
        self._rank(node_info, only_sources=False, among=self._ranked)
        return (yield from self._within_limits())

    def _judge_emptied(self) -> Steps[Placement | Misfit]:
        """A pod that the preemptor's affinity needs has to stay. So each unit in turn is tried as that one."""
        emptied = yield from self._judge(self._ranked)
        for unit in self._ranked if isinstance(emptied, Misfit) and self._fit.pod.constraints.pod_affinity else ():
            others = [other for other in self._ranked if other is not unit]
            if isinstance(judged := (yield from self._judge(others)), Placement):
                self._ranked = others
                return judged
        return emptied

    def _within_limits(self) -> Steps[Choice | Misfit]:
        """The cheapest victims found that break no budget, and leave no gang with too few members.

        If the best victims would, then one of them has to stay, so we try again without each in turn. That search is
        bounded, so two guesses come first: the least important that may go together, and guarded pods put back first.
        """
        ranked, known = self._ranked, self._fit.planner.state.budgets.values()
        is_guarded = {id(unit): _is_guarded(unit, known) for unit in ranked}
        ranked = [unit for unit in ranked if not is_guarded[id(unit)] or self._are_allowed([unit])]
        orders, found = deque([ranked]), list[Choice]()
        tried: set[tuple[int, ...]] = set()
        while orders and len(tried) < _MAX_EXCLUSIONS:
            if (key := tuple(map(id, order := orders.popleft()))) in tried:
                continue
            tried.add(key)
            if not self._counts_out(order):
                continue
            if self._are_allowed(victims := self._count_back(order)):
                is_dearer = any(cost_of(earlier.units) <= cost_of(victims) for earlier in found)
                if is_dearer or not (choice := (yield from self._put_back(order, victims))):
                    continue
                if self._are_allowed(victims := list(choice.units)):
                    found.append(choice)
                    continue
            if order is ranked:
                orders += [self._let_go(ranked[::-1])[::-1], sorted(ranked, key=lambda unit: not is_guarded[id(unit)])]
            limited = [unit for unit in victims if unit.part_of or is_guarded[id(unit)]]
            orders += [[unit for unit in order if unit is not staying] for staying in limited]
        refusal = BUDGET if any(is_guarded.values()) else Misfit()
        return min(found, key=lambda choice: cost_of(choice.units), default=refusal)

    def _count_back(self, ranked: list[VictimUnit]) -> list[VictimUnit]:
        """The victims that are left if counting alone decides who can be put back."""
        victims = ranked
        for unit in ranked:
            if self._counts_out(others := [victim for victim in victims if victim is not unit]):
                victims = others
        return victims

    def _put_back(self, ranked: list[VictimUnit], counted: list[VictimUnit]) -> Steps[Choice | None]:
        """Takes the victims that counting has found, if they do. Otherwise the verdict decides who is put back.

        Each further round puts the last round's victims back first, in case freeing other devices costs less.
        """
        if isinstance(judged := (yield from self._judge(counted)), Placement):
            return Choice(counted, judged)
        if isinstance(emptied := (yield from self._judge(ranked)), Misfit):
            return None
        found: list[Choice] = []
        while len(found) < (_MAX_ORDERS if self._fit.claims else 1) and (not found or len(found[-1].units) > 1):
            choice = Choice(ranked, emptied)
            for unit in ranked:
                others = [victim for victim in choice.units if victim is not unit]
                if self._counts_out(others) and isinstance(judged := (yield from self._judge(others)), Placement):
                    choice = Choice(others, judged)
            chosen = set(map(id, choice.units))
            if any(chosen == set(map(id, earlier.units)) for earlier in found):
                break
            found.append(choice)
            ranked = sorted(ranked, key=lambda unit: (-unit.cost.top_priority, id(unit) not in chosen))
        return min(found, key=lambda choice: cost_of(choice.units))

    def _judge(self, units: Sequence[VictimUnit]) -> Steps[Placement | Misfit]:
        scenario = self._fit.scenario
        with scenario.trial():
            for pod_info in (pod_info for unit in units for pod_info in unit.pod_infos):
                scenario.remove(pod_info)
            return (yield from step(partial(self._fit.judge, self._node, surely=bool(self._units))))

    def _counts_out(self, units: Iterable[VictimUnit]) -> bool:
        gone = set[str]().union(*[self._here[id(unit)] for unit in units])
        return all(lack.is_met_by(gone) for lack in self._lacks)

    def _are_allowed(self, units: Sequence[VictimUnit]) -> bool:
        return len(self._let_go(units)) == len(units)

    def _let_go(self, units: Sequence[VictimUnit]) -> list[VictimUnit]:
        """Those that the budgets and the sizes of gangs would let go, if asked in this order."""
        if not (units and self._units):
            return []
        units, removed = self._units.within_gang_sizes(units), self._fit.scenario.removed
        pods = {p.pod.uid: p.pod for unit in units for p in unit.pod_infos if p.pod.uid not in removed}
        refused = pods.keys() - {pod.uid for pod in self._allows(list(pods.values()))}
        return [unit for unit in units if refused.isdisjoint(unit.uids)] if refused else units

    def _least_needs(self, node_info: NodeInfo) -> Iterable[tuple[str, int]]:
        """What the pod takes with the cheapest pick. Where devices are lacking, that is left to the verdict."""
        if self._lacks:
            total = footprint.total(self._fit.pod.resources)
            return [(name, amount) for name, amount in total.items() if name in node_info.node.allocatable]
        first, *others = (
            dict(v.cost.needs) for v in self._fit.fast.estimator.estimates([node_info], self._fit.planner.expired)[0]
        )
        return [(name, min([amount, *(needs.get(name, 0) for needs in others)])) for name, amount in first.items()]

    def _amounts(self, node_info: NodeInfo, needs: Iterable[tuple[str, int]]) -> list[_Lack]:
        """A resource that the node does not list is either served by DRA, or beyond any eviction."""
        return [
            _Lack(short, [(frozenset([uid]), _share(p, name)) for uid, p in node_info.pods.items() if _share(p, name)])
            for name, amount in needs
            if node_info.node.allocatable.get(name) and (short := amount - node_info.free[name]) > 0
        ]

    def _devices(self, supply: Supply) -> _Lack | None:
        lacking, sources, scenario = supply.lacking, [], self._fit.scenario
        for claim, devices in Counter[ClaimKey](supply.taken).items() if lacking else ():
            if (holders := scenario.holders_of(claim)) and scenario.frees:
                sources.append((frozenset([holder.pod.uid for holder in holders]), devices))
            elif holders == [] and scenario.frees:
                lacking -= devices
        return _Lack(lacking, sources) if lacking > 0 else None

    def _rank(self, node_info: NodeInfo, only_sources: bool, among: list[VictimUnit] | None = None) -> None:
        """Sorts the units into the order in which they are put back.

        First comes one that frees nothing that is lacking, then the higher priority, one whose work would be lost for
        good, a gang whose members may also go alone, the smaller (so that fewer go), another scheduler's, and the
        older.
        """
        sizes = Counter[str]()
        for lack in self._lacks:
            for uids, amount in lack.sources:
                for uid in uids:
                    sizes[uid] += min(amount * 1024 // lack.amount, 1024) // len(uids) + 1
        relevant = set(sizes) if only_sources else sizes.keys() | self._others(node_info)
        pod_infos = filter(None, map(self._fit.planner.state.pod_infos.get, sorted(relevant)))
        units = among or (self._units.among(pod_infos) if self._units else [])
        self._here = {id(unit): relevant & unit.uids for unit in units}
        alone = {uid for unit in units if unit.part_of for uid in unit.uids}

        def importance(unit: VictimUnit) -> tuple[object, ...]:
            size, cost = sum([sizes[uid] for uid in self._here[id(unit)]]), unit.cost
            is_divisible = not (unit.part_of or alone.isdisjoint(self._here[id(unit)]))
            each = 0 if is_divisible else size / len(unit.pod_infos)
            return size > 0, -cost.top_priority, -cost.lost, each, -cost.foreign, unit.created

        self._ranked = sorted(units, key=importance)

    def _others(self, node_info: NodeInfo) -> set[str]:
        """The UIDs of the node's pods, and of the pods on any node that hold one of its devices."""
        scenario, pools = self._fit.scenario, {slice_info.pool for slice_info in node_info.node_devices.slice_infos}
        claims = (
            {use.claim for pool in pools for uses in pool.uses.values() for use in uses} if self._fit.claims else ()
        )
        elsewhere = {holder.pod.uid for claim in claims for holder in scenario.holders_of(claim) or ()}
        return (node_info.pods.keys() | elsewhere) - scenario.removed.keys()


def _share(pod_info: PodInfo, resource: str) -> int:
    return NANO if resource == "pods" else pod_info.total.get(resource, 0)


def _is_guarded(unit: VictimUnit, known: Collection[Budget]) -> bool:
    return any(budgets.covering(known, pod_info.pod) for pod_info in unit.pod_infos)
