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
from policy.placement import plans
from policy.placement.plans import Plan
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
    kept: list[Plan] = []
    try:
        kept = [] if vetoed else plans.worth_ranking(_correct(context, preemption, claims, deadline))
        vetoed = vetoed or (bool(kept) and _has_cheaper_option(context, pod, queued, kept, deadline))
    except OutOfTime:
        vetoed = not kept  # Victims that are known to do are not given up for a search that we could not finish.
    if vetoed and preemption.victims:
        nominated = pod.pending.nominated if pod.pending else ""
        pending.apply(pod.uid, events.Vetoed(kept[0].node if kept else next(iter(preemption.victims)), nominated))
        return wire.preempt_reply({})
    running = {plan.node: tuple(victim.uid for victim in plan.victims) for plan in kept}
    if kept:
        pending.apply(pod.uid, events.Delegated(tuple(running), running))
    return wire.preempt_reply({node: _ordered(context, preemption.victims[node], running[node]) for node in running})


def _correct(context: Context, preemption: Preemption, claims: Sequence[Claim], deadline: Deadline) -> list[Plan]:
    """For each node where the pod would fit, the scheduler's victims that still run, and any further ones.

    The further ones must fit the budgets that remain. It raises OutOfTime only if it has found no node.
    """
    evaluators, pod = context.evaluators, preemption.pod
    listed, known = context.cluster.ledger.node_infos, context.cluster.pods.items
    planner, enough = evaluators.planner(pod, claims), evaluators.deadline(_ENOUGH_SECONDS)
    kept: list[Plan] = []
    with suppress(OutOfTime):
        for node_info in evaluators.with_nominated_pods(pod, [listed[n] for n in preemption.victims if n in listed]):
            if enough() if kept else deadline():
                break
            uids = preemption.victims[node_info.node.name].uids
            going = {*planner.evicting, *uids}
            unspent = [known[uid] for uid in going if uid in known and not known[uid].terminating]
            plan = replace(planner, evicting=going, spending=unspent).plan(node_info, deadline)
            # An empty list of victims would be an error, as would one from another node.
            if plan and (uids or plan.victims) and all(victim.node == plan.node for victim in plan.victims):
                kept.append(plan._replace(victims=(*(p for p in unspent if p.uid in uids), *plan.victims)))
    if deadline.missed and not kept:
        raise OutOfTime
    return kept


def _ordered(context: Context, proposed: Victims, running: Sequence[str]) -> Victims:
    """The scheduler takes the first victim for the most important, and ranks the node by it."""
    known, uids = context.cluster.pods.items, list(dict.fromkeys((*proposed.uids, *running)))
    uids.sort(key=lambda uid: -known[uid].attributes.priority if uid in known else -math.inf)
    return Victims(uids, proposed.violations)


def _has_cheaper_option(context: Context, pod: Pod, queued: QueuedPod, kept: list[Plan], deadline: Deadline) -> bool:
    """True if a node outside the scheduler's sample fits, or one that only we know to be full has lesser victims."""
    search, cluster = NodeSearch(context.evaluators, pod, queued), context.cluster
    if delegation.may_fit_outside_sample(queued):
        for node in search.passing(list(cluster.ledger.node_infos), deadline):
            if deadline():
                return False
            if search.fits(node, deadline):
                return True
    theirs, priority, now = plans.best(kept), pod.attributes.priority, context.pending.clock()
    if not (theirs and theirs.victims and search.may_preempt()):
        return False
    top = max(victim.attributes.priority for victim in theirs.victims)
    limit = priority if theirs.splits_group else delegation.priority_to_beat(queued, top, priority)
    for node in queued.offer.nodes:
        if deadline() or not queued.is_confirmed(node, now):
            return False
        node_info = cluster.ledger.node_infos.get(node)
        holders = [pod_info.pod for pod_info in node_info.holders.values()] if node_info else []
        if any(holder.terminating or holder.attributes.priority < limit for holder in holders):
            plan = search.plan(node, deadline)
            if plan and not plan.splits_group and all(victim.attributes.priority < limit for victim in plan.victims):
                return True
    return False
