"""The one place where pods are evicted, for whatever reason."""

import asyncio
import math
import time
from collections import ChainMap
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import structlog
from cachetools import TTLCache

from extender.cache.cluster import Cluster
from extender.kube import budgets as kube_budgets
from extender.kube import pods as kube_pods
from extender.kube.api import Api
from extender.kube.batches import CALLS_AT_ONCE, call_each
from extender.kube.errors import ApiError
from extender.kube.readiness import Readiness
from extender.telemetry.events import MAX_QUEUED, Events, about_pod
from extender.telemetry.metrics import Metrics
from policy.model.claims import ClaimKey
from policy.model.jobs import Job
from policy.model.pods import Pod
from policy.placement import budgets

_GUARDED_AT_ONCE = 4
"""So many plans evict under a budget at once, each one pod at a time. More would only conflict with each other."""
_ASKED_SECONDS = 20
_JOB_SECONDS = 60
"""How long a Job's status is given to show an eviction of ours."""

log = structlog.get_logger()


class Cause(NamedTuple):
    """Why a pod is evicted, as its Event says it."""

    reason: str
    message: str
    is_warning: bool = False
    is_preemption: bool = False
    """The pod gets the scheduler's own reason, by which the scheduler knows to look for no other victims."""


class Eviction(Protocol):
    """What the executor asks of whoever wants pods evicted."""

    async def is_still_wanted(self) -> bool:
        """Judges the plan again, after the budgets have been checked."""

    async def record(self) -> None:
        """Writes what a new process would need to carry on. It comes before the first eviction."""

    def cause(self, victim: Pod) -> Cause: ...

    def evicted(self, victim: Pod, surely: bool) -> None:
        """`surely` is false if the answer was lost."""


@dataclass
class Executor:
    """Carries out evictions through the Eviction API, which has the last word on budgets.

    1. Read the budgets afresh, and try every eviction as a dry run, so that a plan does not stop half way.
    2. Have the plan judged again.
    3. Have it recorded.
    4. Evict, and write the Events.

    The caller holds the plan's room before it begins.
    """

    api: Api
    cluster: Cluster
    readiness: Readiness
    events: Events
    metrics: Metrics
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self._charged_jobs = TTLCache[ClaimKey, Job](math.inf, _JOB_SECONDS, self.clock)
        """The Jobs of which we have just evicted a pod, each with the retries that this leaves it."""
        self._asked = TTLCache[str, None](math.inf, _ASKED_SECONDS, self.clock)
        """The UIDs of the latest victims. Two plans can share one, before the watch shows it terminating."""
        self._guarded = asyncio.Semaphore(_GUARDED_AT_ONCE)

    @property
    def jobs(self) -> ChainMap[ClaimKey, Job]:
        """The cached Jobs, less the retries that our evictions have used and their status does not show yet."""
        cached = self.cluster.jobs.items
        return ChainMap({key: min(job, cached.get(key, job)) for key, job in self._charged_jobs.items()}, cached)

    async def carry_out(self, victims: Sequence[Pod], eviction: Eviction) -> None:
        """Raises ApiError: 429 if a budget stands in the way, and 409 if the plan or our cache is out of date.

        A victim that is already terminating only gets its reason.
        """
        running = [victim for victim in victims if not victim.terminating]
        is_guarded = await self._rehearse(running) if running else False
        async with self._guarded if is_guarded else nullcontext():
            self._require_current()
            if not await eviction.is_still_wanted():
                raise ApiError(409, "the cluster has changed since the victims were chosen")
            await eviction.record()
            for start in range(0, len(victims), MAX_QUEUED // 2):
                if start:
                    await self.events.flush()
                some = victims[start : start + MAX_QUEUED // 2]
                await call_each(lambda victim: self._evict(victim, eviction), some, 1 if is_guarded else CALLS_AT_ONCE)

    def _require_current(self) -> None:
        if self.readiness.problem() or self.readiness.relisting():
            raise ApiError(409, "dra-extender's cache is not current")

    async def _rehearse(self, victims: Sequence[Pod]) -> bool:
        """A dry run spends nothing, so we sum the budgets ourselves. True if any of them covers a victim."""
        fresh = await kube_budgets.read(self.api, {victim.namespace for victim in victims})
        if len(budgets.allowed(fresh, victims)) < len(victims):
            raise ApiError(429, "a PodDisruptionBudget does not allow every eviction")
        await call_each(lambda victim: _unless_gone(kube_pods.evict(self.api, victim, dry_run=True)), victims)
        return any(budgets.covering(fresh, victim) for victim in victims)

    async def _evict(self, victim: Pod, eviction: Eviction) -> None:
        cause = eviction.cause(victim)
        if self.readiness.problem():
            raise ApiError(409, self.readiness.problem())
        if not (victim.terminating or victim.uid in self._asked):
            self._asked[victim.uid] = None
            try:
                if not await _unless_gone(kube_pods.evict(self.api, victim, dry_run=False)):
                    return
            except ApiError as error:
                self._asked.pop(victim.uid, None)
                if not error.definite:
                    eviction.evicted(victim, surely=False)
                raise
            eviction.evicted(victim, surely=True)
            if job := self.jobs.get(key := (victim.namespace, victim.attributes.job)):
                self._charged_jobs[key] = job._replace(retries=job.retries - 1)
            self.metrics.evictions.inc()
            self.events.emit(about_pod(victim), cause.reason, cause.message, warning=cause.is_warning)
            log.info("evicted", victim=str(victim), cause=cause.message)
        if cause.is_preemption:
            await _unless_gone(
                kube_pods.set_condition(self.api, victim, "DisruptionTarget", "PreemptionByScheduler", cause.message)
            )


async def _unless_gone(call: Awaitable[object]) -> bool:
    """False if the pod has gone by itself, or a namesake has replaced it."""
    try:
        await call
    except ApiError as error:
        if not error.outdated:
            raise
        return False
    return True
