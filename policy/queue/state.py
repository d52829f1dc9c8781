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
    failure: str = ""
    """The scheduler's message about its last failed attempt."""
    reserved: bool = False
    """One of its claims is reserved for it, as it is from PreBind until the attempt ends."""

    def shows_failure_since(self, before: "ObservedPod") -> bool:
        """A failed attempt writes its message, clears the nomination and takes the reservation back."""
        withdrawn = (before.nominated and not self.nominated) or (before.reserved and not self.reserved)
        return bool(withdrawn) or self.failure not in ("", before.failure)


class Offer(NamedTuple):
    """The nodes that passed the scheduler's own filters when it last called filter for the pod."""

    nodes: tuple[str, ...] = ()
    complete: bool = False
    """True if `nodes` lists every such node, and not a sample (percentageOfNodesToScore)."""
    at: float = -math.inf
    alone: str = ""
    """Set if the last filter call listed only the nominated node. The scheduler tries that first, and then calls
    again with its usual sample."""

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
    """One waiting pod. Times are readings of the queue's clock, and pods are named by UID."""

    phase: Phase = Phase.DONE
    """Who has to act next for the pod."""
    deadline: float = math.inf
    """When we stop waiting for them to."""
    node: str = ""
    """The node that the pod is nominated to, or preempts on. Afterwards it stays, as the one to prefer."""
    holds_room: bool = False
    """True if the pod's cost counts on `node`, so that no pod of its priority or lower can take its place."""
    nomination: Nomination | None = None
    """How far our nomination has got. Set only while the pod is Nominated."""
    preemption: Preemption = Preemption()
    """Whom we are evicting for the pod, and how far that has got."""
    unmarked: tuple[str, ...] = ()
    """Evicted pods whose DisruptionTarget condition does not yet say that they were preempted."""

    since: float = math.inf
    """When filter first rejected the pod."""
    observed: ObservedPod = ObservedPod()
    """The pod as the API server last showed it."""
    offer: Offer = Offer()
    """The nodes that the scheduler last asked filter about."""
    abandoned: str = ""
    """The node of a nomination that we have given up. We must clear it, as it blocks other pods and autoscalers."""
    vetoed: str = ""
    """A node where we kept the scheduler from preempting. If we then find no plan, we ask it to try again."""

    changed: Nodes = NO_NODES
    """The nodes that have changed since the last search, and so the ones that the next has to look at."""
    search: Search | None = None
    """The look for room or victims that is under way, if there is one."""
    deferred: bool = False
    """True if the last search left a node that had just changed to the pods ahead of this one. The next will not."""
    overruns: int = 0
    """How many searches in a row have run out of time. Each doubles the pause before the next."""
    search_at: float = math.inf
    """When to look at every node, even if none has changed."""
    explore_after: float = -math.inf
    """Until then we try only the nodes in `offer`, as nominations to others have kept failing."""
    preempt_after: float = -math.inf
    """Until then we look for no victims, as the scheduler may be about to evict some itself."""

    backoffs: Mapping[str, NodeBackoff] = MappingProxyType({})
    """By node, the nominations that have failed there. After three we leave the node alone until it changes."""
    unevictable: Mapping[str, float] = MappingProxyType({})
    """Nodes where an eviction failed, and until when we evict nobody there."""
    failed_nominations: int = 0
    """How many of our nominations have not placed the pod, on any node."""
    delegations: int = 0
    """How many preemptions in a row we have left to the scheduler without seeing a victim leave."""
    errors: int = 0
    """How many API calls have failed since the pod last made progress."""
    paused_until: float = -math.inf
    """Until then we do nothing for the pod, after a failed call or a search that took too long."""
    fallback: Fallback | None = None
    """The preemption to return to if the free node being tried fails. Both nodes stay held."""

    proposed: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """By node, the victims that the preempt verb last agreed to. The scheduler evicts those of one node."""
    victims_room: PlanRecord | None = None
    """The node and victims of the pod's last preemption, ours or the scheduler's, for as long as it holds room."""
    losses: int = 0
    """How many times the pod has had victims evicted and then not got their room."""
    no_victims_until: float = -math.inf
    """Until then nobody is evicted for the pod, by us or by the scheduler, as it keeps losing the room."""
    unreported_loss: str = ""
    """The node of the loss that began that pause, until an Event has told of it."""
    for_devices: bool = False
    """True if the pod may preempt for devices. Nodes that the scheduler has not offered then matter too."""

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

    @property
    def has_searched_in_vain(self) -> bool:
        """True if no node serves a pod of its shape, and nothing particular to this pod played a part in that."""
        at_rest = self.phase is Phase.UNSCHEDULABLE and self.changed == NO_NODES and not self.search
        return at_rest and self.for_devices and self.search_at == math.inf and not (self.backoffs or self.unevictable)

    def ignores(self, nodes: Iterable[str]) -> bool:
        """True if no change on these nodes could help the pod."""
        return not self.for_devices and self.offer.rules_out(nodes)

    def is_confirmed(self, node: str, now: float) -> bool:
        """True if the node passed the scheduler's own filters a moment ago."""
        return now - self.offer.at < OFFER_SECONDS and node in self.offer.nodes

    def bars(self, node_info: NodeInfo) -> bool:
        """True if nominating this node has failed too often since it last changed."""
        backoff = self.backoffs.get(node_info.node.name)
        return bool(
            backoff and backoff.strikes >= MAX_STRIKES and backoff.applies_to(node_info.free, node_info.generation)
        )
