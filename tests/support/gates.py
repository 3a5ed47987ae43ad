"""Letting a test decide when a job's script goes on, and seeing what it started."""

import shlex
from contextlib import suppress

import psutil

from tests.support.waiting import wait_until


class Gate:
    """`script` marks that it got there, then waits until the gate is opened."""

    def __init__(self, folder, name="gate"):
        self._marks = folder / f"{name}.marks"
        self._opened = folder / f"{name}.open"
        marks, opened = shlex.quote(str(self._marks)), shlex.quote(str(self._opened))
        self.script = f"echo $$ >> {marks}; until [ -e {opened} ]; do sleep 0.05; done"

    @property
    def pids(self):
        """Of each shell that has reached it."""
        return list(map(int, self._marks.read_text().split())) if self._marks.exists() else []

    def wait_until_reached(self, times=1):
        wait_until(lambda: len(self.pids) >= times, f"the gate to be reached {times} times")

    def open(self):
        self._opened.touch()


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
