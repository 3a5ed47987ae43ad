"""Claiming is placing: one transaction picks the next tasks that fit, and makes their attempts."""

import heapq
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from stoker.backends.interface import Machines
from stoker.backends.keys import new_key
from stoker.scheduler.demand import Demand, decode_demand
from stoker.scheduler.gate import Budget, Place
from stoker.scheduler.matching import Candidate, match
from stoker.scheduler.placement import Board, Placement
from stoker.scheduler.recovery import Retry
from stoker.scheduler.sites import Site, encode_settings, load_sites
from stoker.spec.config import Config
from stoker.state import allocations, meta, ownership, queue
from stoker.state.database import Row, Topic, Transaction
from stoker.state.ledger import Ledger
from stoker.state.rows import AttemptRow, Job, TaskRow

MAX_ADOPTIONS = 100  # in one claim, so that controllers share a dead one's jobs
_LOOK_AHEAD = 16  # tasks of one shape, past those that some infras have refused


class Claimant(Struct, frozen=True):
    owner: str
    installation: str
    config: Config


class Claimed(Struct):
    adopted: list[Job] = []
    placed: list[tuple[Job, Place]] = []
    next_backoff_ends: float | None = None


async def claim(tx: Transaction, claimant: Claimant, budget: Budget, now: float) -> Claimed:
    if await meta.is_paused(tx):
        return Claimed()
    claimed = Claimed(next_backoff_ends=await queue.end_backoffs(tx, now))
    async with Ledger(tx, now) as book:
        claimed.adopted = await ownership.adopt(book, claimant.owner, MAX_ADOPTIONS)
        chosen = await _choose(book, claimant.config, budget)
        jobs = {job.id: job for job in await book.load([head["job_id"] for head, _, _ in chosen])}
        for head, demand, placement in chosen:
            job = jobs[head["job_id"]]
            task = job.tasks[head["task_id"]]
            with ownership.condemned_if_contradictory(book, job):
                attempt = _attempt(task, demand, placement, claimant, now)
                queue.start_attempt(book, job, task, attempt, claimant.owner, _where(placement))
                claimed.placed.append((job, (placement.infra, placement.host)))
        await allocations.allocate(tx, [job.attempts[-1] for job, _ in claimed.placed])
    return claimed


async def open_board(tx: Transaction, sites: Sequence[Site], budget: Budget | None = None) -> Board:
    queues = any(site.inventory and site.inventory.max_pending is not None for site in sites)
    pending = await queue.pending_by_infra(tx) if queues else {}
    return Board(await allocations.usage(tx), pending, budget)


async def other_places(
    tx: Transaction, config: Config, task: TaskRow, infra: str, now: float, *, queues: bool = True
) -> tuple[frozenset[str], bool]:
    """The other infras that could run the task, and whether one of them has room for it now.

    With `queues`, room in a provider's queue counts, though the task may only wait there too.
    """
    assert task.shape is not None
    demand, retry = decode_demand(await queue.demand(tx, task.shape)), Retry.decode(task.retry)
    sites = await load_sites(tx, config, now)
    candidates = _open_to(match(demand, sites, config.aliases).candidates, retry)
    others = [candidate for candidate in candidates if candidate.site.name != infra]
    shared_out = [c for c in others if c.site.inventory and c.site.inventory.max_pending is None]
    board = await open_board(tx, sites)
    has_room = board.find(others if queues else shared_out, demand.nodes, retry) is not None
    return frozenset(candidate.site.name for candidate in others), has_room


async def _choose(
    book: Ledger, config: Config, budget: Budget
) -> list[tuple[Row, Demand, Placement]]:
    tx, now = book.tx, book.now
    shapes = await queue.shapes(tx) if budget.free else {}
    if not shapes:
        return []
    sites = await load_sites(tx, config, now)
    budget.share_among(len(sites), sum(len(s.inventory.hosts) for s in sites if s.inventory))
    board = await open_board(tx, sites, budget)
    matched: dict[str, list[Candidate]] = {}
    open_shapes = set(shapes)
    heads = [await queue.heads(tx, shape, budget.free + _LOOK_AHEAD) for shape in shapes]
    chosen = []
    for head in heapq.merge(*heads, key=lambda head: head["turn"]):
        if not budget.free or not open_shapes:
            break
        if (shape := head["shape"]) not in open_shapes:
            continue
        try:
            demand, retry = decode_demand(shapes[shape]), Retry.decode(head["retry"])
        except msgspec.DecodeError as error:
            job = await book.load_one(head["job_id"])
            ownership.condemn(book, job, f"Its rows cannot be read: {error}.")
            tx.wake(Topic.QUEUE)  # more of them may hide the rest of the queue
            continue
        if shape not in matched:
            matched[shape] = match(demand, sites, config.aliases).candidates
        candidates = _open_to(matched[shape], retry)
        if (placement := board.find(candidates, demand.nodes, retry)) is None:
            board.reserve(candidates, demand.nodes)
        else:
            board.take(placement)  # its room is kept for it, even if it must wait for a slot
            if budget.allows(placement.infra, placement.host):
                budget.spend(placement.infra, placement.host)
                chosen.append((head, demand, placement))
                continue
        if not retry.refused_by:
            open_shapes.remove(shape)  # the rest of its shape would fare no better
    return chosen


def _open_to(candidates: list[Candidate], retry: Retry) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.site.name not in retry.refused_by]


def _attempt(
    task: TaskRow, demand: Demand, placement: Placement, claimant: Claimant, now: float
) -> AttemptRow:
    machines = Machines(
        key=new_key(claimant.installation),
        label=f"{task.name[:25]}-{task.job_id}",
        count=demand.nodes,
        resources=placement.candidate.resources,
        shares=placement.shares,
        gpu_name=placement.gpu_name,
        stop_grace=claimant.config.stop_grace,
    )
    return AttemptRow(
        task.job_id,
        task.task_id,
        task.attempts + 1,
        machines.key,
        placement.infra,
        encode_settings(placement.candidate.site.infra),
        msgspec.json.encode(machines).decode(),
        now,
    )


def _where(placement: Placement) -> str:
    hosts = ", ".join(dict.fromkeys(share.host for share in placement.shares))
    return f"{placement.infra} ({hosts})" if hosts else placement.infra
