"""What makes Kubernetes refuse a pod on every node, whatever is free there."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from extender.cache.cluster import Cluster
from policy.accounting.quota import QuotaLine
from policy.model import quantity
from policy.model.claims import Claim
from policy.model.pods import Pod
from policy.placement.verdict import PodCost, Reason, Verdict

_MAX_CONSUMERS = 256


class Refusal(NamedTuple):
    """Its `cause` is the same for like pods, and its `detail` has the names and amounts."""

    cause: str
    detail: str
    reason: Reason = Reason.NO_DEVICES
    ends_attempt: bool = True

    def verdict(self, cost: PodCost) -> Verdict:
        return Verdict(cost, self.reason, f"{self.reason}: {self.cause}", self.detail, ends_attempt=self.ends_attempt)


OUTSIDE_DOMAIN = Refusal("outside its gang's topology", "the gang's required topology rules it out", Reason.GANG, False)


def of_claims(cluster: Cluster, pod: Pod, claims: Sequence[Claim]) -> Refusal | None:
    """The checks of the scheduler's PreEnqueue and PreFilter, and that of the API server on PreBind."""
    for claim in claims:
        name = claim.key[1]
        if claim.terminating:
            return Refusal("a claim is being deleted", f"claim {name} is being deleted, and serves no new pod")
        if len(claim.consumers) >= _MAX_CONSUMERS and not any(map(pod.is_consumer, claim.consumers)):
            full = f"has {_MAX_CONSUMERS} consumers, which is all that it can have"
            return Refusal(f"a claim {full}", f"claim {name} {full}")
        for options in claim.spec.requests if claim.results is None else ():
            if missing := next((r.device_class for r in options if r.device_class not in cluster.classes.items), None):
                detail = f"claim {name} needs the DeviceClass {missing}, which is missing"
                return Refusal(f"the DeviceClass {missing} is missing", detail)
    return None


def of_quota(lines: Collection[QuotaLine], cost: Counter[str]) -> Refusal | None:
    for line in lines:
        if line.exceeded_by(cost, ()):
            needs, used, hard = (quantity.format_amount(line.key, n) for n in (cost[line.key], line.used, line.hard))
            subject = f"{line.key} of quota {line.quota}"
            detail = f"{subject}: needs {needs}, {used} of {hard} used, so the claim cannot be made"
            return Refusal(subject, detail, Reason.QUOTA_EXCEEDED)
    return None


def of_failure(node: str, error: str) -> Refusal:
    """An error of the allocator on one node ends the attempt for all."""
    detail = f"the scheduler gives up on every node, as it fails on node {node}: {error}"
    return Refusal("the allocator fails on a node, which ends each attempt", detail)
