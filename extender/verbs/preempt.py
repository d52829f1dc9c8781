"""The preempt verb: corrects the scheduler's victims for the claims that it did not count."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from extender.queue.evaluators import Deadline
from extender.queue.search import NodeSearch
from extender.verbs import wire
from extender.verbs.context import Context
from extender.verbs.wire import Preemption, Victims
from policy.devices.pools import OutOfTime
from policy.model.claims import Claim
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.queue import delegation, events
from policy.queue.state import QueuedPod

_ENOUGH_SECONDS = 0.02
"""Once one node is kept, we correct further ones for this long. The rest of the verb's time is for our own options."""


async def preempt(context: Context, preemption: Preemption) -> Json:
    context.require_ready()
    pending, pod = context.pending, preemption.pod
    pending.foreign.note_own(pod)
    claims = await context.claims_of(pod)
    queued, deadline = pending.queued.get(pod.uid, QueuedPod()), context.evaluators.deadline()
    vetoed = delegation.has_room_coming(queued) or pending.clock() < queued.no_victims_until
    kept: dict[str, Victims] = {}
    try:
        kept = {} if vetoed else _least_harmful(context, _correct(context, preemption, claims, deadline))
        vetoed = vetoed or (bool(kept) and _has_cheaper_option(context, pod, queued, kept, deadline))
    except OutOfTime:
        vetoed = not kept  # Victims that are known to do are not given up for a search that we could not finish.
    if vetoed and preemption.victims:
        nominated = pod.pending.nominated if pod.pending else ""
        pending.apply(pod.uid, events.Vetoed(next(iter(kept or preemption.victims)), nominated))
        return wire.preempt_reply({})
    if kept:
        running = {node: tuple(p.uid for p in _pods(context, v) if not p.terminating) for node, v in kept.items()}
        pending.apply(pod.uid, events.Delegated(tuple(kept), running))
    return wire.preempt_reply(kept)


def _correct(
    context: Context, preemption: Preemption, claims: Sequence[Claim], deadline: Deadline
) -> dict[str, Victims]:
    """The nodes where the pod would fit, with further victims if need be. Those must fit the budgets that remain.

    It raises OutOfTime only if it has found none.
    """
    evaluators, pod = context.evaluators, preemption.pod
    listed, known = context.cluster.ledger.node_infos, context.cluster.pods.items
    planner, enough = evaluators.planner(pod, claims), evaluators.deadline(_ENOUGH_SECONDS)
    kept: dict[str, Victims] = {}

    def importance(uid: str) -> float:
        return known[uid].attributes.priority if uid in known else math.inf

    with suppress(OutOfTime):
        for node_info in evaluators.with_nominated_pods(pod, [listed[n] for n in preemption.victims if n in listed]):
            if enough() if kept else deadline():
                break
            uids, violations = preemption.victims[node_info.node.name]
            going = {*planner.evicting, *uids}
            unspent = [known[uid] for uid in going if uid in known and not known[uid].terminating]
            plan = replace(planner, evicting=going, spending=unspent).plan(node_info, deadline)
            if plan and (victims := uids + [victim.uid for victim in plan.victims]):  # An empty list is an error.
                # The scheduler takes the first victim for the most important, and ranks the node by it.
                kept[plan.node] = Victims(sorted(victims, key=importance, reverse=True), violations)
    if deadline.missed and not kept:
        raise OutOfTime
    return kept


def _least_harmful(context: Context, kept: dict[str, Victims]) -> dict[str, Victims]:
    """The nodes whose victims are all terminating, else those where none is in a PodGroup, else all.

    The scheduler clears a nomination when a call to us fails, and would then choose its victims anew.
    """
    leaving = {node: v for node, v in kept.items() if all(pod.terminating for pod in _pods(context, v))}
    return leaving or {node: v for node, v in kept.items() if not _splits_group(context, v)} or kept


def _pods(context: Context, victims: Victims) -> list[Pod]:
    return list(filter(None, map(context.cluster.pods.items.get, victims.uids)))


def _splits_group(context: Context, victims: Victims) -> bool:
    return any(pod.attributes.group and not pod.terminating for pod in _pods(context, victims))


def _has_cheaper_option(
    context: Context, pod: Pod, queued: QueuedPod, kept: dict[str, Victims], deadline: Deadline
) -> bool:
    """True if a node outside the scheduler's sample fits, or one that only we know to be full has lesser victims."""
    search, cluster = NodeSearch(context.evaluators, pod, queued), context.cluster
    if delegation.may_fit_outside_sample(queued):
        for node in search.passing(list(cluster.ledger.node_infos), deadline):
            if deadline():
                return False
            if search.fits(node, deadline):
                return True
    known, priority = cluster.pods.items, pod.attributes.priority
    tops = (
        max((known[uid].attributes.priority for uid in v.uids if uid in known), default=priority) for v in kept.values()
    )
    limit = delegation.priority_to_beat(queued, min(tops), priority)
    if all(_splits_group(context, victims) for victims in kept.values()):
        limit = priority
    now = context.pending.clock()
    for node in queued.offer.nodes if search.may_preempt() else ():
        if deadline() or not queued.is_confirmed(node, now):
            return False
        node_info = cluster.ledger.node_infos.get(node)
        holders = [pod_info.pod for pod_info in node_info.holders.values()] if node_info else []
        if any(holder.terminating or holder.attributes.priority < limit for holder in holders):
            plan = search.plan(node, deadline)
            if not plan or plan.splits_group:
                continue
            if all(victim.attributes.priority < limit for victim in plan.victims):
                return True
    return False
