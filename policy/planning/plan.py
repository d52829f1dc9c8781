"""What the solver gives: a plan, or why there is none."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from policy.model.claims import Claim
from policy.model.pods import Pod
from policy.planning.workload import Member, Workload
from policy.state.node_info import PodInfo

PRIORITY_OFFSET = 2**31 + 1
"""Makes every priority positive, so that a further victim always makes a sum worse."""


class PreemptionCost(NamedTuple):
    """What some evictions destroy. Less is better, field by field. It is the scheduler's order, with `lost` added."""

    top_priority: int = 0
    lost: int = 0
    """The victims whose work is lost for good, as nothing would make them again."""
    priority_sum: int = 0
    units: int = 0
    """A gang counts as one."""
    foreign: int = 0
    """The victims of another scheduler, which may put their replacements straight back."""

    @classmethod
    def total(cls, costs: Iterable["PreemptionCost"]) -> "PreemptionCost":
        tops, *others = zip(FREE, *costs, strict=True)
        return cls(max(tops), *map(sum, others))


FREE = PreemptionCost()


class Placement(NamedTuple):
    """One pod's node, with the amounts and devices that it takes there. Pods are named by UID."""

    pod_info: PodInfo
    claims: Sequence[Claim] = ()
    """Its new claims, as they would be once allocated."""
    victims: tuple[str, ...] = ()
    """Those who are evicted for it, on any node."""
    awaited: frozenset[str] = frozenset()
    """All who have to go before its room is free: victims, and pods that are leaving anyway."""
    is_ready: bool = True
    """True if the room is free now."""

    @classmethod
    def of_whole_node(cls, pod: Pod, node: str, victims: tuple[str, ...] = ()) -> "Placement":
        return cls(PodInfo(pod, node, {}, {}, "binding"), (), victims, frozenset(victims), is_ready=False)

    @property
    def node(self) -> str:
        return self.pod_info.node

    @property
    def uid(self) -> str:
        return self.pod_info.pod.uid


@dataclass(frozen=True, eq=False)
class Plan:
    """Placements, and the evictions that make room for them, on any number of nodes."""

    placements: Sequence[Placement]
    cost: PreemptionCost = FREE
    replacements: Sequence[Placement] = ()
    """Where the victims would run again, in a plan that only moves them."""
    whole_nodes: bool = False
    """The placements name only nodes, and no amounts or devices. Its holds then keep those nodes whole."""

    @cached_property
    def victims(self) -> list[str]:
        return [uid for placement in self.placements for uid in placement.victims]

    @cached_property
    def nodes(self) -> frozenset[str]:
        return frozenset([placement.node for placement in self.placements])

    @cached_property
    def by_uid(self) -> dict[str, Placement]:
        return {placement.uid: placement for placement in self.placements}

    @property
    def is_ready(self) -> bool:
        return not self.whole_nodes and all(placement.is_ready for placement in self.placements)


class Shortfall(NamedTuple):
    """Why there is no plan."""

    placed: int = 0
    """The most members that there was room for."""
    members: Sequence[Member] = ()
    """One of each kind that found no room."""
    cause: str = ""
    """What stood in the way last, if it was more than a lack of room."""
    excluded: Collection[str] = ()
    """Nodes that may do for a pod with the same signature, as what ruled them out was particular to this one."""

    def describe(self, workload: Workload) -> str:
        """For a gang, as in "room for 3 of 4 in one rack". Members that are running or have succeeded count."""
        if not (self.members and (gang := workload.gang)):
            return self.cause
        domain = f" in one {gang.required_topology.rpartition('/')[2]}" if gang.required_topology else ""
        room = f"room for {gang.size - workload.size + self.placed} of {gang.size}{domain}"
        return f"{room} ({self.cause})" if self.cause else room
