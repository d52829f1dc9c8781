"""The least that an extender can cost: it returns every node, scores none, and binds."""

import sys

import orjson
import uvloop
from aiohttp import web

from extender.kube import api as calls
from extender.kube import credentials, pods


def _reply(document: object) -> web.Response:
    return web.Response(body=orjson.dumps(document), content_type="application/json")


async def application(kubeconfig: str) -> web.Application:
    api = calls.Api(await credentials.find(kubeconfig))

    async def filter_nodes(request: web.Request) -> web.Response:
        return _reply({"NodeNames": orjson.loads(await request.read())["NodeNames"], "Error": ""})

    async def prioritize(request: web.Request) -> web.Response:
        await request.read()
        return _reply([])

    async def bind(request: web.Request) -> web.Response:
        args = orjson.loads(await request.read())
        await pods.bind(api, args["PodNamespace"], args["PodName"], args["PodUID"], args["Node"])
        return _reply({"Error": ""})

    async def readyz(request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/filter", filter_nodes), web.post("/prioritize", prioritize), web.post("/bind", bind)])
    app.router.add_get("/readyz", readyz)
    return app


if __name__ == "__main__":
    _, kubeconfig, port = sys.argv
    web.run_app(
        application(kubeconfig), host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop()
    )
