"""Keeps a pod off whole nodes that are held, and off the devices that other pods' plans count on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from policy.devices.pools import Expired
from policy.model.claims import Claim, DeviceResult
from policy.model.pods import Pod
from policy.placement.evaluator import Evaluator
from policy.placement.verdict import Reason
from policy.planning.planner import Planner
from policy.state.holds import Hold
from policy.state.node_info import NodeInfo, PodInfo
from policy.state.scenario import Scenario


@dataclass
class HeldRoom:
    """The allocator knows nothing of holds, so all that we can do is refuse a node where it would pick wrongly.

    A pod passes if each holder could still get devices after that pod's pick. So two preemptors whose plans fit one
    node together never shut each other out, whichever devices the allocator gives the first.
    """

    planner: Planner
    pod: Pod
    claims: Sequence[Claim]
    uses_devices: bool
    with_last_choices: bool

    def __call__(self, node_info: NodeInfo, expired: Expired) -> tuple[Reason, str] | None:
        """Why the pod must stay off the node, if it must. In doubt it must. It may raise OutOfTime."""
        holds, name = self.planner.holds, node_info.node.name
        for hold in holds.against(self.pod, name, self.with_last_choices):
            if hold.whole_node:
                return Reason.NODE_HELD, f"pod {hold.pod_info.pod} is waiting for the whole node"
        rivals = holds.on_devices_of(node_info, self.pod, self.with_last_choices) if self.uses_devices else []
        real = self.planner.state.nodes().get(name, node_info)
        if rivals and self._takes_from(rivals, real, expired):
            return (
                Reason.DEVICES_HELD,
                f"pod {rivals[0].pod_info.pod} is waiting for them on node {rivals[0].pod_info.node}",
            )
        return None

    @cached_property
    def _exact(self) -> Evaluator:
        return self.planner.evaluator(self.pod, self.claims, True, ())

    def _takes_from(self, rivals: list[Hold], node_info: NodeInfo, expired: Expired) -> bool:
        estimator, name = self._exact.estimator, node_info.node.name
        if not self.planner.holds.has_hold(self.pod.uid, name):  # Counting is enough to turn most pods away.
            beside = Scenario(self.planner.state, [hold.pod_info for hold in rivals]).room(name)
            if beside and estimator.lacks(beside, expired):
                return True
        pools = {result.device.pool for hold in rivals for result in hold.pod_info.results}
        for option in estimator.estimates([node_info], expired)[0]:
            if option.cost.is_guess or option.reason is Reason.NO_DEVICES:  # Our cache may be behind the scheduler's.
                return True
            pick = [result for result, _ in option.cost.allocated if result.device.pool in pools and not result.admin]
            if pick and not self._all_fit_after(pick, name, rivals, expired):
                return True
        return False

    def _all_fit_after(self, pick: list[DeviceResult], node: str, rivals: list[Hold], expired: Expired) -> bool:
        state, scenario = self.planner.state, Scenario(self.planner.state)
        scenario.frees = lambda device_info: True
        # While it waits for victims of its own, it may not take a rival's devices and leave that one to wait for them.
        own = self.planner.holds.of(self.pod.uid)
        spared = {uid for hold in own for uid in hold.victims if uid in hold.awaited}
        for uid in {uid for hold in rivals for uid in hold.awaited if uid in state.pod_infos} - spared:
            scenario.remove(state.pod_infos[uid])
        for claim in self.claims:  # In bind, the pick may already be in the cache.
            scenario.deallocate(claim.key)
        scenario.place(PodInfo(self.pod, node, {}, {}, "binding", results=tuple(pick)))
        planner = replace(self.planner, expired=expired)
        for hold in rivals:
            if (results := planner.pick_for(hold, scenario)) is None:
                return False
            if results:
                scenario.place(replace(hold.pod_info, results=results))
        return True
