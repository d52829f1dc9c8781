"""Raw JSON calls to the API server."""

import asyncio
import json
import re
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import aiohttp_socks
import orjson
from multidict import CIMultiDict

from extender import faults
from extender.kube import credentials, proxies
from extender.kube.credentials import Credentials, CredentialsError
from extender.kube.errors import ApiError
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind

JSON = "application/json"
MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
CALL_SECONDS = 10.0
REFRESH_SECONDS = 30
_RELOAD_GAP_SECONDS = 1
_MAX_DEPTH = 100
_MAX_THROTTLED = 10
_PROXY_ERRORS = (aiohttp_socks.ProxyError, aiohttp_socks.ProxyConnectionError, aiohttp_socks.ProxyTimeoutError)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)*+(?:([\[{])|([\]}])|\Z)', re.DOTALL)

_quote = lru_cache(256)(partial(quote, safe=""))

Query = dict[str, str | int]


def path(kind: Kind, namespace: str = "", name: str = "", subresource: str = "") -> str:
    parts = ["apis", kind.group] if kind.group else ["api"]
    parts += [kind.version, *(["namespaces", namespace] if namespace else []), kind.plural, name, subresource]
    if {".", ".."} & {namespace, name}:
        raise ApiError(404, f"no {kind.name} can be called {namespace}/{name}")
    return "/" + "/".join([_quote(part) for part in parts if part])


class Api:
    """A connection to the API server.

    Every failure is an `ApiError`. A call is made again after reloading refused credentials, and after a 429 that
    says how long to wait. A server that has its own deadlines turns that off, for all but a list's later pages.
    """

    def __init__(self, found: Credentials) -> None:
        self._credentials = found
        self._configuration: Any = found.configuration
        self._configuration.connection_pool_maxsize = 0  # Slow binds must not starve the others.
        self._client: Any = proxies.Client(self._configuration)
        self.waits_when_throttled = True
        self.relist_turn = asyncio.Lock()
        """Lets one kind at a time work on a page, as a verb would otherwise wait for a slice of each."""
        self._reloading = asyncio.Lock()
        self._reloaded = 0.0

    @property
    def namespace(self) -> str:
        return self._credentials.namespace

    async def get(self, where: str, query: Query | None = None) -> Json:
        return await self.call("GET", where, query=query)

    async def find(self, where: str) -> Json | None:
        try:
            return await self.get(where)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def post(self, where: str, body: Json) -> Json:
        return await self.call("POST", where, body)

    async def patch(self, where: str, body: Json, content_type: str = MERGE) -> Json:
        return await self.call("PATCH", where, body, content_type=content_type)

    async def call(
        self,
        method: str,
        where: str,
        body: Json | None = None,
        query: Query | None = None,
        content_type: str = JSON,
        seconds: float = CALL_SECONDS,
    ) -> Json:
        return decode(await self.fetch(method, where, body, query, content_type, seconds))

    async def fetch(
        self,
        method: str,
        where: str,
        body: Json | None,
        query: Query | None,
        content_type: str,
        seconds: float,
    ) -> bytes:
        with self._translated():
            async with await self._send(method, where, body, query, content_type, seconds) as response:
                return await response.read()

    @asynccontextmanager
    async def lines(self, where: str, query: Query, seconds: float) -> AsyncIterator[AsyncIterator[bytes]]:
        with self._translated():
            async with await self._send("GET", where, None, query, JSON, seconds) as response:
                yield _lines(response.content)

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            # They may be caught in mid-rotation, when the old ones still work.
            with faults.logged("could not refresh the credentials"), suppress(CredentialsError, OSError):
                await self._credentials.refresh()
                self._load_certificate()

    async def close(self) -> None:
        await self._client.close()

    async def _send(
        self,
        method: str,
        where: str,
        body: Json | None,
        query: Query | None,
        content_type: str,
        seconds: float,
    ) -> aiohttp.ClientResponse:
        url = f"{self._configuration.host}{where}{'?' + urlencode(query) if query else ''}"
        timeout = aiohttp.ClientTimeout(total=seconds, ceil_threshold=3600)
        waits = self.waits_when_throttled or "continue" in (query or ())
        reloaded, chances = False, _MAX_THROTTLED if waits and not where.endswith("/eviction") else 0
        while True:
            headers = CIMultiDict({"Content-Type": content_type, "Accept": JSON, "User-Agent": "dra-extender"})
            headers.extend(self._credentials.impersonation)
            if token := self._configuration.api_key.get("BearerToken"):
                headers["Authorization"] = token.strip()
            answer = await self._client.request(method, url, headers, body, _request_timeout=timeout)
            response: aiohttp.ClientResponse = answer.response
            if response.status < 300:
                return response
            error = ApiError.from_answer(response.status, await response.read(), response.headers.get("Retry-After"))
            if error.status == 429 and 0 < error.retry_after <= seconds and chances:
                chances -= 1
                await asyncio.sleep(error.retry_after)
            elif error.status == 401 and not reloaded:
                reloaded = True
                await self._reload()
            else:
                raise error

    async def _reload(self) -> None:
        async with self._reloading:
            if time.monotonic() - self._reloaded > _RELOAD_GAP_SECONDS:
                with suppress(CredentialsError, OSError):
                    await self._credentials.load()
                    self._load_certificate()
                self._reloaded = time.monotonic()

    def _load_certificate(self) -> None:
        if self._configuration.cert_file:
            self._client.ssl_context.load_cert_chain(self._configuration.cert_file, self._configuration.key_file)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        host = self._configuration.host
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, *_PROXY_ERRORS) as error:
            raise ApiError(0, f"cannot reach the API server at {host}: {error}", sent=False) from None
        except TimeoutError:
            raise ApiError(0, f"the API server at {host} did not answer in time") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # Not the error's own text, which can list the request's headers.
            raise ApiError(0, f"lost the connection to the API server at {host} ({type(error).__name__})") from None


@contextmanager
def parsing(subject: str) -> Iterator[None]:
    """An object of the API server's that we cannot parse is a failed call, and no fault of our own caller."""
    try:
        yield
    except Malformed as error:
        raise ApiError(0, f"{subject} cannot be read: {error}") from None


async def _lines(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The stream's own iterator fails on a line of 4 MiB, and a pod's JSON can be larger."""
    parts: list[bytes] = []
    async for chunk in stream.iter_any():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join((*parts, end)) if parts else end
            parts = []
        parts += [rest] if rest else []


def decode(content: bytes) -> Json:
    """A claim's opaque parameters may be JSON that orjson refuses: deeply nested, or with half a surrogate pair.

    One such object must not cost us the page or the watch that it comes in.
    """
    document = None
    try:
        document = orjson.loads(content)
    except orjson.JSONDecodeError:
        with suppress(ValueError):
            document = json.loads(_without_deep_values(content).decode(errors="replace"))
    if not isinstance(document, dict):
        raise ApiError(0, "the API server's answer is not a JSON object")
    return document


def _without_deep_values(content: bytes) -> bytes:
    kept, start, depth = [], 0, 0
    for token in _UP_TO_BRACKET.finditer(content):
        depth += 1 if token[1] else -1 if token[2] else 0
        if token[1] and depth == _MAX_DEPTH + 1:
            kept.append(content[start : token.start(1)] + b"null")
            start = len(content)
        elif token[2] and depth == _MAX_DEPTH:
            start = token.end()
    return b"".join((*kept, content[start:]))


@asynccontextmanager
async def connect(kubeconfig: str | None, context: str | None = None) -> AsyncIterator[Api]:
    try:
        api = Api(await credentials.find(kubeconfig, context))
    except CredentialsError as error:
        raise ApiError(0, str(error), sent=False) from None
    except (ssl.SSLError, OSError) as error:
        raise ApiError(0, f"cannot load the kubeconfig's certificates: {error}", sent=False) from None
    try:
        yield api
    finally:
        await api.close()
