"""Each worker keeps one control plane, and empties it between tests. Even an idle one costs 3% of a core."""

from contextlib import ExitStack

import pytest

from tests.support import forking
from tests.support.sandbox import connected, new_sandbox


@pytest.fixture(scope="session")
def sandboxes():
    """The worker's control plane by its profile, and the stack that stops it."""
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
        stack.close()
        running.clear()
        running[profile] = stack.enter_context(new_sandbox(profile))
    async with connected(running[profile], new, wipe=True) as cluster:
        yield cluster


@pytest.fixture
async def own_cluster(request):
    """For tests that harm their control plane, or leave too much in it."""
    with new_sandbox(_profile(request)) as sandbox:
        async with connected(sandbox, new=True, wipe=False) as cluster:
            yield cluster


@pytest.fixture
def patient_filter(monkeypatch):
    """For tests of what a forecast decides. On a busy machine, a new selector's first answer can take over 50 ms."""
    monkeypatch.setitem(forking.CONSTANTS, "extender.verbs.filter.FORECAST_SECONDS", 10)


@pytest.fixture
def bookmarks(monkeypatch):
    """The API server cannot ask conda-forge's old etcd how far it has got, so have it say so unasked."""
    monkeypatch.setenv("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "500ms")
