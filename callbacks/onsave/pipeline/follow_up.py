"""The CPU-only job that finishes a run's work after the training job has ended, so that no GPU waits for an upload."""

import os
import secrets
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import ByteSize

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger
from onsave.base.processes import module_command
from onsave.base.schedulers import backend_of
from onsave.jobs.job import Job, Scheduler
from onsave.jobs.schedulers import current_allocation, scheduler_class
from onsave.ledger.backlog import Goal
from onsave.ledger.ledger import Ledger
from onsave.pipeline.reconcile import sync
from onsave.settings.jobs import Resources
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings

_MEMORY = ByteSize(4 * 2**30)  # export works a tensor at a time


def follow_up_this_job(ledger: Ledger, settings: Settings) -> str | None:
    """If training runs in a batch job, submit a follow-up for it, and return that job's id."""
    if (allocation := current_allocation()) and (
        scheduler := follow_up_scheduler(ledger, settings, allocation.scheduler)
    ):
        return submit_follow_up(ledger, settings, scheduler, [allocation.job_id])
    return None


def follow_up_scheduler(ledger: Ledger, settings: Settings, name: str) -> Scheduler | None:
    """None if a follow-up job on the scheduler of this name could not do the work."""
    if settings.benchmarks and backend_of(settings.scheduler).runs_here:
        return None  # jobs on this machine end with its allocation, so training has to wait for them
    scheduler = scheduler_class(name)(settings).for_follow_ups()
    if scheduler and not scheduler.can_see(ledger.output_dir):
        logger.info(f"a job on another node could not see {ledger.output_dir}, so training will wait for its uploads.")
        return None
    return scheduler


def submit_follow_up(ledger: Ledger, settings: Settings, scheduler: Scheduler, after: list[str]) -> str | None:
    """Sync the run once any of these jobs has ended. Returns the follow-up's id, or None with a warning."""
    run = ledger.read_run()
    # Named after the job that it follows, so a requeued training job finds it and submits no second one.
    name = f"onsave-{run.run_id[:8]}-after-{max(after)}"
    job = Job(
        name=name,
        command=tuple(module_command("onsave.pipeline.follow_up", str(ledger.output_dir))),
        folder=ledger.root / "follow-ups" / name,
        cwd=Path(run.cwd),
        resources=Resources(cpus=2, memory=_MEMORY),
        after=tuple(after),
    )
    token = settings.token or os.environ.get("HF_TOKEN")
    try:
        known = scheduler.look_up({name: job.folder}).get(name)
        if known and known.state == "queued":
            return known.job_id
        if known:
            job = replace(job, name=f"{name}-{secrets.token_hex(2)}")
            job = replace(job, folder=job.folder.with_name(job.name))
        if job_id := scheduler.submit(job, {"HF_TOKEN": token} if token else {}):
            return job_id
        reason = "Slurm takes no more jobs at present."
    except OnsaveError as error:
        reason = str(error)
    logger.warning(f"no follow-up job could be submitted: {reason}")
    return None


def main(output_dir: Path) -> int:
    ledger = Ledger(output_dir)
    backlog = sync(ledger, Goal.LOCAL_JOBS_ENDED)
    # Do not hold a CPU for hours: submit another follow-up for when there is a score, or room for another job.
    allocation, settings = current_allocation(), stored_settings(backlog.view.run.settings)
    name = allocation.scheduler if allocation else None
    if name and (running := [job.job_id for job in backlog.in_flight if job.scheduler == name and job.job_id]):
        scheduler = scheduler_class(name)(settings).for_follow_ups()
        if scheduler and submit_follow_up(
            ledger, settings, scheduler, running if backlog.unsubmitted else running[-1:]
        ):
            return 0
    return (sync(ledger, Goal.ALL_JOBS_ENDED) if backlog.in_flight else backlog).exit_status()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
