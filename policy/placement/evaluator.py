"""The one verdict that filter, bind, explain, waking and preemption all use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from policy.accounting.quota import QuotaLine
from policy.devices.pools import Expired, OutOfTime
from policy.placement import verdict
from policy.placement.estimator import CostEstimator
from policy.placement.verdict import Outcomes, Reason, Verdict
from policy.state.node_info import NodeInfo


def never() -> bool:
    return False


@dataclass(slots=True)
class Evaluator:
    """Gives the verdict on one pod for any node: its cost there, against its quota and the node's free room.

    When `expired` cuts a forecast short there is no verdict, and OutOfTime is raised.
    """

    estimator: CostEstimator
    quota_lines: Sequence[QuotaLine] = ()
    known: Mapping[str, Outcomes] = field(default_factory=dict)
    """Nodes on which bind has seen the allocator's real pick, which then replaces the forecast."""
    passes_when_late: bool = False
    """Instead of OutOfTime, the claims cost nothing. That is for filter alone, as bind decides after it."""
    held_room: Callable[[NodeInfo, Expired], tuple[Reason, str] | None] | None = None
    """Says why a hold keeps the pod off a node, if one does for any reason other than its amounts."""

    def verdicts(self, node_infos: Sequence[NodeInfo], expired: Expired = never) -> list[Verdict]:
        """Where the pick is uncertain, a node passes if any possible pick fits."""
        estimates = self.estimates(node_infos, expired)
        return [
            outcomes[0] if outcomes[0].dominant_size < node_info.free_size else _best(outcomes, node_info)
            for node_info, outcomes in zip(node_infos, estimates, strict=True)
        ]

    def verdict(self, node_info: NodeInfo, expired: Expired = never) -> Verdict:
        return self.verdicts([node_info], expired)[0]

    def outcomes(self, node_info: NodeInfo, expired: Expired = never) -> tuple[Outcomes, Verdict]:
        """Each pick that the allocator may make on one node, and the verdict."""
        (outcomes,) = self.estimates([node_info], expired)
        return outcomes, _best(outcomes, node_info)

    def estimates(self, node_infos: Sequence[NodeInfo], expired: Expired = never) -> list[Outcomes]:
        estimates = self.estimator.estimates(node_infos, expired, self.passes_when_late)
        if self.known:
            estimates = [
                self.known.get(node_info.node.name, outcomes)
                for node_info, outcomes in zip(node_infos, estimates, strict=True)
            ]
        if self.held_room:
            estimates = [self._unless_held(*pair, expired) for pair in zip(node_infos, estimates, strict=True)]
        if self.quota_lines:
            allowed = {outcomes: self._within_quota(outcomes) for outcomes in set(estimates)}
            estimates = [allowed[outcomes] for outcomes in estimates]
        return estimates

    def _unless_held(self, node_info: NodeInfo, outcomes: Outcomes, expired: Expired) -> Outcomes:
        """Filter rejects a node that it has no time for. The pod then comes to the queue, which takes its time."""
        try:
            held = self.held_room(node_info, expired) if self.held_room and not outcomes[0].reason else None
        except OutOfTime:
            if not self.passes_when_late:
                raise
            held = Reason.DEVICES_HELD, "there was no time to see whether the holder could do without them"
        return (verdict.refuse(outcomes[0].cost, *held),) if held else outcomes

    def _within_quota(self, outcomes: Outcomes) -> Outcomes:
        options = []
        for option in outcomes:
            cost = option.cost
            line = next((line for line in self.quota_lines if line.exceeded_by(cost.total, cost.devices)), None)
            options.append(option.over(line) if line and option.reason is None else option)
        return tuple(sorted(options, key=lambda option: option.reason is not None))


def _best(outcomes: Outcomes, node_info: NodeInfo) -> Verdict:
    """The first option that fits, else the first that evictions could make fit, else the first."""
    if node_info.closed:
        return verdict.refuse(outcomes[0].cost, Reason.UNREADABLE, min(node_info.closed.values()))
    best, free = outcomes[0], node_info.free
    for option in outcomes:
        if option.reason is None:
            for resource, amount in option.cost.needs:
                if free.get(resource, 0) < amount:
                    break
            else:
                return option
            shortage = _shortage(option, node_info, resource)
            if best.reason is None or (shortage.resolvable and not best.resolvable):
                best = shortage
    return best


def _shortage(option: Verdict, node_info: NodeInfo, first: str) -> Verdict:
    allocatable = node_info.node.allocatable
    for resource, amount in option.cost.needs:
        if allocatable.get(resource, 0) < amount > node_info.free.get(resource, 0):
            return option.short_of(resource, resolvable=False)
    return option.short_of(first, resolvable=True)
