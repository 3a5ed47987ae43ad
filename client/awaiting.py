"""Waiting for jobs to change."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stoker.client.reading import chosen_task, outcome_of
from stoker.client.records import Outcome
from stoker.errors import StoreUnavailableError
from stoker.host.watch import wait_for_wake
from stoker.scheduler import service
from stoker.state import listing
from stoker.state.database import Topic, Transaction
from stoker.state.rows import Job, load_existing, load_jobs
from stoker.state.store import Store

_SAFETY_SECONDS = 2
_BUSY_PAUSE = 0.02  # a busy store changes hundreds of times a second
_LOOKS_BEFORE_PAUSING = 5


class Changes:
    """Wakes when any job may have changed, and keeps the service alive meanwhile."""

    def __init__(self, store: Store) -> None:
        self.event = asyncio.Event()
        self._store = store
        self._started_service = False
        self._quick_looks = 0

    @contextmanager
    def listening(self) -> Iterator["Changes"]:
        with self._store.listen(Topic.JOBS, self.event.set):
            yield self

    async def next(self, patience: float = math.inf) -> None:
        began = time.monotonic()
        if not self._quick_looks:
            self._keep_service_up()
        await wait_for_wake(self.event, min(patience, _SAFETY_SECONDS))
        self._quick_looks = self._quick_looks + 1 if time.monotonic() - began < 1 else 0
        if self._quick_looks > _LOOKS_BEFORE_PAUSING:
            await asyncio.sleep(max(0, began + _BUSY_PAUSE - time.monotonic()))

    def _keep_service_up(self) -> None:
        """A `stoker stop` that comes while we wait is respected."""
        with suppress(OSError):
            (service.revive if self._started_service else service.start)(self._store.home)
        self._started_service = True


async def wait(
    store: Store, job_ids: Sequence[int], timeout: float | None, task: int | str | None
) -> list[Outcome]:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    with Changes(store).listening() as changes:
        jobs = await store.read(load_existing, job_ids)
        waiting = [job.id for job in jobs if not has_ended(job, task)]
        while waiting and (left := deadline - time.monotonic()) > 0:
            await changes.next(left)
            with suppress(StoreUnavailableError):
                waiting = await store.read(_still_waiting, waiting, task)
    return [outcome_of(job, task) for job in await store.read(load_existing, job_ids)]


def has_ended(job: Job, task: int | str | None) -> bool:
    """And its output has been collected, as far as it could be."""
    if task is None:
        return job.is_settled
    row, attempt = chosen_task(job, task), job.driven_attempt
    return row.status.is_terminal() and not (attempt and attempt.task_id == row.task_id)


async def _still_waiting(tx: Transaction, ids: list[int], task: int | str | None) -> list[int]:
    if task is not None:
        return [job.id for job in await load_jobs(tx, ids) if not has_ended(job, task)]
    # While the last one is unfinished, the others need no look.
    if await listing.unsettled_among(tx, ids[-1:]):
        return ids
    return await listing.unsettled_among(tx, ids)
