"""Bind's first half: learns what the pod was really given, and judges it."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from extender.cache.cluster import AssumedPod
from extender.kube import claims as kube_claims
from extender.kube import pods as kube_pods
from extender.queue.evaluators import ClaimMissing
from extender.verbs.context import Context, Unavailable
from extender.verbs.wire import Binding
from policy.accounting import footprint
from policy.devices.pools import OutOfTime
from policy.model.claims import Claim
from policy.model.pods import Pod
from policy.model.slices import DeviceId
from policy.placement import verdict as verdicts
from policy.placement.verdict import Outcomes, Reason, Verdict
from policy.state.node_info import NodeInfo, PodInfo

_RIVAL_SECONDS = 0.3


class Decision(NamedTuple):
    """Bind's verdict, with the node as the pod found it and the outcome of the real allocation."""

    node_info: NodeInfo
    outcomes: Outcomes
    verdict: Verdict


async def read_pod(context: Context, binding: Binding) -> Pod:
    """The newer of the watch's copy and filter's, unless only the server can know its claims."""
    filter_result = context.in_flight.recent.get(binding.uid)
    copies = [context.cluster.pods.items.get(binding.uid), filter_result.pod if filter_result else None]
    known = [p for p in copies if p and (p.namespace, p.name) == (binding.namespace, binding.name)]
    pod = max(known, key=lambda copy: copy.version, default=None)
    if not pod or not all(ref.name for ref in pod.claims) or _uses_extended_claim(context, pod, binding.node):
        pod = await kube_pods.read(context.api, binding.namespace, binding.name, binding.uid)
    if not pod:
        raise Unavailable(f"pod {binding.namespace}/{binding.name} with UID {binding.uid} does not exist")
    return pod


def require_own(context: Context, pod: Pod) -> None:
    """Our scheduler's names are those that we were given, and those of the pods that it has had filtered."""
    if not context.pending.foreign.is_own(pod):
        raise Unavailable(f"pod {pod} names the scheduler {pod.attributes.scheduler}, which is not ours")


async def read_claims(context: Context, pod: Pod, node: str) -> list[Claim]:
    """From the server, if a cached allocation may be an earlier attempt's."""
    if not pod.claims:
        return []
    extended = _uses_extended_claim(context, pod, node)
    cached = None if extended else _from_only_attempt(context, pod, node)
    claims = cached or await context.read_claims(pod, extended)
    if any(_is_contested(context, pod, claim) for claim in claims):
        # Two pods that reserved one claim together would refuse each other for ever. The first outwaits the second.
        await asyncio.sleep(_RIVAL_SECONDS)
        claims = await context.read_claims(pod, extended)
    for claim in claims:
        if claim.results is None:
            raise Unavailable(f"ResourceClaim {pod.namespace}/{claim.key[1]} is not allocated")
        for result in claim.results:
            find = context.cluster.inventory.find
            if find(result.device).listed:
                continue
            if await kube_claims.is_published(context.api, result.device, node) and not find(result.device).listed:
                raise Unavailable(f"device {result.device} has not reached dra-extender's cache yet")
    return claims


def _from_only_attempt(context: Context, pod: Pod, node: str) -> list[Claim] | None:
    """The cached claims, if they show what the pod's only attempt allocated.

    Guarantees must not rest on our having seen every attempt, so any other pick has to get the same verdict too.
    """
    filter_result = context.in_flight.recent.get(pod.uid)
    if not (filter_result and filter_result.first_attempt) or pod.attributes.group or context.readiness.relisting():
        return None
    with suppress(ClaimMissing):
        claims = context.evaluators.claims_of(pod)
        own = all(claim.results is not None and [c.uid for c in claim.consumers] == [pod.uid] for claim in claims)
        if own and context.evaluators.are_picks_alike(claims, node):
            return claims
    return None


def decide(context: Context, pod: Pod, claims: list[Claim], node: str) -> Decision:
    """Makes no call, so that the caller can assume the pod before anything changes."""
    evaluators, listed = context.evaluators, context.cluster.ledger.node_infos
    if node not in listed:
        raise Unavailable(f"node {node} is not in dra-extender's ledger")
    node_info, deadline = evaluators.as_seen_by(pod, [listed[node]])[0], evaluators.deadline()
    evaluator = evaluators.for_pod(pod, claims, exact=True, binding=True)
    try:
        outcomes = evaluator.estimator.estimates([node_info], deadline)[0]
        verdict = evaluator.verdict(node_info, deadline)
    except OutOfTime:
        raise Unavailable("dra-extender ran out of time to price the pod's claims") from None
    if (rule := context.pending.node_rule(pod)) and not rule.allows(node_info.node):
        verdict = verdicts.refuse(verdict.cost, Reason.GANG, rule.detail)
    if verdict.reason is None and (taken := allocated_twice(context, pod, claims)):
        verdict = verdicts.refuse(verdict.cost, Reason.NO_DEVICES, f"device {taken[0]} is held by another pod")
        outcomes = (verdict,)
    return Decision(node_info, outcomes, verdict)


def assume(context: Context, pod: Pod, claims: list[Claim], decision: Decision) -> AssumedPod:
    """Counts the pod on the node from now on. Nothing may await between `decide` and this."""
    cost, node = decision.verdict.cost, decision.node_info.node.name
    results = tuple(allocated.result for allocated in cost.allocated)
    pod_info = PodInfo(pod, node, cost.total, cost.requested, "binding", cost.devices, results)
    return context.cluster.assume(pod_info, max((claim.version for claim in claims), default=0))


def allocated_twice(context: Context, pod: Pod, claims: list[Claim]) -> list[DeviceId]:
    """Exclusive devices that a placed pod holds through another claim, as when two schedulers race."""
    cluster = context.cluster
    own = {claim.key for claim in claims}
    devices = [p.device for claim in claims for p in claim.results or () if p.exclusive and not p.admin]
    if not devices:
        return []
    wanted = frozenset(devices)
    assumed = {
        device
        for uid, other in cluster.assumed_pods.items()
        if not wanted.isdisjoint(other.devices) and uid != pod.uid and own.isdisjoint(other.pod_info.pod.claim_keys())
        for device in other.devices
    }
    return [
        device
        for device in devices
        if device in assumed
        or any(
            uid in cluster.ledger.pod_infos and uid not in cluster.assumed_pods
            for use in cluster.inventory.uses(device)
            if use.claim not in own and use.consumed is None
            for uid in cluster.users.get(use.claim, ())
        )
    ]


def _uses_extended_claim(context: Context, pod: Pod, node: str) -> bool:
    cluster = context.cluster
    offered = cluster.nodes.items[node].allocatable if node in cluster.nodes.items else {}
    return any(name in cluster.extended and not offered.get(name) for name in footprint.total(pod.resources))


def _is_contested(context: Context, pod: Pod, claim: Claim) -> bool:
    if len(claim.consumers) < 2 or not pod.is_consumer(claim.consumers[0]):
        return False
    find = context.cluster.inventory.find
    return any(find(result.device).config.is_compute for result in claim.results or ())
