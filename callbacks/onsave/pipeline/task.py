"""From a benchmark that is due on a revision to the job that runs it."""

import re
from dataclasses import dataclass, replace

from onsave.benchmarks.job import build_job
from onsave.benchmarks.resolve import definition_of
from onsave.benchmarks.revision import Revision
from onsave.jobs.job import Job, Scheduler, SchedulerUnavailable
from onsave.ledger.ledger import Ledger, id_of
from onsave.ledger.records import JobRecord
from onsave.ledger.view import Entry
from onsave.pipeline.plans import Plan
from onsave.settings.jobs import ClusterSettings
from onsave.settings.run import Settings


@dataclass
class Task:
    """One benchmark of one revision."""

    entry: Entry
    benchmark: str
    plan: Plan

    @property
    def record(self) -> JobRecord:
        return self.entry.jobs[self.benchmark]

    def intent(self, run_id: str) -> JobRecord:
        """The record with the name that this attempt has, whichever process works it out."""
        job, commit, definition = self.record, str(self.entry.push.commit), definition_of(self.plan.benchmark)
        label = re.sub(r"[^A-Za-z0-9_.]+", "_", self.benchmark)[:32]
        digest = id_of({"commit": commit, "benchmark": self.benchmark, "definition": definition})[:6]
        name = job.name or f"onsave-{run_id[:8]}-{self.entry.step}-{label}-{digest}-{job.attempt}"
        return replace(job, name=name, commit=commit, definition=definition, scheduler=self.plan.scheduling.scheduler)

    def job(self, ledger: Ledger, record: JobRecord, hardware: ClusterSettings) -> Job:
        push = self.entry.push
        model, commit = (str(ledger.root / push.path), "") if push.path else (str(push.repo), str(push.commit))
        return build_job(
            self.plan.benchmark,
            Revision(model, commit, self.entry.step, push.model),
            name=record.name,
            folder=self.entry.job_folder(record),
            cwd=self.plan.cwd,
            objects=ledger.objects,
            hardware=hardware,
        )


def hardware_of(scheduler: Scheduler, settings: Settings) -> ClusterSettings:
    """What the recipe says, and for the rest what the scheduler says. No answer must not be taken for no GPUs."""
    if settings.cluster.gpus_per_node is not None:
        return settings.cluster
    stated = settings.cluster.model_dump(exclude_none=True)
    return ClusterSettings(**scheduler.hardware().model_dump() | stated)


def supposed_hardware(scheduler: Scheduler, settings: Settings) -> ClusterSettings:
    """For jobs that are only checked or shown."""
    try:
        return hardware_of(scheduler, settings)
    except SchedulerUnavailable:
        return settings.cluster
