"""Turning a request into stored jobs: check it, store its files, then commit once."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from stoker.host.user import User
from stoker.scheduler import prechecks
from stoker.scheduler.demand import Demand, runs_in_callers_folder
from stoker.scheduler.matching import Candidate, is_callers_machine, match
from stoker.scheduler.payload import Payload, TaskFiles, seal
from stoker.scheduler.request import Launched, LaunchRequest, Plan, Progress, TaskPlan
from stoker.scheduler.sites import Site, load_sites, survey
from stoker.spec.config import Config
from stoker.spec.describe import describe_task, requested
from stoker.spec.masking import mask_text, masked
from stoker.spec.task import TaskSpec
from stoker.state import submissions
from stoker.state.store import Store
from stoker.state.submissions import NewTask, Submission

_SURVEY_PATIENCE = 10


class Submitter:
    def __init__(self, store: Store, config: Config, request: LaunchRequest) -> None:
        self._store = store
        self._config = config
        self._request = request
        self._job = request.job
        self._on_callers_machine = False

    async def plan(self) -> Plan:
        plan = await self._check()
        tasks = list(plan.tasks)
        if any(map(_has_files, self._job.tasks)):
            from stoker.scheduler.uploads import Uploads

            uploads = Uploads(self._store, self._config, self._request)
            for index, task in enumerate(self._job.tasks):
                files = await asyncio.to_thread(uploads.survey, task)
                tasks[index] = replace(tasks[index], files=files)
        return replace(plan, tasks=tuple(tasks))

    async def submit(
        self, progress: Progress | None = None, start_service: Callable[[], object] = lambda: None
    ) -> Launched:
        """The service is started ahead of the commit, after which the submitter may be killed."""
        request, user = self._request, User.current()
        key = request.idempotency_key
        if key is not None and (
            ids := await self._store.read(submissions.submitted_with, user, key)
        ):
            note = "That idempotency key was used before, so nothing new was submitted."
            return Launched(ids, Plan(self._job.name, (), (note,)))
        await self._store.ensure_own_key()
        plan = await self._check()
        with ExitStack() as stack:
            if any(map(_has_files, self._job.tasks)):
                # Until the commit names them, retention would take its snapshots for garbage.
                hold = self._store.snapshots.holding_off_collection()
                await asyncio.to_thread(stack.enter_context, hold)
            return await self._store_jobs(user, plan, progress, start_service)

    async def _store_jobs(
        self, user: User, plan: Plan, progress: Progress | None, start_service: Callable[[], object]
    ) -> Launched:
        request, key = self._request, self._request.idempotency_key
        tasks, files, commit = list(plan.tasks), [TaskFiles()] * len(plan.tasks), None
        if any(map(_has_files, self._job.tasks)):
            from stoker.scheduler.uploads import Uploads

            uploads = Uploads(self._store, self._config, request, progress)
            for index, task in enumerate(self._job.tasks):
                files[index], plans = await asyncio.to_thread(uploads.capture, task)
                tasks[index] = replace(tasks[index], files=plans)
            commit = uploads.git_commit
        plan = replace(plan, tasks=tuple(tasks))
        submission = self._submission(user, plan, files, commit)
        start_service()
        if reserved := request.reserved_ids:
            ids = await self._store.write(submissions.fill, submission, reserved, time.time())
        else:
            count = request.num_jobs
            ids = await self._store.write(submissions.submit, submission, count, key, time.time())
        return Launched(ids, plan, sorted(set(reserved).difference(ids)))

    async def _check(self) -> Plan:
        prechecks.check_request(self._request)
        warnings = list(self._job.warnings)
        if self._job.priority_class:
            warnings.append("`priority_class` has no effect in stoker. Give `priority` a number.")
        tasks = []
        for task in self._job.tasks:
            candidates = await self._candidates(task) if task.run is not None else []
            warnings += prechecks.warnings(task, candidates)
            here = any(is_callers_machine(candidate.site) for candidate in candidates)
            self._on_callers_machine |= here
            in_folder = here and runs_in_callers_folder(self._job, task)
            infras = tuple(dict.fromkeys(candidate.site.name for candidate in candidates))
            folder = self._request.folder if in_folder else None
            tasks.append(TaskPlan(task.name, requested(task), infras, (), folder))
        return Plan(self._job.name, tuple(tasks), tuple(dict.fromkeys(warnings)))

    async def _candidates(self, task: TaskSpec) -> list[Candidate]:
        """From the stored inventories; but an infra is asked afresh before it causes a refusal."""
        demand, aliases = Demand.of(self._job, task), self._config.aliases
        sites = await self._store.read(load_sites, self._config, time.time())
        matches = match(demand, sites, aliases)
        doubtful = {
            c.site.name for c in matches.candidates if not c.site.inventory and not c.site.problem
        }
        if not matches.candidates:
            doubtful = {mismatch.infra for mismatch in matches.mismatches}
        if doubtful:
            await asyncio.gather(*(self._survey(site) for site in sites if site.name in doubtful))
            sites = await self._store.read(load_sites, self._config, time.time())
            matches = match(demand, sites, aliases)
        if not matches.candidates:
            raise prechecks.unsatisfiable(task, matches, sites)
        return matches.candidates

    async def _survey(self, site: Site) -> None:
        from stoker.scheduler.handles import Handles

        async with Handles(self._store) as handles:
            await survey(self._store, site.infra, handles.configured(site.infra), _SURVEY_PATIENCE)

    def _submission(
        self, user: User, plan: Plan, files: Sequence[TaskFiles], commit: str | None
    ) -> Submission:
        request, job, shown = self._request, self._job, masked(self._job)
        count = len(request.reserved_ids) or request.num_jobs
        environ = request.environ if self._on_callers_machine else {}
        summary = {
            "tasks": [describe_task(task) for task in shown.tasks],
            "git_commit": commit,
            "runs_in": plan.tasks[0].runs_in,
        }
        return Submission(
            name=job.name,
            user=user,
            tasks=tuple(
                NewTask(
                    task.name,
                    requested(task),
                    None if task.run is None else Demand.of(shown, safe).encode(),
                    has_callback=bool(task.event_callback),
                    max_wait=task.max_wait,
                )
                for task, safe in zip(job.tasks, shown.tasks, strict=True)
            ),
            sealed=seal(
                self._store,
                Payload(job, tuple(files), count, request.folder, environ, request.umask),
            ),
            summary=json.dumps(summary),
            user_yaml=shown.source,
            entrypoint=request.entrypoint and mask_text(job, request.entrypoint),
            workspace=request.workspace,
            priority=job.priority,
            snapshots=frozenset(
                hash for each in files for hash in (each.workdir, *each.mounts.values()) if hash
            ),
        )


def _has_files(task: TaskSpec) -> bool:
    return task.workdir is not None or bool(task.file_mounts)
