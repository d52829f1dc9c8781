"""A waiting workload's phases. Each says who has to act next, and holds only what is needed to wait for that.

Times are readings of the queue's clock, and pods are named by UID.
"""

from collections import Counter
from dataclasses import dataclass, field

from policy.planning.plan import Plan


@dataclass(slots=True)
class Unschedulable:
    """Nobody acts until a node changes. Then we look for room, and failing that for victims."""


@dataclass(slots=True)
class HoldingNodes:
    """The workload has waited too long, so whole nodes are kept for it while their pods end by themselves."""

    plan: Plan
    until: float = 0
    """When the hold moves, unless some of those pods have ended."""
    pods_left: int | None = None


@dataclass(slots=True)
class Delegated:
    """The scheduler is about to evict the victims of one of the plans that our preempt verb has agreed to."""

    until: float


@dataclass(slots=True)
class Evicting:
    """The executor has the plan, or is about to get it."""

    plan: Plan
    is_under_way: bool = False


@dataclass(slots=True)
class AwaitingVictims:
    """Kubelets are stopping the pods whose room the workload will get."""

    plan: Plan
    evict_at: float
    """When we evict any victim that is still running. Until then somebody else may be doing so."""
    until: float
    """When the plan is judged again, although none of its nodes has changed."""
    nominations: int = 0
    """How many more times we write the nomination. The scheduler clears it whenever it sees no marked victim."""
    marks_victims: bool = False
    """True for a plan that we have taken over, whose victims may not have been given the scheduler's reason yet."""
    emptied_at: float | None = None
    """Since when it has been waiting for devices alone, as the pods that held them have gone."""


@dataclass(slots=True)
class Nominated:
    """The room is free, and we have pointed the scheduler at it. A gang stays in this phase until it is bound."""

    plan: Plan
    until: float
    fallback: Plan | None = None
    """The preemption to go back to if this room does not work out. Both are held."""
    requeued: set[str] = field(default_factory=set)
    """The pods that one of our writes has put back in the scheduler's queue, with the nomination on them."""
    passed: set[str] = field(default_factory=set)
    """The members of a gang that have passed filter."""
    tried: set[str] = field(default_factory=set)
    """The pods that the scheduler has tried in vain."""
    failures: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class Scheduling:
    """A lone pod has passed filter, and the scheduler is on its way to bind."""

    plan: Plan | None
    since: float
    until: float
    fallback: Plan | None = None


Phase = Unschedulable | HoldingNodes | Delegated | Evicting | AwaitingVictims | Nominated | Scheduling


def plans_of(phase: Phase) -> list[Plan]:
    """Those whose room is held: the one being followed, and then the fallback."""
    match phase:
        case Nominated() | Scheduling():
            return [plan for plan in (phase.plan, phase.fallback) if plan]
        case HoldingNodes() | Evicting() | AwaitingVictims():
            return [phase.plan]
    return []
