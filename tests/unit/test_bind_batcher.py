import asyncio
from types import SimpleNamespace

import pytest

from extender.verbs import bind_batcher
from tests.support.simulation import Simulation


@pytest.fixture
def gathering(monkeypatch):
    monkeypatch.setattr(bind_batcher, "GATHER_SECONDS", 3600)
    monkeypatch.setattr(bind_batcher, "_BACKLOG_SECONDS", 3600)
    return bind_batcher.BindBatcher()


async def have_left(*binds):
    for _ in range(3):
        await asyncio.sleep(0)
    return [bind.done() for bind in binds]


async def test_a_bind_waits_for_nothing_without_a_backlog(gathering):
    assert await have_left(asyncio.create_task(gathering.join())) == [True]


async def test_a_waiting_filter_lets_every_bind_go(gathering):
    gathering.note_backlog()
    before = asyncio.create_task(gathering.join())
    assert await have_left(before) == [False]
    with gathering.flushing():
        assert await have_left(before, asyncio.create_task(gathering.join())) == [True, True]
    after = asyncio.create_task(gathering.join())
    assert await have_left(after) == [False]
    after.cancel()


async def test_a_bind_leaves_with_the_one_that_was_waiting(gathering, monkeypatch):
    gathering.note_backlog()
    monkeypatch.setattr(bind_batcher, "GATHER_SECONDS", 0.05)
    first = asyncio.create_task(gathering.join())
    await asyncio.sleep(0)
    monkeypatch.setattr(bind_batcher, "GATHER_SECONDS", 3600)
    await gathering.join()
    assert await have_left(first) == [True]


async def test_binds_are_held_while_filters_come_and_leave_when_they_stop(gathering, monkeypatch):
    now = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(bind_batcher, "time", now)
    monkeypatch.setattr(bind_batcher, "_QUIET_SECONDS", 0.001)
    gathering.note_backlog()
    bind = asyncio.create_task(gathering.join())
    await asyncio.sleep(0.02)
    assert not bind.done()
    now.monotonic = lambda: 0.002
    await asyncio.wait_for(bind, 60)


async def test_a_full_batch_leaves_at_once(gathering):
    gathering.note_backlog()
    binds = [asyncio.create_task(gathering.join()) for _ in range(bind_batcher.MAX_BINDS - 1)]
    assert not any(await have_left(*binds))
    binds += [asyncio.create_task(gathering.join()) for _ in range(2)]
    assert await have_left(*binds) == [True] * bind_batcher.MAX_BINDS + [False]
    binds[-1].cancel()


@pytest.mark.parametrize(("to_come", "gathers"), [(8, True), (7, False)])
async def test_binds_are_gathered_only_while_enough_pods_are_to_come(gathering, to_come, gathers):
    sim = Simulation()
    sim.context.batcher = gathering
    sim.add_node("n1")
    for n in range(to_come + 1):
        sim.add_pending(f"p{n}", 1)
    gathering.note_backlog()
    earlier, last = asyncio.create_task(gathering.join()), asyncio.create_task(sim.bind("p0", "n1"))
    await have_left()
    assert await have_left(earlier) == [not gathers]
    with gathering.flushing():
        assert await last == ""
