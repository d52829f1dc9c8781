"""Each worker keeps one control plane for each set of gates, and empties it between tests."""

from contextlib import ExitStack, asynccontextmanager

import pytest

from extender.kube import api as calls
from tests.support.sandbox import SandboxCluster, new_sandbox


@pytest.fixture(scope="session")
def sandboxes():
    with ExitStack() as stack:
        yield {}, stack


@asynccontextmanager
async def _connected(sandbox, new, wipe):
    async with calls.connect(str(sandbox.kubeconfig)) as api:
        cluster = SandboxCluster(api, sandbox)
        if new:
            await cluster.install_permissions()
        try:
            yield cluster
        finally:
            try:
                await cluster.close()
            finally:
                if wipe:
                    await cluster.wipe()


def _profile(request):
    marker = request.node.get_closest_marker("gates")
    return marker.args[0] if marker else "default"


@pytest.fixture
async def cluster(request, sandboxes):
    running, stack = sandboxes
    profile = _profile(request)
    if new := profile not in running:
        running[profile] = stack.enter_context(new_sandbox(profile))
    async with _connected(running[profile], new, wipe=True) as cluster:
        yield cluster


@pytest.fixture
async def own_cluster(request):
    """For tests that harm their control plane, or leave too much in it."""
    with new_sandbox(_profile(request)) as sandbox:
        async with _connected(sandbox, new=True, wipe=False) as cluster:
            yield cluster
