"""The steps of a job's life that several operations share."""

from msgspec import Struct

from stoker.spec.status import AttemptStatus, ScheduleState, Status
from stoker.state.database import Topic, storable
from stoker.state.ledger import Ledger
from stoker.state.rows import MAX_JOB_ID, AttemptRow, Custodian, Job, TaskRow


class Ending(Struct, frozen=True):
    """How an attempt ended."""

    status: AttemptStatus
    reason: str
    exit_code: int | None = None
    at: float | None = None  # by the node's clock, if it told us


def settle(book: Ledger, job: Job) -> None:
    """Leave the job with no owner, in the state that says what it needs next."""
    job.owner = None
    job.orphaned = job.driven_attempt is not None
    if job.orphaned:
        book.move_job(job, ScheduleState.WAITING)
        book.tx.wake(Topic.QUEUE)
        return
    while (task := job.current_task).shape is None and not task.status.is_terminal():
        book.move_task(job, task, Status.SUCCEEDED, "It has no `run`, so there is nothing to do.")
    if not task.status.is_terminal():
        _enqueue(book, job, task)
    elif any(attempt.custodian for attempt in job.attempts):
        book.move_job(job, ScheduleState.ALIVE_WAITING)
    else:
        book.move_job(job, ScheduleState.DONE)


def _enqueue(book: Ledger, job: Job, task: TaskRow) -> None:
    task.turn = -job.priority * (MAX_JOB_ID + 1) + job.id
    if task.max_wait is not None and task.give_up_at is None:
        task.give_up_at = book.now + task.max_wait
        book.tx.wake(Topic.DAEMON)
    if not job.attempts:
        book.move_job(job, ScheduleState.WAITING)
    elif task.not_before is None:
        book.move_job(job, ScheduleState.ALIVE_WAITING)
    else:
        book.move_job(job, ScheduleState.ALIVE_BACKOFF)
    book.tx.wake(Topic.QUEUE)


def begin_attempt(book: Ledger, job: Job, attempt: AttemptRow, *, in_setup: bool) -> None:
    """Record that user code has been started."""
    if attempt.status is not AttemptStatus.RUNNING:
        book.move_attempt(attempt, AttemptStatus.SETTING_UP if in_setup else AttemptStatus.RUNNING)
    if attempt.start_at is not None:
        return
    attempt.start_at = book.now
    task = job.tasks[attempt.task_id]
    task.start_at = task.start_at or book.now
    task.running_since = book.now
    task.give_up_at = None
    if job.schedule_state is ScheduleState.LAUNCHING:
        book.move_job(job, ScheduleState.ALIVE)
    if task.status is Status.RECOVERING:
        task.recovery_count += 1
        task.last_recovered_at = book.now
    if task.status is not Status.CANCELLING:
        book.move_task(job, task, Status.RUNNING, f"Attempt {attempt.number} started.")


def end_attempt(book: Ledger, job: Job, attempt: AttemptRow, ending: Ending) -> None:
    if ending.exit_code is not None:  # it ran, even if its controller died before saying so
        begin_attempt(book, job, attempt, in_setup=ending.status is AttemptStatus.FAILED_SETUP)
    book.move_attempt(attempt, ending.status)
    # A node's clock may be off, and a short script can end before its start is recorded.
    attempt.end_at = max(min(ending.at or book.now, book.now), attempt.start_at or 0)
    attempt.exit_code = ending.exit_code
    attempt.reason = storable(ending.reason)
    attempt.note = attempt.unknown_since = None
    task = job.tasks[attempt.task_id]
    task.exit_code = ending.exit_code
    if task.running_since is not None:
        task.job_duration += attempt.end_at - task.running_since
        task.running_since = None


def end_task(book: Ledger, job: Job, task: TaskRow, status: Status, text: str) -> None:
    """A cancel, once stored, decides the outcome. Anything but success ends the later tasks."""
    if task.status is Status.CANCELLING:
        status, text = Status.CANCELLED, "Stopped."
    book.move_task(job, task, status, text)
    if status is not Status.SUCCEEDED:
        cancel_later_tasks(book, job, task)


def cancel_later_tasks(book: Ledger, job: Job, task: TaskRow) -> None:
    for later in job.tasks[task.task_id + 1 :]:
        if not later.status.is_terminal():
            book.move_task(job, later, Status.CANCELLED, f"Task {task.name} did not succeed.")


def hand_to_daemon(book: Ledger, attempt: AttemptRow, at: float) -> None:
    attempt.custodian = Custodian.DAEMON
    attempt.cleanup_at = at
    book.tx.wake(Topic.DAEMON)
