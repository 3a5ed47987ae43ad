"""Feeding requests to submitter processes, and repeating those that get no answer."""

import asyncio
import json
import signal
import sys
from pathlib import Path
from typing import Any

from bench.chaos.workload import PlannedJob, task_documents
from stoker.host.identity import ProcessId

_PROGRAM = Path(__file__).with_name("submitter.py")


class Users:
    def __init__(self, marks: Path, errors: Path) -> None:
        self.accepted: dict[str, int] = {}
        self.unanswered = 0  # launches, and the cancels that are to follow them
        self.repeats = 0
        self.processes: set[ProcessId] = set()
        self._marks = marks
        self._errors = errors
        self._requests: asyncio.Queue[tuple[PlannedJob, dict[str, Any]]] = asyncio.Queue()

    @property
    def backlog(self) -> int:
        return self._requests.qsize()

    def launch(self, job: PlannedJob) -> None:
        self.unanswered += 1 if job.cancel_after is None else 2
        request = {"launch": job.name, "tasks": task_documents(job, self._marks)}
        self._requests.put_nowait((job, request))

    async def keep_a_submitter(self) -> None:
        """Until cancelled."""
        in_hand = None
        while True:
            with self._errors.open("ab") as errors:
                pipe = asyncio.subprocess.PIPE
                process = await asyncio.create_subprocess_exec(
                    sys.executable, "-P", _PROGRAM, stdin=pipe, stdout=pipe, stderr=errors
                )
            identity = set(filter(None, [ProcessId.of(process.pid)]))
            self.processes |= identity
            try:
                while True:
                    in_hand = in_hand or await self._requests.get()
                    if (job_id := await _ask(process, in_hand[1])) is None:
                        self.repeats += 1
                        break
                    self._answered(*in_hand, job_id)
                    in_hand = None
            finally:
                self.processes -= identity
                for each in identity:
                    each.signal(signal.SIGKILL)
                await process.wait()

    def _answered(self, job: PlannedJob, request: dict[str, Any], job_id: int) -> None:
        self.unanswered -= 1
        if "launch" in request:
            self.accepted[job.name] = job_id
            if job.cancel_after is not None:
                cancel = job, {"cancel": job_id}
                later = asyncio.get_running_loop().call_later
                later(job.cancel_after, self._requests.put_nowait, cancel)


async def _ask(process: asyncio.subprocess.Process, request: dict[str, Any]) -> int | None:
    assert process.stdin and process.stdout
    if process.returncode is not None:
        return None
    process.stdin.write(json.dumps(request).encode() + b"\n")
    answer = await process.stdout.readline()
    return int(answer) if answer.endswith(b"\n") else None
