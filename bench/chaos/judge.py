"""The verdict, from the scripts' own marks and what the queue shows. Pure."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from bench.chaos.workload import Mark, PlannedJob, Step


class Shown(Struct, frozen=True):
    """One task in the queue."""

    name: str  # its job's
    job_id: int
    status: str
    exit_code: int | None
    is_done: bool  # its job is over and cleaned up


class Verdict(Struct):
    lost: list[str] = []
    submitted_twice: list[str] = []
    started_twice: list[str] = []
    rerun_needlessly: list[str] = []
    wrong_outcomes: list[str] = []
    leftover_processes: list[str] = []
    leftover_machines: list[str] = []


def judge(
    plan: Sequence[PlannedJob],
    accepted: dict[str, int],
    queue: Sequence[Shown],
    marks: Sequence[Mark],
) -> Verdict:
    verdict = Verdict()
    shown_by_name: defaultdict[str, list[Shown]] = defaultdict(list)
    marks_by_name: defaultdict[str, list[Mark]] = defaultdict(list)
    for task in queue:
        shown_by_name[task.name].append(task)
    for mark in marks:
        marks_by_name[mark.name].append(mark)

    for job in (job for job in plan if job.name in accepted):
        shown, own_marks = shown_by_name[job.name], marks_by_name[job.name]
        label = f"{job.name} (job {accepted[job.name]})"
        ids = {task.job_id for task in shown} | {mark.job_id for mark in own_marks}
        starts = Counter((mark.task, mark.attempt) for mark in own_marks if mark.code is None)
        runs = Counter(task for task, _ in starts)
        if others := ids - {accepted[job.name]}:
            verdict.submitted_twice.append(f"{label} is also job {sorted(others)}")
        elif twice := [attempt for attempt, count in starts.items() if count > 1]:
            verdict.started_twice.append(f"{label}: (task, attempt) {twice}")
        elif any(count > len(job.steps[task].codes) for task, count in runs.items()):
            verdict.rerun_needlessly.append(f"{label}: runs by task {dict(runs)}")
        elif not shown or not all(task.is_done for task in shown):
            verdict.lost.append(f"{label} is {[task.status for task in shown] or 'not listed'}")
        elif not _is_right(job, shown, own_marks):
            statuses = [(task.status, task.exit_code) for task in shown]
            written = [(mark.task, mark.code) for mark in own_marks]
            verdict.wrong_outcomes.append(f"{label} is {statuses}, and marked {written}")
    return verdict


def _is_right(job: PlannedJob, shown: list[Shown], marks: list[Mark]) -> bool:
    """Tasks run in order, each to its planned end, until one fails or a cancel lands."""
    if len(shown) != len(job.steps):
        return False
    written = [(mark.task, mark.code) for mark in marks]
    for index, (step, task) in enumerate(zip(job.steps, shown, strict=True)):
        expected = _marks_of(index, step)
        rest_is_cancelled = all(later.status == "CANCELLED" for later in shown[index + 1 :])
        if task.status == "CANCELLED" and job.cancel_after is not None:
            return rest_is_cancelled and written == expected[: len(written)]
        code = step.codes[-1]
        if (task.status, task.exit_code) != ("FAILED" if code else "SUCCEEDED", code):
            return False
        if code:
            return rest_is_cancelled and written == expected
        if written[: len(expected)] != expected:
            return False
        written = written[len(expected) :]
    return not written


def _marks_of(index: int, step: Step) -> list[tuple[int, int | None]]:
    return [(index, mark) for code in step.codes for mark in (None, code)]
