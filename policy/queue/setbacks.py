"""What has gone wrong for one workload, and so what it does not try again for a while."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from policy.model.quantity import Amounts
from policy.queue import backoff
from policy.state.node_info import NodeInfo

MAX_STRIKES = 3
MAX_LOSSES = 2
FREE_NOMINATIONS = 3
"""So many nodes outside the scheduler's sample are tried before anyone is evicted. Later ones come with pauses."""
_MAX_NODES = 200


class _Strikes(NamedTuple):
    """Failed nominations to one node. They count only until it has more room or other devices."""

    free: Amounts
    generation: int
    strikes: int

    def apply_to(self, node_info: NodeInfo) -> bool:
        unchanged = node_info.generation == self.generation
        return unchanged and all(amount <= self.free.get(name, 0) for name, amount in node_info.free.items())


@dataclass(slots=True)
class Setbacks:
    """Counts of failures, and the pauses that follow from them. Times are readings of the queue's clock."""

    failed_nominations: int = 0
    explore_after: float = -math.inf
    """Until then we try only the nodes that the scheduler has offered, as nominations to others keep failing."""
    failed_starts: int = 0
    """How many times a gang's members have been nominated, and have not all reached bind."""
    was_ignored: bool = False
    """True if the scheduler tried none of them the last time, as when it is down."""
    losses: int = 0
    """How many times the workload has had victims evicted and then not got their room."""
    no_victims_until: float = -math.inf
    delegations: int = 0
    """How many preemptions in a row we have left to the scheduler without seeing it choose one."""
    errors: int = 0
    """How many turns in a row have ended in a failed call, or run out of time."""
    unevictable: dict[str, float] = field(default_factory=dict)
    """Nodes where evicting has failed or has not helped, and until when we evict nobody there."""
    _strikes: dict[str, _Strikes] = field(default_factory=dict)

    @property
    def has_tried_enough(self) -> bool:
        """After failing on so many nodes, the workload tries one that was not offered only when that node changes."""
        return len(self._strikes) >= _MAX_NODES

    def bars(self, node_info: NodeInfo) -> bool:
        strikes = self._strikes.get(node_info.node.name)
        return bool(strikes and strikes.strikes >= MAX_STRIKES and strikes.apply_to(node_info))

    def strike(self, node_info: NodeInfo, strikes: int, now: float) -> None:
        earlier = self._strikes.pop(node_info.node.name, None)
        strikes += earlier.strikes if earlier and earlier.apply_to(node_info) else 0
        self._strikes = dict(list(self._strikes.items())[1 - _MAX_NODES :])
        self._strikes[node_info.node.name] = _Strikes(node_info.free, node_info.generation, strikes)
        self.failed_nominations += 1
        if self.failed_nominations >= FREE_NOMINATIONS:
            self.explore_after = now + backoff.seconds(self.failed_nominations - FREE_NOMINATIONS + 1, 1, 5)

    def lose_room(self, now: float) -> bool:
        """True if the workload now stops evicting for a while, so that it does not evict again and again."""
        self.losses += 1
        if self.losses >= MAX_LOSSES:
            self.no_victims_until = now + backoff.seconds(self.losses - MAX_LOSSES + 1, 300, 3600)
        return self.losses >= MAX_LOSSES

    def next_end(self, now: float) -> float:
        """When the next of the pauses ends."""
        ends = (self.explore_after, self.no_victims_until, *self.unevictable.values())
        return min((end for end in ends if end > now), default=math.inf)
