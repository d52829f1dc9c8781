"""Runs our commands in forks of a process that has imported them, which saves over a second of processor time each.

The packaging tests start the real program.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing import forkserver
from unittest import mock

from extender.sandbox import processes
from extender.sandbox.processes import Process

COMMAND = [sys.executable, "-P", "-m", "extender"]
_CONTEXT = multiprocessing.get_context("forkserver")
# Not `main`, which notes when the process started.
_CONTEXT.set_forkserver_preload(["extender.cli.serve", "extender.cli.webhook", "extender.cli.live", __name__])

CONSTANTS = {}
"""Values to set in each new fork, by dotted name."""


class Child:
    """The parts of a Popen that the tests use."""

    def __init__(self, args, stdout, stderr):
        arguments = (list(map(str, args)), stdout, stderr, dict(os.environ), CONSTANTS)
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(COMMAND, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


class ForkedProcess(Process):
    def start(self):
        self.log.touch()
        self.child = Child(self.argv[len(COMMAND) :], self.log, self.log)


def _run(args, stdout, stderr, environment, constants):
    # The server ends with the test run unless a child keeps this open, and we end with the server.
    os.close(forkserver._forkserver._forkserver_alive_fd)
    processes._die_with_parent()
    os.setsid()
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    for name, value in constants.items():
        mock.patch(name, value).start()

    from extender.cli.main import main

    main(args, "dra-extender")
