"""Finding a run's processes without asking stoker."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from bench.chaos.workload import MARKS_VARIABLE


def scripts_of(marks: Path) -> list[psutil.Process]:
    """The scripts that write to this file, and their descendants."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARKS_VARIABLE) == str(marks):
                found.append(process)
    return found


def processes_of(home: Path) -> list[psutil.Process]:
    """The home's service, and the runners and helpers that work in it."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_service = process.environ().get("STOKER_HOME") == str(home)
            is_runner = any(f"{home}/backends/" in word for word in process.cmdline())
            if (is_service or is_runner) and process.pid != os.getpid():
                found.append(process)
    return found


def describe(processes: list[psutil.Process]) -> list[str]:
    lines = []
    for process in processes:
        with suppress(psutil.Error):
            lines.append(f"{process.pid}: {' '.join(process.cmdline())[:200]}")
    return lines
