"""What a launcher starts for each rank. It completes the rank's environment, then becomes the job's command."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from onsave.base.logging import logger

VARIABLE = "ONSAVE_RANK"
NOT_FOUND = 127  # as in a shell

_FROM_OPEN_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def share_of(cores: Sequence[Sequence[int]], index: int, ranks: int) -> list[int]:
    """One rank's CPUs. A core's hardware threads stay together, and ranks share a core only if they must."""
    first = index * len(cores) // ranks
    last = max((index + 1) * len(cores) // ranks, first + 1)
    return [cpu for core in cores[first:last] for cpu in core]


def _own_cores() -> list[list[int]]:
    """The CPUs that this process may use, by core, one socket after the other."""
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            place = tuple(int((topology / name).read_text()) for name in ("physical_package_id", "core_id"))
        except OSError:
            place = (0, cpu)
        cores.setdefault(place, []).append(cpu)
    return [cores[place] for place in sorted(cores)]


def _settle_under_mpirun(env: dict[str, str]) -> None:
    env.update({name: env[theirs] for name, theirs in _FROM_OPEN_MPI.items()})
    if sys.platform == "linux":
        cpus = share_of(_own_cores(), int(env["LOCAL_RANK"]), int(env["LOCAL_WORLD_SIZE"]))
        os.sched_setaffinity(0, cpus)
        env.setdefault("OMP_NUM_THREADS", str(len(cpus)))


def report_failed_start(program: str, error: OSError) -> int:
    logger.error(f'could not start "{program}": {error}')
    return NOT_FOUND


def main() -> int:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # mpirun has undone what `Process` arranged
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    env = dict(os.environ)
    orders = json.loads(env.pop(VARIABLE))
    if orders["launcher"] == "mpirun":
        _settle_under_mpirun(env)
    if (started := int(env.get("WORLD_SIZE", 1))) != orders["world_size"]:
        logger.error(
            f"{orders['launcher']} started {started} of {orders['world_size']} processes. "
            "An accelerate config needs a distributed_type of MULTI_GPU, FSDP or DEEPSPEED to start several."
        )
        return 1
    try:
        os.execvpe(orders["command"][0], orders["command"], env)
    except OSError as error:
        return report_failed_start(orders["command"][0], error)


if __name__ == "__main__":
    sys.exit(main())
