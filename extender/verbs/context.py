"""What every verb works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from extender.cache.cluster import Cluster
from extender.kube import claims as kube_claims
from extender.kube.api import Api
from extender.kube.readiness import Readiness
from extender.queue.claim_guard import ClaimGuard
from extender.queue.evaluators import ClaimMissing, Evaluators
from extender.queue.in_flight import InFlightPods
from extender.queue.intake import Intake
from extender.queue.pending import PendingWorkloads
from extender.telemetry.events import Events
from extender.telemetry.metrics import Metrics
from extender.verbs.bind_batcher import BindBatcher
from policy.model.claims import Claim
from policy.model.pods import EXTENDED, Pod
from policy.model.slices import DeviceId


class Unavailable(Exception):
    """There is no verdict to give. The scheduler shows the message, and tries again."""


@dataclass
class Context:
    """What every verb works with."""

    api: Api
    pending: PendingWorkloads
    readiness: Readiness
    metrics: Metrics
    events: Events
    withhold: Callable[[list[DeviceId], list[DeviceId]], Awaitable[None]]
    """Given the devices just freed, which the scheduler now thinks usable, and those that another pod holds."""
    in_flight: InFlightPods = field(default_factory=InFlightPods)
    batcher: BindBatcher = field(default_factory=BindBatcher)

    def __post_init__(self) -> None:
        self.intake, self.guard = Intake(self.pending), ClaimGuard(self.cluster)

    @property
    def cluster(self) -> Cluster:
        return self.pending.cluster

    @property
    def evaluators(self) -> Evaluators:
        return self.pending.evaluators

    def require_ready(self) -> None:
        if problem := self.readiness.problem():
            raise Unavailable(problem)

    async def claims_of(self, pod: Pod) -> list[Claim]:
        """From the cache or, as the scheduler may have seen a new claim before we did, from the server."""
        try:
            return self.evaluators.claims_of(pod)
        except ClaimMissing:
            return await self.read_claims(pod)

    async def read_claims(self, pod: Pod, extended: bool = False) -> list[Claim]:
        claims: dict[str, Claim] = {}
        for ref in pod.claims:
            if ref.name not in claims and (extended or ref.alias != EXTENDED):
                claim = await kube_claims.read(self.api, (pod.namespace, ref.name)) if ref.name else None
                if not claim or not pod.may_use(ref, claim):
                    raise ClaimMissing(pod, ref)
                claims[ref.name] = claim
        return list(claims.values())
