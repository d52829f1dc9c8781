"""The one solver: where a workload's pods would go, and who would have to leave."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.placement import budgets
from policy.planning import domains, sparing
from policy.planning.fit import Fit, Fits, Misfit, Obstacle
from policy.planning.plan import FREE, Placement, Plan, PreemptionCost, Shortfall
from policy.planning.planner import Planner
from policy.planning.reprieve import Choice, Reprieve, cost_of
from policy.planning.steps import Steps, each, step
from policy.planning.survey import Candidate, Survey
from policy.planning.victims import Victims, VictimUnit, VictimUnits
from policy.planning.workload import Member, Workload
from policy.state.node_info import NodeInfo
from policy.state.scenario import Scenario

_LEAST_COMPARED = 100
"""Plans are compared on so many nodes, or on a tenth of them, as in the scheduler. The most promising come first."""
_MAX_ORDERS = 3
_MAX_GANGS_TRIED = 4


class Limits(NamedTuple):
    """What is known about one workload from its earlier attempts."""

    feasible: Container[str] = ()
    """Nodes that have passed the scheduler's own filters."""
    held: Container[str] = ()
    """Nodes where it holds room, which win a tie."""
    may_use: Callable[[NodeInfo], bool] = lambda node_info: True
    may_evict_on: Callable[[str], bool] = lambda node: True


class _Kind(NamedTuple):
    """Members that need the same room."""

    members: list[Member]
    survey: Survey
    in_topology: bool


class Solver:
    """Plans workloads in one scenario, which it leaves as it found it.

    1. Survey the nodes, once for each kind of member.
    2. Place the members where there is room now, the largest first, each on the best node left.
    3. Failing that, count on the pods that are leaving, and give each member the node with the cheapest victims.
    4. Spare each victim that later choices have made needless.

    `domains` runs steps 2 to 4 for each domain of a gang's topology.
    """

    def __init__(
        self, planner: Planner, scenario: Scenario, limits: Limits | None = None, cordoned: Collection[str] = ()
    ) -> None:
        self._planner, self._scenario, self._limits = planner, scenario, limits or Limits()
        self.fits = Fits(planner, scenario, self._limits.feasible, cordoned)
        self.budgets: Collection[Budget] = planner.state.budgets.values()
        self._spent, self._followed = Counter[Budget](), 0
        self._victims: Victims | None = None
        self._units: VictimUnits | None = None
        self._excluded: set[str] = set()
        self._cause = ""

    def solve(
        self, workload: Workload, nodes: Sequence[str], victims: Victims | None = None, leaving: Collection[str] = ()
    ) -> Steps[Plan | Shortfall]:
        """With no `victims`, only room that is free now will do. `leaving` are the UIDs of pods that go anyway."""
        self._victims, self._units, self._excluded, self._cause = None, None, set(), ""
        kinds = []
        for members in workload.by_signature():
            survey = Survey(self.fits.of(members[0]), self._limits.held)
            yield from survey.look_at(nodes, victims)
            self._cause = survey.cause or self._cause
            for inside in (True, False):
                if some := [m for m in members if domains.binds(workload, m.pod) == inside]:
                    kinds.append(_Kind(some, survey, inside))
        kinds.sort(key=lambda kind: kind.survey.size, reverse=True)
        attempt = partial(self._attempt, workload, kinds)
        found = yield from domains.solve(workload, nodes, self._planner.state, attempt)
        if isinstance(found, Shortfall) and victims:
            with self._scenario.trial():
                self._scenario.frees, self._victims = victims.frees, victims
                self._units = VictimUnits(self._scenario, victims, workload.pod.attributes.scheduler)
                self._planner.remove_leaving(self._scenario, workload.priority, leaving)
                found = yield from domains.solve(workload, nodes, self._planner.state, attempt)
        if isinstance(found, Shortfall):
            return found._replace(cause=found.cause or self._cause, excluded=self._excluded)
        return found

    def _attempt(
        self, workload: Workload, kinds: list[_Kind], domain: Collection[str] | None
    ) -> Steps[Plan | Shortfall]:
        """A kind that finds no room goes first in the next order, as it may need the nodes that others took."""
        best = Shortfall()
        for _ in range(min(len(kinds), _MAX_ORDERS)):
            found = yield from self._place(workload, kinds, domain)
            if isinstance(found, Plan):
                if found.cost.units and len(kinds) > 1:  # The first kind may have taken room that another needs more.
                    other = yield from self._place(workload, kinds[::-1], domain)
                    found = other if isinstance(other, Plan) and other.cost < found.cost else found
                return (yield from self._with_whole_gangs(found, workload, kinds, domain))
            best = Shortfall(max(best.placed, found.placed), (*best.members, *found.members))
            if (failed := next(k for k in kinds if k.members[0] is found.members[0])) is kinds[0]:
                if len(found.members) == len(kinds) or not failed.members[0].pod.constraints.pod_affinity:
                    break
                kinds = [*kinds[1:], failed]  # It may have to be beside a member that comes later.
            else:
                kinds = [failed, *(kind for kind in kinds if kind is not failed)]
        return best

    def _with_whole_gangs(
        self, plan: Plan, workload: Workload, kinds: list[_Kind], domain: Collection[str] | None
    ) -> Steps[Plan]:
        """One gang that frees many nodes may cost less than the victims that were cheapest for each member alone."""
        seen = self._units.gangs.values() if self._units and workload.size > 1 and plan.cost.units > 1 else ()
        spanning = [unit for unit in seen if unit and len(unit.nodes) > 1]
        spanning.sort(
            key=lambda u: (u.cost.top_priority, len(u.pod_infos) / min(len(u.nodes), workload.size), -len(u.nodes))
        )
        for unit in spanning[:_MAX_GANGS_TRIED]:
            pods = [pod_info.pod for pod_info in unit.pod_infos]
            if unit.cost < plan.cost and len(self._allows(pods)) == len(pods):
                other = yield from self._place(workload, kinds, domain, unit)
                plan = other if isinstance(other, Plan) and other.cost < plan.cost else plan
        return plan

    def _place(
        self, workload: Workload, kinds: list[_Kind], domain: Collection[str] | None, first: VictimUnit | None = None
    ) -> Steps[Plan | Shortfall]:
        """`first` is a unit that goes in any case."""
        scenario, failed = self._scenario, []
        chosen: list[tuple[Member, Choice]] = []
        with scenario.trial():
            for pod_info in first.pod_infos if first else ():
                scenario.remove(pod_info)
            for kind in kinds:
                candidates = yield from kind.survey.candidates(domain if kind.in_topology else None, self._victims)
                nodes = _NodeQueue(candidates)
                for member in kind.members[: workload.size - len(chosen)]:
                    if not (choice := (yield from self._cheapest(member, nodes))):
                        failed.append(kind.members[0])
                        break
                    chosen.append((member, choice))
                    for node in self._take(choice):
                        nodes.look_again(node)
            if len(chosen) < workload.size:
                return Shortfall(len(chosen), failed)
            if first:
                chosen[0] = (chosen[0][0], chosen[0][1]._replace(units=[first, *chosen[0][1].units]))
            chosen = yield from sparing.spare_needless(self.fits, chosen)
            placements = yield from each(self._placement, [choice for _, choice in chosen])
            return Plan(placements, cost_of(unit for _, choice in chosen for unit in choice.units))

    def _take(self, choice: Choice) -> set[str]:
        """Returns the nodes that have changed."""
        for pod_info in (pod_info for unit in choice.units for pod_info in unit.pod_infos):
            self._scenario.remove(pod_info)
        self._scenario.place(choice.placement.pod_info, choice.placement.claims)
        return {choice.placement.node}.union(*(unit.nodes for unit in choice.units))

    def _placement(self, choice: Choice) -> Placement:
        if not self._victims:
            return choice.placement
        victims = tuple(dict.fromkeys(p.pod.uid for unit in choice.units for p in unit.pod_infos))
        awaited = self._scenario.removed_around(choice.placement.node)
        return choice.placement._replace(victims=victims, awaited=awaited, is_ready=False)

    def _cheapest(self, member: Member, nodes: "_NodeQueue") -> Steps[Choice | None]:
        """Takes the most promising node, and learns what it really costs. If that is more, another may be better."""
        fit, passed_over = self.fits.of(member), []
        try:
            while candidate := nodes.pop():
                reprieve = Reprieve(fit, candidate.node, self._units_on(candidate.node), self._allows)
                if (estimate := (yield from step(reprieve.estimate))) is None:
                    self._note_limits(candidate.node)
                    continue
                if nodes.may_have_cheaper(candidate, estimate):
                    continue
                choice = yield from self._choose(fit, reprieve, candidate.node)
                if isinstance(choice, Misfit):
                    passed_over += [candidate] if choice.obstacle is Obstacle.FILTER else []
                elif not nodes.may_have_cheaper(candidate, cost_of(choice.units)):
                    return choice
            return None
        finally:
            for candidate in passed_over:  # The next member has other volumes, and finds other pods in place.
                nodes.push(candidate)

    def _choose(self, fit: Fit, reprieve: Reprieve, node: str) -> Steps[Choice | Misfit]:
        if not ((node_info := self._planner.state.nodes().get(node)) and self._limits.may_use(node_info)):
            self._excluded.add(node)
            return Misfit()
        if isinstance(choice := (yield from reprieve.choose()), Misfit):
            self._cause = choice.detail or self._cause
            self._excluded |= {node} if choice.obstacle in (Obstacle.FILTER, Obstacle.DOUBT) else set()
            self._note_limits(node)
        return choice

    def _units_on(self, node: str) -> VictimUnits | None:
        return self._units if self._limits.may_evict_on(node) else None

    def _note_limits(self, node: str) -> None:
        if self._units and not self._units_on(node):
            self._excluded.add(node)

    def _allows(self, pods: list[Pod]) -> list[Pod]:
        """Budgets are summed over every running pod that the scenario has removed."""
        if not (self.budgets and self._victims and self._victims.evicted):
            return pods
        journal = self._scenario.journal
        for pod_info, sign in journal[self._followed :]:
            if pod_info.state == "bound" and not pod_info.pod.terminating:
                self._spent.subtract(dict.fromkeys(budgets.spent_by(self.budgets, pod_info.pod), sign))
        self._followed = len(journal)
        return budgets.allowed(self.budgets, pods, self._spent)


class _NodeQueue:
    """The nodes for one kind of member, by the least that their victims are known to cost."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._unseen, self._seen = deque(candidates), list[Candidate]()
        self._ranks: dict[Hashable, int] = {candidate.node: candidate.rank for candidate in candidates}
        self._enough = max(_LEAST_COMPARED, len(candidates) // 10)

    def pop(self) -> Candidate | None:
        if self._is_unseen_next():
            return self._unseen.popleft()
        return heapq.heappop(self._seen) if self._seen else None

    def push(self, candidate: Candidate) -> None:
        heapq.heappush(self._seen, candidate)

    def look_again(self, node: str) -> None:
        if node in self._ranks:
            self.push(Candidate(FREE, self._ranks[node], node))

    def may_have_cheaper(self, candidate: Candidate, cost: PreemptionCost) -> bool:
        """Given what a popped node has turned out to cost. If the answer is yes, the node goes back in the queue."""
        rival = self._unseen[0] if self._is_unseen_next() else self._seen[0] if self._seen else None
        known = candidate._replace(cost=cost)
        if cheaper := cost > candidate.cost and rival is not None and rival < known:
            self.push(known)
        return cheaper

    def _is_unseen_next(self) -> bool:
        """Once enough nodes have been compared, only one with a lower priority to evict is still worth a look."""
        if not (self._unseen and self._seen):
            return bool(self._unseen)
        unseen, seen = self._unseen[0], self._seen[0]
        return unseen < seen if len(self._seen) < self._enough else unseen.cost.top_priority < seen.cost.top_priority
