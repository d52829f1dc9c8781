import pytest

from tests.support.scenarios import *  # noqa: F403

pytestmark = pytest.mark.gates("health")


@pytest.fixture
async def cluster(cluster):
    await cluster.start()
    return cluster
