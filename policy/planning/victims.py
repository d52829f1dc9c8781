"""Who may be evicted, and who has to go with whom."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from policy.devices.pools import DeviceInfo
from policy.model.gangs import Gang, GangKey
from policy.model.pods import Pod
from policy.planning.plan import PRIORITY_OFFSET, PreemptionCost
from policy.planning.workload import priority_of
from policy.state.cluster_state import ClusterState
from policy.state.node_info import PodInfo
from policy.state.scenario import Scenario


class Holders(NamedTuple):
    """The pods that have what another lacks on one node."""

    uids: list[str]
    lowest_priority: int
    are_bare: bool
    """None of them has a controller."""
    fewest: int
    """At least so many have to go."""

    @classmethod
    def of(cls, pods: Collection[Pod], fewest: int) -> "Holders":
        lowest, is_owned = min([p.attributes.priority for p in pods]), any(p.attributes.controller for p in pods)
        return cls([pod.uid for pod in pods], lowest, not is_owned, fewest)


class Victims(NamedTuple):
    """One use of the solver: who may go, and what their going is worth."""

    below: float
    """Only a lower priority may go."""
    may_go: Callable[[Pod], bool]
    frees_all_devices: bool = True
    """Otherwise only the devices that are CPU, memory or hugepages count as coming free."""
    by_priority: bool = True
    """Lower priorities go first. Otherwise the fewest pods go."""
    evicted: bool = True
    """False if the plan only waits for them to end. Budgets and gangs then play no part."""

    def frees(self, device_info: DeviceInfo) -> bool:
        return self.frees_all_devices or device_info.config.is_compute

    def weight(self, priority: int) -> int:
        return priority + PRIORITY_OFFSET if self.by_priority else 1

    def least_cost(self, holders: Holders) -> PreemptionCost | None:
        """No victims among them cost less. None if none of them may go."""
        _, lowest, are_bare, fewest = holders
        if lowest >= self.below:
            return None
        return PreemptionCost(
            weight := self.weight(lowest), fewest * (self.evicted and are_bare), weight * fewest, fewest
        )


class VictimUnit(NamedTuple):
    """Pods that leave together: a gang, or one pod. The holders of a shared claim are separate units."""

    pod_infos: tuple[PodInfo, ...]
    cost: PreemptionCost
    created: str
    """When its oldest pod was made."""
    part_of: Gang | None = None
    """Set for one member of a gang that has more members than its size. Only so many may go without the rest."""

    @property
    def uids(self) -> set[str]:
        return {pod_info.pod.uid for pod_info in self.pod_infos}

    @property
    def nodes(self) -> set[str]:
        return {pod_info.node for pod_info in self.pod_infos}


def victim_priority(pod: Pod, gang: Gang | None) -> int:
    """A PodGroup that names no class has the priority 0, which must not expose members that have a higher one."""
    return max(pod.attributes.priority, priority_of(pod, gang))


def is_lost_for_good(pod: Pod, state: ClusterState) -> bool:
    """True if nothing would make the pod again: it has no controller, or its eviction would fail its Job."""
    job = state.jobs.get((pod.namespace, pod.attributes.job)) if pod.attributes.job else None
    return not pod.attributes.controller or bool(job and not job.survives(pod.attributes.index_failures))


def cost_of_pods(pods: Iterable[Pod], state: ClusterState, scheduler: str) -> PreemptionCost:
    """Of preempting them one by one."""
    return PreemptionCost.total(
        _cost([pod], pod.attributes.priority + PRIORITY_OFFSET, state, scheduler) for pod in pods
    )


def _cost(pods: Collection[Pod], weight: int, state: ClusterState, scheduler: str) -> PreemptionCost:
    lost = sum([is_lost_for_good(pod, state) for pod in pods])
    return PreemptionCost(weight, lost, weight * len(pods), 1, sum([p.attributes.scheduler != scheduler for p in pods]))


class VictimUnits:
    """Finds the units that may go in one scenario, for a workload of one scheduler."""

    def __init__(self, scenario: Scenario, victims: Victims, scheduler: str) -> None:
        self._scenario, self._state, self._victims, self._scheduler = scenario, scenario.state, victims, scheduler
        self.gangs: dict[GangKey, VictimUnit | None] = {}
        """Each gang that has come up as a victim, or None if one of its members has to stay."""

    def among(self, pod_infos: Iterable[PodInfo]) -> list[VictimUnit]:
        """The units that these pods belong to. A gang that has members beyond its size comes whole, and one by one."""
        units: list[VictimUnit | None] = []
        members: dict[GangKey, tuple[Gang, list[PodInfo]]] = {}
        for pod_info in pod_infos:
            if pod_info.state != "bound" or pod_info.pod.terminating:
                continue
            if self._victims.evicted and (gang := self._state.gang_of(pod_info.pod)):
                members.setdefault(gang.key, (gang, []))[1].append(pod_info)
            else:
                units.append(self._unit([pod_info], pod_info.pod.attributes.priority))
        for gang, here in members.values():
            for pod_info in here if self._spare(gang) else ():
                alone = self._unit([pod_info], victim_priority(pod_info.pod, gang))
                units.append(alone and alone._replace(part_of=gang))
            units.append(self.whole(gang))
        return [unit for unit in units if unit]

    def within_gang_sizes(self, units: Iterable[VictimUnit]) -> list[VictimUnit]:
        """Those that may go if asked in this order, without leaving a gang with too few members."""
        spare, let_go = dict[GangKey, int](), []
        for unit in units:
            if gang := unit.part_of:
                spare[gang.key] = (spare[gang.key] if gang.key in spare else self._spare(gang)) - 1
            if not gang or spare[gang.key] >= 0:
                let_go.append(unit)
        return let_go

    def whole(self, gang: Gang) -> VictimUnit | None:
        """A gang is a victim at the priority of its highest member."""
        if gang.key not in self.gangs:
            placed = [self._state.pod_infos[m.uid] for m in gang.members if m.uid in self._state.pod_infos]
            highest = max((victim_priority(member, gang) for member in gang.members), default=0)
            self.gangs[gang.key] = self._unit(placed, highest)
        return self.gangs[gang.key]

    def _spare(self, gang: Gang) -> int:
        if len(gang.members) + gang.succeeded <= gang.size:
            return 0
        running = sum(bool(member.node) and member.uid not in self._scenario.removed for member in gang.members)
        return max(running + gang.succeeded - gang.size, 0)

    def _unit(self, pod_infos: list[PodInfo], priority: int) -> VictimUnit | None:
        pods = [pod_info.pod for pod_info in pod_infos]
        victims, weight = self._victims, self._victims.weight(priority)
        if not (
            pods and priority < victims.below and all(p.state == "bound" and victims.may_go(p.pod) for p in pod_infos)
        ):
            return None
        cost = _cost(pods, weight, self._state, self._scheduler)
        return VictimUnit(
            tuple(pod_infos), cost if victims.evicted else cost._replace(lost=0), min([pod.created for pod in pods])
        )
