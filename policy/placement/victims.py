"""Chooses whom to evict so that a pod fits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from policy.accounting import footprint
from policy.devices import forecast
from policy.devices.pools import Expired
from policy.model import matching, quantity
from policy.model.claims import DeviceResult
from policy.model.limits import Budget
from policy.model.pods import Pod
from policy.placement import budgets
from policy.placement.evaluator import Evaluator, never
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.other_filters import MEANINGS, OtherFilters
from policy.placement.plans import Harm, Plan
from policy.placement.trial import HoldersOf, Trial
from policy.placement.verdict import ABOUT_DEVICES, Reason, Verdict

__all__ = ["Plan", "Planner"]

_MAX_ORDERS = 4
"""How many orders of putting back are tried where it matters which devices come free, and not just how many."""

_Fits = Callable[[Sequence[PodInfo]], bool]
"""Says whether the pod fits once these have gone."""


@dataclass(frozen=True, slots=True)
class Planner:
    """Chooses victims for one pod, as the scheduler's DefaultPreemption would, but within disruption budgets.

    1. Remove the pods that are leaving anyway. If the pod then fits, nobody else need go.
    2. Remove all who may go. If it still does not fit, there is no plan.
    3. Put them back one by one, the most important first. Each with whom the pod no longer fits is a victim.

    Each step asks for the whole verdict, so one rule serves amounts and devices.
    """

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
    holders_of: HoldersOf = lambda key: None
    promised: Collection[DeviceResult] = ()
    """The devices that are held for other pods."""
    filters: OtherFilters | None = None
    """With these it also evicts for devices, as it can then tell that the scheduler will accept the node."""
    judged: dict[Hashable, bool] = field(default_factory=dict)
    """What step 3 has found so far, so that a plan which ran out of time gets further the next time."""

    def plan(self, node_info: NodeInfo, expired: Expired = never) -> Plan | None:
        """None unless the pod will fit afterwards and the budgets allow every eviction."""
        trial = self.trial(node_info)
        leaving = self._leaving(trial.pod_infos)
        verdict = self.evaluator.verdict(trial.without(leaving), expired)
        for_devices = bool(self.filters) and (
            verdict.reason in ABOUT_DEVICES
            or (bool(trial.claims) and self.evaluator.verdict(trial.as_it_is(), expired).reason in ABOUT_DEVICES)
        )
        fits = partial(self._fits, trial, leaving, for_devices, expired)
        victims: list[PodInfo] | None = []
        if verdict.reason or (for_devices and not fits(())):
            if not (for_devices or _is_short_of_amounts(verdict)):
                return None
            ranked = self._ranked(trial, leaving, verdict, for_devices)
            remembering = partial(self._remembered, fits, (node_info.node.name, node_info.generation, for_devices))
            orders = _MAX_ORDERS if for_devices else 1
            victims = self._choose([h for h in ranked if not h.pod.attributes.group], remembering, orders)
            if victims is None and any(h.pod.attributes.group for h in ranked):
                victims = self._choose(ranked, remembering, orders)
            if victims is None or not fits(victims):
                return None
            verdict = self.evaluator.verdict(trial.without([*leaving, *victims]), expired)
        pods, going = (tuple([pod_info.pod for pod_info in some]) for some in (victims or (), leaving))
        return Plan(node_info.node.name, pods, going, verdict.cost, sum(map(self._is_foreign, pods)), for_devices)

    def trial(self, node_info: NodeInfo) -> Trial:
        return Trial(node_info, self.holders_of, self.promised)

    def once_left(self, node_info: NodeInfo, pick: Collection[DeviceResult] = (), by: Pod | None = None) -> NodeInfo:
        """The node without those who are leaving and, if `by` is given, once that pod has taken the `pick`."""
        trial = self.trial(node_info)
        leaving = self._leaving(trial.pod_infos)
        return trial.with_pick(leaving, set(by.claim_keys()), pick) if by else trial.without(leaving)

    def why_not(self, node_info: NodeInfo, verdict: Verdict) -> str:
        """Why there is no plan for a node that has this verdict."""
        if verdict.reason in ABOUT_DEVICES and not self.filters:
            grouped = self.pod.attributes.group
            return "a member of a PodGroup does not preempt for devices" if grouped else "preemption.devices is off"
        if not (_is_short_of_amounts(verdict) or verdict.reason in ABOUT_DEVICES):
            too_small = verdict.reason is Reason.INSUFFICIENT and not verdict.resolvable
            return "the node is too small" if too_small else "it frees only cpu, memory, hugepages and devices"
        if not (self.may_evict and self.pod.attributes.preempts):
            return "the pod's preemptionPolicy is Never" if self.may_evict else "the policy turns it off"
        trial = self.trial(node_info)
        present = {pod_info.pod.attributes.scheduler for pod_info in trial.pod_infos}
        if plan := replace(self, victim_schedulers=present).plan(node_info):
            named = {victim.attributes.scheduler for victim in plan.victims if self._is_foreign(victim)}
            others = " and ".join(sorted(named.difference(self.victim_schedulers)))
            return f"the victims' scheduler is {others}, which preemption.victimSchedulers does not name"
        if not (candidates := [pod_info for pod_info in trial.pod_infos if self._evictable(pod_info, node_info)]):
            return "no pod of lower priority could be evicted"
        if replace(self, budgets=()).plan(node_info):
            return "a PodDisruptionBudget protects the victims"
        emptied = trial.without(going := list({h.pod.uid: h for h in (*candidates, *self.leaving(node_info))}.values()))
        if self.filters and (excluded := self.filters.excluded_by(emptied, going)):
            return f"even then {MEANINGS[excluded]}"
        if (reason := self.evaluator.verdict(emptied).reason) is Reason.QUOTA_EXCEEDED:
            return "the pod would pass its quota"
        return "pods of lower priority hold too little" if reason else "the allocator's pick would be uncertain"

    def could_free(self, node_info: NodeInfo) -> bool:
        """False if nobody on the node could leave for this pod. Far quicker than `plan`."""
        priority = self.pod.attributes.priority
        return any(h.pod.attributes.priority < priority or uid in self.evicting for uid, h in node_info.holders.items())

    def least_harm(self, node_info: NodeInfo, expired: Expired = never) -> Harm | None:
        """No plan for the node does less harm. None if there can be none. It only counts, so it is far quicker."""
        bounds, lacks_devices = [Harm()], False
        for options in self.evaluator.estimator.supplies(node_info, expired):
            lacks_devices |= any(supply.lacking or supply.shareable or supply.taken for supply in options)
            if len(options) == 1 and (lacking := options[0].lacking):
                held: dict[str, tuple[PodInfo, int]] = {}
                for claim, devices in Counter(options[0].taken).items():
                    if (holders := self.holders_of(claim)) is not None and not holders:
                        lacking -= devices
                    for holder in holders or ():
                        held[holder.pod.uid] = holder, held.get(holder.pod.uid, (holder, 0))[1] + devices
                if not (bound := self._least_to_free(lacking, held.values())):
                    return None
                bounds.append(bound)
        if not ((self.filters and lacks_devices) or self.could_free(node_info)):
            return None
        for name, amount in footprint.total(self.pod.resources).items():
            if quantity.is_compute(name) and (short := amount - node_info.free.get(name, 0)) > 0:
                amounts = [(h, h.total.get(name, 0)) for h in node_info.holders.values()]
                if not (bound := self._least_to_free(short, amounts)):
                    return None
                bounds.append(bound)
        return max(bounds)

    def leaving(self, node_info: NodeInfo) -> list[PodInfo]:
        """Those on their way out whose room this pod may count on."""
        return self._leaving(node_info.holders.values())

    def _leaving(self, pod_infos: Iterable[PodInfo]) -> list[PodInfo]:
        priority = self.pod.attributes.priority
        return [
            h
            for h in pod_infos
            if h.pod.uid in self.evicting or (h.pod.terminating and h.pod.attributes.priority < priority)
        ]

    def _least_to_free(self, lacking: int, amounts: Iterable[tuple[PodInfo, int]]) -> Harm | None:
        """The lowest priority that has to be touched, and then the fewest pods of that priority or lower."""
        lower, own = [], self.pod.attributes.priority
        for pod_info, amount in amounts:
            pod = pod_info.pod
            if pod.uid in self.evicting or (pod.terminating and pod.attributes.priority < own):
                lacking -= amount
            elif amount and pod.attributes.priority < own:
                lower.append((pod.attributes.priority, amount))
        if lacking <= 0:
            return Harm()
        lower.sort()
        top, freed = None, 0
        for priority, amount in lower:
            if (freed := freed + amount) >= lacking:
                top = priority
                break
        if top is None:
            return None
        fewest = 0
        for amount in sorted([amount for priority, amount in lower if priority <= top], reverse=True):
            fewest += lacking > 0
            lacking -= amount
        return Harm.of([top] + [lower[0][0]] * (fewest - 1))

    def _fits(
        self, trial: Trial, leaving: list[PodInfo], for_devices: bool, expired: Expired, victims: Sequence[PodInfo]
    ) -> bool:
        """Whichever devices the allocator picks. For devices that takes a sure forecast, and the other filters."""
        node_info = trial.without(going := [*leaving, *victims])
        if self.evaluator.verdict(node_info, expired).reason:
            return False
        costs = [option.cost for option in self.evaluator.estimates([node_info], expired)[0] if not option.reason]
        if any(node_info.free.get(name, 0) < amount for cost in costs for name, amount in cost.needs):
            return False
        if not (for_devices and self.filters):
            return True
        is_sure = not any(cost.is_guess or cost.doubt not in ("", forecast.ORDER) for cost in costs)
        return is_sure and not self.filters.excluded_by(node_info, going, expired)

    def _remembered(self, fits: _Fits, node: Hashable, victims: Sequence[PodInfo]) -> bool:
        key = (node, frozenset([victim.pod.uid for victim in victims]))
        if key not in self.judged:
            self.judged[key] = fits(victims)
        return self.judged[key]

    def _ranked(self, trial: Trial, leaving: list[PodInfo], verdict: Verdict, for_devices: bool) -> list[PodInfo]:
        """Those who may go, in the order in which they are put back."""
        base, going = trial.without(leaving), {pod_info.pod.uid for pod_info in leaving}
        short = {name: lack for name, amount in verdict.cost.needs if (lack := amount - base.free.get(name, 0)) > 0}
        sizes = defaultdict[str, float](float)
        for holder in base.holders.values():
            sizes[holder.pod.uid] = sum(min(holder.total.get(n, 0) / lack, 1) for n, lack in short.items())
        for pool in {slice_info.pool for slice_info in base.node_devices.slice_infos} if for_devices else ():
            for use in (use for uses in pool.uses.values() for use in uses):
                for holder in (holders := trial.claims.get(use.claim, ())):
                    sizes[holder.pod.uid] += 1 / len(holders)
        candidates = [h for h in trial.pod_infos if h.pod.uid not in going and self._evictable(h, base)]
        # Spared first: a pod that frees nothing, the higher priority, the smaller (so that fewer go), another
        # scheduler's, the older.
        return sorted(
            candidates,
            key=lambda h: (
                bool(sizes[h.pod.uid]),
                -h.pod.attributes.priority,
                sizes[h.pod.uid],
                not self._is_foreign(h.pod),
                h.pod.created,
            ),
        )

    def _choose(self, ranked: list[PodInfo], fits: _Fits, orders: int) -> list[PodInfo] | None:
        """If the best victims break a budget, we try the least important that do not, and then as few as can be."""
        victims = _spare_most(ranked, fits, orders)
        if not victims or self._are_allowed(victims):
            return victims
        let_go = {pod.uid for pod in budgets.allowed(self.budgets, [h.pod for h in ranked[::-1]], self.spending)}
        if victims := _spare_most([h for h in ranked if h.pod.uid in let_go], fits, orders):
            return victims
        victims = _spare_most(sorted(ranked, key=lambda h: not budgets.covering(self.budgets, h.pod)), fits, 1)
        return victims if victims and self._are_allowed(victims) else None

    def _are_allowed(self, victims: list[PodInfo]) -> bool:
        return len(budgets.allowed(self.budgets, [victim.pod for victim in victims], self.spending)) == len(victims)

    def _evictable(self, pod_info: PodInfo, node_info: NodeInfo) -> bool:
        """A mirror pod cannot be evicted, and another scheduler would put its DaemonSet pod straight back."""
        attributes = pod_info.pod.attributes
        affinity_selectors = [term.selector or () for term in self.pod.constraints.pod_affinity]
        is_named = attributes.scheduler in self.victim_schedulers and not attributes.daemon
        return (
            self.may_evict
            and self.pod.attributes.preempts
            and pod_info.state == "bound"
            and attributes.priority < self.pod.attributes.priority
            and (is_named or not self._is_foreign(pod_info.pod))
            and not attributes.mirror
            and not (attributes.daemon and node_info.reserve)
            and not any(matching.selects(selector, attributes.labels) for selector in affinity_selectors)
        )

    def _is_foreign(self, pod: Pod) -> bool:
        return pod.attributes.scheduler != self.pod.attributes.scheduler


def _is_short_of_amounts(verdict: Verdict) -> bool:
    return verdict.resolvable and quantity.is_compute(verdict.resource)


def _spare_most(ranked: list[PodInfo], fits: _Fits, orders: int) -> list[PodInfo] | None:
    """Each further order puts the victims of the last back first, which finds out if other devices would do better."""
    if not fits(ranked):
        return None
    found: list[list[PodInfo]] = []
    while len(found) < orders and (not found or len(found[-1]) > 1):
        victims = list(ranked)
        for pod_info in ranked:
            if fits(others := [victim for victim in victims if victim is not pod_info]):
                victims = others
        if victims in found:
            break
        found.append(victims)
        chosen = {victim.pod.uid for victim in victims}
        ranked = sorted(ranked, key=lambda h: (-h.pod.attributes.priority, h.pod.uid not in chosen))
    return min(found, key=lambda victims: Harm.of([victim.pod.attributes.priority for victim in victims]))
