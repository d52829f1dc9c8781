import os

import pytest

pytest.register_assert_rewrite("tests.support")

# Go's garbage collector takes a third of a control plane's processor time at its default.
os.environ.setdefault("GOGC", "400")
os.environ.setdefault("GOMEMLIMIT", "700MiB")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Linux shares the processor between sessions first, and each server has its own. In one session, the workers
        # and their proxies would get one server's share between them.
        os.setsid()
    config.addinivalue_line("markers", "gates(profile): the feature gates of the test's control plane")
    config.addinivalue_line(
        "markers", "long: it takes half a minute or more, so it starts in the first half of the run"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a control plane with gates go to one worker, in a row, so that it is started once."""
    for item in items:
        if (gates := item.get_closest_marker("gates")) and "own_cluster" not in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(gates.args[0]))
    # Long tests mostly wait. Spread among the first of the others, they leave no core idle, and none ends last.
    long = [item for item in items if item.get_closest_marker("long")]
    items[:] = sorted((item for item in items if item not in long), key=lambda item: item.path.parent.name == "unit")
    for n, item in enumerate(long):
        items.insert(n * 5, item)
