"""Says why a node has no devices for a pod: none, the wrong model, too few, taken, broken, or not all listed."""

from collections import Counter
from typing import NamedTuple

from extender.cache.cluster import Cluster
from policy.devices import pools, shares, supply
from policy.devices.allocator import NodeDevices
from policy.devices.pools import DeviceSet
from policy.devices.supply import Supply
from policy.model.claims import ClaimKey
from policy.model.requests import Request
from policy.placement.evaluator import never
from policy.state.node_info import NodeInfo

NONE, WRONG_MODEL, TOO_FEW = "NoSuchDevices", "WrongModel", "TooFew"
INCOMPLETE, TAKEN, BROKEN, NO_COMBINATION = "IncompletePool", "Taken", "Broken", "NoCombination"
MEANINGS = {
    TAKEN: "the devices are taken",
    BROKEN: "the devices are broken or tainted",
    INCOMPLETE: "the devices' pool is incomplete",
    NO_COMBINATION: "no free devices meet the constraints, capacities and counters",
    TOO_FEW: "the node has too few such devices",
    WRONG_MODEL: "no device matches the selectors",
    NONE: "the node has no such devices",
}
"""From the nearest to fitting, to the furthest."""


class Shortage(NamedTuple):
    """The request that a node is furthest from meeting."""

    cause: str
    message: str
    needs: int = 0
    free: int = 0
    holders: tuple[tuple[str, int], ...] = ()
    """Each pod, or claim with no pod, that has such devices, and how many."""


def find(cluster: Cluster, node_info: NodeInfo, supplies: list[list[Supply]]) -> Shortage:
    """Requests for the same devices are summed. Of a request's alternatives, the nearest to fitting counts."""
    rank, alike = list(MEANINGS).index, Counter[object]()
    for counted in (options[0] for options in supplies if len(options) == 1):
        alike[_kind(counted)] += counted.needed
    found = []
    for options in filter(None, supplies):
        each = [_of(cluster, node_info, s, alike[_kind(s)] if len(options) == 1 else s.needed) for s in options]
        if all(each):
            found.append(min(filter(None, each), key=lambda shortage: rank(shortage.cause)))
    if found:
        return max(found, key=lambda shortage: rank(shortage.cause))
    if keys := [key for options in supplies for counted in options for key in counted.shares]:
        return Shortage(TAKEN, "the shared devices have too little left", holders=_holders(cluster, keys))
    return Shortage(NO_COMBINATION, f"enough devices match, but {MEANINGS[NO_COMBINATION]}")


def _kind(counted: Supply) -> object:
    request = counted.request
    return request if request.admin else request._replace(name="", amount=1)


def _of(cluster: Cluster, node_info: NodeInfo, counted: Supply, needs: int) -> Shortage | None:
    request, slice_infos = counted.request, node_info.node_devices.slice_infos
    name, free = request.device_class, counted.free + len(counted.taken) * request.admin
    if not counted.matching:
        bare = request._replace(selectors=())
        if others := supply.count(bare, cluster.classes.items, slice_infos, never, pools.match_in_process).matching:
            return Shortage(WRONG_MODEL, f"none of the {others} devices of {name} matches the selectors", needs)
        if broken := next((s.pool.id for s in slice_infos if not s.usable), None):
            return Shortage(
                INCOMPLETE, f"no device of {name} is listed, and pool {'/'.join(broken)} is incomplete", needs
            )
        return Shortage(NONE, f"the node has no devices of {name}", needs)
    if counted.shareable:
        return None
    overlapping, in_the_way = (0, []) if request.admin else _overlapping(cluster, node_info, request)
    if needs <= (free := free - overlapping):
        return None
    parts = {"in an incomplete pool": counted.incomplete, "broken or tainted": counted.broken}
    parts |= {"taken": len(counted.taken), "overlapping others": overlapping}
    if counted.incomplete:
        cause = INCOMPLETE
    elif counted.matching - counted.broken < needs:
        cause = TOO_FEW if counted.matching < needs else BROKEN
    else:
        cause = TAKEN if counted.taken or in_the_way else NO_COMBINATION
    rest = "".join(f", {count} {words}" for words, count in parts.items() if count)
    message = f"{name}: needs {needs}, {free} free{rest}" + (f", of only {counted.matching}" * (cause == TOO_FEW))
    beside = [key for key in in_the_way if key not in counted.taken]
    return Shortage(cause, message, needs, free, _holders(cluster, counted.taken + beside))


def _overlapping(cluster: Cluster, node_info: NodeInfo, request: Request) -> tuple[int, list[ClaimKey]]:
    """How many of the request's idle devices could not be allocated with the rest, and the claims on their cards."""
    selectors = cluster.classes.items[request.device_class].selectors + request.selectors
    selected = [
        slice_info._replace(device_set=DeviceSet(slice_info.device_set.select(selectors, never).items))
        for slice_info in node_info.node_devices.slice_infos
        if slice_info.pool.cards
    ]
    count, claims = 0, []
    for pool, names, _, _, available, withheld in shares.of_cards(NodeDevices(tuple(selected))):
        idle = set(names) - pool.uses.keys() - set(withheld)
        count += len(idle) - len(available)
        others = {other for name in idle for other in shares.in_the_way(pool, name)}
        claims += [use.claim for other in sorted(others) for use in pool.uses[other]]
    return count, claims


def _holders(cluster: Cluster, claims: list[ClaimKey]) -> tuple[tuple[str, int], ...]:
    placed, held = cluster.ledger.pod_infos, Counter[str]()
    for key, count in sorted(Counter(claims).items()):
        pods = sorted(str(placed[uid].pod) for uid in cluster.users.get(key, ()) if uid in placed)
        held.update(dict.fromkeys(pods or [f"claim {'/'.join(key)}"], count))
    return tuple(held.most_common())
