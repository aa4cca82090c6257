"""Inside a Slurm job: its id and time limit, starting the launchers with srun, and requeueing."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from onsave.base.errors import Exit
from onsave.base.logging import logger
from onsave.jobs.allocation import Allocation, node_command
from onsave.jobs.folder import JobSpec, JobStatus
from onsave.jobs.launchers import choose_master
from onsave.jobs.processes import Child, Command, Process, RunResult, python_bin_dir
from onsave.jobs.slurm.client import TIME_LIMIT, SlurmError, outcome_from_log, run_slurm

_QUERY_TIMEOUT = 20.0


class SlurmAllocation(Allocation):
    scheduler = "slurm"
    enforces_time_limit = True

    @classmethod
    def current(cls) -> Self | None:
        return cls(job_id) if (job_id := os.environ.get("SLURM_JOB_ID")) else None

    def end_time(self) -> float | None:
        if (given := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
            return float(given)
        limit, _, end = self._squeue("%l %e").partition(" ")  # Slurm before 23.02 does not set the variable
        return float(end) if end.isdigit() and limit != "UNLIMITED" else None

    def start_launchers(self, spec: JobSpec) -> Sequence[Child]:
        master = choose_master(spec)
        # Slurm sends its preemption signal to job steps only, so a job with requeues needs srun even on one node.
        if spec.launcher == "mpirun" or (spec.nodes == 1 and not spec.requeues):
            return [self.start_launcher(spec, master)]
        options = [f"--nodes={spec.nodes}", f"--ntasks={spec.nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
            options.append(f"--cpus-per-task={cpus}")  # since Slurm 22.05, srun does not inherit it
        command = Command(["srun", "--export=ALL", *options, *node_command(spec, master, None)])
        return [_SrunProcess(command, spec.cwd, dict(os.environ))]

    def node_rank(self) -> int:
        return int(os.environ["SLURM_NODEID"])

    def launcher_environment(self) -> dict[str, str]:
        # The job's script has put our folder on the PATH. Keep the order: a setup line may have put another first.
        return dict(os.environ) if python_bin_dir() in os.get_exec_path() else super().launcher_environment()

    def outcome(self, spec: JobSpec, folder: Path, result: RunResult) -> JobStatus | None:
        if result.status == 0 and result.cause == "exit":
            return JobStatus.from_exit_status(self.job_id, 0)
        logged = outcome_from_log(self.job_id, folder)
        if spec.requeues and logged and logged.state == "lost":
            return None  # Slurm decides whether the job runs again, and squeue will show it
        out_of_time = logged is not None and logged.reason == TIME_LIMIT
        if not spec.requeues or not (out_of_time or result.status == Exit.PREEMPTED):
            return logged or JobStatus.from_exit_status(self.job_id, result.status)
        # Training also saves on the SIGTERM that scancel sends, but a cancelled job must not be requeued.
        if logged and not out_of_time and self._squeue("%T") != "RUNNING":
            return logged
        return self._requeue(spec.requeues)

    def _requeue(self, allowed: int) -> JobStatus | None:
        """None if the job is back in the queue, or else its failure."""
        job_id, used = self.job_id, int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if used >= allowed:
            reason = f"it was preempted, and has used all its requeues ({allowed})"
        else:
            logger.info(f"job {job_id} was preempted and goes back into the queue (requeue {used + 1} of {allowed})")
            try:
                run_slurm("scontrol", "requeue", job_id)
                return None
            except SlurmError as error:
                reason = f"it was preempted, and could not be requeued ({error})"
        logger.error(f"job {job_id} ends: {reason}. Launch it again to resume.")
        return JobStatus(job_id, "failed", reason, Exit.PREEMPTED)

    def _squeue(self, fields: str) -> str:
        """These fields of this job, or an empty string if Slurm does not answer."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        query = ("squeue", "--noheader", f"--jobs={self.job_id}", f"--format={fields}")
        try:
            output = run_slurm(*query, env=env | {"SLURM_TIME_FORMAT": "%s"}, timeout=_QUERY_TIMEOUT)
        except SlurmError:
            return ""
        return output.partition("\n")[0].strip()


class _SrunProcess(Process):
    def stop(self, signum: int) -> None:
        self.warn()  # on SIGTERM, srun would kill the ranks while they save
