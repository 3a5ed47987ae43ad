import os
import shutil
import subprocess

import pytest


class Gate:
    """A script that notes each start, and ends when it is told to."""

    def __init__(self, folder):
        self._opened, self._starts = folder / "gate-open", folder / "gate-starts"

    def script(self, then="true"):
        return (
            f"echo $STOKER_JOB_ID >> {self._starts}; echo waiting\n"
            f"until [ -e {self._opened} ]; do sleep 0.05; done; {then}"
        )

    def open(self):
        self._opened.touch()

    def starts(self):
        return [int(line) for line in self._starts.read_text().split()]


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path)
    yield made
    made.open()


@pytest.fixture
def mounted():
    """Runs a command that mounts its last argument, and unmounts that afterwards."""
    points = []

    def mount(*command):
        command[-1].mkdir(parents=True, exist_ok=True)
        if os.geteuid() or not shutil.which(command[0]):
            problem = f"it needs root and {command[0]}"
        else:
            done = subprocess.run(command, capture_output=True, text=True)
            problem = done.returncode and f"{command[0]} failed: {done.stderr}"
        if problem:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)
        points.append(command[-1])

    yield mount
    for point in points:
        subprocess.run(["umount", "--lazy", point], check=True)
