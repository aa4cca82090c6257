"""The lane that submits a job for each benchmark of each published revision, and collects its scores."""

import json
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from onsave.base.errors import OnsaveError
from onsave.base.files import remove_folder
from onsave.base.logging import logger, redact
from onsave.base.schedulers import SCHEDULERS
from onsave.benchmarks.job import build_job
from onsave.benchmarks.resolve import definition_of
from onsave.benchmarks.revision import Revision
from onsave.benchmarks.sources import with_present_sources
from onsave.evaluate.model_folder import SCRATCH
from onsave.jobs.folder import JobStatus
from onsave.jobs.job import Job, JobPostponed, Scheduler, SchedulerUnavailable, SubmissionFailed
from onsave.jobs.schedulers import resolve_scheduler
from onsave.ledger.ledger import Ledger, RecordChanged, id_of
from onsave.ledger.records import IN_FLIGHT, UNFINISHED, CurrentBenchmark, JobRecord
from onsave.ledger.view import Entry, RunView
from onsave.scores.items import keep_written_items
from onsave.scoring.collect import as_cancelled, new_outcome, with_status
from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.jobs import ClusterSettings
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings
from onsave.settings.types import STORED
from onsave.stores.registry import open_store_of

_SCHEDULER_BLOCKS = [name for name in SCHEDULERS if name in Settings.model_fields]
SCHEDULING_KEYS = ("scheduler", *_SCHEDULER_BLOCKS, "cluster", "max_jobs", "job_retries")


@dataclass(frozen=True)
class BenchmarkPlan:
    """A benchmark, and where it runs. Records name their plan, so a changed recipe does not change earlier jobs."""

    benchmark: BenchmarkSettings
    scheduling: Settings  # only its scheduling keys count
    cwd: Path

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        benchmark = BenchmarkSettings.model_validate(stored["benchmark"], context=STORED)
        scheduling = stored_settings(stored["scheduling"])
        chosen = resolve_scheduler(scheduling.scheduler)  # training leaves "auto" to us if it has no worker
        return cls(benchmark, scheduling.model_copy(update={"scheduler": chosen}), Path(stored["cwd"]))

    def with_present_sources(self) -> Self:
        return replace(self, benchmark=with_present_sources(self.benchmark, self.cwd))

    def make_current(self, ledger: Ledger) -> None:
        """From now on, only scores of this definition are on the benchmark's curve."""
        name, plan, definition = self.benchmark.name, ledger.write_plan(self.stored()), definition_of(self.benchmark)
        cancelled = (before := ledger.read_current_benchmarks().get(name)) is not None and before.cancelled
        ledger.write_current_benchmark(
            CurrentBenchmark(benchmark=name, plan=plan, definition=definition, cancelled=cancelled)
        )

    def stored(self) -> dict[str, Any]:
        return {
            "benchmark": self.benchmark.stored(),
            "scheduling": {key: value for key, value in self.scheduling.stored().items() if key in SCHEDULING_KEYS},
            "cwd": str(self.cwd),
        }


@dataclass
class Task:
    """One benchmark of one revision."""

    entry: Entry
    benchmark: str
    plan: BenchmarkPlan

    @property
    def record(self) -> JobRecord:
        return self.entry.jobs[self.benchmark]

    def named_record(self, run_id: str) -> JobRecord:
        """The record with this attempt's job name. Every process computes the same name."""
        job, commit, definition = self.record, str(self.entry.push.commit), definition_of(self.plan.benchmark)
        label = re.sub(r"[^A-Za-z0-9_.]+", "_", self.benchmark)[:32]
        digest = id_of({"commit": commit, "benchmark": self.benchmark, "definition": definition})[:6]
        name = job.name or f"onsave-{run_id[:8]}-{self.entry.step}-{label}-{digest}-{job.attempt}"
        if not job.name:
            job = replace(job, reads_export=self.entry.export_is_unchanged())
        return replace(job, name=name, commit=commit, definition=definition, scheduler=self.plan.scheduling.scheduler)

    def job(self, ledger: Ledger, record: JobRecord, hardware: ClusterSettings) -> Job:
        push = self.entry.push
        model, commit = open_store_of(push, self.plan.scheduling, ledger).pretrained_name(push)
        return build_job(
            self.plan.benchmark,
            Revision(
                model, commit, self.entry.step, push.model, path=self.entry.export if record.reads_export else None
            ),
            name=record.name,
            folder=self.entry.job_folder(record),
            cwd=self.plan.cwd,
            objects=ledger.objects,
            hardware=hardware,
        )


def hardware_of(scheduler: Scheduler, settings: Settings) -> ClusterSettings:
    """The recipe's `cluster` block, completed by the scheduler. Raises if the scheduler does not answer."""
    if settings.cluster.gpus_per_node is not None:
        return settings.cluster
    stated = settings.cluster.model_dump(exclude_none=True)
    return ClusterSettings(**scheduler.hardware().model_dump() | stated)


def hardware_or_default(scheduler: Scheduler, settings: Settings) -> ClusterSettings:
    """For jobs that are only checked or shown, and not submitted."""
    try:
        return hardware_of(scheduler, settings)
    except SchedulerUnavailable:
        return settings.cluster


_SUBMISSIONS_PER_PASS = 50
UNANSWERED_GRACE = 15  # seconds to wait for a job to appear in the queue, after its submission got no answer
_MAX_FAILED_SUBMISSIONS = 5  # of one job, with an answer that onsave does not know


class DispatchLane:
    name = "jobs"
    label = "submitting and collecting jobs"

    def __init__(self, ledger: Ledger, open_scheduler: Callable[[Settings], Scheduler]) -> None:
        self._ledger = ledger
        self._open_scheduler = open_scheduler
        self._plan = cache(lambda plan_id: BenchmarkPlan.parse(ledger.read_plan(plan_id)))
        self._scheduling = cache(lambda plan_id: json.dumps(self._plan(plan_id).stored()["scheduling"]))
        self._schedulers: dict[str, Scheduler] = {}
        self._hardware: dict[str, ClusterSettings] = {}
        self._polled_for: object = None
        self._unchanged_since = self._next_query = 0.0
        self._queried_at: dict[str, float] = {}
        self._refusals: dict[str, str] = {}  # why a scheduler took no job in its last pass
        self._saves_seen = -1

    def advance(self, view: RunView, last_pass: bool) -> None:
        self._cancel_due_jobs(view)
        self._notice_edited_files(view)
        self._collect(view, with_ended=last_pass or len(view.entries) != self._saves_seen)
        self._saves_seen = len(view.entries)
        self._use_current_benchmarks(view)
        tasks = self._unfinished(view)
        if not tasks or not (self._is_time_to_poll(tasks) or last_pass):
            return
        for key, group in self._by_scheduler(tasks).items():
            try:
                self._poll_and_submit(key, group, view)
            except SchedulerUnavailable as error:
                if self._refusals.get(key) != str(error):
                    logger.warning(f"{error} Benchmarks wait, and are submitted later.")
                self._refusals[key] = str(error)
            if key in self._refusals:
                self._record_why_pending(group, redact(self._refusals[key]))

    def stop_cancelled_jobs(self, view: RunView) -> None:
        """For `onsave cancel`. This touches no other job. What fails here is done by a later pass."""
        tasks = [task for task in self._unfinished(view) if task.record.cancelling]
        for key, group in self._by_scheduler(tasks).items():
            try:
                self._poll(self._scheduler(key, group), [(task, task.record) for task in group])
            except SchedulerUnavailable as error:
                logger.warning(str(error))

    def _by_scheduler(self, tasks: list[Task]) -> dict[str, list[Task]]:
        groups = defaultdict(list)
        for task in tasks:
            groups[self._scheduling(task.record.plan)].append(task)
        return groups

    def _scheduler(self, key: str, tasks: list[Task]) -> Scheduler:
        if key not in self._schedulers:
            self._schedulers[key] = self._open_scheduler(tasks[0].plan.scheduling)
        return self._schedulers[key]

    def _cancel_due_jobs(self, view: RunView) -> None:
        """Training goes on asking for a benchmark that `onsave cancel` has dropped."""
        dropped = {name for name, current in view.benchmarks.items() if current.cancelled}
        for entry in view.entries if dropped else ():
            for due in entry.due_jobs:
                if due.benchmark in dropped:
                    self._write(entry, as_cancelled(due.first_record()))

    def _notice_edited_files(self, view: RunView) -> None:
        """Jobs run a benchmark's script and task files as they are then. So an edit is a change of its definition.

        The files are read before a job is submitted, and before its score is accepted.
        """
        names = {
            task.benchmark
            for task in self._unfinished(view)
            if not task.record.name or new_outcome(task.entry, task.record)
        }
        for name in names & view.benchmarks.keys():
            with suppress(OnsaveError, ValueError, KeyError):  # its plan cannot be read
                plan = self._plan(view.benchmarks[name].plan)
                if (now := plan.with_present_sources()) != plan:
                    now.make_current(self._ledger)
                    logger.warning(
                        f'the files of the benchmark "{name}" were edited, so its earlier scores are outdated.'
                    )

    def _collect(self, view: RunView, with_ended: bool) -> None:
        """A failed job may have been run again by hand. Looking for that costs a read, so not every pass does."""
        for entry in view.entries:
            for job in [job for job in entry.job_records.values() if with_ended or job.state in UNFINISHED]:
                if (outcome := new_outcome(entry, job)) and (task := self._task(entry, job)):
                    self._apply(task, job, outcome)

    def _use_current_benchmarks(self, view: RunView) -> None:
        """A job that is not submitted yet takes up a benchmark that was changed. It still runs where it would have."""
        tasks = [task for task in self._unfinished(view) if not task.record.name]
        current = self._ledger.read_current_benchmarks() if tasks else {}
        for task in tasks:
            if task.benchmark in current:
                with suppress(OnsaveError, ValueError, KeyError):  # its plan cannot be read
                    plan = replace(self._plan(current[task.benchmark].plan), scheduling=task.plan.scheduling)
                    if plan != task.plan:
                        self._write(task.entry, replace(task.record, plan=self._ledger.write_plan(plan.stored())))

    def _task(self, entry: Entry, job: JobRecord) -> Task | None:
        try:
            return Task(entry, job.benchmark, self._plan(job.plan))
        except (OnsaveError, ValueError, KeyError) as error:
            self._write(entry, replace(job, state="failed", error=f"its plan cannot be read: {error}"))
            return None

    def _unfinished(self, view: RunView) -> list[Task]:
        jobs = [(entry, job) for entry in view.entries if entry.push.commit for job in entry.jobs.values()]
        return [task for entry, job in jobs if job.state in UNFINISHED and (task := self._task(entry, job))]

    def _is_time_to_poll(self, tasks: list[Task]) -> bool:
        """Poll at once when there is new work, and back off while nothing changes: other users share the scheduler."""
        now = time.monotonic()
        work = {(task.entry.folder, task.entry.superseded, task.benchmark, task.record.attempt) for task in tasks}
        if work != self._polled_for:
            self._polled_for, self._unchanged_since = work, now
        elif now < self._next_query:
            return False
        self._next_query = now + min(max(1, (now - self._unchanged_since) / 4), 60)
        return True

    def _poll_and_submit(self, key: str, tasks: list[Task], view: RunView) -> None:
        settings, scheduler = tasks[0].plan.scheduling, self._scheduler(key, tasks)
        fresh = [task for task in tasks if not task.record.name]
        chosen = [task for task in tasks if task.record.name] + fresh[:_SUBMISSIONS_PER_PASS]
        named = [(task, task.named_record(view.run.run_id)) for task in chosen]
        if time.monotonic() >= self._queried_at.get(key, -math.inf) + scheduler.poll_interval:
            self._queried_at[key] = time.monotonic()
            unsubmitted = self._poll(scheduler, named)
        elif key in self._refusals:
            return
        else:  # a job without a name or a folder was never submitted, so it need not wait for the next query
            unsubmitted = [(task, record) for task, record in named if _is_new(task, record)]
        in_flight = sum(job.state in IN_FLIGHT for entry in view.entries for job in entry.jobs.values())
        room = max(0, settings.max_jobs - in_flight) if settings.max_jobs else None
        for task, record in unsubmitted[:room]:
            if key not in self._hardware:
                self._hardware[key] = hardware_of(scheduler, settings)
            if not self._submit(scheduler, task, record, self._hardware[key]):
                break
        if self._refusals.pop(key, None):
            self._record_why_pending(fresh, None)

    def _poll(self, scheduler: Scheduler, named: list[tuple[Task, JobRecord]]) -> list[tuple[Task, JobRecord]]:
        """Update the records from one query. Returns the jobs that are still to be submitted."""
        statuses = scheduler.look_up({record.name: task.entry.job_folder(record) for task, record in named})
        unsubmitted = []
        for task, record in named:
            status = statuses.get(record.name)
            may_still_appear = not status and abs(time.time() - record.unanswered_at) <= UNANSWERED_GRACE
            if task.entry.superseded:
                self._cancel(scheduler, task, record, status, "the step was trained again")
            elif record.cancelling and not (status and status.ended):
                if not may_still_appear:
                    self._cancel(scheduler, task, record, status)
            elif status or record.state in IN_FLIGHT:
                self._apply(task, record, status or JobStatus("", "lost", "the scheduler does not know it"))
            elif not may_still_appear:
                unsubmitted.append((task, record))
        return unsubmitted

    def _submit(self, scheduler: Scheduler, task: Task, record: JobRecord, hardware: ClusterSettings) -> bool:
        """Submit one job. Returns whether the scheduler has room for more."""
        self._ledger.require_unchanged(task.entry, task.benchmark)  # this process may have stalled
        self._write(task.entry, record)  # first, so that after a crash its name is looked up and not submitted again
        secrets = {"HF_TOKEN": os.environ["HF_TOKEN"]} if os.environ.get("HF_TOKEN") else {}
        try:
            job_id = scheduler.submit(task.job(self._ledger, record, hardware), secrets)
        except JobPostponed:
            raise
        except SubmissionFailed as error:
            self._write(task.entry, _after_failed_submission(record, redact(str(error))))
            return True
        except SchedulerUnavailable:
            self._write(task.entry, replace(record, unanswered_at=time.time()))
            raise
        except OnsaveError as error:
            self._write(task.entry, replace(record, state="failed", error=redact(str(error))))
            return True
        if job_id is not None:
            logger.debug(f"submitted {record.benchmark} of step {task.entry.step} as {record.scheduler} job {job_id}")
            try:
                self._write(task.entry, replace(record, state="submitted", job_id=job_id, error=None))
            except RecordChanged:
                if self._was_cancelled_meanwhile(task):  # `cancel` does not wait for ever for a slow submission
                    scheduler.cancel(job_id, task.entry.job_folder(record))
                raise
        return job_id is not None

    def _was_cancelled_meanwhile(self, task: Task) -> bool:
        saves = (entry for entry in self._ledger.read_step(task.entry.step) if entry.folder == task.entry.folder)
        return any((job := entry.jobs.get(task.benchmark)) and job.state == "cancelled" for entry in saves)

    def _cancel(
        self, scheduler: Scheduler, task: Task, record: JobRecord, status: JobStatus | None, reason: str | None = None
    ) -> None:
        if status and status.state in ("queued", "running"):
            scheduler.cancel(status.job_id, task.entry.job_folder(record))
        self._write(task.entry, as_cancelled(replace(record, job_id=status.job_id) if status else record, reason))

    def _apply(self, task: Task, record: JobRecord, status: JobStatus) -> None:
        if status.ended:  # a job that was killed leaves its copy of the model behind
            remove_folder(task.entry.job_folder(record) / SCRATCH)
        record = with_status(task.entry, record, status, task.plan.scheduling.job_retries)
        if record.state == "done" and (warning := keep_written_items(task.entry.job_folder(record))):
            logger.warning(f"{record.benchmark} at step {task.entry.step}: {warning}")
        self._write(task.entry, record)

    def _record_why_pending(self, tasks: list[Task], reason: str | None) -> None:
        for task in tasks:
            if task.record.state == "pending" and (reason or not task.record.name):
                self._write(task.entry, replace(task.record, error=reason))

    def _write(self, entry: Entry, job: JobRecord) -> None:
        before = entry.jobs[job.benchmark]
        if job != before:
            self._ledger.write_job(entry, job)
        if job.state != before.state:
            self._ledger.progress.beat()
            if job.state in ("done", "cancelled"):
                logger.debug(
                    f"{job.benchmark} of step {entry.step} is {job.state}: {job.scores or job.error or 'on request'}"
                )
            if job.state == "failed":
                logger.error(f"{job.benchmark} failed at step {entry.step}: {job.error}")


def _is_new(task: Task, record: JobRecord) -> bool:
    return not (task.record.name or task.entry.superseded or task.entry.job_folder(record).exists())


def _after_failed_submission(record: JobRecord, error: str) -> JobRecord:
    """The job may exist all the same, so it is looked up before the next try."""
    count = record.failed_submissions + 1
    if count >= _MAX_FAILED_SUBMISSIONS:
        return replace(record, state="failed", failed_submissions=count, error=f"after {count} tries, {error}")
    return replace(record, failed_submissions=count, unanswered_at=time.time(), error=error)
