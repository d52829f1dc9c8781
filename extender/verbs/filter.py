"""The filter and prioritize verbs. Neither reserves anything."""

import time
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from extender.verbs import flights, wire
from extender.verbs.context import Context
from extender.verbs.flights import FilterResult
from extender.verbs.wire import ExtenderArgs
from policy.model.claims import Claim
from policy.model.fields import Json
from policy.placement import scoring
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import UNKNOWN_NODE

_REUSE_SECONDS = 0.25


async def filter_nodes(context: Context, args: ExtenderArgs) -> Json:
    context.require_ready()
    if context.desk.busy:
        context.batcher.note_backlog()
    pod = args.pod
    claims = await context.claims_of(pod)
    filter_result = assess(context, args, claims)
    if not filter_result.options and any(claim.results is not None for claim in claims):
        claims = await context.read_claims(pod)  # The cached allocation may be one that bind has just cleared.
        filter_result = assess(context, args, claims)
    until = time.monotonic() + flights.WAIT_SECONDS
    while (rivals := context.in_flight.rivals_of(filter_result)) and time.monotonic() < until:
        with context.batcher.flushing():
            await context.in_flight.wait_for_bind(rivals, until)
        filter_result = assess(context, args, claims)

    if filter_result.options:
        context.in_flight.add(filter_result)
        context.desk.waiting.passed(pod)
    elif args.names:
        context.desk.waiting.rejected(pod, args.names)
    count(context, filter_result)
    return _reply(args, filter_result)


async def prioritize(context: Context, args: ExtenderArgs) -> list[Json]:
    context.require_ready()
    filter_result = _just_filtered(context, args) or assess(context, args, await context.claims_of(args.pod))
    points = scoring.scores(filter_result.node_infos, filter_result.verdicts, context.desk.cluster.policy.scoring)
    unknown = _unknown_names(args, filter_result)
    return wire.prioritize_reply(filter_result.names + unknown, points + [0] * len(unknown))


def _just_filtered(context: Context, args: ExtenderArgs) -> FilterResult | None:
    filter_result = context.in_flight.recent.get(args.pod.uid)
    if (
        not filter_result
        or filter_result.pod is not args.pod
        or time.monotonic() - filter_result.began > _REUSE_SECONDS
    ):
        return None
    context.desk.cluster.ledger.recompute()
    filter_result = filter_result if len(filter_result.names) == len(args.names) else filter_result.narrowed()
    return filter_result if filter_result.names == args.names else None


def assess(context: Context, args: ExtenderArgs, claims: Sequence[Claim]) -> FilterResult:
    """The verdict on each node that we know."""
    desk, pod = context.desk, args.pod
    node_infos = desk.with_nominated_pods(pod, _node_infos(context, args))
    verdicts = desk.evaluator(pod, claims).verdicts(node_infos, desk.deadline())
    names = args.names if len(node_infos) == len(args.names) else [node_info.node.name for node_info in node_infos]
    return FilterResult(pod, names, node_infos, verdicts, set(verdicts))


def count(context: Context, filter_result: FilterResult) -> None:
    if any(verdict.reason or verdict.cost.doubt for verdict in filter_result.distinct):
        for verdict, nodes in Counter(filter_result.verdicts).items():
            if verdict.reason:
                context.metrics.rejections.labels(verdict.reason).inc(nodes)
            if verdict.cost.doubt:
                context.metrics.uncertain.labels(verdict.cost.doubt).inc(nodes)


def _node_infos(context: Context, args: ExtenderArgs) -> list[NodeInfo]:
    ledger = context.desk.cluster.ledger
    listed = ledger.node_infos
    try:
        return list(itemgetter(*args.names)(listed)) if len(args.names) > 1 else [listed[n] for n in args.names]
    except KeyError:
        found = (
            listed.get(name) or ((node := args.node(index)) and ledger.preview(node))
            for index, name in enumerate(args.names)
        )
        return [node_info for node_info in found if node_info]


def _unknown_names(args: ExtenderArgs, filter_result: FilterResult) -> list[str]:
    return (
        [] if len(filter_result.names) == len(args.names) else sorted(set(args.names).difference(filter_result.names))
    )


def _reply(args: ExtenderArgs, filter_result: FilterResult) -> Json:
    names, failed = filter_result.names, dict.fromkeys(_unknown_names(args, filter_result), UNKNOWN_NODE)
    if len(filter_result.options) == len(filter_result.distinct):
        return wire.filter_reply(args, names, FailedNodes=failed)
    passed, hopeless = [], {}
    for name, verdict in zip(names, filter_result.verdicts, strict=True):
        if verdict.reason is None:
            passed.append(name)
        elif verdict.resolvable:
            failed[name] = verdict.summary
        else:
            hopeless[name] = verdict.summary
    return wire.filter_reply(args, passed, FailedNodes=failed, FailedAndUnresolvableNodes=hopeless)
