"""Nominations: they requeue a pod, and send the scheduler straight to one node."""

from dataclasses import dataclass

from extender.cache.desk import Desk
from extender.cache.waiting import Nomination, Outcome, Waiter
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.telemetry.metrics import Metrics
from policy.model.pending import PlanRecord
from policy.model.pods import Pod

IDLE_SECONDS = 3
"""How long an idle scheduler has to try a nomination."""
BUSY_SECONDS = 30
"""How long one has that is working through other pods."""
_MAX_PAUSE_SECONDS = 5
_PAUSE_PER_FAILURE = 0.05


def nominated(pod: Pod) -> str:
    return pod.pending.nominated if pod.pending else ""


@dataclass
class Nominator:
    api: Api
    desk: Desk
    metrics: Metrics

    async def nominate(self, waiter: Waiter, pod: Pod, node: str, hold: bool) -> None:
        """Without `hold` it only asks the scheduler whether the node passes its own filters."""
        nomination = waiter.nomination = Nomination(node, self.desk.clock())
        plan = self.desk.plan_of(pod)
        self.desk.hold(pod, ([plan.node] if plan else []) + ([node] if hold else []))
        try:
            version = pod.version
            if nominated(pod) == node:  # Only a change requeues it.
                version = await kube_pods.nominate(self.api, pod, None, version)
            nomination.version = await kube_pods.nominate(self.api, pod, node, version)
        except Exception:
            waiter.nomination = None
            raise
        self.metrics.wakeups.inc()

    async def follow(self, waiter: Waiter, pod: Pod) -> bool:
        """Says whether a nomination is still to be waited for. One that failed is cleared, as it blocks others."""
        nomination = waiter.nomination
        if not nomination:
            return self._adopt(waiter, pod)
        if pod.version < (nomination.version or 0):
            return True
        if nomination.version is None and self._victims(pod, nomination.node):
            waiter.nomination = None
            return self._adopt(waiter, pod)
        if nomination.outcome is Outcome.OPEN:
            if nominated(pod) == nomination.node and not self._is_overdue(nomination):
                return True
            nomination.outcome = Outcome.LAPSED
        plan = self.desk.plan_of(pod)
        if nominated(pod) == nomination.node and not (plan and plan.node == nomination.node):
            pod.version = await kube_pods.nominate(self.api, pod, None, pod.version)
            pod.pending = pod.pending and pod.pending._replace(nominated="")
        self._learn(waiter, nomination)
        return False

    def _adopt(self, waiter: Waiter, pod: Pod) -> bool:
        """A nomination that is not ours is the scheduler's own preemption, or an earlier process's leftover."""
        node, plan = nominated(pod), self.desk.plan_of(pod)
        if not node or (plan and plan.node == node):
            return False
        if victims := self._victims(pod, node):
            waiter.plan = PlanRecord(node, victims)
            return False
        waiter.nomination = Nomination(node, self.desk.clock())
        self.desk.hold(pod, [node])
        return True

    def _victims(self, pod: Pod, node: str) -> tuple[str, ...]:
        node_info = self.desk.cluster.ledger.node_infos.get(node)
        holders = [pod_info.pod for pod_info in node_info.holders.values()] if node_info else []
        return tuple(h.uid for h in holders if h.terminating and h.attributes.priority < pod.attributes.priority)

    def _is_overdue(self, nomination: Nomination) -> bool:
        last_sign = max(nomination.made, self.desk.waiting.last_call)
        return self.desk.clock() > min(last_sign + IDLE_SECONDS, nomination.made + BUSY_SECONDS)

    def _learn(self, waiter: Waiter, nomination: Nomination) -> None:
        waiter.nomination = None
        if nomination.version is None:
            return
        self.metrics.failed_wakeups.inc()
        if node_info := self.desk.cluster.ledger.node_infos.get(nomination.node):
            waiter.set_back(node_info, nomination.outcome, nomination.made)
        if nomination.outcome is not Outcome.OFFERED:
            waiter.failures += 1
            waiter.explores_from = self.desk.clock() + min(waiter.failures * _PAUSE_PER_FAILURE, _MAX_PAUSE_SECONDS)
