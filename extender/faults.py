"""Keeps one bad object from ending a background task."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

log = structlog.get_logger()


@contextmanager
def logged(failure: str, **subject: str) -> Iterator[None]:
    """Logs whatever its block raises, and goes on. Each turn of a background task's loop runs in one."""
    try:
        yield
    except Exception as error:
        log.exception(failure, cause=str(error), **subject)
