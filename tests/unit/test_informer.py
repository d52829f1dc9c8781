"""When a relist counts as contact, and when it is over, on a fake clock."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from extender.cache.store import Store
from extender.kube import informer, readiness
from extender.kube.informer import Informer
from extender.sandbox import objects
from policy.model import kinds

PAGES = 4


class SlowServer:
    """Each page takes 25 s, so a list outlasts `STALE_SECONDS`. `events` is what the next watch shows.

    Two pages must not outlast it: the next is fetched, and moves the clock, while the last may still be applied.
    """

    def __init__(self):
        self.now, self.events, self.problems = 0, [], []
        self.relist_turn = asyncio.Lock()
        self.informer = Informer(self, kinds.NODE, Store(), lambda: "/nodes")
        self.readiness = readiness.Readiness([self.informer], caught_up=0)

    async def fetch(self, method, where, body, query, *_):
        page = int(query.get("continue", 0)) + 1
        self.now += 25
        self.problems.append(self.readiness.problem())
        metadata = {"resourceVersion": "1", "continue": str(page) if page < PAGES else ""}
        return json.dumps({"metadata": metadata, "items": [objects.node(f"n{page}")]}).encode()

    @asynccontextmanager
    async def lines(self, where, query, seconds):
        async def stream():
            for kind in self.events:
                yield json.dumps({"type": kind, "object": objects.node("n1")}).encode()
            self.now += query["timeoutSeconds"]

        yield stream()


@pytest.fixture
def server(monkeypatch):
    server = SlowServer()
    for module in (informer, readiness):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: server.now))
    return server


async def test_the_pages_of_a_relist_keep_the_cache_fresh_and_those_of_a_first_list_do_not(server):
    await server.informer._list("/nodes")
    assert server.problems == ["dra-extender is still reading the cluster"] * PAGES
    assert server.readiness.relisting() == []
    await server.informer._list("/nodes")
    assert server.problems[PAGES:] == [""] * PAGES
    server.now += readiness.STALE_SECONDS + 1
    assert "stale" in server.readiness.problem()


@pytest.mark.parametrize("last", [["MODIFIED", "BOOKMARK"], []], ids=["bookmark", "silence"])
async def test_a_relist_is_over_only_when_the_watch_has_nothing_left_to_make_up(server, last):
    for _ in range(2):
        await server.informer._list("/nodes")
    server.events = ["MODIFIED"]
    await server.informer._cycle(30)
    assert server.readiness.relisting() == [kinds.NODE]
    server.events = last
    await server.informer._cycle(30)
    assert server.readiness.relisting() == []
