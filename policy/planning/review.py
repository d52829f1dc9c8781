"""Judges a plan again, on its own nodes, as the cluster is now."""

from collections.abc import Callable, Collection, Container
from dataclasses import replace
from functools import partial

from policy.model.pods import Pod
from policy.planning.fit import Fits, Misfit
from policy.planning.plan import Placement, Plan
from policy.planning.planner import Planner
from policy.planning.steps import Steps, finish, step
from policy.planning.workload import Member, Workload
from policy.state.holds import Hold
from policy.state.scenario import Scenario


def review(
    planner: Planner, workload: Workload, plan: Plan, nodes: Container[str] | None = None, feasible: Container[str] = ()
) -> Steps[Plan | None]:
    """The plan with the devices that its pods would now get, or None if one of them has lost its room.

    It looks only at the placements on `nodes`, if they are given, and at none whose pod is already being bound.
    Between two steps the scheduler may allocate a member's claim, which then seems to be in that member's way. So
    bad news counts only once a look at that node in a single step has confirmed it.
    """

    def confirm(node: str) -> Plan | None:
        return finish(_review(planner, workload, plan, {node}, feasible, None))

    return (yield from _review(planner, workload, plan, nodes, feasible, confirm))


def _review(
    planner: Planner,
    workload: Workload,
    plan: Plan,
    nodes: Container[str] | None,
    feasible: Container[str],
    confirm: Callable[[str], Plan | None] | None,
) -> Steps[Plan | None]:
    members = {member.pod.uid: member for member in workload.members}
    waiting = [p for p in plan.placements if p.uid in members and p.uid not in planner.state.pod_infos]
    due = {p.uid: p for p in waiting if nodes is None or p.node in nodes}
    if not due:
        return plan
    others = [h for h in planner.holds.besides(workload.key) if h.priority >= workload.priority and not h.whole_node]
    scenario = planner.holding(others)
    for placement in waiting:
        if placement.uid not in due:
            scenario.place(placement.pod_info, placement.claims)
    judge = _Review(Fits(planner, scenario, feasible), workload, plan, others)
    for uid, placement in due.items():
        pod, claims = members[uid]
        member = Member(pod, [planner.state.claims.get(claim.key, claim) for claim in claims])
        judged = placement if uid in planner.state.pod_infos else (yield from judge.placement(member, placement))
        if confirm and not (judged and judged.is_ready >= placement.is_ready):
            again = yield from step(partial(confirm, placement.node))
            judged = again.by_uid[uid] if again else None
        if not judged:
            return None
        due[uid] = judged
    placements = [due.get(placement.uid, placement) for placement in plan.placements]
    return replace(plan, placements=placements, whole_nodes=False)


def price(planner: Planner, member: Member, node: str) -> Placement:
    """What a pod would take on a node once the pods that are leaving have gone, whether or not it fits there."""
    scenario, _ = planner.scenario(Workload.of(*member), ())
    scenario.frees = lambda device_info: True
    planner.remove_leaving(scenario, member.pod.attributes.priority, planner.holds.leaving())
    fit = Fits(planner, scenario).of(member)
    node_info = fit.node(node) or planner.state.nodes()[node]
    outcomes, verdict = fit.exact.outcomes(node_info, planner.expired)
    return fit.placement(node_info, verdict, outcomes)._replace(awaited=scenario.removed_around(node))


class _Review:
    """Judges one placement after another, and leaves each in the scenario."""

    def __init__(self, fits: Fits, workload: Workload, plan: Plan, others: Collection[Hold]) -> None:
        self._fits, self._planner, self._scenario, self._others = fits, fits.planner, fits.scenario, others
        self._priority = workload.priority
        # Another plan's victim may outrank us, and still be stopping when that plan has ended.
        stopping = [uid for p in plan.placements for uid in p.awaited if uid in self._planner.state.terminating]
        self._leaving = self._planner.holds.leaving(besides=workload.key).union(plan.victims, stopping)
        self._scenario.gives_way = self._gives_way
        self._later: Fits | None = None

    def placement(self, member: Member, old: Placement) -> Steps[Placement | None]:
        new = yield from step(partial(self._fits.of(member).judge, old.node))
        if isinstance(new, Misfit):
            later = self._once_left()
            if isinstance(new := (yield from step(partial(later.of(member).judge, old.node))), Misfit):
                return old._replace(is_ready=False) if self._awaits_listing(old) else None
            is_ready = yield from self._fits_ahead_of_others(member, old)
            new = new._replace(awaited=later.scenario.removed_around(old.node), is_ready=is_ready)
        for scenario in {self._scenario, self._later.scenario if self._later else self._scenario}:
            scenario.place(new.pod_info, new.claims)
        return new._replace(victims=old.victims)

    def _once_left(self) -> Fits:
        """The same scenario without the pods that are leaving."""
        if not self._later:
            scenario = Scenario(self._planner.state, self._scenario.placed.values())
            scenario.frees, scenario.gives_way = lambda device_info: True, self._gives_way
            self._planner.remove_leaving(scenario, self._priority, self._leaving)
            self._later = Fits(self._planner, scenario, self._fits.feasible)
        return self._later

    def _fits_ahead_of_others(self, member: Member, placement: Placement) -> Steps[bool]:
        """A pod whose own victims have gone need not wait for those of another plan on its node."""
        behind = [hold.pod_info for hold in self._others if hold.awaited and hold.pod_info.node == placement.node]
        if not behind or any(uid in self._planner.state.pod_infos for uid in placement.victims):
            return False
        with self._scenario.trial():
            for pod_info in behind:
                self._scenario.unplace(self._scenario.placed[pod_info.pod.uid, pod_info.node])
            return isinstance((yield from step(partial(self._fits.of(member).judge, placement.node))), Placement)

    def _awaits_listing(self, placement: Placement) -> bool:
        """A driver that unlists a device while a pod holds it needs a moment to list it again."""
        find, results = self._planner.state.find, placement.pod_info.results
        stuck = (self._planner.state.terminating.get(uid) for uid in placement.awaited)
        if any(pod_info and self._planner.is_stuck(pod_info.pod) for pod_info in stuck):
            return False
        return bool(placement.victims) and any(not find(result.device).listed for result in results)

    def _gives_way(self, unbound: Pod) -> bool:
        """Bind will refuse a pod that has been given our devices, unless it outranks us or holds room of its own."""
        holds_room = any(hold.pod_info.pod.uid == unbound.uid for hold in self._others)
        return unbound.attributes.priority <= self._priority and not holds_room
