"""Reads from a job's log why Slurm ended it. Without accounting, nothing else knows five minutes later."""

import re
from pathlib import Path

from onsave.jobs.folder import LOG, STARTED, Started, read_record
from onsave.jobs.outcome import JobStatus, State

TIME_LIMIT = "it reached its time limit"

# By the names that squeue gives them.
ENDS: dict[str, tuple[State, str]] = {
    "CANCELLED": ("cancelled", "it was cancelled"),
    "TIMEOUT": ("failed", TIME_LIMIT),
    "DEADLINE": ("failed", "it could not finish before its deadline"),
    "OUT_OF_MEMORY": ("failed", "it ran out of memory"),
    "FAILED": ("failed", "Slurm could not start it, or it was killed"),
    "NODE_FAIL": ("lost", "its node failed"),
    "BOOT_FAIL": ("lost", "its node did not boot"),
    "PREEMPTED": ("lost", "it was preempted"),
}
_CAUSES = {"TIME LIMIT": "TIMEOUT", "NODE FAILURE": "NODE_FAIL", "PREEMPTION": "PREEMPTED", "REQUEUE": "PREEMPTED"}
_TAIL_BYTES = 2**20


def logged_end(job_id: str, folder: Path) -> JobStatus | None:
    text = _since_last_start(folder)
    if notice := re.search(rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT (.*?) \*\*\*", text):
        name = next((name for cause, name in _CAUSES.items() if cause in notice[1]), "CANCELLED")
        return JobStatus(job_id, *ENDS[name])
    if re.search(rf"Detected \d+ oom.kill event.* in StepId={job_id}\.", text):
        return JobStatus(job_id, *ENDS["OUT_OF_MEMORY"])
    return None


def _since_last_start(folder: Path) -> str:
    started = read_record(folder / STARTED, Started)
    try:
        with (folder / LOG).open("rb") as log:
            log.seek(max(started.log_offset if started else 0, log.seek(0, 2) - _TAIL_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""
