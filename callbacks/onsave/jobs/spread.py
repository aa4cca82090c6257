"""Starts a job's launcher on each of its nodes: here, through srun or through ssh."""

import os
import shlex
import socket
import subprocess

from onsave.jobs.launchers import Command, launch_command
from onsave.jobs.node import Master, free_port, node_command, start_here, this_node
from onsave.jobs.plan import Plan
from onsave.jobs.process import Process

# A shared connection would outlive our ssh, and with it the job on the other host.
_SSH = ("ssh", "-o", "BatchMode=yes", "-o", "ControlPath=none", "-o", "ServerAliveInterval=60")


class _Srun(Process):
    def stop(self, signum: int) -> None:
        self.warn()  # on SIGTERM, srun would kill the ranks in the middle of their save


def start_nodes(plan: Plan) -> list[Process]:
    master = _master_of(plan)
    if plan.launcher == "mpirun":
        return [start_here(plan, master)]
    # Slurm's signals go to job steps, so a job that hopes to be warned has to be one.
    if plan.scheduler == "slurm" and (plan.nodes > 1 or plan.requeues):
        return [_Srun(_srun_command(plan, master), plan.cwd, dict(os.environ))]
    return [
        start_here(plan, master, rank)
        if _is_here(host)
        else Process(_ssh_command(plan, master, rank), plan.cwd, dict(os.environ), stdin=subprocess.DEVNULL)
        for rank, host in enumerate(plan.hosts or ["localhost"])
    ]


def describe_nodes(plan: Plan) -> str:
    """The launcher's command on each node, for a person to read."""
    master = _master_of(plan)
    if plan.nodes > 1 and not plan.hosts:
        master = ("FIRST_NODE", master[1])
    names = plan.hosts or [f"node {rank}" for rank in range(plan.nodes)]
    if plan.nodes == 1 or plan.launcher == "mpirun":
        return f"{launch_command(plan, this_node(master, 0))}\n"
    return "".join(f"# on {name}\n{launch_command(plan, this_node(master, rank))}\n" for rank, name in enumerate(names))


def _master_of(plan: Plan) -> Master:
    if plan.nodes == 1:
        address = "127.0.0.1"
    elif plan.hosts and (plan.hosts[0] != "localhost" or all(map(_is_here, plan.hosts))):
        address = plan.hosts[0].rpartition("@")[2]
    else:
        address = socket.gethostname()  # a batch script runs on the job's first node
    return address, plan.master_port or free_port()


def _is_here(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", socket.gethostname())


def _srun_command(plan: Plan, master: Master) -> Command:
    options = [f"--nodes={plan.nodes}", f"--ntasks={plan.nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # since Slurm 22.05, srun does not inherit it
    return Command(["srun", "--export=ALL", *options, *node_command(plan, master, None)])


def _ssh_command(plan: Plan, master: Master, rank: int) -> Command:
    return Command([*_SSH, plan.hosts[rank], f"exec {shlex.join(node_command(plan, master, rank))}"])
