"""The filter and prioritize verbs. Neither reserves anything."""

import time
from collections import Counter
from collections.abc import Sequence

from extender.verbs import flights, wire
from extender.verbs.context import Context
from extender.verbs.flights import Flight
from extender.verbs.wire import Offer
from policy.model.claims import Claim
from policy.model.fields import Json
from policy.placement import scoring
from policy.placement.room import Room
from policy.placement.verdict import UNKNOWN_NODE, Verdict


async def filter_nodes(context: Context, offer: Offer) -> Json:
    context.require_open()
    pod = offer.pod
    claims = await context.claims_of(pod)
    flight, counts = assess(context, offer, claims)
    if not flight.options and any(claim.picks is not None for claim in claims):
        claims = await context.read_claims(pod)  # The cached allocation may be one that bind has just cleared.
        flight, counts = assess(context, offer, claims)
    until = time.monotonic() + flights.WAIT_SECONDS
    while (rivals := context.flights.crowding(flight)) and time.monotonic() < until:
        await context.flights.await_landing(rivals, until)
        flight, counts = assess(context, offer, claims)

    if flight.options:
        context.flights.depart(flight)
        context.desk.waiting.passed(pod)
    elif offer.names:
        context.desk.waiting.rejected(pod, offer.names)
    count(context, counts)
    return _reply(offer, flight, all_pass=len(flight.options) == len(counts))


async def prioritize(context: Context, offer: Offer) -> list[Json]:
    context.require_open()
    flight, _ = assess(context, offer, await context.claims_of(offer.pod))
    points = scoring.scores(flight.rooms, flight.verdicts, context.desk.cluster.policy.scoring)
    names = _judged_names(offer, flight.rooms)
    reply = [{"Host": name, "Score": score} for name, score in zip(names, points, strict=True)]
    return reply + [{"Host": name, "Score": 0} for name in _unknown_names(offer, names)]


def assess(context: Context, offer: Offer, claims: Sequence[Claim]) -> tuple[Flight, Counter[Verdict]]:
    """The verdict on each node that we know, and how often each verdict occurs."""
    desk, pod = context.desk, offer.pod
    rooms = desk.as_seen_by(pod, _rooms(context, offer))
    verdicts = desk.judge(pod, claims).verdicts(rooms, desk.deadline())
    counts = Counter(verdicts)
    return Flight(pod, rooms, verdicts, [verdict for verdict in counts if verdict.reason is None]), counts


def count(context: Context, counts: Counter[Verdict]) -> None:
    for verdict, nodes in counts.items():
        if verdict.reason:
            context.metrics.rejections.labels(verdict.reason).inc(nodes)
        if verdict.bill.doubt:
            context.metrics.uncertain.labels(verdict.bill.doubt).inc(nodes)


def _rooms(context: Context, offer: Offer) -> list[Room]:
    ledger = context.desk.cluster.ledger
    listed = ledger.rooms
    try:
        return list(map(listed.__getitem__, offer.names))
    except KeyError:
        found = (
            listed.get(name) or ((node := offer.node(index)) and ledger.imagine(node))
            for index, name in enumerate(offer.names)
        )
        return [room for room in found if room]


def _judged_names(offer: Offer, rooms: Sequence[Room]) -> list[str]:
    return offer.names if len(rooms) == len(offer.names) else [room.node.name for room in rooms]


def _unknown_names(offer: Offer, judged: list[str]) -> list[str]:
    return [] if judged is offer.names else sorted(set(offer.names).difference(judged))


def _reply(offer: Offer, flight: Flight, all_pass: bool) -> Json:
    names = _judged_names(offer, flight.rooms)
    failed = dict.fromkeys(_unknown_names(offer, names), UNKNOWN_NODE)
    if all_pass:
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
