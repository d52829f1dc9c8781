"""The two HTTP applications: one for the scheduler, and one for monitoring, which serves no verb."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import orjson
import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from extender.cache.desk import ClaimMissing
from extender.kube.errors import ApiError
from extender.verbs import filter as enforcing
from extender.verbs import observe, preempt, wire
from extender.verbs.bind import Binder
from extender.verbs.context import Context, Unavailable
from policy.model.fields import Malformed

MAX_BODY_BYTES = 256 * 2**20
"""Room for 5,000 whole nodes of 50 KiB each."""

Args = TypeVar("Args")
log = structlog.get_logger()


def verbs_app(context: Context, binder: Binder, observing: bool) -> web.Application:
    app = _with_probes(context, web.Application(client_max_size=MAX_BODY_BYTES))
    verbs = observe if observing else enforcing
    bind = partial(observe.bind, context) if observing else binder.bind
    correct = observe.preempt if observing else preempt.preempt
    app.router.add_routes(
        [
            _route(context, "filter", wire.parse_args, partial(verbs.filter_nodes, context)),
            _route(context, "prioritize", wire.parse_args, partial(verbs.prioritize, context), instead=[]),
            _route(context, "bind", wire.parse_binding, bind),
            _route(context, "preempt", wire.parse_preemption, partial(correct, context)),
        ]
    )
    return app


def monitoring_app(context: Context, scrape: Callable[[], Awaitable[bytes]]) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = _with_probes(context, web.Application())
    app.router.add_get("/metrics", metrics)
    return app


def _with_probes(context: Context, app: web.Application) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        problem = context.readiness.unreadiness()
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    app.router.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app


def _route(
    context: Context,
    verb: str,
    parse: Callable[[bytes], Args],
    answer: Callable[[Args], Awaitable[object]],
    instead: object = None,
) -> web.RouteDef:
    """The scheduler discards the body of any status but 200, so what it should show goes in `Error`.

    The reply to prioritize has no place for one, and sends `instead`.
    """
    duration, errors = context.metrics.duration.labels(verb), context.metrics.errors.labels(verb)

    async def handle(request: web.Request) -> web.Response:
        began = time.perf_counter()
        try:
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
            reply = await answer(parse(await request.read()))
        except web.HTTPRequestEntityTooLarge:
            return _json({"Error": f"the body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB"}, 413)
        except (Malformed, web.RequestPayloadError, ConnectionError) as error:
            return _json({"Error": str(error)}, 400)
        except Exception as error:
            errors.inc()
            expected = isinstance(error, Unavailable | ClaimMissing | ApiError)
            if not isinstance(error, Unavailable):
                log.warning("verb failed", verb=verb, cause=str(error), exc_info=not expected)
            reply = {"Error": str(error) if expected else "dra-extender failed: see its log"}
            reply = reply if instead is None else instead
        response = _json(reply)
        duration.observe(time.perf_counter() - began)
        return response

    return web.post(f"/{verb}", handle)


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")
