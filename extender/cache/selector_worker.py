"""Evaluates claims' and classes' selectors in another process, so that none can hold up a verb."""

import socket
import subprocess
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from multiprocessing.connection import Connection

import structlog
from cachetools import FIFOCache, LRUCache

from policy.devices import selectors
from policy.devices.pools import Expired, OutOfTime
from policy.devices.selectors import Answer
from policy.model.slices import Device

MAX_SELECTORS = 512
_MAX_ANSWERS = 2048
_DEVICES_PER_REQUEST = 16
"""Few enough for a request to fit the socket's buffer, so that sending never blocks."""
_POLL_SECONDS = 0.001
_START_SECONDS = 60

log = structlog.get_logger()


@dataclass(slots=True)
class _Selector:
    """What the worker has told us about one expression."""

    expression: str
    usable: bool | None = None
    """None until it has been compiled. False if it does not compile, or has passed a limit."""
    reads: selectors.Reads = None
    answers: FIFOCache[Hashable, Answer] = field(default_factory=lambda: FIFOCache(_MAX_ANSWERS))


class SelectorWorker:
    """The extender's end of `selector_process`. It asks only about devices unlike any that it has asked about.

    A caller waits no longer than its deadline. The request then stays open, and the next caller collects the reply.
    """

    def __init__(self) -> None:
        self._selectors: LRUCache[str, _Selector] = LRUCache(MAX_SELECTORS)
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._awaited: tuple[_Selector | None, list[Hashable]] | None = None
        """The subject of the open request. The greeting at start has no selector."""

    def start(self) -> Connection:
        """Does not wait for the process to be ready."""
        if not self._connection:
            ours, theirs = socket.socketpair()
            with theirs:
                argv = [sys.executable, "-P", "-m", "extender.cache.selector_process"]
                self._process = subprocess.Popen(
                    argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
            self._connection, self._awaited = Connection(ours.detach()), (None, [])
        return self._connection

    def wait_until_started(self) -> None:
        self.start().poll(_START_SECONDS)

    def match(self, expressions: Sequence[str], devices: Sequence[Device], expired: Expired) -> list[Answer]:
        """A `pools.Match`."""
        answers: list[Answer] = [True] * len(devices)
        for expression in expressions:
            left = [index for index, answer in enumerate(answers) if answer in (True, None)]
            for index, matched in zip(
                left, self._answers(expression, [devices[i] for i in left], expired), strict=True
            ):
                answers[index] = selectors.then(answers[index], selectors.blame(expression, matched))
        return answers

    def _answers(self, expression: str, devices: list[Device], expired: Expired) -> list[Answer]:
        selector = self._selectors.get(expression) or self._selectors.setdefault(expression, _Selector(expression))
        while devices and selector.usable is None:
            self._ask(selector, {}, expired)
        keys = [selectors.answer_key(device, selector.reads) for device in devices]
        unknown = dict(zip(keys, devices, strict=True))
        known: dict[Hashable, Answer] = {}
        while selector.usable:
            known |= {key: selector.answers[key] for key in unknown if key in selector.answers}
            if not (unknown := {key: device for key, device in unknown.items() if key not in known}):
                return [known[key] for key in keys]
            self._ask(selector, dict(islice(unknown.items(), _DEVICES_PER_REQUEST)), expired)
        return [None] * len(devices)

    def _ask(self, selector: _Selector, devices: dict[Hashable, Device], expired: Expired) -> None:
        """Takes one reply: to the open request if there is one, else to this."""
        if expired():
            raise OutOfTime
        try:
            connection = self.start()
            if not self._awaited:
                connection.send((selector.expression, [selectors.reduced(d, selector.reads) for d in devices.values()]))
                self._awaited = (selector, list(devices))
            while not connection.poll(_POLL_SECONDS):
                if expired():
                    raise OutOfTime
            reply = connection.recv()
        except (EOFError, OSError) as error:
            self._stop(error)
            raise OutOfTime from None
        (subject, keys), self._awaited = self._awaited, None
        if subject and reply:
            subject.usable, subject.reads, answers = reply
            subject.answers.update(zip(keys, answers, strict=False))
        elif subject:
            subject.usable = False
            log.warning("a selector costs too much, so its forecasts are uncertain", selector=subject.expression[:200])

    def _stop(self, cause: Exception) -> None:
        log.error("the selector process has gone, and will be started again", cause=repr(cause))
        if self._connection:
            self._connection.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = self._connection = self._awaited = None


@cache
def shared() -> SelectorWorker:
    """This process's worker. It starts on first use, and ends when this process does."""
    return SelectorWorker()
