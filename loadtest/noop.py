"""The least that an extender or a webhook can cost: it returns every node, scores none, binds, and changes no pod."""

import asyncio
import ssl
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

    reviews = 0

    async def mutate(request: web.Request) -> web.Response:
        nonlocal reviews
        reviews += 1
        response = {"uid": orjson.loads(await request.read())["request"]["uid"], "allowed": True}
        return _reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(text=f"dra_extender_webhook_admissions_total {reviews}")

    app = web.Application()
    app.add_routes([web.post("/mutate", mutate), web.get("/metrics", metrics)])
    app.add_routes([web.post("/filter", filter_nodes), web.post("/prioritize", prioritize), web.post("/bind", bind)])
    app.router.add_get("/readyz", readyz)
    return app


async def serve(kubeconfig: str, port: str, tls_port: str = "", pem: str = "") -> None:
    runner = web.AppRunner(await application(kubeconfig), access_log=None)
    await runner.setup()
    if tls_port:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(pem)
        await web.TCPSite(runner, "127.0.0.1", int(tls_port), ssl_context=context).start()
    await web.TCPSite(runner, "127.0.0.1", int(port)).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
