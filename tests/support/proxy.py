"""A proxy in front of the real API server, which injects faults and rewrites what passes through."""

import asyncio
import json
import re
import ssl
from dataclasses import dataclass

import aiohttp
from aiohttp import web


@dataclass
class Rule:
    method: str
    pattern: str
    action: object
    times: float
    hits: int = 0


def status(code, **headers):
    """Answers without asking the server."""

    async def action(request, forward):
        body = {"kind": "Status", "code": code, "message": f"injected {code}"}
        return web.json_response(body, status=code, headers=headers)

    return action


def delay(seconds):
    async def action(request, forward):
        await asyncio.sleep(seconds)
        return await forward()

    return action


def held_until(event):
    async def action(request, forward):
        await event.wait()
        return await forward()

    return action


async def lose_request(request, forward):
    request.transport.abort()
    return web.Response()


async def lose_reply(request, forward):
    await forward()
    return await lose_request(request, forward)


class Proxy:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.rules = []
        self.calls = []
        self.rewrite_request = None
        self.rewrite_object = None
        self._watches = {}
        self._paused = {}

    async def start(self):
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self.sandbox.ca), limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=2**21)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        port = self.sandbox.port()
        await web.TCPSite(self._runner, "127.0.0.1", port).start()
        self.url = f"http://127.0.0.1:{port}"
        port, context = self.sandbox.port(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.sandbox.authority.issue_cert("127.0.0.1").configure_cert(context)
        await web.TCPSite(self._runner, "127.0.0.1", port, ssl_context=context).start()
        self.tls_url = f"https://127.0.0.1:{port}"

    async def stop(self):
        await self._runner.cleanup()
        await self._session.close()

    def on(self, method, pattern, action, times=1):
        self.rules.append(rule := Rule(method, pattern, action, times))
        return rule

    def count(self, method, pattern):
        return sum(m == method and bool(re.search(pattern, path)) for m, path, _ in self.calls)

    def writes(self):
        return [(m, path) for m, path, _ in self.calls if m != "GET" and "selfsubjectaccessreviews" not in path]

    def pause(self, plural):
        """Watches of this kind go silent, and lose nothing."""
        self._paused[plural] = asyncio.Event()

    def resume(self, plural):
        self._paused.pop(plural).set()

    def cut(self, plural):
        for request in list(self._watches.values()):
            if request.path.endswith(f"/{plural}") and request.transport:
                request.transport.abort()

    async def _handle(self, request):
        body = await request.read()
        self.calls.append((request.method, request.path_qs, body))
        for rule in self.rules:
            if rule.hits < rule.times and rule.method == request.method and re.search(rule.pattern, request.path_qs):
                rule.hits += 1
                return await rule.action(request, lambda: self._forward(request, body))
        return await self._forward(request, body)

    async def _forward(self, request, body):
        if self.rewrite_request and isinstance(body := self.rewrite_request(request, body), web.Response):
            return body
        headers = {key: request.headers[key] for key in ("Authorization", "Content-Type") if key in request.headers}
        url = self.sandbox.url + request.path_qs
        try:
            async with self._session.request(request.method, url, data=body, headers=headers) as upstream:
                if request.query.get("watch") and upstream.ok:
                    return await self._stream(request, upstream)
                document = await upstream.json(content_type=None)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.abort()
            return web.Response()
        for obj in document.get("items") or [document] if self.rewrite_object else ():
            self.rewrite_object(obj)
        return web.json_response(document, status=upstream.status)

    async def _stream(self, request, upstream):
        response = web.StreamResponse()
        await response.prepare(request)
        self._watches[id(request)] = request
        try:
            async for line in upstream.content:
                await self._unpaused(request)
                event = json.loads(line)
                if self.rewrite_object:
                    self.rewrite_object(event["object"])
                await response.write(json.dumps(event).encode() + b"\n")
            await self._unpaused(request)
        finally:
            del self._watches[id(request)]
        return response

    async def _unpaused(self, request):
        if pause := self._paused.get(request.path.rpartition("/")[2]):
            await pause.wait()
