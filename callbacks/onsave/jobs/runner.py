"""What every scheduler starts: it runs the job in a folder, and records there how it ended."""

import os
import secrets
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onsave.base.errors import Exit, OnsaveError
from onsave.base.files import write_json
from onsave.base.logging import logger
from onsave.jobs import slurm_allocation
from onsave.jobs.folder import CANCEL, LOG, OUTCOME, STARTED, Started, known_id
from onsave.jobs.outcome import JobStatus, exited, record_outcome
from onsave.jobs.plan import PREEMPTED_FILE, Plan
from onsave.jobs.spread import start_nodes
from onsave.jobs.supervise import Ending, NodeLost, Supervisor, caught_signals

WHEN_ACCEPTED = "--when-accepted"
SET_UP_FAILED = "--set-up-failed"
PULSE_SECONDS = 5


class _Pulse:
    """Shows other hosts that the job is alive, and learns from them that it is cancelled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next = 0.0

    def cancelled(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + PULSE_SECONDS
        with suppress(OSError):
            os.utime(self._folder / STARTED)
        return (self._folder / CANCEL).exists()


def run(folder: Path) -> JobStatus | None:
    """Run the job to its end. None means that it is back in Slurm's queue."""
    plan = Plan.load(folder)
    job_id = _job_id(plan)
    (folder / OUTCOME).unlink(missing_ok=True)  # there is one if a person runs the job again
    preempted = folder / f"preempted-{secrets.token_hex(4)}"  # a new name, which NFS cannot remember as missing
    plan = replace(plan, env={**plan.env, PREEMPTED_FILE: str(preempted)})
    try:
        with _nodes(plan, folder) as start, caught_signals() as signals:
            _record_start(folder, job_id)
            time_limit = None if plan.scheduler == "slurm" else plan.time_limit
            ending = Supervisor(start(plan), signals, plan.grace).wait(time_limit, _Pulse(folder).cancelled)
    except OnsaveError as error:
        logger.error(str(error))
        return JobStatus(job_id, "lost" if isinstance(error, NodeLost) else "failed", str(error))
    if preempted.exists():
        ending = replace(ending, status=Exit.PREEMPTED)
    if plan.scheduler == "slurm":
        return slurm_allocation.conclude(job_id, folder, ending, plan.requeues)
    return _outcome(job_id, plan, ending, (folder / CANCEL).exists())


def _job_id(plan: Plan) -> str:
    if plan.scheduler == "ray":
        return plan.name
    return (plan.scheduler == "slurm" and slurm_allocation.current_job_id()) or str(os.getpid())


def _nodes(plan: Plan, folder: Path) -> AbstractContextManager[Any]:
    """Holds the job's nodes, and gives the function that starts a plan on them."""
    if plan.scheduler != "ray":
        return nullcontext(start_nodes)
    from onsave.jobs.ray_job import reserved_nodes

    return reserved_nodes(plan, folder / LOG)


def _record_start(folder: Path, job_id: str) -> None:
    log = folder / LOG
    started = Started(job_id, log_offset=log.stat().st_size if log.exists() else 0)
    write_json(folder / STARTED, asdict(started), durable=False)


def _outcome(job_id: str, plan: Plan, ending: Ending, cancelled: bool) -> JobStatus:
    if ending.cause == "exit":
        return exited(job_id, ending.status)
    if ending.cause == "timeout":
        return JobStatus(job_id, "failed", f"it reached its time limit of {plan.time_limit} s")
    if cancelled or plan.scheduler == "ray":
        return JobStatus(job_id, "cancelled", "it was cancelled")
    return JobStatus(job_id, "lost", "it was ended by a signal")  # such as that of a machine shutting down


def main(folder: Path, option: str = "", value: str = "") -> int:
    if option == WHEN_ACCEPTED:
        # Input ends when the submitter has recorded our pid, or has died. Without the record, it will submit again.
        sys.stdin.read()
        if known_id(folder) != str(os.getpid()):
            return Exit.FAILED
    if option == SET_UP_FAILED:
        reason = f"a line of slurm.setup ended the job with exit status {value}"
        outcome: JobStatus | None = JobStatus(_job_id(Plan.load(folder)), "failed", reason)
    else:
        outcome = run(folder)
    if outcome is None:
        return Exit.PREEMPTED
    record_outcome(folder, outcome)
    return Exit.FAILED if outcome.exit_status is None else outcome.exit_status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
