"""The probes, and the application that serves them with the metrics and nothing else."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4


def add_to(app: web.Application, unreadiness: Callable[[], str]) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        problem = unreadiness()
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    app.router.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app


def monitoring_app(unreadiness: Callable[[], str], scrape: Callable[[], Awaitable[bytes]]) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = add_to(web.Application(), unreadiness)
    app.router.add_get("/metrics", metrics)
    return app
