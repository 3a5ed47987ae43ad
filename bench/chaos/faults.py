"""Choosing victims, and sending them SIGKILL or SIGSTOP."""

import asyncio
import random
import signal
from collections import Counter
from collections.abc import Collection

from stoker.client.records import ServiceStatus
from stoker.host.identity import ProcessId

HEARTBEAT_TIMEOUT = 6

_TARGETS = {"controller": 55, "daemon": 15, "submitter": 25, "everything": 5}
_KILL_SHARE = 0.6
_IDLE_SHARE = 0.15  # of strikes at a controller: it may be one that is starting, or has no job
_HANG_SHARE = 0.05  # of suspensions: long enough for the victim to be judged hung


class Faults:
    def __init__(self, seed: int) -> None:
        self.sent: Counter[tuple[str, str]] = Counter()  # by signal and role
        self.all_at_once = 0
        self.on_busy_controllers = 0
        self._rng = random.Random(seed)
        self._suspended: set[ProcessId] = set()

    def pause(self) -> float:
        return self._rng.uniform(0, 0.3)

    def strike(self, status: ServiceStatus, submitters: Collection[ProcessId]) -> None:
        rng = self._rng
        (target,) = rng.choices(list(_TARGETS), list(_TARGETS.values()))
        number = signal.SIGKILL if rng.random() < _KILL_SHARE else signal.SIGSTOP
        hangs = target in ("controller", "daemon") and rng.random() < _HANG_SHARE
        seconds = 2 * HEARTBEAT_TIMEOUT if hangs else rng.uniform(0.01, 1)
        choice, may_be_idle = rng.random(), rng.random() < _IDLE_SHARE

        busy = {controller.pid for controller in status.controllers if controller.jobs}
        pids = {controller.pid: "controller" for controller in status.controllers}
        pids |= {status.daemon_pid: "daemon"} if status.daemon_pid else {}
        roles = {process: role for pid, role in pids.items() if (process := ProcessId.of(pid))}
        roles |= {process: "submitter" for process in submitters if process.is_alive()}
        victims = [
            process
            for process, role in roles.items()
            if target in (role, "everything")
            and not (number == signal.SIGSTOP and process in self._suspended)
        ]
        if target == "everything":
            self.all_at_once += bool(victims)
        elif target == "controller" and not may_be_idle:
            victims = [process for process in victims if process.pid in busy]
        if victims and target != "everything":
            victims = [victims[int(choice * len(victims))]]

        for process in victims:
            process.signal(number)
            self.sent[number.name, roles[process]] += 1
            self.on_busy_controllers += process.pid in busy
            if number == signal.SIGSTOP:
                self._suspended.add(process)
                asyncio.get_running_loop().call_later(seconds, self._resume, process)

    def resume_all(self) -> None:
        for process in list(self._suspended):
            self._resume(process)

    def _resume(self, process: ProcessId) -> None:
        self._suspended.discard(process)
        process.signal(signal.SIGCONT)
