"""The program that a launcher starts for each rank. It sets the rank's environment, then execs the job's command."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from onsave.base.logging import logger
from onsave.jobs.processes import report_failed_start

JOB_VARIABLE = "ONSAVE_RANK"  # JSON with the job's command, world size and launcher

_FROM_OPEN_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def cpus_for_rank(cores: Sequence[Sequence[int]], index: int, ranks: int) -> list[int]:
    """One rank's CPUs. A core's hardware threads stay together. Ranks share a core only if there are too few."""
    first = index * len(cores) // ranks
    last = max((index + 1) * len(cores) // ranks, first + 1)
    return [cpu for core in cores[first:last] for cpu in core]


def _available_cores() -> list[list[int]]:
    """The CPUs that this process may use, grouped by core and sorted by socket."""
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            core = tuple(int((topology / name).read_text()) for name in ("physical_package_id", "core_id"))
        except OSError:
            core = (0, cpu)
        cores.setdefault(core, []).append(cpu)
    return [cores[core] for core in sorted(cores)]


def _prepare_mpi_rank(env: dict[str, str]) -> None:
    """Set the variables that torch.distributed reads, and bind this rank to its share of the cores."""
    env.update({name: env[mpi_name] for name, mpi_name in _FROM_OPEN_MPI.items()})
    if sys.platform == "linux":
        cpus = cpus_for_rank(_available_cores(), int(env["LOCAL_RANK"]), int(env["LOCAL_WORLD_SIZE"]))
        os.sched_setaffinity(0, cpus)
        env.setdefault("OMP_NUM_THREADS", str(len(cpus)))


def main() -> int:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # `Process` set this too, but mpirun resets it
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    env = dict(os.environ)
    job = json.loads(env.pop(JOB_VARIABLE))
    if job["launcher"] == "mpirun":
        _prepare_mpi_rank(env)
    if (started := int(env.get("WORLD_SIZE", 1))) != job["world_size"]:
        logger.error(
            f"{job['launcher']} started {started} of {job['world_size']} processes. "
            "An accelerate config needs a distributed_type of MULTI_GPU, FSDP or DEEPSPEED to start several."
        )
        return 1
    try:
        os.execvpe(job["command"][0], job["command"], env)
    except OSError as error:
        return report_failed_start(job["command"][0], error)


if __name__ == "__main__":
    sys.exit(main())
