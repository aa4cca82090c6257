"""The lane that submits benchmark jobs and collects their scores."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger, redact
from onsave.jobs.job import Scheduler, SchedulerUnavailable
from onsave.jobs.outcome import JobStatus, recorded_outcome
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import IN_FLIGHT, UNFINISHED, JobRecord
from onsave.ledger.view import Entry, RunView
from onsave.pipeline.collect import updated
from onsave.pipeline.plans import Plan
from onsave.pipeline.task import Task, hardware_of
from onsave.settings.jobs import ClusterSettings
from onsave.settings.run import Settings

_SUBMISSIONS_A_PASS = 50
UNANSWERED_GRACE = 15  # seconds that a submission with no answer is given to show up in the queue


class Dispatch:
    name = "jobs"

    def __init__(self, ledger: Ledger, open_scheduler: Callable[[Settings], Scheduler]) -> None:
        self._ledger = ledger
        self._open_scheduler = open_scheduler
        self._plan = cache(lambda plan_id: Plan.parse(ledger.read_plan(plan_id)))
        self._scheduling = cache(lambda plan_id: json.dumps(self._plan(plan_id).stored()["scheduling"]))
        self._schedulers: dict[str, Scheduler] = {}
        self._hardware: dict[str, ClusterSettings] = {}
        self._asked_about: object = None
        self._unchanged_since = self._next_query = 0.0
        self._last_complaint = ""

    def advance(self, view: RunView, last_pass: bool) -> None:
        for task in self._unfinished(view):
            if task.record.name and (outcome := recorded_outcome(task.entry.job_folder(task.record))):
                self._apply(task, task.record, outcome)
        tasks = self._unfinished(view)
        if not tasks or not (self._is_time_to_ask(tasks) or last_pass):
            return
        by_scheduler = defaultdict(list)
        for task in tasks:
            by_scheduler[self._scheduling(task.record.plan)].append(task)
        for key, group in by_scheduler.items():
            try:
                self._drive(key, group, view)
            except SchedulerUnavailable as error:
                if self._last_complaint != str(error):
                    logger.warning(f"{error} Benchmarks wait until it answers.")
                self._last_complaint = str(error)
                self._explain_wait(group, error)

    def _unfinished(self, view: RunView) -> list[Task]:
        tasks = []
        for entry in view.entries:
            for job in list(entry.jobs.values()):
                if entry.push.commit and job.state in UNFINISHED:
                    try:
                        tasks.append(Task(entry, job.benchmark, self._plan(job.plan)))
                    except (OnsaveError, ValueError, KeyError) as error:
                        self._write(entry, replace(job, state="failed", error=f"its plan cannot be read: {error}"))
        return tasks

    def _is_time_to_ask(self, tasks: list[Task]) -> bool:
        """At once when there is new work, and ever more rarely while nothing changes: the controller is shared."""
        now = time.monotonic()
        about = {(task.entry.folder, task.entry.superseded, task.benchmark, task.record.attempt) for task in tasks}
        if about != self._asked_about:
            self._asked_about, self._unchanged_since = about, now
        elif now < self._next_query:
            return False
        self._next_query = now + min(max(1, (now - self._unchanged_since) / 4), 60)
        return True

    def _drive(self, key: str, tasks: list[Task], view: RunView) -> None:
        settings = tasks[0].plan.scheduling
        if key not in self._schedulers:
            self._schedulers[key] = self._open_scheduler(settings)
        scheduler = self._schedulers[key]
        fresh = [task for task in tasks if not task.record.name]
        tasks = [task for task in tasks if task.record.name] + fresh[:_SUBMISSIONS_A_PASS]
        intents = [(task, task.intent(view.run.run_id)) for task in tasks]
        statuses = scheduler.look_up({record.name: task.entry.job_folder(record) for task, record in intents})
        unsubmitted = []
        for task, record in intents:
            status = statuses.get(record.name)
            if task.entry.superseded:
                self._cancel(scheduler, task, record, status)
            elif status or record.state in IN_FLIGHT:
                self._apply(task, record, status or JobStatus("", "lost", "the scheduler has no trace of it"))
            elif abs(time.time() - record.unanswered_at) > UNANSWERED_GRACE:
                unsubmitted.append((task, record))
        in_flight = sum(job.state in IN_FLIGHT for entry in view.entries for job in entry.jobs.values())
        room = max(0, settings.max_jobs - in_flight) if settings.max_jobs else None
        for task, record in unsubmitted[:room]:
            if key not in self._hardware:
                self._hardware[key] = hardware_of(scheduler, settings)
            if not self._submit(scheduler, task, record, self._hardware[key]):
                break

    def _submit(self, scheduler: Scheduler, task: Task, record: JobRecord, hardware: ClusterSettings) -> bool:
        """Whether the scheduler has room for more."""
        self._write(task.entry, record)  # the intent first: whoever finds it looks the name up before submitting
        secrets = {"HF_TOKEN": os.environ["HF_TOKEN"]} if os.environ.get("HF_TOKEN") else {}
        try:
            job_id = scheduler.submit(task.job(self._ledger, record, hardware), secrets)
        except SchedulerUnavailable:
            self._write(task.entry, replace(record, unanswered_at=time.time()))
            raise
        except OnsaveError as error:
            self._write(task.entry, replace(record, state="failed", error=redact(str(error))))
            return True
        if job_id is not None:
            self._write(task.entry, replace(record, state="submitted", job_id=job_id, error=None))
        return job_id is not None

    def _cancel(self, scheduler: Scheduler, task: Task, record: JobRecord, status: JobStatus | None) -> None:
        if status and status.state in ("queued", "running"):
            scheduler.cancel(status.job_id, task.entry.job_folder(record))
        self._write(task.entry, replace(record, state="cancelled", error="the step was trained again"))

    def _apply(self, task: Task, record: JobRecord, status: JobStatus) -> None:
        self._write(task.entry, updated(task.entry, record, status, task.plan.scheduling.job_retries))

    def _explain_wait(self, tasks: list[Task], error: SchedulerUnavailable) -> None:
        if waiting := next((task for task in tasks if task.record.state == "pending"), None):
            self._write(waiting.entry, replace(waiting.record, error=redact(str(error))))

    def _write(self, entry: Entry, job: JobRecord) -> None:
        before = entry.jobs[job.benchmark]
        if job != before:
            self._ledger.write_job(entry, job)
        if job.state != before.state:
            self._ledger.progress.beat()
            if job.state == "failed":
                logger.error(f"{job.benchmark} failed at step {entry.step}: {job.error}")
