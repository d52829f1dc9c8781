import pytest

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    config.addinivalue_line("markers", "gates(profile): the feature gates of the test's control plane")
