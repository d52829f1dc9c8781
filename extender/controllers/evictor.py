"""Evicts pods, for any controller, and says why."""

from collections.abc import Collection
from dataclasses import dataclass

from extender.cache.cluster import Cluster
from extender.kube import budgets as kube_budgets
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.telemetry.events import Events, about_pod
from extender.telemetry.metrics import Metrics
from policy.model.limits import Budget
from policy.model.pods import Pod


@dataclass
class Evictor:
    """Every eviction goes through the Eviction API, which has the last word on budgets.

    A controller rehearses first, so that pods which must go together do not stop half way.
    """

    api: Api
    cluster: Cluster
    events: Events
    metrics: Metrics

    def find(self, uid: str) -> Pod:
        if victim := self.cluster.pods.items.get(uid):
            return victim
        raise ApiError(404, "the victim has gone")

    async def rehearse(self, victims: Collection[Pod]) -> list[Budget]:
        """Raises if a dry run refuses any of them. Returns the budgets, with those of their namespaces read afresh.

        A dry run spends nothing, so the caller must still see that the budgets cover them all.
        """
        fresh = {victim.namespace for victim in victims}
        budgets = await kube_budgets.read(self.api, fresh)
        for victim in victims:
            await kube_pods.evict(self.api, victim, dry_run=True)
        return budgets + [budget for budget in self.cluster.budgets.items.values() if budget.namespace not in fresh]

    async def evict(self, victim: Pod, reason: str, message: str, warning: bool = False) -> None:
        await kube_pods.evict(self.api, victim, dry_run=False)
        self.metrics.evictions.inc()
        self.events.emit(about_pod(victim), reason, message, warning=warning)

    async def mark(self, victim: Pod, reason: str, message: str) -> None:
        """Replaces the reason that the Eviction API has put in the pod's DisruptionTarget condition."""
        await kube_pods.set_condition(self.api, victim, "DisruptionTarget", reason, message)
