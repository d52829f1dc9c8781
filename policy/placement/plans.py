"""A preemption on one node, and the one order in which all such are ranked."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from policy.model.pods import Pod
from policy.placement.verdict import PodCost

_PRIORITY_OFFSET = 2**31
"""Makes every priority positive, so that a further victim always makes a sum worse."""


class Harm(NamedTuple):
    """What a plan destroys. Less is better, field by field. The middle three are the scheduler's own order."""

    splits_group: bool = False
    top_priority: int = -1
    priority_sum: int = 0
    victims: int = 0
    foreign: int = 0

    @classmethod
    def of(cls, priorities: Sequence[int], splits_group: bool = False, foreign: int = 0) -> "Harm":
        shifted = [priority + _PRIORITY_OFFSET for priority in priorities]
        return cls(splits_group, max(shifted, default=-1), sum(shifted), len(shifted), foreign)


class Plan(NamedTuple):
    """Whom to evict so that a pod fits one node."""

    node: str
    victims: tuple[Pod, ...]
    leaving: tuple[Pod, ...]
    """Pods that are on their way out already."""
    cost: PodCost
    foreign: int = 0
    """How many of the victims have another scheduler, which may put their replacements straight back."""
    for_devices: bool = False
    """The node lacks free devices now, so the scheduler will not offer it before the plan is carried out."""

    @property
    def splits_group(self) -> bool:
        """It evicts a member of a PodGroup, whose other pods may be useless without it. That is the last resort."""
        return any(victim.attributes.group for victim in self.victims)

    @property
    def harm(self) -> Harm:
        return Harm.of([victim.attributes.priority for victim in self.victims], self.splits_group, self.foreign)

    @property
    def is_needless(self) -> bool:
        """The pod fits as things are."""
        return not (self.victims or self.leaving or self.for_devices)

    def rank(self) -> tuple[int, int, int]:
        """The scheduler's order: the lowest top priority, then the lowest sum, then the fewest."""
        return self.harm[1:4]


def best(plans: Iterable[Plan]) -> Plan | None:
    """On a tie, the first."""
    return min(plans, key=lambda plan: plan.harm, default=None)


def worth_ranking(plans: Collection[Plan]) -> list[Plan]:
    """Those to leave to the scheduler's own order, which knows nothing of PodGroups or of who is leaving anyway."""
    least = min(((plan.splits_group, bool(plan.victims)) for plan in plans), default=None)
    return [plan for plan in plans if (plan.splits_group, bool(plan.victims)) == least]
