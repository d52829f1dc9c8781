"""The filter and prioritize verbs. Neither takes any room."""

import time
from collections import Counter
from collections.abc import Sequence

from extender.queue import in_flight
from extender.queue.evaluators import FORECAST_SECONDS
from extender.queue.in_flight import FilterResult
from extender.verbs import wire
from extender.verbs.context import Context
from extender.verbs.wire import ExtenderArgs
from policy.model.claims import Claim
from policy.model.fields import Json
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import UNKNOWN_NODE
from policy.queue import events

_REUSE_SECONDS = 0.25


async def filter_nodes(context: Context, args: ExtenderArgs) -> Json:
    context.require_ready()
    pod, pending = args.pod, context.pending
    pending.foreign.note_own(pod)
    if pending.busy:
        context.batcher.note_backlog()
    claims = await context.claims_of(pod)
    result = assess(context, args, claims)
    if not result.options and any(claim.results is not None for claim in claims):
        claims = await context.read_claims(pod)  # The cached allocation may be one that bind has just cleared.
        result = assess(context, args, claims, result.spent)
    passing = result.narrowed()
    if not context.in_flight.is_race_unlikely(passing, context.cluster.policy.scoring):
        result, passing = await _after_rivals(context, args, claims, result)

    if result.options:
        untried = pod.pending is not None and pod.pending.failure is None
        passing.first_attempt = untried and all(claim.results is None for claim in claims)
        context.in_flight.add(passing)
        pending.apply(pod.uid, events.Passed(_may_wait_for_bind(passing)))
    elif args.names:
        pending.apply(pod.uid, events.Rejected(args.names, pod.pending.nominated if pod.pending else ""))
    count(context, result)
    return _reply(context, args, result, passing.names)


def _may_wait_for_bind(passing: FilterResult) -> bool:
    """PreBind waits for devices and volumes, and Permit for the rest of a gang."""
    pod = passing.pod
    has_devices = pod.claims or any(option.cost.allocated for option in passing.options)
    return bool(has_devices or pod.attributes.group or pod.volumes)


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
    node_infos = evaluators.with_nominated_pods(pod, _node_infos(context, args))
    evaluator = evaluators.for_pod(pod, claims)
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


def _reply(context: Context, args: ExtenderArgs, result: FilterResult, passed: list[str]) -> Json:
    """Only the node where victims are leaving is called resolvable, which keeps the scheduler from evicting elsewhere.

    Any other has passed the scheduler's own filters, so its preemption would find no victim there. It would fail
    with the nodes in random order, and each new message requeues the pod.
    """
    failed = dict.fromkeys(_unknown_names(args, result), UNKNOWN_NODE)
    if len(passed) < len(result.names):
        failed |= {name: v.summary for name, v in zip(result.names, result.verdicts, strict=True) if v.reason}
    queued = context.pending.queued.get(args.pod.uid)
    clearing = (
        {queued.node: failed.pop(queued.node)} if queued and queued.is_preempting and queued.node in failed else {}
    )
    return wire.filter_reply(args, passed, FailedNodes=clearing, FailedAndUnresolvableNodes=failed)
