"""Storing a request to cancel."""

from collections.abc import Sequence

from msgspec import Struct

from stoker.spec.status import Status
from stoker.state.database import Transaction
from stoker.state.ledger import Ledger
from stoker.state.lifecycle import cancel_later_tasks, end_task, hand_to_daemon, settle
from stoker.state.listing import unfinished_ids
from stoker.state.ownership import condemned_if_contradictory
from stoker.state.rows import Custodian, Job


class Cancelled(Struct):
    ended: list[int] = []  # had nothing to stop
    stopping: list[int] = []  # a controller has yet to act
    already_ended: list[int] = []


async def cancel(
    tx: Transaction, job_ids: Sequence[int], by: str, now: float, *, must_exist: bool = True
) -> Cancelled:
    result = Cancelled()
    async with Ledger(tx, now) as book:
        for job in await book.load(job_ids, must_exist=must_exist):
            if job.status.is_terminal():
                _stop_keeping_machines(book, job)
                result.already_ended.append(job.id)
            else:
                with condemned_if_contradictory(book, job):
                    _cancel(book, job, f"Cancelled by {by}.")
                (result.stopping if job.driven_attempt else result.ended).append(job.id)
    return result


async def cancel_all(tx: Transaction, user_hash: str | None, by: str, now: float) -> Cancelled:
    return await cancel(tx, await unfinished_ids(tx, user_hash), by, now)


def _cancel(book: Ledger, job: Job, text: str) -> None:
    task, attempt = job.current_task, job.driven_attempt
    if task.status is Status.CANCELLING:
        return
    if task.status in (Status.STARTING, Status.RUNNING) or (
        attempt and not attempt.status.is_terminal()
    ):
        book.move_task(job, task, Status.CANCELLING, text)
        cancel_later_tasks(book, job, task)
        return
    end_task(book, job, task, Status.CANCELLED, text)
    if job.owner is None and job.condemned is None:
        settle(book, job)


def _stop_keeping_machines(book: Ledger, job: Job) -> None:
    for attempt in job.attempts:
        if attempt.custodian is Custodian.DAEMON:
            hand_to_daemon(book, attempt, book.now)
