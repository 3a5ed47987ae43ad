"""A job's log: every attempt's output in order, followed across recoveries and tasks."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct

from stoker.client.awaiting import Changes, has_ended
from stoker.client.log_cursor import Cursor
from stoker.client.reading import chosen_task, outcome_of
from stoker.client.records import LogNote, LogText, Outcome
from stoker.errors import JobNotFoundError, StoreUnavailableError
from stoker.host.home import Home
from stoker.host.watch import FolderWatcher
from stoker.scheduler.waiting import explain
from stoker.spec.config import Config
from stoker.spec.status import AttemptStatus
from stoker.state.rows import AttemptRow, Custodian, Job, load_job
from stoker.state.store import Store

_QUIET_SECONDS = 1.5  # a shorter wait is not worth a word
_NEWS_SECONDS = 10


class Selection(Struct, frozen=True):
    task: int | str | None
    attempt: int | None
    controller: bool


class LogReader:
    def __init__(self, store: Store, config: Config, job_id: int, selection: Selection) -> None:
        self._store = store
        self._config = config
        self._job_id = job_id
        self._selection = selection
        self._cursors: dict[str, Cursor] = {}
        self._begun: set[str] = set()
        self._finished: set[str] = set()
        self._news: str | None = None
        self._news_after = time.monotonic() + _QUIET_SECONDS

    async def read(
        self, *, follow: bool, tail: int | None
    ) -> AsyncGenerator[LogText | LogNote | Outcome, None]:
        with ExitStack() as stack:
            changes = stack.enter_context(Changes(self._store).listening()) if follow else None
            job = await self._store.read(load_job, self._job_id)
            self._check_selection(job, follow)
            if cleaned := cleaned_note(job, controller=self._selection.controller):
                yield LogNote(cleaned)
                changes = None
            elif changes and not self._is_over(job):
                folder = self._store.home.job_logs(job.id)
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FolderWatcher().watch(folder, lambda _: changes.event.set()))
            if tail is not None:
                await self._keep_last(job, tail)
            while not cleaned:
                is_last = changes is None or self._is_over(job)
                async for item in self._new_output(job, is_last):
                    yield item
                if is_last or changes is None:
                    break
                with suppress(StoreUnavailableError):
                    if news := await self._why_it_waits(job):
                        yield LogNote(news, lasting=False)
                await changes.next()
                with suppress(StoreUnavailableError):
                    job = await self._store.read(load_job, self._job_id)
        yield outcome_of(job, self._selection.task)

    def _attempts(self, job: Job) -> list[AttemptRow]:
        task, number = self._selection.task, self._selection.attempt
        task_id = None if task is None else chosen_task(job, task).task_id
        return [
            row
            for row in job.attempts
            if task_id in (None, row.task_id) and number in (None, row.number)
        ]

    def _check_selection(self, job: Job, follow: bool) -> None:
        number = self._selection.attempt
        if not self._attempts(job) and number is not None and (not follow or job.is_settled):
            most = max(task.attempts for task in job.tasks)
            raise JobNotFoundError(f"Job {job.id} has no attempt {number}; it has had {most}.")

    def _is_over(self, job: Job) -> bool:
        rows = self._attempts(job)
        if self._selection.attempt is not None and rows and all(map(_is_collected, rows)):
            return len(job.tasks) == 1 or self._selection.task is not None or job.is_settled
        return has_ended(job, self._selection.task)

    def _cursor(self, row: AttemptRow | None) -> Cursor:
        """An attempt's; or for None, the controller log's."""
        home, key = self._store.home, row.key if row else ""
        if key not in self._cursors:
            self._cursors[key] = Cursor(
                attempt_logs(home, row) if row else [home.controller_log(self._job_id)]
            )
        return self._cursors[key]

    async def _keep_last(self, job: Job, lines: int) -> None:
        if self._selection.controller:
            await self._cursor(None).keep_last(lines)
            return
        for row in reversed(self._attempts(job)):
            if lines <= 0:
                self._finished.add(row.key)
            else:
                lines -= await self._cursor(row).keep_last(lines)

    async def _new_output(self, job: Job, is_last: bool) -> AsyncIterator[LogText | LogNote]:
        if self._selection.controller:
            async for item in self._cursor(None).read(is_last=is_last):
                yield item
            return
        for row in self._attempts(job):
            if row.key in self._finished:
                continue
            is_whole = _is_collected(row)
            if row.key not in self._begun and (len(job.attempts) > 1 or len(job.tasks) > 1):
                yield LogNote(f"{_title(job, row)} on {row.infra}")
            self._begun.add(row.key)
            async for item in self._cursor(row).read(is_last=is_last or is_whole):
                yield item
            if is_whole:
                self._finished.add(row.key)
                task = job.tasks[row.task_id]
                is_followed = task.attempts > row.number or not task.status.is_terminal()
                if is_followed and row.status is not AttemptStatus.SUCCEEDED:
                    yield LogNote(f"{_title(job, row)} is {row.status}: {row.reason}")

    async def _why_it_waits(self, job: Job) -> str | None:
        attempt = job.driven_attempt
        is_running = attempt and attempt.start_at is not None and attempt.note is None
        if is_running or time.monotonic() < self._news_after:
            return None
        reason = (await self._store.read(explain, [job], self._config, time.time())).get(job.id)
        is_new, self._news = reason != self._news, reason
        self._news_after = time.monotonic() + (_NEWS_SECONDS if is_new else _QUIET_SECONDS)
        return reason if is_new else None


def attempt_logs(home: Home, row: AttemptRow) -> list[Path]:
    return [home.attempt_log(row.job_id, row.task_id, row.number, rank) for rank in row.ranks]


def cleaned_note(job: Job, *, controller: bool) -> str | None:
    at = job.controller_logs_cleaned_at if controller else job.task_logs_cleaned_at
    if at is None:
        return None
    kind = "controller" if controller else "task"
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(at))
    return f"Job {job.id}'s {kind} logs were cleaned on {when} (`retention.{kind}_logs`)."


def _is_collected(row: AttemptRow) -> bool:
    return row.custodian is not Custodian.CONTROLLER


def _title(job: Job, row: AttemptRow) -> str:
    if len(job.tasks) == 1:
        return f"Attempt {row.number}"
    return f"Task {job.tasks[row.task_id].name}, attempt {row.number}"
