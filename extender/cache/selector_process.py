"""The program that evaluates tenants' CEL selectors. `selector_worker` runs it, and talks to it on standard input.

It forks a child to do the work. The kernel kills that child when one evaluation passes its limit of processor time,
and the allocator fails it past its limit of memory. The parent then reports it, and forks another in milliseconds.
If the child ends in any other way it may leave half a message behind, so the parent ends too, and is started afresh.
"""

import mmap
import os
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from multiprocessing.connection import Connection

from policy.devices import selectors
from policy.devices.selectors import Answer
from policy.model.slices import Device

EVALUATION_SECONDS = 0.1
"""Processor time, so a busy machine changes no answer. An ordinary selector takes a thousandth of it."""
COMPILE_SECONDS = 0.5
MEMORY_BYTES = 192 * 2**20
_REPLY_SECONDS = 0.005
"""A reply goes out once this has passed, with the answers so far."""

_compile = lru_cache(64)(selectors.compile_selector.__wrapped__)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _compile("quantity('1').isInteger()").matches(Device("", "", {}, {}))  # So that no child pays for the first use.
    connection = Connection(0)
    connection.send(None)
    evaluating = mmap.mmap(-1, 1)  # A flag that the child shares.
    while True:
        if not (child := os.fork()):
            _serve(connection, evaluating)
        killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (-signal.SIGKILL, -signal.SIGTERM)
        if killed or not evaluating[0]:
            return
        evaluating[0] = False
        connection.send(None)


def _serve(connection: Connection, evaluating: mmap.mmap) -> None:
    try:
        with suppress(ValueError, OSError):  # The limit may be lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        while True:
            request = connection.recv()
            evaluating[0] = True
            reply = _answer(*request)
            evaluating[0] = False
            connection.send(reply)
    finally:
        os._exit(0)


def _answer(expression: str, devices: list[Device]) -> tuple[bool, selectors.Reads, list[Answer], float]:
    """Whether the selector is usable, what it reads, its first answers, and the processor time that they took."""
    began = time.process_time()
    with _limited(COMPILE_SECONDS):
        program = _compile(expression)
    answers: list[Answer] = []
    until = time.monotonic() + _REPLY_SECONDS
    for device in devices:
        with _limited(EVALUATION_SECONDS):
            answers.append(program.evaluate(device))
        if time.monotonic() > until:
            break
    return not program.problem, program.reads, answers, time.process_time() - began


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    """SIGPROF has no handler, so it ends the process even inside the library's native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
