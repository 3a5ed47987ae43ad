"""`stoker queue`."""

import time
from datetime import datetime
from itertools import groupby

import click

from stoker.cli.options import JOB_ID, Count, harmless, output_option, seconds, skypilot_config
from stoker.cli.output import command_line, fail, printable, report, report_json, say
from stoker.cli.session import call
from stoker.cli.tables import Row, report_table
from stoker.cli.wording import age, jobs_named, tally
from stoker.client.records import QueuePage, TaskRecord
from stoker.spec.durations import format_duration
from stoker.spec.query import Query
from stoker.spec.status import ExitCode, Status

COLUMNS = (
    *("ID", "TASK", "WORKSPACE", "NAME", "USER", "USER_ID", "REQUESTED", "SUBMITTED"),
    *("TOT. DURATION", "JOB DURATION", "#RECOVERIES", "STATUS", "PROGRESS", "POOL"),
)
VERBOSE_COLUMNS = (
    *("WORKER_CLUSTER", "WORKER_JOB_ID", "STARTED", "INFRA", "RESOURCES", "SCHED. STATE"),
    *("DETAILS", "GIT_COMMIT"),
)
EXPENDABLE = (
    *("PROGRESS", "POOL", "WORKER_CLUSTER", "WORKER_JOB_ID", "GIT_COMMIT", "USER_ID"),
    *("TOT. DURATION", "WORKSPACE", "RESOURCES", "STARTED", "#RECOVERIES", "SCHED. STATE"),
    *("REQUESTED", "SUBMITTED", "JOB DURATION", "INFRA", "TASK"),
)
DEFAULT_LIMIT = 50
MOST_REASONS = 5
UNFINISHED = "unfinished"  # what a bare -s stands for


def _statuses(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    names = [name.strip().upper() for value in values for name in value.split(",")]
    for name in names:
        if name not in Status.__members__ and name != UNFINISHED.upper():
            raise click.BadParameter(f"{name!r} is not one of {', '.join(Status)}.")
    return names


def _moment(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else datetime.fromisoformat(value).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{value!r} is not YYYY-MM-DD or YYYY-MM-DD HH:MM.") from None


@click.command()
@click.argument("job_ids", nargs=-1, type=JOB_ID, metavar="[ID]...")
@click.option("-v", "--verbose", is_flag=True, help="Add where each job runs, and why it waits.")
@click.option("-l", "--limit", type=Count(1), metavar="N", help="The newest N jobs; 50 by default.")
@click.option("-a", "--all", "unlimited", is_flag=True, help="Every job, with no limit.")
@click.option("-u", "--all-users", is_flag=True, help="Everyone's jobs.")
@click.option("--skip-finished", is_flag=True, help="Only unfinished jobs.")
@click.option(
    "-s",
    "--status",
    "statuses",
    multiple=True,
    is_flag=False,
    flag_value=UNFINISHED,
    callback=_statuses,
    metavar="[STATUS,...]",
    help="Only these statuses. Alone, it means --skip-finished.",
)
@click.option("--since", callback=seconds, metavar="DURATION", help="Submitted in the last 2h, 3d.")
@click.option("--after", callback=_moment, metavar="DATE", help="Submitted from this local time.")
@click.option("--before", callback=_moment, metavar="DATE", help="Submitted up to this one.")
@click.option("--infra", help="Only jobs whose infra contains this.")
@harmless("-r", "--refresh")
@skypilot_config
@output_option
def queue(
    job_ids: tuple[int, ...],
    verbose: bool,
    limit: int | None,
    unlimited: bool,
    all_users: bool,
    skip_finished: bool,
    statuses: list[str],
    since: float | None,
    after: float | None,
    before: float | None,
    infra: str | None,
    as_json: bool,
) -> None:
    """List jobs, newest first."""
    if since is not None and after is not None:
        raise click.UsageError("Give --since or --after, not both.")
    query = Query(
        job_ids=job_ids or None,
        all_users=all_users or bool(job_ids),
        skip_finished=skip_finished or UNFINISHED.upper() in statuses,
        statuses=tuple(status for status in Status if status in statuses),
        submitted_after=after if since is None else time.time() - since,
        submitted_before=before,
        infra_match=infra,
        limit=None if unlimited else limit or (None if job_ids else DEFAULT_LIMIT),
    )
    page = call(lambda client: client.queue(query))
    if as_json:
        from stoker.client.sdk.records import JobRecord

        report_json([dict(JobRecord.of(record)) for record in page.records])
    else:
        _report_page(page, verbose=verbose, all_users=all_users)

    shown = {record.job_id for record in page.records}
    if len(shown) < page.total:
        say(f"Showing the newest {len(shown)} of {page.total} jobs; --all shows the rest.", "dim")
    # With a filter, an id may be absent because it does not match.
    elif query == Query(job_ids=job_ids, all_users=True) and (missing := set(job_ids) - shown):
        fail(f"Cannot find {jobs_named(list(missing))}.", int(ExitCode.NOT_FOUND))


def _report_page(page: QueuePage, *, verbose: bool, all_users: bool) -> None:
    unfinished = tally({s: n for s, n in page.status_counts.items() if not s.is_terminal()})
    report(f"In progress tasks: {unfinished}" if unfinished else "No in-progress managed jobs.")
    if not page.records:
        if not page.total_no_filter:
            say(f"To start one: {command_line('launch FILE|COMMAND')}", "dim")
        return
    wanted = {
        "WORKSPACE": verbose or len({record.workspace for record in page.records}) > 1,
        "USER": all_users,
        "USER_ID": all_users and verbose,
    }
    headings = [heading for heading in COLUMNS if wanted.get(heading, True)]
    rows: list[Row] = []
    for _, tasks in groupby(page.records, lambda record: record.job_id):
        rows += _job_rows(list(tasks))
    report_table([*headings, *(VERBOSE_COLUMNS if verbose else ())], rows, expendable=EXPENDABLE)
    if not verbose:
        _say_why_jobs_wait(page.records)


def _job_rows(tasks: list[TaskRecord]) -> list[Row]:
    first = tasks[0]
    if len(tasks) == 1 and first.task_id == 0:
        return [_task_row(first) | {"ID": first.job_id, "NAME": first.job_name}]
    current = next((task for task in tasks if task.status is not Status.SUCCEEDED), tasks[-1])
    ends = [task.end_at for task in tasks if task.end_at is not None]
    summary = _task_row(current) | {
        "ID": first.job_id,
        "NAME": first.job_name,
        "TOT. DURATION": _span(first.submitted_at, max(ends) if len(ends) == len(tasks) else None),
        "JOB DURATION": format_duration(sum(task.job_duration for task in tasks)),
        "#RECOVERIES": sum(task.recovery_count for task in tasks),
    }
    return [summary, *(_task_row(task) | {"ID": " ↳", "TASK": task.task_id} for task in tasks)]


def _task_row(task: TaskRecord) -> dict[str, object]:
    return {
        "WORKSPACE": task.workspace,
        "NAME": task.task_name,
        "USER": task.user_name,
        "USER_ID": task.user_hash,
        "REQUESTED": task.resources,
        "SUBMITTED": age(task.submitted_at),
        "TOT. DURATION": _span(task.submitted_at, task.end_at),
        "JOB DURATION": format_duration(task.job_duration) if task.start_at else None,
        "#RECOVERIES": task.recovery_count,
        "STATUS": task.status,
        "POOL": task.pool,
        "STARTED": age(task.start_at) if task.start_at else None,
        "INFRA": task.infra,
        "RESOURCES": task.cluster_resources,
        "SCHED. STATE": task.schedule_state,
        "DETAILS": task.details or task.failure_reason,
        "GIT_COMMIT": task.metadata.get("git_commit"),
    }


def _span(start: float, end: float | None) -> str:
    return format_duration(max(0, (end or time.time()) - start))


def _say_why_jobs_wait(records: list[TaskRecord]) -> None:
    reasons: dict[int, str] = {}
    for record in records:
        if record.details and not record.status.is_terminal():
            reasons.setdefault(record.job_id, record.details)
    by_reason: dict[str, list[int]] = {}
    for job_id in sorted(reasons):
        by_reason.setdefault(reasons[job_id], []).append(job_id)
    for reason, job_ids in list(by_reason.items())[:MOST_REASONS]:
        say(f"{jobs_named(job_ids).capitalize()}: {printable(reason)}", "dim")
    if len(by_reason) > MOST_REASONS:
        say("--verbose says why the others wait.", "dim")
