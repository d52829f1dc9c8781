"""The webhook's HTTP application."""

import time

import orjson
from aiohttp import web

from extender.kube import api as calls
from extender.kube.errors import ApiError
from extender.webhook.mutate import Mutator
from policy.model import fields
from policy.model.fields import Malformed
from policy.model.text import printable

MAX_BODY_BYTES = 4 * 2**20
"""The API server takes no request over 3 MiB. It admits a pod unchanged when we refuse the review."""


def mutating_app(mutator: Mutator) -> web.Application:
    async def mutate(request: web.Request) -> web.Response:
        began = time.perf_counter()
        body = await request.read()
        if fields.is_too_dense(body):
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(body), text="it holds far more values than a pod")
        try:
            review = await mutator.review(calls.decode(body))
        except ApiError:
            raise web.HTTPBadRequest(text="the body is not a JSON object") from None
        except Malformed as error:
            raise web.HTTPBadRequest(text=printable(f"not an AdmissionReview: {error}")) from None
        mutator.metrics.duration.observe(time.perf_counter() - began)
        return web.Response(body=orjson.dumps(review), content_type="application/json")

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/mutate", mutate)
    return app
