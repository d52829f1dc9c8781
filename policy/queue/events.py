"""Everything that can change a waiting pod's state."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from policy.model.quantity import Amounts
from policy.queue.actions import Action
from policy.queue.state import Nodes, ObservedPod

# From the verbs.


class Passed(NamedTuple):
    """Filter passed at least one node."""

    may_wait: bool = False
    """The scheduler may wait for minutes before it calls bind."""


class Rejected(NamedTuple):
    """Filter rejected all of these nodes."""

    nodes: Sequence[str]
    nominated: str = ""
    """The nominatedNodeName of the pod as the scheduler sent it."""


class Delegated(NamedTuple):
    """The preempt verb agreed to victims on these nodes. The scheduler will choose one."""

    nodes: tuple[str, ...]
    victims: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """By node, those that are not yet terminating."""


class Vetoed(NamedTuple):
    """The preempt verb turned down victims on this node, and any others, in favour of a plan of ours."""

    node: str
    nominated: str = ""


# From the watches and the clock.


class Observed(NamedTuple):
    """The pod, or one of its claims, has changed."""

    pod: ObservedPod


class Resumed(NamedTuple):
    """We have taken the pod over from an earlier process or leader."""

    pod: ObservedPod
    terminating: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()
    """With `terminating`, the victims in its recorded plan that need no eviction."""


class LacksDevices(NamedTuple):
    """The scheduler has found too few free devices for the pod, which it tells us in no call."""


class PlanInvalid(NamedTuple):
    """The node of a plan or nomination that we took over can no longer take the pod."""


class Bound(NamedTuple):
    """The pod has a node."""


class NodesChanged(NamedTuple):
    """The pod may now fare better on these nodes."""

    nodes: Nodes


class RoomShared(NamedTuple):
    """A pod of the same priority has begun to wait for victims on the node where this one holds room."""


class RoomLost(NamedTuple):
    """The pod has preempted, is not bound, and holds no room any more."""

    evicted: bool
    """A victim has really gone, or is going."""
    refused: bool = False
    """The scheduler turned the emptied node down, although the pod fits it as far as we can tell."""


class LikeAnother(NamedTuple):
    """A pod of the same shape has searched every node in vain, so this one need not."""


class Tick(NamedTuple):
    """A controller starts the pod's turn. Timers fire, and a search begins if one is wanted."""


# From the controller: the results of actions.


class NodeFound(NamedTuple):
    """The pod fits on this node now."""

    node: str
    free: Amounts
    generation: int


class VictimsFound(NamedTuple):
    """The pod will fit on this node once these pods, and those already leaving, have gone."""

    node: str
    free: Amounts
    generation: int
    victims: tuple[str, ...]
    for_devices: bool = False
    """We have checked the scheduler's other filters ourselves, as it will not offer the node while they run."""
    unfinished: bool = False
    """Some of the victims that the scheduler chose on this node still run, so it was interrupted."""


class NothingFound(NamedTuple):
    """This step of the search is over, with no result."""

    stranded: bool = False
    """An offered node would fit if the pod's claims were allocated anew."""
    excluded: bool = False
    """A node might do but for the scheduler's other filters, which a change on another node could satisfy."""


class SearchPostponed(NamedTuple):
    """The search stopped early: a node has only just changed, or the pod's selectors took too long."""

    overran: bool = False


class Succeeded(NamedTuple):
    """The action's API calls succeeded."""

    action: Action
    version: int = 0
    """The pod's resourceVersion, if the action wrote to it."""


class Failed(NamedTuple):
    """One of the action's API calls failed."""

    action: Action
    status: int
    """The HTTP status, or 0 if no answer came."""
    definite: bool = True
    """The call certainly had no effect."""


Event = (
    Passed
    | Rejected
    | Delegated
    | Vetoed
    | Observed
    | Resumed
    | PlanInvalid
    | Bound
    | NodesChanged
    | RoomShared
    | RoomLost
    | LikeAnother
    | LacksDevices
    | Tick
    | NodeFound
    | VictimsFound
    | NothingFound
    | SearchPostponed
    | Succeeded
    | Failed
)
