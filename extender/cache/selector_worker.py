"""Evaluates claims' and classes' selectors in another process, so that none can hold up a verb."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import NamedTuple

import structlog
from cachetools import FIFOCache, LRUCache, TTLCache

from extender.cache import selector_process
from policy.devices import selectors
from policy.devices.pools import Expired, Match, OutOfTime
from policy.devices.selectors import Answer
from policy.model.slices import Device

MAX_SELECTORS = 512
_MAX_ANSWERS = 2048
_DEVICES_PER_REQUEST = 16
"""Few enough for a request to fit the socket's buffer, so that sending never blocks."""
_POLL_SECONDS = 0.001
_START_SECONDS = 60
_MAX_CRASHES = 3
"""A selector that is being evaluated at so many ends of the process is taken to be their cause."""
_MAX_TENANTS = 1024
_WAITING_SECONDS = 0.25
"""A tenant that ran out of time keeps its place in the line for this long."""
_USAGE_SECONDS = 10
"""After so long without a request, the time that a tenant has used is forgotten."""
_HEAD_START_SECONDS = 0.02
"""Tenants whose times differ by less are equals, so ordinary selectors never wait for each other."""

log = structlog.get_logger()


@dataclass(slots=True)
class _Selector:
    """What the worker has told us about one expression."""

    expression: str
    usable: bool | None = None
    """None until it has been compiled. False if it does not compile, or has passed a limit."""
    reads: selectors.Reads = None
    answers: FIFOCache[Hashable, Answer] = field(default_factory=lambda: FIFOCache(_MAX_ANSWERS))
    crashes: int = 0


class Turns:
    """Shares the worker's time between tenants: of those that are waiting, the one that has used least goes next."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._waiting: TTLCache[str, None] = TTLCache(_MAX_TENANTS, _WAITING_SECONDS, clock)
        self._used: TTLCache[str, float] = TTLCache(_MAX_TENANTS, _USAGE_SECONDS, clock)

    def ask(self, tenant: str) -> bool:
        """Puts the tenant in the line, and says whether it is its turn."""
        self._waiting[tenant] = None
        least = min((self._used.get(other, 0) for other in self._waiting), default=0)
        return self._used.get(tenant, 0) <= least + _HEAD_START_SECONDS

    def charge(self, tenant: str, seconds: float) -> None:
        self._used[tenant] = self._used.get(tenant, 0) + seconds

    def leave(self, tenant: str) -> None:
        self._waiting.pop(tenant, None)


class _Request(NamedTuple):
    """What the worker has been asked. The greeting at its start has no selector."""

    selector: _Selector | None = None
    keys: Sequence[Hashable] = ()
    tenant: str = ""


class SelectorWorker:
    """The extender's end of `selector_process`. It asks only about devices unlike any that it has asked about.

    A caller waits no longer than its deadline. The request then stays open, and the next caller collects the reply.
    """

    def __init__(self) -> None:
        self._selectors: LRUCache[str, _Selector] = LRUCache(MAX_SELECTORS)
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._awaited: _Request | None = None
        self._turns = Turns()

    def start(self) -> Connection:
        """Does not wait for the process to be ready."""
        if not self._connection:
            ours, theirs = socket.socketpair()
            with theirs:
                argv = [sys.executable, "-P", "-m", "extender.cache.selector_process"]
                self._process = subprocess.Popen(
                    argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
            self._connection, self._awaited = Connection(ours.detach()), _Request()
        return self._connection

    def wait_until_started(self) -> None:
        self.start().poll(_START_SECONDS)

    def matcher(self, tenant: str) -> Match:
        """For the selectors of one namespace."""
        return partial(self.match, tenant=tenant)

    def match(
        self, expressions: Sequence[str], devices: Sequence[Device], expired: Expired, tenant: str = ""
    ) -> list[Answer]:
        """A `pools.Match`."""
        answers: list[Answer] = [True] * len(devices)
        for expression in expressions:
            if expired():
                raise OutOfTime
            left = [index for index, answer in enumerate(answers) if answer in (True, None)]
            for index, matched in zip(
                left, self._answers(expression, [devices[i] for i in left], expired, tenant), strict=True
            ):
                answers[index] = selectors.then(answers[index], selectors.blame(expression, matched))
        self._turns.leave(tenant)
        return answers

    def _answers(self, expression: str, devices: list[Device], expired: Expired, tenant: str) -> list[Answer]:
        selector = self._selectors.get(expression) or self._selectors.setdefault(expression, _Selector(expression))
        while devices and selector.usable is None:
            self._ask(selector, {}, expired, tenant)
        keys = [selectors.answer_key(device, selector.reads) for device in devices]
        unknown = dict(zip(keys, devices, strict=True))
        known: dict[Hashable, Answer] = {}
        while selector.usable:
            known |= {key: selector.answers[key] for key in unknown if key in selector.answers}
            if not (unknown := {key: device for key, device in unknown.items() if key not in known}):
                return [known[key] for key in keys]
            self._ask(selector, dict(islice(unknown.items(), _DEVICES_PER_REQUEST)), expired, tenant)
        return [None] * len(devices)

    def _ask(self, selector: _Selector, devices: dict[Hashable, Device], expired: Expired, tenant: str) -> None:
        """Takes one reply: to the open request if there is one, else to this."""
        try:
            connection = self.start()
            while not (self._awaited and connection.poll(_POLL_SECONDS)):
                has_turn = self._turns.ask(tenant)
                if expired():
                    raise OutOfTime
                if self._awaited:
                    continue
                if has_turn:
                    reduced = [selectors.reduced(device, selector.reads) for device in devices.values()]
                    connection.send((selector.expression, reduced))
                    self._awaited = _Request(selector, list(devices), tenant)
                else:
                    time.sleep(_POLL_SECONDS)
            reply = connection.recv()
        except (EOFError, OSError) as error:
            blamed = (self._awaited and self._awaited.selector) or selector
            blamed.crashes += 1
            if blamed.crashes >= _MAX_CRASHES:
                blamed.usable = False
            return self._stop(error)
        (subject, keys, asker), self._awaited = self._awaited, None
        if subject and reply:
            subject.usable, subject.reads, answers, seconds = reply
            subject.answers.update(zip(keys, answers, strict=False))
            self._turns.charge(asker, seconds)
        elif subject:
            subject.usable = False
            self._turns.charge(asker, selector_process.COMPILE_SECONDS)
            log.warning("a selector costs too much, so its forecasts are uncertain", selector=subject.expression[:200])
        return None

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
