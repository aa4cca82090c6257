"""Inside a Slurm job: its id and time limit, starting the launchers with srun, and requeueing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from onsave.base.errors import Exit
from onsave.base.logging import logger
from onsave.jobs.allocation import Allocation, node_command
from onsave.jobs.folder import JobSpec, JobStatus
from onsave.jobs.launchers import choose_master, with_container_python
from onsave.jobs.processes import Child, Command, Process, RunResult, python_bin_dir
from onsave.jobs.slurm.client import END_STATES, TIME_LIMIT, SlurmError, outcome_from_log, run_slurm
from onsave.jobs.slurm.options import HIDDEN_PREFIX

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
        limit, _, end = self._squeue("--format=%l %e").partition(" ")  # Slurm before 23.02 does not set the variable
        return float(end) if end.isdigit() and limit != "UNLIMITED" else None

    def start_launchers(self, spec: JobSpec) -> Sequence[Child]:
        master = choose_master(spec)
        in_step = spec.container[:1] == ["srun"]  # the container is an option of srun, as with Pyxis
        # Slurm sends its preemption signal to job steps only, so a job with requeues needs srun even on one node.
        if not in_step and (spec.launcher == "mpirun" or (spec.nodes == 1 and not spec.requeues)):
            return [self.start_launcher(spec, master)]
        options = [f"--nodes={spec.nodes}", f"--ntasks={spec.nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
            options.append(f"--cpus-per-task={cpus}")  # since Slurm 22.05, srun does not inherit it
        if in_step:
            inside = replace(spec, container=[], command=with_container_python(spec.command))
            program = [*spec.container[1:], *with_container_python(node_command(inside, master, None))]
        else:
            program = node_command(spec, master, None)
        return [_SrunProcess(Command(["srun", "--export=ALL", *options, *program]), spec.cwd, _own_cluster())]

    def node_rank(self) -> int:
        return int(os.environ["SLURM_NODEID"])

    def launcher_environment(self) -> dict[str, str]:
        # The job's script has put our folder on the PATH. Keep the order: a setup line may have put another first.
        env = dict(os.environ) if python_bin_dir() in os.get_exec_path() else super().launcher_environment()
        hidden = {name.removeprefix(HIDDEN_PREFIX): env.pop(name) for name in [*env] if name.startswith(HIDDEN_PREFIX)}
        return hidden | env

    def outcome(self, spec: JobSpec, folder: Path, result: RunResult) -> JobStatus | None:
        if result.status == 0 and result.cause == "exit":
            return JobStatus.from_exit_status(self.job_id, 0)
        logged = outcome_from_log(self.job_id, folder)
        if spec.requeues and logged and logged.state == "lost":
            return None  # Slurm decides whether the job runs again, and squeue will show it
        if not logged and result.status != Exit.PREEMPTED and self._is_preempted():
            return self._requeue(spec.requeues) if spec.requeues else JobStatus(self.job_id, *END_STATES["PREEMPTED"])
        out_of_time = logged is not None and logged.reason == TIME_LIMIT
        if not spec.requeues or not (out_of_time or result.status == Exit.PREEMPTED):
            return logged or JobStatus.from_exit_status(self.job_id, result.status)
        # Training also saves on the SIGTERM that scancel sends, but a cancelled job must not be requeued.
        if logged and not out_of_time and self._squeue("--format=%T") != "RUNNING":
            return logged
        return self._requeue(spec.requeues)

    def _is_preempted(self) -> bool:
        """Whether Slurm is preempting the job. During GraceTime only its steps get SIGTERM, with no reason logged."""
        return self._squeue("--Format=PreemptTime").isdigit()

    def _requeue(self, allowed: int) -> JobStatus | None:
        """Put the job back into the queue. Returns None if that worked, or else the job's failure."""
        job_id, used = self.job_id, int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if used >= allowed:
            reason = f"it was preempted, and has used all its requeues ({allowed})"
        else:
            logger.info(f"job {job_id} was preempted and goes back into the queue (requeue {used + 1} of {allowed})")
            try:
                run_slurm("scontrol", "requeue", job_id, env=_own_cluster())
                return None
            except SlurmError as error:
                reason = f"it was preempted, and could not be requeued ({error})"
        logger.error(f"job {job_id} ends: {reason}. Launch it again to resume.")
        return JobStatus(job_id, "failed", reason, Exit.PREEMPTED)

    def _squeue(self, format_option: str) -> str:
        """Fields of this job, or an empty string if Slurm does not answer."""
        env = {name: value for name, value in _own_cluster().items() if not name.startswith("SQUEUE_")}
        query = ("squeue", "--noheader", f"--jobs={self.job_id}", format_option)
        try:
            output = run_slurm(*query, env=env | {"SLURM_TIME_FORMAT": "%s"}, timeout=_QUERY_TIMEOUT)
        except SlurmError:
            return ""
        return output.partition("\n")[0].strip()


def _own_cluster() -> dict[str, str]:
    """The environment for commands about this job. SLURM_CLUSTERS would send them to other clusters."""
    return {HIDDEN_PREFIX + name if name == "SLURM_CLUSTERS" else name: value for name, value in os.environ.items()}


class _SrunProcess(Process):
    def stop(self, signum: int) -> None:
        self.warn()  # on SIGTERM, srun would kill the ranks while they save
