"""The preempt verb: corrects the scheduler's victims, or turns them down and leaves the pod to our own planning."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress

from extender.verbs import wire
from extender.verbs.context import Context
from extender.verbs.wire import Preemption
from policy.devices.pools import OutOfTime
from policy.model.fields import Json
from policy.planning import delegation, steps
from policy.planning.delegation import Proposal
from policy.planning.plan import Plan
from policy.planning.preemption import victims_of
from policy.planning.workload import Workload
from policy.queue.queued import QueuedWorkload
from policy.queue.turns import Turn

_ENOUGH_SECONDS = 0.02
"""Once one node is kept, we correct further ones for this long. The rest of the verb's time is for our own options."""
_TRIES, _PAUSE_SECONDS = 20, 0.01
"""If time runs out for victims that only the scheduler may evict. It would not ask again for minutes."""


async def preempt(context: Context, preemption: Preemption) -> Json:
    context.require_ready()
    pending, pod = context.pending, preemption.pod
    pending.foreign.note_own(pod)
    workload = Workload.of(pod, await context.claims_of(pod), context.cluster.gangs.of(pod))
    kept = None
    for _ in range(_TRIES):
        try:
            kept = _judged(context, workload, preemption)
            break
        except OutOfTime:
            if _could_evict_ourselves(context, workload, preemption):
                break
            await asyncio.sleep(_PAUSE_SECONDS)
    if kept:
        context.intake.delegated(pod, kept)
    elif kept is None and preemption.victims:
        context.intake.vetoed(pod)
    plans = (kept or {}).items()
    return wire.preempt_reply({node: _ordered(context, node, preemption.victims[node], p.victims) for node, p in plans})


def _judged(context: Context, workload: Workload, preemption: Preemption) -> dict[str, Plan] | None:
    pending, pod = context.pending, workload.pod
    queued = pending.queued.get(pending.key_of(pod.uid)) or QueuedWorkload(context.cluster.state, pending.clock())
    turn = Turn(queued, workload, context.evaluators.planner(context.evaluators.deadline()), pending.clock())
    rule = pending.node_rule(pod)
    if queued.has_room_coming or turn.now < queued.setbacks.no_victims_until or (rule and rule.is_together):
        return None
    return _agreed(context, turn, preemption)


def _could_evict_ourselves(context: Context, workload: Workload, preemption: Preemption) -> bool:
    victims, known = victims_of(context.evaluators.planner(), workload), context.cluster.pods.items
    pods = [known[uid] for proposal in preemption.victims.values() for uid in proposal.uids if uid in known]
    return context.cluster.policy.preempts and all(map(victims.may_go, pods))


def _agreed(context: Context, turn: Turn, preemption: Preemption) -> dict[str, Plan] | None:
    """By node, the plans among which the scheduler may choose. None if we would rather plan ourselves.

    Victims that are known to do are not given up for a search that we could not finish. With none, it raises OutOfTime.
    """
    kept, contested, enough = dict[str, Plan](), list[str](), context.evaluators.deadline(_ENOUGH_SECONDS)
    proposed = preemption.victims
    try:
        for node, plan in delegation.corrected(turn.planner, turn.workload, proposed):
            if plan:
                kept[node] = plan
            else:
                contested.append(node)
            if kept and enough():
                break
    except OutOfTime:
        if not kept:
            raise
        contested += proposed
    if not kept:
        return None if contested else {}
    kept = delegation.worth_ranking(kept, proposed)
    theirs = min(kept.values(), key=lambda plan: plan.cost)
    with suppress(OutOfTime):
        if steps.finish(turn.does_better_than(theirs, [*kept, *contested]), turn.planner.expired):
            return None
    return kept


def _ordered(context: Context, node: str, proposed: Proposal, running: Sequence[str]) -> Proposal:
    """The scheduler ranks a node by its first victim. 1.37 must not get back the victims on other nodes."""
    known = context.cluster.pods.items
    uids = [uid for uid in dict.fromkeys((*proposed.uids, *running)) if uid not in known or known[uid].node == node]
    uids.sort(key=lambda uid: -known[uid].attributes.priority if uid in known else -math.inf)
    return Proposal(uids, proposed.violations)
