"""Reads a request too large to parse in one piece, and writes its reply, in memory close to its own size.

Parsed JSON takes up to forty times the room of its text. So the nodes in such a request stay encoded, and
nothing larger than the API server would store is ever parsed at once.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

import orjson
from aiohttp import StreamReader, web

from extender.pacing import Pacer
from extender.verbs import wire
from extender.verbs.wire import EncodedNode, LargeBody, TooLarge
from policy.model import fields
from policy.model.fields import Json, Malformed

MAX_BYTES = 256 * 2**20
"""Room for 5,000 whole nodes of 50 KiB each."""
SMALL_BYTES = 2**20
"""A body up to this size is parsed in one piece."""
MAX_PART_BYTES = 4 * 2**20
"""For the pod, the list of names, one node, or one node's victims."""
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLarge(f"the body is larger than the limit of {MAX_BYTES // 2**20} MiB")


async def read_up_to(stream: StreamReader, size: int) -> bytes:
    """Less only at the end of the stream."""
    chunks = []
    while size > 0 and (chunk := await stream.read(size)):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


async def read_large(stream: StreamReader, head: bytes) -> LargeBody:
    """`head` has been read from the stream already."""
    scanner = _Scanner(stream, head)
    envelope: Json = {}
    async for name in scanner.members():
        key = wire.KEYS.get(name.lower())
        if key == "Nodes" and await scanner.peek() == "{":
            envelope[key] = await _read_nodes(scanner)
        elif key in ("NodeNameToVictims", "NodeNameToMetaVictims") and await scanner.peek() == "{":
            envelope[key] = await _read_victims(scanner)
        else:
            _, encoded = await scanner.value()
            envelope |= {key: wire.decode(encoded)} if key else {}
    if await scanner.peek():
        raise Malformed("the body is not valid JSON: it goes on after its object")
    return LargeBody(envelope, scanner.size)


async def _read_nodes(scanner: "_Scanner") -> Json:
    items: list[Json] = []
    async for name in scanner.members():
        if name != "items" or await scanner.peek() != "[":
            await scanner.value()
            continue
        async for _ in scanner.elements():
            node, encoded = await scanner.value()
            if not isinstance(node, dict):
                raise fields.unexpected("items", "a list of objects", node)
            items.append(EncodedNode(wire.checked_name(fields.section(node, "metadata"), "name"), encoded))
            wire.check_count(len(items))
    return {"items": items}


async def _read_victims(scanner: "_Scanner") -> Json:
    """Keeps only the UIDs."""
    found, kept = {}, 0
    async for name in scanner.members():
        node = wire.checked_name({"node": name}, "node")
        victims = found[node] = wire.parse_victims(fields.section({node: (await scanner.value())[0]}, node))
        for uid in victims.uids:
            wire.checked_name({"UID": uid}, "UID")
        wire.check_count(kept := kept + 1 + len(victims.uids))
    return fields.section(wire.preempt_reply(found), "NodeNameToMetaVictims")


async def write_nodes(request: web.Request, reply: Json) -> web.StreamResponse:
    """Sends a reply to filter that holds encoded nodes, one at a time.

    If it is cancelled, it closes the connection: the status has gone out, and the caller would wait for the rest.
    """
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    nodes = reply.pop("Nodes")["items"]
    try:
        await response.prepare(request)
        await response.write(orjson.dumps(reply)[:-1] + b',"Nodes":{"items":[')
        for index, node in enumerate(nodes):
            await response.write(b"," * bool(index) + node.encoded)
        await response.write_eof(b"]}}")
    except asyncio.CancelledError:
        if request.transport:
            request.transport.abort()
        raise
    return response


class _Scanner:
    """Walks JSON through a window that holds at least MAX_PART_BYTES past the current place.

    The window is decoded as Latin-1, which keeps the structure and one character for each byte.
    """

    def __init__(self, stream: StreamReader, head: bytes) -> None:
        self.size = 0
        self._stream, self._window, self._at, self._ended = stream, "", 0, False
        self._pacer = Pacer(rest=0)
        self._append(head)

    async def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        await self._pacer.yield_if_due()
        while True:
            space = _SPACE.match(self._window, self._at)
            self._at = space.end() if space else self._at
            if self._ended or len(self._window) - self._at >= MAX_PART_BYTES:
                return self._window[self._at : self._at + 1]
            self._append(more := await read_up_to(self._stream, MAX_PART_BYTES))
            self._ended = len(more) < MAX_PART_BYTES

    async def value(self) -> tuple[Any, bytes]:
        """The next value, and its text."""
        await self.peek()
        try:
            value, end = _DECODER.raw_decode(self._window, self._at)
        except (ValueError, RecursionError) as error:
            if self._ended:
                raise Malformed(f"the body is not valid JSON: {getattr(error, 'msg', 'it nests too deeply')}") from None
            value, end = None, len(self._window)
        if end - self._at >= MAX_PART_BYTES:
            raise TooLarge(f"a part of the body is not valid JSON of at most {MAX_PART_BYTES // 2**20} MiB")
        encoded, self._at = self._window[self._at : end].encode("latin-1"), end
        return value, encoded

    async def members(self) -> AsyncIterator[str]:
        """The keys of an object. The caller reads each value."""
        async for _ in self._parts("{", "}"):
            key, _ = await self.value()
            if not isinstance(key, str):
                raise fields.unexpected("a key", "a string", key)
            await self._expect(":")
            yield key

    def elements(self) -> AsyncIterator[None]:
        """A turn for each element of an array. The caller reads it."""
        return self._parts("[", "]")

    async def _parts(self, opening: str, closing: str) -> AsyncIterator[None]:
        await self._expect(opening)
        count = 0
        while await self.peek() != closing:
            if count:
                await self._expect(",")
            wire.check_count(count := count + 1)
            yield
        self._at += 1

    async def _expect(self, character: str) -> None:
        if await self.peek() != character:
            raise Malformed(f"the body is not valid JSON: expected {character!r}")
        self._at += 1

    def _append(self, more: bytes) -> None:
        self.size += len(more)
        check_size(self.size)
        if fields.is_too_dense(more):
            raise TooLarge("the body holds far more JSON values than nodes and pods of its size would")
        self._window, self._at = self._window[self._at :] + more.decode("latin-1"), 0
