"""What we know of one pod that we rejected, or whose preemption the scheduler asked us about."""

import math
from collections.abc import Hashable, Iterable, Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import NamedTuple

from policy.model.pending import PlanRecord
from policy.model.quantity import Amounts
from policy.placement.node_info import NodeInfo

MAX_STRIKES = 3
OFFER_SECONDS = 5
"""An older offer is confirmed by a nomination before anyone is evicted on the strength of it."""

Nodes = frozenset[str] | None
"""Node names. None stands for every node."""
NO_NODES: Nodes = frozenset()


class Phase(StrEnum):
    """Who acts next for the pod."""

    UNSCHEDULABLE = "Unschedulable"
    """Nobody, until a node changes. Then we look for room, and failing that for victims."""
    NOMINATED = "Nominated"
    """The scheduler, which we have pointed at one node."""
    EVICTING = "Evicting"
    """We do: the victims are chosen, and some are still to be evicted."""
    AWAITING_VICTIMS = "AwaitingVictims"
    """The kubelet, which is stopping the pods whose room this one will get."""
    DELEGATED = "Delegated"
    """The scheduler, which is about to evict the victims that our preempt verb agreed to."""
    SCHEDULING = "Scheduling"
    """The scheduler, as the pod has passed filter."""
    DONE = "Done"
    """Nobody. The pod is forgotten once our condition is off it."""


class ObservedPod(NamedTuple):
    """The parts of the pod that the scheduler and we both write, as of one resourceVersion."""

    version: int = 0
    nominated: str = ""
    failed: bool = False
    """The scheduler has recorded a failed attempt. Until then, it would overwrite a nomination."""
    plan: PlanRecord | None = None
    needs: Hashable = None
    """Changes when the pod's constraints, size or claims do. None until the watch has shown the pod."""


class Offer(NamedTuple):
    """The nodes that passed the scheduler's own filters when it last called filter for the pod."""

    nodes: tuple[str, ...] = ()
    complete: bool = False
    """True if `nodes` lists every such node, and not a sample (percentageOfNodesToScore)."""
    at: float = -math.inf
    alone: str = ""
    """The nominated node, if the last call was about it alone. The same attempt then calls again, with a sample."""

    def rules_out(self, nodes: Iterable[str]) -> bool:
        """True if none of these passed the scheduler's own filters."""
        return self.complete and set(self.nodes).isdisjoint(nodes)


class NodeBackoff(NamedTuple):
    """Failed nominations to one node. They count only until it has more room or other devices."""

    free: Amounts
    generation: int
    strikes: int = 0

    def applies_to(self, free: Amounts, generation: int) -> bool:
        return generation == self.generation and all(amount <= self.free.get(n, 0) for n, amount in free.items())


class Nomination(NamedTuple):
    """The progress of one nomination."""

    backoff: NodeBackoff
    """The node as we found it, and the strikes against it so far."""
    requeued: bool = False
    """One of our writes has put the pod back in the scheduler's queue, with the nomination on it."""
    retries: int = 0


class Preemption(NamedTuple):
    """The progress of one preemption. Pods are named by UID."""

    victims: tuple[str, ...] = ()
    """All whom we chose to evict. Empty if the room comes from pods that someone else is removing."""
    remaining: tuple[str, ...] = ()
    evicted: tuple[str, ...] = ()
    """Those who count as leaving although the watch may not show it yet."""
    checked: bool = False
    """The budgets, read afresh, and a dry run allow the remaining evictions."""
    started: bool = False
    """Somebody has been evicted, or may have been, so choosing another node would waste that."""
    nominations: int = 0
    incidental: bool = False
    """The pods that this one waits for were leaving anyway, so choosing another node wastes nothing."""


class Fallback(NamedTuple):
    """The preemption that a pod goes back to if the free node that it is trying does not take it."""

    node: str
    preemption: Preemption


class Step(StrEnum):
    """The parts of a search, in order."""

    NODE = "Node"
    CLAIMS = "Claims"
    VICTIMS = "Victims"


class Search(NamedTuple):
    """A look for room that is under way. Nodes that change meanwhile are left to the next one."""

    step: Step
    nodes: Nodes


class QueuedPod(NamedTuple):
    """One waiting pod. Times are readings of the queue's clock."""

    phase: Phase = Phase.DONE
    deadline: float = math.inf
    """When the phase times out."""
    node: str = ""
    """The node of the nomination or preemption. Afterwards it stays, as the one to prefer."""
    holds_room: bool = False
    """The pod counts on `node` against pods of its priority or lower."""
    nomination: Nomination | None = None
    preemption: Preemption = Preemption()
    unmarked: tuple[str, ...] = ()
    """Evicted pods whose DisruptionTarget condition does not yet say that they were preempted."""

    since: float = math.inf
    """When filter first rejected the pod."""
    observed: ObservedPod = ObservedPod()
    offer: Offer = Offer()
    abandoned: str = ""
    """A nomination that we have given up. It is to be cleared, as it blocks other pods and autoscalers."""
    vetoed: str = ""
    """A node where we kept the scheduler from preempting. If our own plan fails, it needs another turn."""

    changed: Nodes = NO_NODES
    """The nodes that the next search has to look at."""
    search: Search | None = None
    deferred: bool = False
    """The last search left a node to the pods ahead of this one. The next will not."""
    overruns: int = 0
    """Searches in a row that took too long."""
    search_at: float = math.inf
    """When to look at every node, even if none has changed."""
    explore_after: float = -math.inf
    """Until then, only offered nodes are tried."""
    preempt_after: float = -math.inf
    """Until then, preemption is left to the scheduler."""

    backoffs: Mapping[str, NodeBackoff] = MappingProxyType({})
    unevictable: Mapping[str, float] = MappingProxyType({})
    """Nodes where an eviction failed, and until when we evict nobody there."""
    failed_nominations: int = 0
    delegations: int = 0
    """Preemptions that we have left to the scheduler since one last led to a terminating victim."""
    errors: int = 0
    """API calls that have failed since the pod last made progress."""
    paused_until: float = -math.inf
    fallback: Fallback | None = None
    """Its room stays held too, or others would take it and further victims would have to go."""

    @property
    def held_node(self) -> str:
        return self.node if self.holds_room else ""

    @property
    def held_nodes(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.held_node, self.fallback.node if self.fallback else "")))

    @property
    def is_preempting(self) -> bool:
        return self.phase in (Phase.EVICTING, Phase.AWAITING_VICTIMS)

    @property
    def is_blocked(self) -> bool:
        """True if the scheduler would have placed the pod, but for us."""
        return self.phase not in (Phase.SCHEDULING, Phase.DONE) and bool(self.offer.nodes)

    @property
    def evicting(self) -> tuple[str, ...]:
        """The UIDs of the pods that others may count on to leave."""
        preemption = self.fallback.preemption if self.fallback else self.preemption
        return preemption.evicted + preemption.remaining

    @property
    def wants_search(self) -> bool:
        waits = self.phase is Phase.AWAITING_VICTIMS or (self.phase is Phase.UNSCHEDULABLE and self.observed.failed)
        return waits and self.changed != NO_NODES and not self.search

    def is_confirmed(self, node: str, now: float) -> bool:
        """True if the node passed the scheduler's own filters a moment ago."""
        return now - self.offer.at < OFFER_SECONDS and node in self.offer.nodes

    def bars(self, node_info: NodeInfo) -> bool:
        """True if nominating this node has failed too often since it last changed."""
        backoff = self.backoffs.get(node_info.node.name)
        return bool(
            backoff and backoff.strikes >= MAX_STRIKES and backoff.applies_to(node_info.free, node_info.generation)
        )
