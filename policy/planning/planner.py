"""All that planning reads."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from policy.config.settings import Policy
from policy.devices.pools import Expired
from policy.model.claims import Claim, ClaimKey
from policy.model.pods import LOWEST_PRIORITY, Pod
from policy.placement.evaluator import Evaluator, never
from policy.placement.forecast_cache import NewClaims
from policy.placement.verdict import Verdict
from policy.planning.device_count import DeviceCount
from policy.planning.workload import Workload
from policy.state.cluster_state import ClusterState
from policy.state.holds import Holds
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
        scenario = Scenario(self.state, [hold.pod_info for hold in holds if not hold.whole_node])
        return scenario, [node for node in nodes if node not in closed]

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
