"""One node's part of a job: its launcher. srun, ssh and Ray start this module on each node of a larger job."""

import json
import os
import random
import socket
import sys

from onsave.base.processes import module_command
from onsave.jobs.environment import own_programs, with_own_programs
from onsave.jobs.launchers import Node, launch_command
from onsave.jobs.plan import Plan
from onsave.jobs.process import Process, end_with_parent
from onsave.jobs.supervise import Supervisor, caught_signals

Master = tuple[str, int]  # the address and port at which the ranks meet

_PORTS = range(20000, 32768)  # below those that the kernel gives to outgoing connections while the ranks start


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("", random.SystemRandom().choice(_PORTS)))
            except OSError:
                continue
            return probe.getsockname()[1]


def this_node(master: Master, rank: int) -> Node:
    devices = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    variables = frozenset(os.environ)
    return Node(master_address=master[0], master_port=master[1], rank=rank, devices=devices, variables=variables)


def start_here(plan: Plan, master: Master, rank: int = 0) -> Process:
    # A Slurm script has put our programs on the path already, and its set-up lines may have put others before them.
    arranged = plan.scheduler == "slurm" and own_programs() in os.get_exec_path()
    env = dict(os.environ) if arranged else with_own_programs(os.environ)
    return Process(launch_command(plan, this_node(master, rank)), plan.cwd, env)


def node_command(plan: Plan, master: Master, rank: int | None) -> list[str]:
    """Without a `rank`, each node takes the one that Slurm gives it."""
    return module_command("onsave.jobs.node", plan.to_json(), json.dumps([master, rank]))


def main(plan_json: str, place_json: str) -> int:
    end_with_parent()  # ssh passes on no signal: the end of the connection is the request to stop
    plan = Plan(**json.loads(plan_json))
    master, rank = json.loads(place_json)
    with caught_signals() as signals:
        launcher = start_here(plan, master, int(os.environ["SLURM_NODEID"]) if rank is None else rank)
        return Supervisor([launcher], signals, plan.grace).wait().status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
