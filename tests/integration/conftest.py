"""Each worker keeps one control plane for each set of gates, and empties it between tests."""

from contextlib import ExitStack, asynccontextmanager

import pytest

from extender.kube import api as calls
from tests.support.world import World, new_sandbox


@pytest.fixture(scope="session")
def sandboxes():
    with ExitStack() as stack:
        yield {}, stack


@asynccontextmanager
async def _world(sandbox, new, wipe):
    async with calls.connect(str(sandbox.kubeconfig)) as api:
        world = World(api, sandbox)
        if new:
            await world.found()
        try:
            yield world
        finally:
            try:
                await world.close()
            finally:
                if wipe:
                    await world.wipe()


def _profile(request):
    marker = request.node.get_closest_marker("gates")
    return marker.args[0] if marker else "default"


@pytest.fixture
async def world(request, sandboxes):
    running, stack = sandboxes
    profile = _profile(request)
    if new := profile not in running:
        running[profile] = stack.enter_context(new_sandbox(profile))
    async with _world(running[profile], new, wipe=True) as world:
        yield world


@pytest.fixture
async def own_world(request):
    """For tests that harm their control plane, or leave too much in it."""
    with new_sandbox(_profile(request)) as sandbox:
        async with _world(sandbox, new=True, wipe=False) as world:
            yield world
