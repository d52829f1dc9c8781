"""The two HTTP applications: one for the scheduler, and one for monitoring, which serves no verb."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import orjson
import structlog
from aiohttp import web

from extender.kube.errors import ApiError
from extender.queue.evaluators import ClaimMissing
from extender.telemetry import probes
from extender.verbs import bodies, observe, preempt, wire
from extender.verbs import filter as enforcing
from extender.verbs.bind import Binder
from extender.verbs.context import Context, Unavailable
from policy.model.fields import Malformed
from policy.model.text import printable

_LARGE_SECONDS = 60
"""How long one large request may keep the next waiting."""

Args = TypeVar("Args")
log = structlog.get_logger()


def verbs_app(context: Context, binder: Binder, observing: bool) -> web.Application:
    app = probes.add_to(web.Application(), context.readiness.unreadiness)
    route = partial(_route, context, asyncio.Lock())
    verbs = observe if observing else enforcing
    bind = partial(observe.bind, context) if observing else binder.bind
    correct = observe.preempt if observing else preempt.preempt
    app.router.add_routes(
        [
            route("filter", wire.parse_args, partial(verbs.filter_nodes, context)),
            route("prioritize", wire.parse_args, partial(verbs.prioritize, context), instead=[]),
            route("bind", wire.parse_binding, bind),
            route("preempt", wire.parse_preemption, partial(correct, context)),
        ]
    )
    return app


def monitoring_app(context: Context, scrape: Callable[[], Awaitable[bytes]]) -> web.Application:
    return probes.monitoring_app(context.readiness.unreadiness, scrape)


def _route(
    context: Context,
    large: asyncio.Lock,
    verb: str,
    parse: Callable[[bytes | wire.LargeBody], Args],
    answer: Callable[[Args], Awaitable[object]],
    instead: object = None,
) -> web.RouteDef:
    """The scheduler discards the body of any status but 200, so what it should show goes in `Error`.

    The reply to prioritize has no place for one, and sends `instead`. Large requests take turns, to bound memory.
    """
    duration, errors = context.metrics.duration.labels(verb), context.metrics.errors.labels(verb)

    async def reply_to(body: bytes | wire.LargeBody) -> object:
        args = parse(body)
        try:
            return await answer(args)
        except wire.BadNode:
            raise
        except Exception as error:
            errors.inc()
            expected = isinstance(error, Unavailable | ClaimMissing | ApiError)
            if not isinstance(error, Unavailable):
                log.warning("verb failed", verb=verb, cause=str(error), exc_info=not expected)
            reply = {"Error": printable(str(error)) if expected else "dra-extender failed: see its log"}
            return reply if instead is None else instead

    async def respond(request: web.Request) -> web.StreamResponse:
        bodies.check_size(request.content_length or 0)
        head = await bodies.read_up_to(request.content, bodies.SMALL_BYTES)
        if len(head) < bodies.SMALL_BYTES:
            return _json(await reply_to(head))
        async with large, asyncio.timeout(_LARGE_SECONDS):
            reply = await reply_to(await bodies.read_large(request.content, head))
            if isinstance(reply, dict) and "Nodes" in reply:
                return await bodies.write_nodes(request, reply)
            return _json(reply)

    async def handle(request: web.Request) -> web.StreamResponse:
        began = time.perf_counter()
        try:
            response = await respond(request)
        except (Malformed, web.RequestPayloadError, ConnectionError, TimeoutError) as error:
            message = printable(str(error)) or "the request took too long"
            return _json({"Error": message}, 413 if isinstance(error, wire.TooLarge) else 400)
        duration.observe(time.perf_counter() - began)
        return response

    return web.post(f"/{verb}", handle)


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")
