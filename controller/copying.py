"""Bringing a remote attempt's logs and checkpoints home while it runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from stoker.backends.interface import Attempt, Backend, BackendError
from stoker.controller.job_log import JobLog
from stoker.host.watch import wait_for_wake
from stoker.scheduler.teardown import copy_log, describe

_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class Copier:
    """Its failures only delay the copy: teardown makes the one that counts."""

    def __init__(self, backend: Backend, attempt: Attempt, interval: float, log: JobLog) -> None:
        self._backend = backend
        self._attempt = attempt
        self._interval = interval
        self._log = log
        self._checkpoint_wanted = asyncio.Event()
        steps: list[Callable[[], Awaitable[None]]] = [self._save_checkpoint]
        for rank in range(attempt.machines.count):
            steps.append(partial(copy_log, backend, attempt, rank, follow=True))
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in steps]

    def save_checkpoint_now(self) -> None:
        self._checkpoint_wanted.set()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _save_checkpoint(self) -> None:
        while True:
            await wait_for_wake(self._checkpoint_wanted, self._interval)
            await self._backend.save_checkpoint(self._attempt)

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        reported = None
        while True:
            try:
                await step()
            except Exception as error:
                if describe(error) != reported:
                    reported = describe(error)
                    self._log.write(f"Copying output home failed, and will be retried: {reported}")
                    if not isinstance(error, BackendError | OSError):
                        log.exception("Copying the output of %s failed", self._attempt.key)
            await asyncio.sleep(_RETRY_SECONDS)
