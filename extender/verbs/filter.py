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


async def filter_nodes(context: Context, offer: ExtenderArgs) -> Json:
    context.require_open()
    if context.desk.busy:
        context.convoy.note_backlog()
    pod = offer.pod
    claims = await context.claims_of(pod)
    flight = assess(context, offer, claims)
    if not flight.options and any(claim.picks is not None for claim in claims):
        claims = await context.read_claims(pod)  # The cached allocation may be one that bind has just cleared.
        flight = assess(context, offer, claims)
    until = time.monotonic() + flights.WAIT_SECONDS
    while (rivals := context.flights.crowding(flight)) and time.monotonic() < until:
        with context.convoy.hurried():
            await context.flights.await_landing(rivals, until)
        flight = assess(context, offer, claims)

    if flight.options:
        context.flights.depart(flight)
        context.desk.waiting.passed(pod)
    elif offer.names:
        context.desk.waiting.rejected(pod, offer.names)
    count(context, flight)
    return _reply(offer, flight)


async def prioritize(context: Context, offer: ExtenderArgs) -> list[Json]:
    context.require_open()
    flight = _just_filtered(context, offer) or assess(context, offer, await context.claims_of(offer.pod))
    points = scoring.scores(flight.rooms, flight.verdicts, context.desk.cluster.policy.scoring)
    unknown = _unknown_names(offer, flight)
    return wire.prioritize_reply(flight.names + unknown, points + [0] * len(unknown))


def _just_filtered(context: Context, offer: ExtenderArgs) -> FilterResult | None:
    flight = context.flights.recent.get(offer.pod.uid)
    if not flight or flight.pod is not offer.pod or time.monotonic() - flight.began > _REUSE_SECONDS:
        return None
    context.desk.cluster.ledger.balance()
    flight = flight if len(flight.names) == len(offer.names) else flight.narrowed()
    return flight if flight.names == offer.names else None


def assess(context: Context, offer: ExtenderArgs, claims: Sequence[Claim]) -> FilterResult:
    """The verdict on each node that we know."""
    desk, pod = context.desk, offer.pod
    rooms = desk.as_seen_by(pod, _rooms(context, offer))
    verdicts = desk.judge(pod, claims).verdicts(rooms, desk.deadline())
    names = offer.names if len(rooms) == len(offer.names) else [room.node.name for room in rooms]
    return FilterResult(pod, names, rooms, verdicts, set(verdicts))


def count(context: Context, flight: FilterResult) -> None:
    if any(verdict.reason or verdict.bill.doubt for verdict in flight.distinct):
        for verdict, nodes in Counter(flight.verdicts).items():
            if verdict.reason:
                context.metrics.rejections.labels(verdict.reason).inc(nodes)
            if verdict.bill.doubt:
                context.metrics.uncertain.labels(verdict.bill.doubt).inc(nodes)


def _rooms(context: Context, offer: ExtenderArgs) -> list[NodeInfo]:
    ledger = context.desk.cluster.ledger
    listed = ledger.rooms
    try:
        return list(itemgetter(*offer.names)(listed)) if len(offer.names) > 1 else [listed[n] for n in offer.names]
    except KeyError:
        found = (
            listed.get(name) or ((node := offer.node(index)) and ledger.imagine(node))
            for index, name in enumerate(offer.names)
        )
        return [room for room in found if room]


def _unknown_names(offer: ExtenderArgs, flight: FilterResult) -> list[str]:
    return [] if len(flight.names) == len(offer.names) else sorted(set(offer.names).difference(flight.names))


def _reply(offer: ExtenderArgs, flight: FilterResult) -> Json:
    names, failed = flight.names, dict.fromkeys(_unknown_names(offer, flight), UNKNOWN_NODE)
    if len(flight.options) == len(flight.distinct):
        return wire.filter_reply(offer, names, FailedNodes=failed)
    passed, hopeless = [], {}
    for name, verdict in zip(names, flight.verdicts, strict=True):
        if verdict.reason is None:
            passed.append(name)
        elif verdict.resolvable:
            failed[name] = verdict.summary
        else:
            hopeless[name] = verdict.summary
    return wire.filter_reply(offer, passed, FailedNodes=failed, FailedAndUnresolvableNodes=hopeless)
