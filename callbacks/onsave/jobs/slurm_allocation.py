"""The Slurm job that this process runs in."""

import os
from pathlib import Path

from onsave.base.errors import Exit
from onsave.base.logging import logger
from onsave.jobs.outcome import JobStatus, exited
from onsave.jobs.slurm_commands import SlurmError, slurm
from onsave.jobs.slurm_log import TIME_LIMIT, logged_end
from onsave.jobs.supervise import Ending

_QUERY_TIMEOUT = 20.0


def current_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def end_time() -> float | None:
    """When the job reaches its time limit, in seconds since the epoch. None without a limit or an answer."""
    if not (job_id := current_job_id()):
        return None
    if (given := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
        return float(given)
    limit, _, end = _own(job_id, "%l %e").partition(" ")  # Slurm before 23.02 has to be asked
    return float(end) if end.isdigit() and limit != "UNLIMITED" else None


def conclude(job_id: str, folder: Path, ending: Ending, requeues: int) -> JobStatus | None:
    """The outcome of this job, whose command has ended. None if it goes back into the queue instead."""
    if ending == Ending(0):
        return exited(job_id, 0)
    by_slurm = logged_end(job_id, folder)
    if requeues and by_slurm and by_slurm.state == "lost":
        return None  # Slurm decides whether it runs again, and squeue will tell
    out_of_time = by_slurm is not None and by_slurm.reason == TIME_LIMIT
    if not requeues or not (out_of_time or ending.status == Exit.PREEMPTED):
        return by_slurm or exited(job_id, ending.status)
    # Training saves on the SIGTERM of scancel as on any other, and must not come back from that one.
    if by_slurm and not out_of_time and _own(job_id, "%T") != "RUNNING":
        return by_slurm
    return _requeue(job_id, requeues)


def _requeue(job_id: str, requeues: int) -> JobStatus | None:
    used = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if used >= requeues:
        reason = f"it was preempted, and has used all its requeues ({requeues})"
    else:
        logger.info(f"job {job_id} was preempted and goes back into the queue (requeue {used + 1} of {requeues})")
        try:
            slurm("scontrol", "requeue", job_id)
            return None
        except SlurmError as error:
            reason = f"it was preempted, and could not be requeued ({error})"
    logger.error(f"job {job_id} ends: {reason}. Launch it again to go on.")
    return JobStatus(job_id, "failed", reason, Exit.PREEMPTED)


def _own(job_id: str, fields: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    query = ("squeue", "--noheader", f"--jobs={job_id}", f"--format={fields}")
    try:
        return slurm(*query, env=env | {"SLURM_TIME_FORMAT": "%s"}, timeout=_QUERY_TIMEOUT).partition("\n")[0].strip()
    except SlurmError:
        return ""
