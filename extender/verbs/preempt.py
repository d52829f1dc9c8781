"""The preempt verb: corrects the scheduler's victims for the claims that it did not count."""

from collections.abc import Sequence
from dataclasses import replace

from extender.queue.evaluators import Deadline
from extender.queue.search import NodeSearch
from extender.verbs import wire
from extender.verbs.context import Context
from extender.verbs.wire import Preemption, Victims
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
    claims = await context.claims_of(pod)
    queued, deadline = pending.queued.get(pod.uid, QueuedPod()), context.evaluators.deadline()
    vetoed = delegation.has_room_coming(queued)
    kept = {} if vetoed else _least_harmful(context, _correct(context, preemption, claims, deadline))
    vetoed = vetoed or (_has_cheaper_option(context, pod, queued, kept, deadline) if kept else deadline.missed)
    if vetoed and preemption.victims:
        nominated = pod.pending.nominated if pod.pending else ""
        pending.apply(pod.uid, events.Vetoed(next(iter(kept or preemption.victims)), nominated))
        return wire.preempt_reply({})
    if kept:
        pending.apply(pod.uid, events.Delegated(tuple(kept)))
    return wire.preempt_reply(kept)


def _correct(
    context: Context, preemption: Preemption, claims: Sequence[Claim], deadline: Deadline
) -> dict[str, Victims]:
    """The nodes where the pod would fit, with further victims if need be. Those must fit the budgets that remain."""
    evaluators, pod = context.evaluators, preemption.pod
    listed, known = context.cluster.ledger.node_infos, context.cluster.pods.items
    planner, enough = evaluators.planner(pod, claims), evaluators.deadline(_ENOUGH_SECONDS)
    kept: dict[str, Victims] = {}
    for node_info in evaluators.with_nominated_pods(pod, [listed[n] for n in preemption.victims if n in listed]):
        if enough() if kept else deadline():
            break
        uids, violations = preemption.victims[node_info.node.name]
        going = {*planner.evicting, *uids}
        unspent = [known[uid] for uid in going if uid in known and not known[uid].terminating]
        plan = replace(planner, evicting=going, spending=unspent).plan(node_info, deadline)
        if plan and not deadline.missed and (uids or plan.victims):  # An empty list would be an error.
            kept[plan.node] = Victims(uids + [victim.uid for victim in plan.victims], violations)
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
            if search.fits(node, deadline) and not deadline.missed:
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
            if not plan or deadline.missed or plan.splits_group:
                continue
            if all(victim.attributes.priority < limit for victim in plan.victims):
                return True
    return False
