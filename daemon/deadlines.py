"""Acting on the deadlines of jobs that no controller owns."""

import time

from stoker.scheduler.waiting import explain
from stoker.spec.config import Config
from stoker.spec.durations import format_duration
from stoker.state import meta, queue, submissions
from stoker.state.database import Transaction
from stoker.state.ledger import Ledger
from stoker.state.store import Store


async def enforce(store: Store, config: Config) -> None:
    if await store.read(_any_passed, config, time.time()):
        await store.write(_end_overdue, config, time.time())


async def _any_passed(tx: Transaction, config: Config, now: float) -> bool:
    unfilled = await submissions.unfilled(tx, now - config.reservation_timeout)
    return bool(unfilled or await queue.overdue(tx, now)) and not await meta.is_paused(tx)


async def _end_overdue(tx: Transaction, config: Config, now: float) -> None:
    timeout = config.reservation_timeout
    if await submissions.unfilled(tx, now - timeout):
        text = f"It was reserved, but not filled within {format_duration(timeout)}."
        await submissions.expire(tx, now - timeout, text, now)
    async with Ledger(tx, now) as book:
        jobs = await book.load(await queue.overdue(tx, now))
        reasons = await explain(tx, jobs, config, now)
        for job in jobs:
            text = f"It did not start within `max_wait`. {reasons.get(job.id, '')}"
            queue.give_up(book, job, text.rstrip())
