"""What counting shows of one node's devices, for one pod's new claims."""

from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from policy.devices.supply import Supply
from policy.model.nodes import Node
from policy.model.quantity import Amounts
from policy.planning.victims import Holders
from policy.state.cluster_state import ClusterState
from policy.state.node_info import NodeInfo


class DeviceCount(NamedTuple):
    """It is kept from one search to the next, until the node, its devices or its pods change."""

    node: Node
    generation: int
    room: Amounts
    """The node's `free`, which is a new object after each change to its pods."""
    free: int | None = None
    """The number of free devices, or None if there are too few."""
    could_be_met: bool = False
    """There would be enough if all their holders went."""
    is_compute: bool = False
    """That is so even if only CPU, memory and hugepages come free."""
    holders: Holders | None = None
    """Those of the request that lacks the most. None if counting cannot say who is in the way."""

    def is_of(self, node_info: NodeInfo) -> bool:
        return self.room is node_info.free and self.generation == node_info.generation and self.node is node_info.node


def count_devices(node_info: NodeInfo, supplies: list[list[Supply]], state: ClusterState) -> DeviceCount:
    """`supplies` has, for each request, that of each alternative."""
    source = node_info.node, node_info.generation, node_info.free
    short = [options for options in supplies if 0 not in [supply.lacking for supply in options]]
    if not short:
        return DeviceCount(*source, sum([supply.free for options in supplies for supply in options]))
    enough = [[supply.is_compute for supply in options if len(supply.taken) >= supply.lacking] for options in short]
    certain = max([options[0] for options in short if len(options) == 1], key=attrgetter("lacking"), default=None)
    return DeviceCount(*source, None, all(enough), all(map(any, enough)), _holders(certain, state) if certain else None)


def _holders(supply: Supply, state: ClusterState) -> Holders | None:
    """None also for a claim with no pod, which may be about to be freed."""
    placed, devices = state.pod_infos, Counter(supply.taken)
    holders = [[placed[uid].pod for uid in state.users.get(key, ()) if uid in placed] for key in devices]
    if len(supply.taken) < supply.lacking or not all(holders):
        return None
    pods = [pod for some in holders for pod in some]
    most = max(devices.values()) * max([len(pod.claims) for pod in pods])
    return Holders.of(pods, -(-supply.lacking // most))
