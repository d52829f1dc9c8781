"""Turns unbound pods into workloads: a gang's members together, and any other pod alone."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from extender.queue.evaluators import ClaimMissing, Evaluators
from policy.model.gangs import Gang
from policy.model.nodes import Node
from policy.model.pods import Pod
from policy.planning import domains
from policy.planning.plan import Plan
from policy.planning.workload import Member, Workload
from policy.state.holds import Holds


class NodeRule(NamedTuple):
    """The nodes that its gang allows a pod."""

    allows: Callable[[Node], bool]
    detail: str
    is_together: bool = True
    """False for a member that starts alone, and only has to keep to its gang's domain."""


class Workloads:
    """Builds each Workload afresh from the cache."""

    def __init__(self, evaluators: Evaluators, holds: Holds) -> None:
        self._evaluators, self._cluster, self._holds = evaluators, evaluators.cluster, holds

    def missing_from(self, gang: Gang) -> int:
        """How many more members have to start. Bound and Succeeded ones count, but none that we are evicting."""
        running = sum([bool(member.node) and not self._holds.is_leaving(member.uid) for member in gang.members])
        return gang.size - gang.succeeded - running

    def starts_together(self, gang: Gang) -> bool:
        """False once any further member may start alone."""
        return bool(gang.problem) or self.missing_from(gang) > 1

    def alone(self, pod: Pod) -> Workload | None:
        """None while one of its claims is missing."""
        with suppress(ClaimMissing):
            return Workload.of(pod, self._evaluators.claims_of(pod), self._cluster.gangs.of(pod))
        return None

    def together(self, gang: Gang, plan: Plan | None = None) -> Workload | str:
        """The gang's unbound members, or those of them that are in a plan. Otherwise, why they cannot start yet."""
        if gang.problem:
            return gang.problem
        pods = [self._cluster.pods.items[m.uid] for m in gang.members if m.uid in self._cluster.unbound]
        pods = [pod for pod in pods if pod.uid in plan.by_uid] if plan else pods
        size = max(len(pods), 1) if plan else self.missing_from(gang)
        if len(pods) < size:
            return f"{gang.size - size + len(pods)} of {gang.size} members exist"
        members, cause = [], ""
        for pod in pods:
            try:
                if pod.pending and pod.pending.gates:
                    cause = f"a member has the scheduling gate {pod.pending.gates[0]}"
                else:
                    members.append(Member(pod, self._evaluators.claims_of(pod)))
            except ClaimMissing as error:
                cause = str(error)
        return Workload(gang.key, members, size, gang) if len(members) >= size else cause

    def node_rule(self, pod: Pod, gang: Gang, plan: Plan | None, is_nominated: bool) -> NodeRule | None:
        """`plan` is the gang's. Until it is nominated, no member passes anywhere."""
        if plan and is_nominated and (placement := plan.by_uid.get(pod.uid)):
            return NodeRule(
                lambda node: node.name == placement.node, f"its gang's plan has it on node {placement.node}"
            )
        if plan or self.starts_together(gang):
            return NodeRule(lambda node: False, f"gang {gang.name} has to start together")
        allows = domains.required_of(Workload.of(pod, (), gang), self._cluster.state)
        return allows and NodeRule(allows, f"gang {gang.name} keeps to one value of {gang.required_topology}", False)
