"""Keeps a pod off the devices that a preemptor's plan counts on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from policy.devices.pools import Expired, OutOfTime
from policy.model.pods import Pod
from policy.placement.evaluator import Evaluator
from policy.placement.node_info import NodeInfo, PodInfo
from policy.placement.verdict import ABOUT_DEVICES
from policy.placement.victims import Planner


@dataclass
class HeldDevices:
    """The allocator knows nothing of holds, so all that we can do is refuse a node where it would pick wrongly.

    A pod passes if each holder could still get its devices after that pod's pick. So two preemptors whose plans fit
    one node together never shut each other out, whichever devices come free first.
    """

    pod: Pod
    evaluator: Evaluator
    """An exact one, which takes no notice of holds."""
    holds: Sequence[PodInfo]
    node_infos: Callable[[str], NodeInfo | None]
    """As they really are."""
    planner_of: Callable[[Pod, Pod], Planner | None]
    """A holder's planner, which leaves out the other pod's own hold."""

    def __call__(self, node_info: NodeInfo, expired: Expired) -> str:
        """Why the pod must stay off the node, or "". In doubt, and when time runs out, it must."""
        pools = {slice_info.pool.id for slice_info in node_info.node_devices.slice_infos}
        for hold in self.holds:
            if any(result.device.pool in pools for result in hold.results):
                try:
                    harms = self._harms(hold, self.node_infos(node_info.node.name) or node_info, expired)
                except OutOfTime:
                    harms = True
                if harms:
                    return f"pod {hold.pod} is waiting for them on node {hold.node}"
        return ""

    def _harms(self, hold: PodInfo, node_info: NodeInfo, expired: Expired) -> bool:
        held = {result.device.pool for result in hold.results}
        for option in self.evaluator.estimator.estimates([node_info], expired)[0]:
            if option.cost.is_guess:
                supplies = self.evaluator.estimator.supplies(node_info, expired)
                return not supplies or any(supply.matching for options in supplies for supply in options)
            pick = [result for result, _ in option.cost.allocated if result.device.pool in held and not result.admin]
            if pick and (planner := self.planner_of(hold.pod, self.pod)) and (there := self.node_infos(hold.node)):
                after = planner.once_left(there, pick, self.pod)
                if planner.evaluator.estimator.estimates([after], expired)[0][0].reason in ABOUT_DEVICES:
                    return True
        return False
