"""The CPU-only Slurm job that finishes a run's work, so that no GPU waits for an upload."""

import os
import secrets
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import ByteSize

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger
from onsave.base.processes import module_command
from onsave.jobs.job import Job
from onsave.jobs.schedulers import open_scheduler
from onsave.jobs.slurm_allocation import current_job_id
from onsave.ledger.backlog import Goal
from onsave.ledger.ledger import Ledger
from onsave.pipeline.reconcile import sync
from onsave.pipeline.shared_disk import is_hidden_from_jobs
from onsave.settings.jobs import Resources
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings

_MEMORY = ByteSize(4 * 2**30)  # export works a tensor at a time


def follow_up_this_job(ledger: Ledger, settings: Settings) -> str | None:
    """If training runs in a batch job, submit a follow-up for it, and return that job's id."""
    if (job_id := current_job_id()) and can_follow_up(ledger, settings):
        return submit_follow_up(ledger, settings, [job_id])
    return None


def can_follow_up(ledger: Ledger, settings: Settings) -> bool:
    if not settings.slurm.follow_up or (settings.benchmarks and settings.scheduler == "local"):
        return False  # jobs on this machine end with its allocation, so training has to wait for them
    if hidden := is_hidden_from_jobs(ledger.output_dir, "slurm"):
        logger.info(f"a job on another node could not see {ledger.output_dir}, so training will wait for its uploads.")
    return not hidden


def submit_follow_up(ledger: Ledger, settings: Settings, after: list[str]) -> str | None:
    """Have the run synced once any of these jobs has ended. Returns the job's id, or None with a warning."""
    run, slurm = ledger.read_run(), settings.slurm
    slurm = slurm.model_copy(update={"partition": slurm.follow_up_partition or slurm.partition})
    scheduler = open_scheduler(settings.model_copy(update={"scheduler": "slurm", "slurm": slurm}))
    # Named after the job that it follows, so a requeued training job finds it and submits no second one.
    name = f"onsave-{run.run_id[:8]}-after-{max(after)}"
    job = Job(
        name=name,
        command=tuple(module_command("onsave.pipeline.follow_up", str(ledger.output_dir))),
        folder=ledger.root / "follow-ups" / name,
        cwd=Path(run.cwd),
        resources=Resources(cpus=2, memory=_MEMORY, time=slurm.follow_up_time),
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
    if running := [job.job_id for job in backlog.in_flight if job.scheduler == "slurm" and job.job_id]:
        settings = stored_settings(backlog.view.run.settings)
        if submit_follow_up(ledger, settings, running if backlog.unsubmitted else running[-1:]):
            return 0
    return (sync(ledger, Goal.ALL_JOBS_ENDED) if backlog.in_flight else backlog).exit_status()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
