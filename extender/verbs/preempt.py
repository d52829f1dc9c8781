"""The preempt verb: corrects the scheduler's victims for the claims that it did not count."""

from extender.verbs import wire
from extender.verbs.context import Context
from extender.verbs.wire import Preemption, Victims
from policy.model.fields import Json

SCHEDULER_SECONDS = 3
"""How long the scheduler has to act on our answer before we may evict for the pod ourselves."""


async def preempt(context: Context, preemption: Preemption) -> Json:
    context.require_ready()
    desk, pod = context.desk, preemption.pod
    claims = await context.claims_of(pod)
    if desk.plan_of(pod):
        return wire.preempt_reply({})  # Its victims are still terminating: nobody more need go.
    listed = desk.cluster.ledger.node_infos
    planner = desk.planner(pod, claims, [uid for victims in preemption.victims.values() for uid in victims.uids])
    expired = desk.deadline()
    kept: dict[str, Victims] = {}
    for node_info in desk.with_nominated_pods(pod, [listed[name] for name in preemption.victims if name in listed]):
        if kept and expired():
            break
        if plan := planner.plan(node_info, desk.deadline()):
            uids, violations = preemption.victims[plan.node]
            if uids := uids + [victim.uid for victim in plan.victims]:  # An empty list would be an error.
                kept[plan.node] = Victims(uids, violations)
    if kept:
        known = pod.uid in desk.waiting.waiters
        waiter = desk.waiting.enlist(pod.uid)
        waiter.rejected, waiter.complete = True, waiter.complete or not known
        waiter.scheduler_preempts_until = desk.clock() + SCHEDULER_SECONDS
    return wire.preempt_reply(kept)
