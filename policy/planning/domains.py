"""Keeps a gang within the domains of its topology: the nodes that have one value of a label, such as a rack."""

from collections.abc import Callable, Collection, Sequence

from policy.model.nodes import Node
from policy.model.pods import Pod
from policy.planning.plan import Plan, Shortfall
from policy.planning.steps import Steps
from policy.planning.workload import Workload
from policy.state.cluster_state import ClusterState

Attempt = Callable[[Collection[str] | None], Steps[Plan | Shortfall]]
"""Plans the workload with its topology's members on these nodes, or on any."""


def binds(workload: Workload, pod: Pod) -> bool:
    return not (workload.gang and pod.uid in workload.gang.outside_topology)


def required_of(workload: Workload, state: ClusterState) -> Callable[[Node], bool] | None:
    """For a member that starts alone: the test of a node that it has to pass, if there is one."""
    if not (workload.gang and (label := workload.gang.required_topology) and binds(workload, workload.pod)):
        return None
    running = _running(workload, label, state)
    return lambda node: label in node.labels and (not running or node.labels[label] in running)


def solve(workload: Workload, nodes: Sequence[str], state: ClusterState, attempt: Attempt) -> Steps[Plan | Shortfall]:
    """Of the required domains that fit, it takes the one with the cheapest victims, and then the fullest."""
    gang = workload.gang
    if not (gang and any(binds(workload, member.pod) for member in workload.members)):
        return (yield from attempt(None))
    for label in filter(None, (gang.required_topology, gang.preferred_topology)):
        if not any(label in node_info.node.labels for node_info in state.nodes().values()):
            return Shortfall(cause=f"no node has the topology label {label}")
    if not (label := gang.required_topology):
        return (yield from _as_few_as_can_be(workload, nodes, state, attempt))
    running, best = _running(workload, label, state), Shortfall()
    cheapest: Plan | None = None
    for value, domain in _fullest_first(nodes, label, state).items():
        if running and value not in running:
            continue
        if isinstance(found := (yield from _as_few_as_can_be(workload, domain, state, attempt, domain)), Shortfall):
            best = Shortfall(max(best.placed, found.placed), (*best.members[:8], *found.members))
        elif not found.cost.units:
            return found
        elif not cheapest or found.cost < cheapest.cost:
            cheapest = found
    return cheapest or best


def _as_few_as_can_be(
    workload: Workload,
    nodes: Sequence[str],
    state: ClusterState,
    attempt: Attempt,
    within: Collection[str] | None = None,
) -> Steps[Plan | Shortfall]:
    """Uses as few of the preferred domains as it can, without evicting more than a plan that ignores them.

    1. Try each domain alone, starting with those where members already run.
    2. Try the domains that had the most room together, adding one at a time.
    """
    anywhere = yield from attempt(within)
    if isinstance(anywhere, Shortfall) or not (workload.gang and (label := workload.gang.preferred_topology)):
        return anywhere
    running, domains, room = _running(workload, label, state), _fullest_first(nodes, label, state), {}
    for value in sorted(domains, key=lambda value: value not in running):
        found = yield from attempt(domains[value])
        if isinstance(found, Plan) and found.cost <= anywhere.cost:
            return found
        room[value] = found.placed if isinstance(found, Shortfall) else workload.size
    together, total = list[str](), 0
    for value in sorted(room, key=lambda value: (value not in running, -room[value])):
        together, total = together + domains[value], total + room[value]
        if total >= workload.size and len(together) > len(domains[value]):
            found = yield from attempt(together)
            if isinstance(found, Plan) and found.cost <= anywhere.cost:
                return found
    return anywhere


def _running(workload: Workload, label: str, state: ClusterState) -> set[str]:
    """The domains in which the gang has members that the topology binds."""
    nodes, members = state.nodes(), workload.gang.members if workload.gang else ()
    placed = [state.pod_infos[m.uid].node for m in members if m.uid in state.pod_infos and binds(workload, m)]
    return {nodes[node].node.labels[label] for node in placed if node in nodes and label in nodes[node].node.labels}


def _fullest_first(nodes: Sequence[str], label: str, state: ClusterState) -> dict[str, list[str]]:
    """The nodes of each domain. The fullest has the fewest devices that nobody uses, and then the fewest free CPUs."""
    listed, domains = state.nodes(), dict[str, list[str]]()
    for name in nodes:
        if name in listed and (value := listed[name].node.labels.get(label)) is not None:
            domains.setdefault(value, []).append(name)

    def unused(value: str) -> tuple[int, int, str]:
        node_infos = [listed[name] for name in domains[value]]
        slice_infos = [s for node_info in node_infos for s in node_info.node_devices.slice_infos]
        devices = sum([len(s.device_set.by_name.keys() - s.pool.uses.keys()) for s in slice_infos])
        return devices, sum([node_info.free.get("cpu", 0) for node_info in node_infos]), value

    return {value: domains[value] for value in sorted(domains, key=unused)}
