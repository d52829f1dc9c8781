from tests.support.scenarios import *  # noqa: F403
