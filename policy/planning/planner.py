"""All that planning reads."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from policy.config.settings import Policy
from policy.devices.pools import Expired
from policy.model.claims import Claim, ClaimKey, DeviceResult
from policy.model.pods import LOWEST_PRIORITY, Pod
from policy.placement.evaluator import Evaluator, never
from policy.placement.forecast_cache import NewClaims
from policy.placement.verdict import ABOUT_DEVICES, Verdict
from policy.planning.device_count import DeviceCount
from policy.planning.workload import Workload
from policy.state.cluster_state import ClusterState
from policy.state.holds import Hold, Holds
from policy.state.node_info import NodeInfo, PodInfo
from policy.state.scenario import Scenario

STUCK_SECONDS = 60
"""A pod that outlasts its grace period by this long no longer counts as leaving."""


class Evaluators(Protocol):
    """Makes the Evaluator of a pod. `promised` are the other pods that will use its quota."""

    def __call__(self, pod: Pod, claims: Sequence[Claim], exact: bool, promised: Collection[PodInfo]) -> Evaluator: ...


@dataclass
class Planner:
    """The cluster, its holds, the policy and the time, for one piece of planning."""

    state: ClusterState
    holds: Holds
    policy: Policy
    evaluator: Evaluators
    ranks: Callable[[Sequence[NodeInfo], Sequence[Verdict]], list[int]]
    """Of nodes that fit a pod. Lower is better."""
    device_counts: Callable[[NewClaims], dict[str, DeviceCount]]
    """By node, what earlier searches have counted for the same claims. A survey adds to it."""
    now: float
    """In seconds since 1970, to compare with the times on pods."""
    expired: Expired = never

    def scenario(
        self, workload: Workload, nodes: Sequence[str], with_last_choices: bool = False, with_all: bool = False
    ) -> tuple[Scenario, list[str]]:
        """The cluster with the holds that count against a workload, and those of the nodes that are not held whole.

        `with_all` counts the holds of every priority.
        """
        pod, priority = workload.pod, LOWEST_PRIORITY if with_all else workload.priority
        holds = [h for h in self.holds.besides(workload.key) if h.keeps_out(pod, priority, with_last_choices)]
        closed = {hold.pod_info.node for hold in holds if hold.whole_node}
        scenario = self.holding([hold for hold in holds if not hold.whole_node])
        return scenario, [node for node in nodes if node not in closed]

    def holding(self, holds: Sequence[Hold]) -> Scenario:
        """The cluster with these holds. It may raise OutOfTime.

        The allocator knows nothing of holds, and may have given one's devices to a neighbour. That hold gets others,
        or the devices that the neighbour did not take would seem free.
        """
        scenario = Scenario(self.state, [hold.pod_info for hold in holds])
        for hold in filter(self._has_lost_devices, holds):
            if (held := scenario.placed[hold.pod_info.pod.uid, hold.pod_info.node]).results:
                scenario.unplace(held)
                with scenario.trial():
                    scenario.frees = lambda device_info: True
                    self.remove_leaving(scenario, LOWEST_PRIORITY, hold.awaited)
                    results = self.pick_for(hold, scenario)
                scenario.place(replace(held, results=results or held.results))
        return scenario

    def pick_for(self, hold: Hold, scenario: Scenario) -> tuple[DeviceResult, ...] | None:
        """The devices that the hold's pod would get. None if there are too few, and empty if it has none to get."""
        state, pod = self.state, self.state.pods.get(hold.pod_info.pod.uid)
        claims = [state.claims[key] for key in pod.claim_keys() if key in state.claims] if pod else []
        has_all = claims and all(claim.results is not None for claim in claims)
        if has_all or not (pod and (there := scenario.node(hold.pod_info.node))):
            return ()
        outcome = self.evaluator(pod, claims, True, ()).estimator.estimates([there], self.expired)[0][0]
        return None if outcome.reason in ABOUT_DEVICES else tuple([result for result, _ in outcome.cost.allocated])

    def _has_lost_devices(self, hold: Hold) -> bool:
        uses, users = self.state.uses, self.state.users
        claims = {use.claim for result in hold.pod_info.results if result.exclusive for use in uses(result.device)}
        return any(uid not in hold.awaited for claim in claims for uid in users.get(claim, ()))

    def is_stuck(self, pod: Pod) -> bool:
        return pod.terminating and self.now >= pod.grace_ends + STUCK_SECONDS

    def remove_leaving(self, scenario: Scenario, priority: int, uids: Collection[str]) -> None:
        """Removes these pods, and those of a lower priority that are terminating, unless they are stuck."""
        lower = [p for p in self.state.terminating.values() if p.pod.attributes.priority < priority]
        for pod_info in (*lower, *filter(None, map(self.state.pod_infos.get, uids))):
            if not self.is_stuck(pod_info.pod):
                scenario.remove(pod_info)

    @cached_property
    def volume_users(self) -> dict[ClaimKey, list[str]]:
        """The UIDs of the pods on a node that use each volume claim. Only a ReadWriteOncePod claim needs them."""
        users: dict[ClaimKey, list[str]] = {}
        for uid, pod_info in self.state.pod_infos.items():
            for ref in pod_info.pod.volumes:
                users.setdefault((pod_info.pod.namespace, ref.name), []).append(uid)
        return users
