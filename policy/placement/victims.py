"""Chooses whom to evict so that a pod fits."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from policy.devices.pools import Expired
from policy.model import matching, quantity
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.placement.evaluator import Evaluator, never
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.verdict import PodCost, Reason, Verdict

_MAX_ROUNDS = 3
_PRIORITY_OFFSET = 2**31
"""Makes every priority positive, so that a further victim always makes a sum worse."""


class Plan(NamedTuple):
    """Whom to evict from one node so that a pod fits."""

    node: str
    victims: tuple[Pod, ...]
    leaving: tuple[Pod, ...]
    """Pods that are on their way out already."""
    cost: PodCost
    foreign: int = 0
    """How many of the victims have another scheduler, which may put their replacements straight back."""

    @property
    def splits_group(self) -> bool:
        """It evicts a member of a PodGroup, whose other pods may be useless without it. That is the last resort."""
        return any(victim.attributes.group for victim in self.victims)

    def rank(self) -> tuple[int, int, int]:
        """The scheduler's order: the lowest top priority, then the lowest sum, then the fewest."""
        priorities = [victim.attributes.priority + _PRIORITY_OFFSET for victim in self.victims]
        return max(priorities, default=-1), sum(priorities), len(priorities)


@dataclass(frozen=True, slots=True)
class Planner:
    """Chooses victims for one pod, as the scheduler's DefaultPreemption would, but within disruption budgets."""

    pod: Pod
    evaluator: Evaluator
    budgets: Collection[Budget]
    evicting: Collection[str] = ()
    """UIDs of pods that have been, or are about to be, evicted, although the cache may not show it."""
    may_evict: bool = True
    spending: Collection[Pod] = ()
    """Pods whose removal will come out of the budgets, which do not show that yet."""
    victim_schedulers: Collection[str] = ()
    """Whose pods may go, besides those of the pod's own scheduler."""

    def plan(self, node_info: NodeInfo, expired: Expired = never) -> Plan | None:
        """None unless the pod will fit afterwards and the budgets allow every eviction."""
        leaving = self.leaving(node_info)
        base = node_info.after_removing(leaving)
        verdict = self.evaluator.verdict(base, expired)
        going = tuple(pod_info.pod for pod_info in leaving)
        if verdict.reason is None:
            return Plan(node_info.node.name, (), going, verdict.cost)
        candidates = [pod_info for pod_info in base.holders.values() if self._evictable(pod_info, node_info)]
        needs: Amounts = {}
        after = base
        for _ in range(_MAX_ROUNDS):  # The victims' devices come free, which can change the pick and its cost.
            if not _curable(verdict):
                return None
            options = self.evaluator.estimates([after], expired)[0]
            needs = quantity.largest((needs, *(dict(o.cost.needs) for o in options if o.reason is None)))
            shortfall = {n: a - base.free.get(n, 0) for n, a in needs.items()}
            victims = self._choose([h for h in candidates if not h.pod.attributes.group], shortfall)
            if victims is None and any(h.pod.attributes.group for h in candidates):
                victims = self._choose(candidates, shortfall)
            if victims is None:
                return None
            after = base.after_removing(victims)
            verdict = self.evaluator.verdict(after, expired)
            if verdict.reason is None:
                pods = tuple(victim.pod for victim in victims)
                return Plan(node_info.node.name, pods, going, verdict.cost, sum(map(self._is_foreign, pods)))
        return None

    def why_not(self, node_info: NodeInfo, verdict: Verdict) -> str:
        """Why there is no plan for a node that has this verdict."""
        if not _curable(verdict):
            too_small = verdict.reason is Reason.INSUFFICIENT and not verdict.resolvable
            return "the node is too small" if too_small else "it frees only cpu, memory and hugepages"
        if not (self.may_evict and self.pod.attributes.preempts):
            return "the pod's preemptionPolicy is Never" if self.may_evict else "the policy turns it off"
        present = {pod_info.pod.attributes.scheduler for pod_info in node_info.holders.values()}
        if plan := replace(self, victim_schedulers=present).plan(node_info):
            named = {victim.attributes.scheduler for victim in plan.victims if self._is_foreign(victim)}
            others = " and ".join(sorted(named.difference(self.victim_schedulers)))
            return f"the victims' scheduler is {others}, which preemption.victimSchedulers does not name"
        if not any(self._evictable(pod_info, node_info) for pod_info in node_info.holders.values()):
            return "no pod of lower priority could be evicted"
        if replace(self, budgets=()).plan(node_info):
            return "a PodDisruptionBudget protects the victims"
        return "pods of lower priority hold too little"

    def could_free(self, node_info: NodeInfo) -> bool:
        """False if nobody on the node could leave for this pod. Far quicker than `plan`."""
        priority = self.pod.attributes.priority
        return any(h.pod.attributes.priority < priority or uid in self.evicting for uid, h in node_info.holders.items())

    def leaving(self, node_info: NodeInfo) -> list[PodInfo]:
        """Those on their way out whose room this pod may count on."""
        return [
            pod_info
            for uid, pod_info in node_info.holders.items()
            if uid in self.evicting
            or (pod_info.pod.terminating and pod_info.pod.attributes.priority < self.pod.attributes.priority)
        ]

    def _evictable(self, pod_info: PodInfo, node_info: NodeInfo) -> bool:
        """A mirror pod cannot be evicted, and another scheduler would put its DaemonSet pod straight back."""
        attributes = pod_info.pod.attributes
        affinity_selectors = self.pod.pending.constraints.affinity_selectors if self.pod.pending else ()
        return (
            self.may_evict
            and self.pod.attributes.preempts
            and pod_info.state == "bound"
            and attributes.priority < self.pod.attributes.priority
            and not (
                self._is_foreign(pod_info.pod)
                and (attributes.daemon or attributes.scheduler not in self.victim_schedulers)
            )
            and not attributes.mirror
            and not (attributes.daemon and node_info.reserve)
            and not any(matching.selects(selector, attributes.labels) for selector in affinity_selectors)
        )

    def _is_foreign(self, pod: Pod) -> bool:
        return pod.attributes.scheduler != self.pod.attributes.scheduler

    def _choose(self, candidates: list[PodInfo], shortfall: Amounts) -> list[PodInfo] | None:
        short = {name: amount for name, amount in shortfall.items() if amount > 0}
        if not all(map(quantity.is_compute, short)):
            return None

        def size(pod_info: PodInfo) -> float:
            return sum(min(pod_info.total.get(name, 0) / amount, 1) for name, amount in short.items())

        # Spared first: the higher priority, then the smaller (so that fewer go), then another scheduler's, the older.
        ranked = sorted(
            filter(size, candidates),
            key=lambda h: (-h.pod.attributes.priority, size(h), not self._is_foreign(h.pod), h.pod.created),
        )
        victims = _spare_most(ranked, short)
        if victims and len(self._within_budgets(victims)) < len(victims):
            return _spare_most(self._within_budgets(ranked[::-1])[::-1], short)
        return victims

    def _within_budgets(self, pod_infos: Iterable[PodInfo]) -> list[PodInfo]:
        """Those that the Eviction API would let go, if asked in this order."""
        spent = Counter(budget for pod in self.spending for budget in self._budgets_of(pod) if _spends(pod, budget))
        allowed = []
        for pod_info in pod_infos:
            budgets = self._budgets_of(pod_info.pod)
            if len(budgets) > 1:
                continue
            if budgets and _spends(pod_info.pod, budgets[0]):
                if spent[budgets[0]] >= budgets[0].allowed:
                    continue
                spent[budgets[0]] += 1
            allowed.append(pod_info)
        return allowed

    def _budgets_of(self, pod: Pod) -> list[Budget]:
        return [] if pod.phase == "Pending" else [budget for budget in self.budgets if _guards(budget, pod)]


def _spends(pod: Pod, budget: Budget) -> bool:
    return pod.ready or not budget.frees_unready


def _curable(verdict: Verdict) -> bool:
    return verdict.resolvable and quantity.is_compute(verdict.resource)


def _guards(budget: Budget, pod: Pod) -> bool:
    return (
        budget.namespace == pod.namespace
        and budget.selector is not None
        and matching.selects(budget.selector, pod.attributes.labels)
    )


def _spare_most(ranked: list[PodInfo], short: Amounts) -> list[PodInfo] | None:
    """Takes them all, then puts back, in order, each one that can stay."""
    slack = {name: sum(h.total.get(name, 0) for h in ranked) - amount for name, amount in short.items()}
    if min(slack.values(), default=0) < 0:
        return None
    victims = []
    for pod_info in ranked:
        if all(pod_info.total.get(name, 0) <= amount for name, amount in slack.items()):
            slack = {name: amount - pod_info.total.get(name, 0) for name, amount in slack.items()}
        else:
            victims.append(pod_info)
    return victims
