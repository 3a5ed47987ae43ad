"""The SDK's calls, as coroutines. Arguments are SkyPilot's, in its order."""

import math
import sys
import warnings
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import TextIO

from stoker.client.records import JobDetail, Outcome
from stoker.client.sdk.connection import blocking_call, with_client
from stoker.client.sdk.dag import Dag, job_of
from stoker.client.sdk.exceptions import StokerWarning, WaitTimeoutError
from stoker.client.sdk.log_stream import log_text
from stoker.client.sdk.log_text import SAVED_LOGS
from stoker.client.sdk.records import FIELDS, JobRecord
from stoker.client.sdk.task import FilePath, Task
from stoker.errors import SpecError
from stoker.host.user import absolute_path
from stoker.scheduler.request import LaunchRequest
from stoker.spec.node import suggest
from stoker.spec.query import Query
from stoker.spec.status import ExitCode, Status

_MOST = 2**31 - 1


async def launch(
    task: Task | Dag,
    name: str | None = None,
    pool: str | None = None,
    num_jobs: int | None = None,
    job_group: None = None,
    *,
    idempotency_key: str | None = None,
) -> tuple[list[int], None]:
    """Store the job, or `num_jobs` copies of it. Returns their ids, and None for a handle."""
    _refuse("job_group", job_group, "stoker cannot attach a job to a running group")
    job, entrypoint = job_of(task, name)
    request = LaunchRequest(
        job=job,
        num_jobs=1 if num_jobs is None else _whole("num_jobs", num_jobs, least=1),
        pool=pool,
        entrypoint=entrypoint,
        idempotency_key=idempotency_key,
    )
    launched = await with_client(lambda client: client.launch(request))
    for warning in launched.plan.warnings:
        _warn(warning)
    for files in (files for planned in launched.plan.tasks for files in planned.files):
        if files.left_out:
            _warn(f"Left out of {files.source}: {', '.join(files.left_out)}.")
    return launched.job_ids, None


async def reserve(name: str, count: int = 1) -> list[int]:
    """Make INACTIVE jobs, for `python -m stoker.scheduler --job-id` to fill."""
    count = _whole("count", count, least=1)
    return await with_client(lambda client: client.reserve(name, count))


async def queue(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Iterable[int] | None = None,
    version: int = 1,
) -> list[JobRecord]:
    """One record for each task, newest job first. Records are always fresh."""
    _refuse(f"version={version}", version != 1, "call queue_v2")
    return (await queue_v2(refresh, skip_finished, all_users, job_ids))[0]


async def queue_v2(
    refresh: bool = False,
    skip_finished: bool = False,
    all_users: bool = False,
    job_ids: Iterable[int] | None = None,
    limit: int | None = None,
    fields: Sequence[str] | None = None,
    sort_by: str | None = None,
    sort_order: str | None = None,
    statuses: Iterable[str] | None = None,
    submitted_after: float | datetime | None = None,
    submitted_before: float | datetime | None = None,
    infra_match: str | None = None,
    name_match: str | None = None,
) -> tuple[list[JobRecord], int, dict[str, int], int]:
    """Records, how many jobs match, tasks by status, and how many jobs there are unfiltered."""
    kept = [_one_of("fields", field, FIELDS) for field in fields or ()]
    query = Query(
        job_ids=None if job_ids is None else _job_ids(job_ids),
        all_users=all_users,
        skip_finished=skip_finished,
        statuses=tuple(
            Status(_one_of("statuses", s.upper(), list(Status))) for s in statuses or ()
        ),
        submitted_after=_epoch("submitted_after", submitted_after),
        submitted_before=_epoch("submitted_before", submitted_before),
        name_match=name_match,
        infra_match=infra_match,
        sort_by=sort_by or "job_id",
        descending=_one_of("sort_order", sort_order or "desc", ("asc", "desc")) == "desc",
        limit=None if limit is None else _whole("limit", limit, least=1),
    )
    page = await with_client(lambda client: client.queue(query))
    records = [JobRecord.of(record) for record in page.records]
    if kept:
        records = [JobRecord({field: record[field] for field in kept}) for record in records]
    counts = {str(status): count for status, count in page.status_counts.items()}
    return records, page.total, counts, page.total_no_filter


async def show(job_id: int) -> JobDetail:
    """Its tasks, attempts and events, why it waits, and where its results are."""
    job_id = _whole("job_id", job_id)
    return await with_client(lambda client: client.show(job_id))


async def cancel(
    name: str | None = None,
    job_ids: Iterable[int] | None = None,
    all: bool = False,
    all_users: bool = False,
    pool: None = None,
    graceful: bool = False,
    graceful_timeout: int | None = None,
    task: None = None,
) -> None:
    """Cancel without waiting. If an id is unknown or the name ambiguous, nothing is cancelled."""
    _refuse("pool", pool, "stoker has no worker pools")
    _refuse("task", task, "stoker cancels whole jobs")
    if (name is not None) + (job_ids is not None) + bool(all or all_users) != 1:
        raise SpecError("Give exactly one of name, job_ids, all or all_users.")
    if graceful or graceful_timeout is not None:
        _warn("graceful has no effect: there are no cached mounts to flush.")
    if name is not None:
        name = _name(name)
        ids: Sequence[int] = [await with_client(lambda client: client.find(name, unique=True))]
    elif job_ids is not None:
        ids = _job_ids(job_ids)
    else:
        await with_client(lambda client: client.cancel_all(all_users=all_users))
        return
    await with_client(lambda client: client.cancel(ids))


async def wait(
    name: str | None = None,
    job_id: int | None = None,
    timeout: float | None = None,
    poll_interval: float = 15,
    task: int | str | None = None,
) -> ExitCode:
    """Until the job ends, or TimeoutError. It returns at once then, whatever `poll_interval`."""
    if name is None and job_id is None:
        raise SpecError("Give the job's name or its job_id.")
    timeout, ids = _seconds("timeout", timeout), [await _find(name, job_id)]
    (outcome,) = await with_client(lambda client: client.wait(ids, timeout=timeout, task=task))
    if not outcome.status.is_terminal():
        raise WaitTimeoutError(f"Job {ids[0]} is still {outcome.status} after {timeout} seconds.")
    return outcome.code


async def tail_logs(
    name: str | None = None,
    job_id: int | None = None,
    follow: bool = True,
    controller: bool = False,
    refresh: bool = False,
    tail: int | None = None,
    tail_offset: None = None,
    output_stream: TextIO | None = None,
    task: int | str | None = None,
    *,
    attempt: int | None = None,
) -> ExitCode | None:
    """Print a job's log; your newest job's if none is named. If following, returns its code."""
    _refuse("tail_offset", tail_offset, "use tail")
    log = _log(await _find(name, job_id), follow, controller, tail, task, attempt)
    async with aclosing(log):
        async for piece in log:
            if isinstance(piece, str):
                print(piece, end="", file=output_stream or sys.stdout, flush=True)
            elif follow:
                return piece.code
    return None


async def iter_logs(
    name: str | None = None,
    job_id: int | None = None,
    *,
    follow: bool = True,
    controller: bool = False,
    tail: int | None = None,
    task: int | str | None = None,
    attempt: int | None = None,
) -> AsyncGenerator[str, None]:
    """The text that `tail_logs` would print, in pieces as it comes."""
    log = _log(await _find(name, job_id), follow, controller, tail, task, attempt)
    async with aclosing(log):
        async for piece in log:
            if isinstance(piece, str):
                yield piece


async def download_logs(
    name: str | None = None,
    job_id: int | None = None,
    refresh: bool = False,
    controller: bool = False,
    local_dir: FilePath = SAVED_LOGS,
) -> dict[int, str]:
    """Copy a job's log files to a new folder under `local_dir`. Returns it, by the job's id."""
    found, into = await _find(name, job_id), absolute_path(local_dir)
    folder = await with_client(lambda c: c.download_logs(found, into, controller=controller))
    return {found: str(folder)}


async def download(job_id: int, local_dir: FilePath) -> list[Path]:
    """Copy a job's results and checkpoint, overwriting nothing. Returns the files."""
    job_id, into = _whole("job_id", job_id), absolute_path(local_dir)
    return (await with_client(lambda client: client.download(job_id, into))).files


def _log(
    job_id: int,
    follow: bool,
    controller: bool,
    tail: int | None,
    task: int | str | None,
    attempt: int | None,
) -> AsyncGenerator[str | Outcome, None]:
    lines = _whole("tail", tail) if tail else None
    return log_text(
        lambda client: client.logs(
            job_id, follow=follow, tail=lines, task=task, attempt=attempt, controller=controller
        )
    )


async def _find(name: str | None, job_id: int | None) -> int:
    if job_id is None:
        name = None if name is None else _name(name)
        return await with_client(lambda client: client.find(name))
    if name is not None:
        raise SpecError("Give the job's name or its job_id, not both.")
    return _whole("job_id", job_id)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise SpecError(f"The first argument is a job's name, not {name!r}. Pass ids by keyword.")
    return name


def _job_ids(job_ids: Iterable[int]) -> tuple[int, ...]:
    if isinstance(job_ids, int | str):
        raise SpecError(f"job_ids is a list, such as [{job_ids}].")
    return tuple(_whole("a job id", job_id) for job_id in job_ids)


def _whole(what: str, value: object, least: int = 0) -> int:
    if not (str(value).isdecimal() and least <= int(str(value)) <= _MOST):
        raise SpecError(
            f"Expected {what} to be a whole number from {least} to {_MOST:,}, not {value!r}."
        )
    return int(str(value))


def _one_of(argument: str, value: str, known: Sequence[str]) -> str:
    if value not in known:
        raise SpecError(f"{argument}: {value!r} is unknown. {suggest(value, map(str, known))}")
    return value


def _epoch(argument: str, moment: float | datetime | None) -> float | None:
    return moment.timestamp() if isinstance(moment, datetime) else _seconds(argument, moment)


def _seconds(argument: str, value: float | None) -> float | None:
    if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
        raise SpecError(f"Expected {argument} to be a number of seconds, not {value!r}.")
    return value


def _refuse(argument: str, value: object, because: str) -> None:
    if value is not None and value is not False:
        raise SpecError(f"{argument} is not supported: {because}.")


def _warn(message: str) -> None:
    """At the user's line, which two more frames part from a blocking call."""
    warnings.warn(message, StokerWarning, stacklevel=5 if blocking_call.get() else 3)
