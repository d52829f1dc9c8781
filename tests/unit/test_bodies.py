"""A large request means what it would if it were parsed in one piece."""

import asyncio
import io
import json
from unittest.mock import Mock

import aiohttp
import pytest

from extender.sandbox import objects
from extender.verbs import app, bodies, wire
from extender.verbs.bind import Binder
from policy.model.fields import Malformed
from tests.support.simulation import Simulation

POD = objects.pod("p", 1, labels={"note": 'é☃ "}{'})
NODES = {"metadata": {}, "items": [objects.node(f"n{n}", labels={"note": "☃]," * 90}) for n in range(40)]}
VICTIMS = {f"n{n}": {"Pods": [{"metadata": {"uid": f"u{n}"}}], "NumPDBViolations": n} for n in range(99)}


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_PART_BYTES", 2000)


async def read(body):
    stream = asyncio.StreamReader()
    stream.feed_data(body[100:])
    stream.feed_eof()
    return await bodies.read_large(stream, body[:100])


@pytest.mark.parametrize("indent", [None, 1])
async def test_nodes_and_victims_read_the_same(indent):
    body = json.dumps(
        {"pod": POD, "x": [1], "NODES": NODES, "NodeNames": None}, indent=indent, ensure_ascii=False
    ).encode()
    large, small = wire.parse_args(await read(body)), wire.parse_args(body)
    assert (large.pod, large.names, large.size) == (small.pod, small.names, len(body))
    assert list(large.nodes_other_than({"n0"})) == list(small.nodes_other_than({"n0"}))
    assert [json.loads(node.encoded) for node in large.whole] == NODES["items"]
    body = json.dumps({"Pod": POD, "NodeNameToVictims": VICTIMS}, indent=indent).encode()
    assert wire.parse_preemption(await read(body)) == wire.parse_preemption(body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[]", "expected '{'"),
        (b'{"Nodes": {"items": [{"metadata": {"name": "n"}}', "expected ','"),
        (b'{"Nodes": {"items": [1]}}', "items: expected a list of objects"),
        (b'{"Nodes": {"items": [{}]}}', "name: expected a Kubernetes name"),
        (b'{"a": 1,}', "not valid JSON"),
        (b"{} {}", "it goes on"),
        (b'{"Pod": "' + b"x" * 9000 + b'"}', "a part of the body"),
        (b'{"Pod": ' + b"[" * 1500, "it nests too deeply"),
    ],
    ids=range(8),
)
async def test_a_bad_one_names_its_cause(body, cause):
    with pytest.raises(Malformed, match=cause):
        await read(body)


async def test_a_reply_that_runs_out_of_time_is_cut_off_and_the_next_is_served(aiohttp_client, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_PART_BYTES", 2**20)
    first, second = asyncio.timeout(None), asyncio.timeout(None)
    monkeypatch.setattr(app, "asyncio", Mock(wraps=asyncio, timeout=Mock(side_effect=[first, second])))
    context = Simulation().context
    client = await aiohttp_client(app.verbs_app(context, Binder(context), observing=False))
    nodes = [objects.node(f"n{n}", labels={"note": "x" * 2**19}) for n in range(48)]  # More than sockets buffer.
    body = json.dumps({"Pod": POD, "Nodes": {"items": nodes}}).encode()

    unread = await client.post("/filter", data=io.BytesIO(body))
    first.reschedule(0)
    following = await client.post("/filter", data=io.BytesIO(body))
    assert (await following.json())["Nodes"]["items"] == nodes
    with pytest.raises(aiohttp.ClientPayloadError):
        await unread.read()
