"""Acts: serves the scheduler, follows the API server and writes to it."""

import policy  # noqa: F401  Its import hook keeps our former module names working too.
