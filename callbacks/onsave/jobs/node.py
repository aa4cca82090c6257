"""The program that srun, ssh and Ray start on each node of a job. It runs that node's launcher."""

import json
import signal
import sys

from onsave.jobs.allocation import allocation_class
from onsave.jobs.folder import JobSpec
from onsave.jobs.processes import ProcessMonitor, caught_signals, exit_with_parent, shell_status


def main(spec_json: str, master_and_rank_json: str) -> int:
    exit_with_parent()  # ssh forwards no signals, so stop when the connection closes
    spec = JobSpec(**json.loads(spec_json))
    master, rank = json.loads(master_and_rank_json)
    allocation = allocation_class(spec.scheduler).for_job(spec)
    with caught_signals() as signals:
        launcher = allocation.start_launcher(spec, master, allocation.node_rank() if rank is None else rank)
        result = ProcessMonitor([launcher], signals, spec.grace).wait()
    # A command may catch SIGTERM and exit with 0, but it has not done all its work.
    return result.status or (0 if result.cause == "exit" else shell_status(-signal.SIGTERM))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
