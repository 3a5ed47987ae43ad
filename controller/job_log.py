"""A job's controller log: what `stoker logs --controller` shows."""

import os
import time
from contextlib import suppress

from stoker.host.home import Home


class JobLog:
    def __init__(self, home: Home, job_id: int) -> None:
        self._path = home.controller_log(job_id)
        self._has_folder = False

    def write(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} controller {os.getpid()}: {text}\n"
        with suppress(OSError):  # a full disk loses a line, and never a job
            if not self._has_folder:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._has_folder = True
            with open(self._path, "ab", buffering=0) as file:
                file.write(line.encode(errors="replace"))
