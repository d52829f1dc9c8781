"""Child processes that never outlive us, and free ports for them."""

import ctypes
import random
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from extender.sandbox.binaries import SandboxError

_PORTS = range(20_000, 32_000)
"""Below the ephemeral range, so that no outgoing connection takes one before its server does."""
_PR_SET_PDEATHSIG = 1
_PRCTL = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_START_SECONDS = 120


def claim_port() -> tuple[int, socket.socket]:
    """A free TCP port, and a UDP socket of the same number that keeps other sandboxes off it until closed."""
    for port in random.SystemRandom().sample(_PORTS, 200):
        marker = socket.socket(type=socket.SOCK_DGRAM)
        try:
            marker.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            marker.close()
        else:
            return port, marker
    raise SandboxError("found no free port on loopback")


def _die_with_parent() -> None:
    if _PRCTL:
        _PRCTL(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Process:
    """A child process with a log file. It can be killed and started again."""

    def __init__(self, argv: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.argv, self.log, self._env = list(argv), log, env
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as output:
            # In a session of its own, so that Ctrl-C reaches only us and we stop things in order.
            self.child = subprocess.Popen(
                self.argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._env,
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def wait_for(self, url: str, context: ssl.SSLContext | None = None, seconds: float = _START_SECONDS) -> None:
        """Until the URL answers 200."""
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        deadline = time.monotonic() + seconds
        while self.child.poll() is None and time.monotonic() < deadline:
            try:
                opener.open(url, timeout=5).close()
            except OSError:
                time.sleep(0.1)
            else:
                return
        last = " | ".join(self.log.read_text(errors="replace").strip().splitlines()[-3:])
        raise SandboxError(f"{self.log.stem} did not start: {last}")
