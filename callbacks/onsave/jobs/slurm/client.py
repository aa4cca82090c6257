"""How onsave gets information from Slurm: from its commands, and from the notices that it writes to a job's log."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from onsave.jobs.folder import LOG, STARTED, JobStatus, Started, State, read_record
from onsave.jobs.processes import without_parent_job

TIMEOUT = 60.0
_PING_TIMEOUT = 5.0
_CONFIG_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/etc", "/usr/local/etc", "/run/slurm/conf")
_FILTER_PREFIXES = ("SQUEUE_", "SINFO_", "SCANCEL_")  # a user's default filters would hide jobs, which would look lost

TIME_LIMIT = "it reached its time limit"

# The status and the reason for each of squeue's final states, except COMPLETED.
END_STATES: dict[str, tuple[State, str]] = {
    "CANCELLED": ("cancelled", "it was cancelled"),
    "TIMEOUT": ("failed", TIME_LIMIT),
    "DEADLINE": ("failed", "it could not finish before its deadline"),
    "OUT_OF_MEMORY": ("failed", "it ran out of memory. Ask for more in its resources"),
    "FAILED": ("failed", "Slurm could not start it, or it was killed"),
    "NODE_FAIL": ("lost", "its node failed"),
    "BOOT_FAIL": ("lost", "its node did not boot"),
    "PREEMPTED": ("lost", "it was preempted"),
}
_LOGGED_CAUSES = {
    "TIME LIMIT": "TIMEOUT",
    "NODE FAILURE": "NODE_FAIL",
    "PREEMPTION": "PREEMPTED",
    "REQUEUE": "PREEMPTED",
}
_TAIL_BYTES = 2**20


class SlurmError(Exception):
    """A command failed or timed out. The message is Slurm's own."""


def run_slurm(*argv: str, env: Mapping[str, str] | None = None, stdin: str = "", timeout: float | None = None) -> str:
    """Run one of Slurm's commands with a timeout, and return its output."""
    if env is None:
        env = {
            name: value
            for name, value in without_parent_job(os.environ).items()
            if not name.startswith(_FILTER_PREFIXES)
        }
    if (config := env.get("SLURM_CONF")) and not Path(config).is_file():  # Slurm would wait a minute for it
        raise SlurmError(f"SLURM_CONF names {config}, which does not exist")
    timeout = timeout or TIMEOUT
    try:
        done = subprocess.run(
            argv, env=env, input=stdin, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} timed out after {timeout:g} s") from None
    except OSError as error:
        raise SlurmError(f"{argv[0]} could not be run: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{argv[0]} exited with status {done.returncode}")
    return done.stdout


def controller_is_up() -> bool:
    if not is_configured():
        return False
    try:
        return " UP" in run_slurm("scontrol", "ping", timeout=_PING_TIMEOUT)
    except SlurmError:
        return False


def is_configured() -> bool:
    """Whether Slurm has a configuration here. Without one, its commands would search the DNS for a controller."""
    if not (scontrol := shutil.which("scontrol")):
        return False
    folders = [*map(Path, _CONFIG_FOLDERS), Path(scontrol).resolve().parent.parent / "etc"]
    named = os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER")
    return bool(named) or any((folder / "slurm.conf").is_file() for folder in folders)


def outcome_from_log(job_id: str, folder: Path) -> JobStatus | None:
    """Why Slurm ended the job, if it did. Without accounting, only the log has this after about five minutes."""
    text = _log_since_last_start(folder)
    if re.search(rf"StepId={job_id}\.\w+ exceeded memory limit", text):  # Slurm then also logs a cancellation
        return JobStatus(job_id, *END_STATES["OUT_OF_MEMORY"])
    if notice := re.search(rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT (.*?) \*\*\*", text):
        name = next((name for cause, name in _LOGGED_CAUSES.items() if cause in notice[1]), "CANCELLED")
        return JobStatus(job_id, *END_STATES[name])
    if re.search(rf"Detected \d+ oom.kill event.* in StepId={job_id}\.", text):
        return JobStatus(job_id, *END_STATES["OUT_OF_MEMORY"])
    return None


def _log_since_last_start(folder: Path) -> str:
    started = read_record(folder / STARTED, Started)
    try:
        with (folder / LOG).open("rb") as log:
            log.seek(max(started.log_offset if started else 0, log.seek(0, 2) - _TAIL_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""
