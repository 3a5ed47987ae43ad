"""Why a job waits, worked out when it is asked."""

from collections import Counter
from collections.abc import Sequence

from stoker.scheduler.demand import Demand, decode_demand
from stoker.scheduler.matching import Candidate, Matches, Option, match
from stoker.scheduler.placement import Board
from stoker.scheduler.recovery import Retry
from stoker.scheduler.sites import Site, load_sites
from stoker.spec.config import Config
from stoker.spec.durations import format_duration
from stoker.spec.status import AttemptStatus, ScheduleState, Status
from stoker.state import allocations, meta, queue
from stoker.state.allocations import UNIT, Usage
from stoker.state.database import Transaction
from stoker.state.rows import AttemptRow, Custodian, Job, TaskRow

_HOSTS_NAMED = 3


async def explain(
    tx: Transaction, jobs: Sequence[Job], config: Config, now: float
) -> dict[int, str]:
    """By job id, for those of which there is something to say."""
    open_jobs = [job for job in jobs if job.schedule_state is not ScheduleState.DONE]
    if open_jobs and await meta.is_paused(tx):
        paused = "The store is paused after a restore. Run `stoker resume` to go on."
        return {job.id: paused for job in open_jobs}
    reasons = {job.id: text for job in open_jobs if (text := _own_reason(job, now))}
    ready = [
        task
        for job in open_jobs
        if (task := job.current_task).turn is not None and task.not_before is None
    ]
    if ready:
        for job_id, text in (await _queue_reasons(tx, ready, config, now)).items():
            reasons[job_id] = " ".join(filter(None, (text, reasons.get(job_id))))
    return reasons


def _own_reason(job: Job, now: float) -> str | None:
    task, attempt = job.current_task, job.driven_attempt
    if job.schedule_state is ScheduleState.INACTIVE:
        return "Reserved, and waiting for its task file."
    if job.condemned:
        return f"Being wound up. {job.condemned}"
    if job.orphaned:
        return "Waiting for a controller to adopt it."
    if attempt:
        return _attempt_reason(task, attempt, now)
    if task.status.is_terminal():
        return _cleanup_reason(job, now)
    last = job.latest_attempt(task.task_id)
    tried = f"Attempt {last.number} on {last.infra}: {last.reason}" if last else None
    if task.not_before is not None:
        return f"Backing off for {format_duration(max(task.not_before - now, 1))} more. {tried}"
    return tried


def _attempt_reason(task: TaskRow, attempt: AttemptRow, now: float) -> str | None:
    if attempt.status.is_terminal():
        if task.status.is_terminal():
            return None
        return f"Making sure that attempt {attempt.number} is gone before going on."
    if attempt.unknown_since is not None:
        age = format_duration(max(now - attempt.unknown_since, 1))
        return f"Unreachable for {age}, and not known to be lost: {attempt.note}"
    if task.status is Status.CANCELLING:
        return "Being stopped."
    if attempt.status is AttemptStatus.PENDING:
        return f"Waiting in {attempt.infra}: {attempt.note}"
    if attempt.status is AttemptStatus.INIT:
        return f"Launching on {attempt.infra}."
    if attempt.note:
        return f"About to be preempted: {attempt.note}"
    return "Running `setup`." if attempt.status is AttemptStatus.SETTING_UP else None


def _cleanup_reason(job: Job, now: float) -> str | None:
    for attempt in job.attempts:
        if attempt.custodian is Custodian.DAEMON:
            if attempt.cleanup_error:
                return f"Clean-up on {attempt.infra} is being retried: {attempt.cleanup_error}"
            if (left := (attempt.cleanup_at or 0) - now) > 0:
                return f"Its machines are kept for {format_duration(left)}, for `stoker exec`."
            return f"Cleaning up on {attempt.infra}."
    return None


async def _queue_reasons(
    tx: Transaction, tasks: list[TaskRow], config: Config, now: float
) -> dict[int, str]:
    sites = await load_sites(tx, config, now)
    usage, pending = await allocations.usage(tx), await queue.pending_by_infra(tx)
    demands = {shape: decode_demand(text) for shape, text in (await queue.shapes(tx)).items()}
    matches = {shape: match(demand, sites, config.aliases) for shape, demand in demands.items()}
    infras = {shape: {c.site.name for c in found.candidates} for shape, found in matches.items()}
    reasons, texts, room = {}, {}, {}
    # Counted from one task to the next, so that a page costs one pass over the queue.
    ahead: Counter[str] = Counter()
    counted_to: dict[str, int] = {}
    for task in sorted(tasks, key=lambda task: task.turn or 0):
        assert task.shape is not None and task.turn is not None
        rivals = [shape for shape in demands if infras[shape] & infras[task.shape]]
        for shape in rivals:
            ahead[shape] += await queue.count(tx, shape, counted_to.get(shape), task.turn)
            counted_to[shape] = task.turn
        wish = task.shape, Retry.decode(task.retry).refused_by
        if wish not in texts:
            found = matches[task.shape]
            still_open = [each for each in found.candidates if each.site.name not in wish[1]]
            found = Matches(still_open, found.mismatches)
            texts[wish] = _capacity(demands[task.shape], found, usage, pending)
            room[wish] = Board(usage, pending).find(still_open, demands[task.shape].nodes, Retry())
        count = sum(ahead[shape] for shape in rivals)
        if not count and (placement := room[wish]):
            reasons[task.job_id] = f"{placement.infra} has room; a controller has yet to start it."
            continue
        place = f"{count:,} job{'s are' if count > 1 else ' is'} ahead of it. " if count else ""
        reasons[task.job_id] = place + texts[wish]
    return reasons


def _capacity(demand: Demand, matches: Matches, usage: Usage, pending: dict[str, int]) -> str:
    if not matches.candidates:
        causes = "; ".join(f"{each.infra} {each.cause}" for each in matches.mismatches)
        return f"No configured infra can run it any more: {causes or 'its infra is gone'}."
    need = matches.candidates[0].need
    parts = [_plural(need.cpus, "CPU")]
    parts += [f"{need.memory_gb:g} GB"] if need.memory_gb else []
    parts += [_plural(need.gpus * need.gpu_fraction, "GPU")] if need.gpus else []
    nodes = f" on each of {demand.nodes} nodes" if demand.nodes > 1 else ""
    states = dict.fromkeys(_site_state(each, usage, pending) for each in matches.candidates)
    return f"Needs {', '.join(parts)}{nodes}; {'; '.join(states)}."


def _site_state(candidate: Candidate, usage: Usage, pending: dict[str, int]) -> str:
    site = candidate.site
    if site.problem or site.inventory is None:
        return f"{site.name} is not available: {(site.problem or 'not yet asked').rstrip('.')}"
    if site.inventory.max_pending is not None:
        waiting, limit = pending.get(site.name, 0), site.inventory.max_pending
        return f"{site.name} has {waiting} of at most {limit} jobs pending (`max_pending`)"
    states = [_host_state(candidate, option, usage) for option in candidate.options]
    unseen = (host for host in site.inventory.hosts if host.problem and not host.cpus)
    states += [f"{site.name} host {host.name} is unavailable ({host.problem})" for host in unseen]
    more = [f"{len(states) - _HOSTS_NAMED} more hosts"] if len(states) > _HOSTS_NAMED else []
    return "; ".join(states[:_HOSTS_NAMED] + more)


def _host_state(candidate: Candidate, option: Option, usage: Usage) -> str:
    site, host, need = candidate.site, option.host, candidate.need
    name = _host_name(site, host.name)
    if obstacle := site.obstacle(host):
        return f"{name} is unavailable ({obstacle})"
    used = usage[site.name, host.name]
    free = [f"{max(0, host.cpus - used[allocations.CPUS] / UNIT):g} of {host.cpus:g} CPUs"]
    if need.memory_gb:
        memory = max(0, host.memory_gb - used[allocations.MEMORY] / UNIT)
        free.append(f"{memory:.1f} of {host.memory_gb:.1f} GB")
    if not need.gpus:
        return f"{name} has {', '.join(free)} free"
    idle = sum(1 - used[allocations.gpu(gpu.index)] / UNIT for gpu in option.gpus if not gpu.busy)
    foreign = sum(gpu.busy for gpu in option.gpus)
    outside = f" ({foreign} in use outside stoker)" if foreign else ""
    return f"{name} has {', '.join(free)}, {idle:g} of {len(option.gpus)} GPUs free{outside}"


def _host_name(site: Site, host: str) -> str:
    return site.name if site.infra.kind == "local" else f"{site.name} host {host}"


def _plural(amount: float, noun: str) -> str:
    return f"{amount:g} {noun}{'s' * (amount != 1)}"
