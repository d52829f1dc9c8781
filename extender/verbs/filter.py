"""The filter and prioritize verbs. Neither takes any room."""

import time
from collections import Counter
from collections.abc import Sequence

from extender.queue import in_flight
from extender.queue.evaluators import FORECAST_SECONDS
from extender.queue.in_flight import FilterResult
from extender.queue.workloads import NodeRule
from extender.verbs import wire
from extender.verbs.context import Context
from extender.verbs.wire import ExtenderArgs
from policy.model.claims import Claim
from policy.model.fields import Json
from policy.placement.verdict import UNKNOWN_NODE, Reason, summary_of
from policy.queue.phases import AwaitingVictims, Evicting
from policy.state.node_info import NodeInfo

_REUSE_SECONDS = 0.25


async def filter_nodes(context: Context, args: ExtenderArgs) -> Json:
    context.require_ready()
    pod, pending = args.pod, context.pending
    pending.foreign.note_own(pod)
    if context.guard.busy:
        context.batcher.note_backlog()
    rule = pending.node_rule(pod)
    offered, args = args, _within(context, args, rule) if rule else args
    claims = await context.claims_of(pod) if args.names else []
    result = assess(context, args, claims)
    if not result.options and any(claim.results is not None for claim in claims):
        claims = await context.read_claims(pod)  # The cached allocation may be one that bind has just cleared.
        result = assess(context, args, claims, result.spent)
    passing = result.narrowed()
    is_planned = rule and rule.is_together  # Its room is held, so no pod in flight can take it.
    if not (is_planned or context.in_flight.is_race_unlikely(passing, context.cluster.policy.scoring)):
        result, passing = await _after_rivals(context, args, claims, result)

    if result.options:
        untried = pod.pending is not None and pod.pending.failure is None
        passing.first_attempt = untried and all(claim.results is None for claim in claims)
        context.in_flight.add(passing)
        context.intake.passed(pod, bool(pod.volumes or pod.attributes.group))
    elif offered.names:
        context.intake.rejected(pod, offered.names)
    count(context, result)
    return _reply(context, offered, result, passing.names, set(args.names) if rule else None)


def _within(context: Context, args: ExtenderArgs, rule: NodeRule) -> ExtenderArgs:
    """The same call, with only the nodes that the pod's gang allows."""
    listed = context.cluster.ledger.node_infos
    return args._replace(names=[n for n in args.names if n in listed and rule.allows(listed[n].node)], whole=None)


async def _after_rivals(
    context: Context, args: ExtenderArgs, claims: Sequence[Claim], result: FilterResult
) -> tuple[FilterResult, FilterResult]:
    """The verdicts, and the nodes to pass, where pods in flight could take the room that this one needs.

    Those nodes are the fullest, so a policy that spreads pods just leaves them out while others remain.
    Otherwise we wait for the binds, and judge the pod again after each.
    """
    until, policy = time.monotonic() + in_flight.WAIT_SECONDS, context.cluster.policy
    packs = policy.scoring.most_allocated or policy.packed_drivers
    while (contested := context.in_flight.contested(passing := result.narrowed())) and time.monotonic() < until:
        if len(contested) < len(passing.names) and not (packs or (args.pod.pending and args.pod.pending.nominated)):
            return result, passing.without(contested)
        with context.batcher.flushing():
            await context.in_flight.wait_for_bind(next(iter(contested.values())), until)
        result = assess(context, args, claims, result.spent)
    return result, passing


async def prioritize(context: Context, args: ExtenderArgs) -> list[Json]:
    context.require_ready()
    result = _just_filtered(context, args) or assess(context, args, await context.claims_of(args.pod))
    points = context.cluster.packing.prioritize(args.pod, result.node_infos, result.verdicts)
    unknown = _unknown_names(args, result)
    return wire.prioritize_reply(result.names + unknown, points + [0] * len(unknown))


def _just_filtered(context: Context, args: ExtenderArgs) -> FilterResult | None:
    result = context.in_flight.recent.get(args.pod.uid)
    if not result or result.pod != args.pod or time.monotonic() - result.began > _REUSE_SECONDS:
        return None
    context.cluster.ledger.recompute()
    return result if result.names == args.names else None


def assess(context: Context, args: ExtenderArgs, claims: Sequence[Claim], spent: float = 0) -> FilterResult:
    """The verdict on each node that we know. `spent` is the time that this call has already used for verdicts."""
    evaluators, pod, began = context.evaluators, args.pod, context.pending.clock()
    node_infos = evaluators.as_seen_by(pod, _node_infos(context, args), last_choices=True)
    evaluator = evaluators.for_pod(pod, claims, last_choices=True)
    evaluator.passes_when_late = True
    verdicts = evaluator.verdicts(node_infos, evaluators.deadline(FORECAST_SECONDS - spent))
    names = args.names if len(node_infos) == len(args.names) else [node_info.node.name for node_info in node_infos]
    spent += context.pending.clock() - began
    return FilterResult(pod, names, node_infos, verdicts, set(verdicts), spent=spent, request_bytes=args.size)


def count(context: Context, result: FilterResult) -> None:
    if any(verdict.reason or verdict.cost.doubt for verdict in result.distinct):
        for verdict, nodes in Counter(result.verdicts).items():
            if verdict.reason:
                context.metrics.rejections.labels(verdict.reason).inc(nodes)
            if verdict.cost.doubt:
                context.metrics.uncertain.labels(verdict.cost.doubt).inc(nodes)


def _node_infos(context: Context, args: ExtenderArgs) -> list[NodeInfo]:
    ledger = context.cluster.ledger
    listed = ledger.node_infos
    try:
        return [listed[name] for name in args.names]
    except KeyError:
        previews = {node.name: ledger.preview(node) for node in args.nodes_other_than(listed)}
        return [node_info for name in args.names if (node_info := listed.get(name) or previews.get(name))]


def _unknown_names(args: ExtenderArgs, result: FilterResult) -> list[str]:
    return [] if len(result.names) == len(args.names) else sorted(set(args.names).difference(result.names))


def _reply(
    context: Context, args: ExtenderArgs, result: FilterResult, passed: list[str], allowed: set[str] | None
) -> Json:
    """Only the node where victims are leaving is called resolvable, which keeps the scheduler from evicting elsewhere.

    Any other has passed the scheduler's own filters, so its preemption would find no victim there. It would fail
    with the nodes in random order, and each new message requeues the pod.
    """
    failed = dict.fromkeys(_unknown_names(args, result), UNKNOWN_NODE)
    if allowed is not None:
        failed |= dict.fromkeys(failed.keys() - allowed, summary_of(Reason.GANG))
        context.metrics.rejections.labels(Reason.GANG).inc(len(args.names) - len(allowed))
    if len(passed) < len(result.names):
        failed |= {name: v.summary for name, v in zip(result.names, result.verdicts, strict=True) if v.reason}
    queued = context.pending.queued.get(args.pod.uid)
    preempting = queued.phase.plan.nodes if queued and isinstance(queued.phase, Evicting | AwaitingVictims) else ()
    clearing = {node: failed.pop(node) for node in preempting if node in failed}
    return wire.filter_reply(args, passed, FailedNodes=clearing, FailedAndUnresolvableNodes=failed)
