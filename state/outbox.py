"""Events whose callback has yet to run."""

from msgspec import Struct

from stoker.state import meta
from stoker.state.database import Transaction


class Delivery(Struct, frozen=True):
    event_id: int
    task_id: int
    statuses: list[str]  # the callback runs once for each


async def jobs_with_deliveries(tx: Transaction) -> list[int]:
    if await meta.is_paused(tx):
        return []
    return await tx.column("SELECT DISTINCT job_id FROM events WHERE callbacks IS NOT NULL")


async def next_delivery(tx: Transaction, job_id: int) -> Delivery | None:
    row = await tx.row(
        "SELECT id, task_id, callbacks FROM events WHERE callbacks IS NOT NULL AND job_id = ?"
        " ORDER BY id LIMIT 1",
        job_id,
    )
    return None if row is None else Delivery(row[0], row[1], row[2].split())


async def mark_delivered(tx: Transaction, event_id: int) -> None:
    await tx.execute("UPDATE events SET callbacks = NULL WHERE id = ?", event_id)
