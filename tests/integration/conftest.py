"""Each worker keeps one control plane for each set of gates, and empties it between tests."""

from contextlib import ExitStack

import pytest

from tests.support.sandbox import connected, new_sandbox


@pytest.fixture(scope="session")
def sandboxes():
    with ExitStack() as stack:
        yield {}, stack


def _profile(request):
    marker = request.node.get_closest_marker("gates")
    return marker.args[0] if marker else "default"


@pytest.fixture
async def cluster(request, sandboxes):
    running, stack = sandboxes
    profile = _profile(request)
    if new := profile not in running:
        running[profile] = stack.enter_context(new_sandbox(profile))
    async with connected(running[profile], new, wipe=True) as cluster:
        yield cluster


@pytest.fixture
async def own_cluster(request):
    """For tests that harm their control plane, or leave too much in it."""
    with new_sandbox(_profile(request)) as sandbox:
        async with connected(sandbox, new=True, wipe=False) as cluster:
            yield cluster
