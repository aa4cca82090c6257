"""Launchers (python, torchrun, accelerate, deepspeed, mpirun): the command that starts a job's ranks on one node.

A launcher never gets the job's command as arguments, because some change them: torchrun rewrites `$$`, and mpirun
reads `:` and `--mca` as its own. It starts rank.py instead, which reads the command from the environment.
"""

import base64
import json
import math
import os
import random
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from onsave.base.errors import Exit
from onsave.base.processes import module_command
from onsave.jobs import rank
from onsave.jobs.folder import JobSpec
from onsave.jobs.processes import PREEMPTED_FILE, Command, shell_status, signals_sent_to_ranks

Master = tuple[str, int]  # MASTER_ADDR and MASTER_PORT

_PORTS = range(20000, 32768)  # below the ephemeral ports, which another connection could take while the ranks start
# mpirun passes a variable to ranks on other hosts only if it is named with -x.
_MPIRUN_EXPORTS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HF_HOME", "HF_ENDPOINT", PREEMPTED_FILE)


@dataclass(frozen=True, kw_only=True)
class Node:
    """What a launcher needs to know about the node that it runs on."""

    master_address: str
    master_port: int
    rank: int = 0
    devices: tuple[str, ...] = ()  # from CUDA_VISIBLE_DEVICES
    variables: frozenset[str] = frozenset()  # the names that are set in its environment


def this_node(master: Master, node_rank: int) -> Node:
    devices = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    variables = frozenset(os.environ)
    return Node(master_address=master[0], master_port=master[1], rank=node_rank, devices=devices, variables=variables)


def choose_master(spec: JobSpec) -> Master:
    if spec.nodes == 1:
        address = "127.0.0.1"
    elif spec.hosts and (spec.hosts[0] != "localhost" or all(map(is_this_host, spec.hosts))):
        address = spec.hosts[0].rpartition("@")[2]
    else:
        address = socket.gethostname()  # a batch script runs on the job's first node
    return address, spec.master_port or free_port()


def is_this_host(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", socket.gethostname())


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("", random.SystemRandom().choice(_PORTS)))
            except OSError:
                continue
            return probe.getsockname()[1]


def describe_commands(spec: JobSpec) -> str:
    """The launcher's command on each node, for a person to read."""
    master = choose_master(spec)
    if spec.nodes > 1 and not spec.hosts:
        master = ("FIRST_NODE", master[1])
    names = spec.hosts or [f"node {index}" for index in range(spec.nodes)]
    if spec.nodes == 1 or spec.launcher == "mpirun":
        return f"{launch_command(spec, this_node(master, 0))}\n"
    return "".join(
        f"# on {name}\n{launch_command(spec, this_node(master, index))}\n" for index, name in enumerate(names)
    )


def launch_command(spec: JobSpec, node: Node) -> Command:
    if spec.container:
        command = launch_command(replace(spec, container=[], command=with_container_python(spec.command)), node)
        return Command([*spec.container, *with_container_python(command.argv)], command.env)
    command = _LAUNCHERS[spec.launcher](spec, node)
    return Command(command.argv, {**spec.env, **command.env})


def with_container_python(argv: list[str]) -> list[str]:
    """Replace our Python interpreter in the command with the container's."""
    return ["python3" if word == sys.executable else word for word in argv]


def _python(spec: JobSpec, node: Node) -> Command:
    return Command(spec.command)


def _torchrun(spec: JobSpec, node: Node) -> Command:
    options = [
        f"--nnodes={spec.nodes}",
        f"--nproc-per-node={spec.slots[node.rank]}",
        f"--node-rank={node.rank}",
        f"--master-addr={node.master_address}",
        f"--master-port={node.master_port}",
        "--no-python",
    ]
    return _with_rank_program(spec, module_command("torch.distributed.run", *options), _shutdown_timeout(spec))


def _accelerate(spec: JobSpec, node: Node) -> Command:
    options = [
        f"--num_machines={spec.nodes}",
        f"--num_processes={spec.world_size}",
        f"--machine_rank={node.rank}",
        f"--main_process_ip={node.master_address}",
        f"--main_process_port={node.master_port}",
        "--rdzv_backend=static",
        "--deepspeed_multinode_launcher=standard",  # onsave starts each node, so accelerate must not call pdsh
        "--no_python",
    ]
    if spec.launcher_config:
        options.append(f"--config_file={spec.launcher_config}")
    elif spec.world_size > 1:
        options.append("--multi_gpu")  # also on CPUs, where it would otherwise start one process
    return _with_rank_program(spec, module_command("accelerate.commands.launch", *options), _shutdown_timeout(spec))


def _deepspeed(spec: JobSpec, node: Node) -> Command:
    """What the `deepspeed` command runs on each host, without its need for pdsh."""
    count = spec.slots[node.rank]
    # DeepSpeed sets CUDA_VISIBLE_DEVICES to these ids. Plain 0, 1, ... could be another job's GPUs.
    devices = node.devices[:count] if len(node.devices) >= count else range(count)
    world = {f"node{index}": list(devices) for index in range(spec.nodes)}
    options = [
        f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}",
        f"--node_rank={node.rank}",
        f"--master_addr={node.master_address}",
        f"--master_port={node.master_port}",
        "--no_python",
        "--no_local_rank",
    ]
    return _with_rank_program(spec, module_command("deepspeed.launcher.launch", *options), {})


def _mpirun(spec: JobSpec, node: Node) -> Command:
    """The mpirun command. Unlike the other launchers, it runs on the first node only, and starts the ranks on all."""
    env = {"MASTER_ADDR": node.master_address, "MASTER_PORT": str(node.master_port)}
    # Open MPI would bind to cores that the job may not have, so each rank binds itself.
    argv = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(spec.world_size)]
    if spec.hosts:
        argv += ["--host", ",".join(f"{host}:{slots}" for host, slots in zip(spec.hosts, spec.slots, strict=True))]
    else:
        argv += ["--map-by", f"ppr:{spec.slots[0]}:node"]
    for name in (*spec.env, *env, rank.JOB_VARIABLE, *(name for name in _MPIRUN_EXPORTS if name in node.variables)):
        argv += ["-x", name]
    return _with_rank_program(spec, argv, env)


def _shutdown_timeout(spec: JobSpec) -> dict[str, str]:
    return {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(spec.grace))}  # by default, ranks are killed after 30 s


def _with_rank_program(spec: JobSpec, launcher: list[str], env: dict[str, str]) -> Command:
    """Have the launcher start rank.py, and pass the job's command in the environment."""
    job = {"command": spec.command, "world_size": spec.world_size, "launcher": spec.launcher}
    return Command([*launcher, *module_command(rank.__name__)], {**env, rank.JOB_VARIABLE: json.dumps(job)})


_LAUNCHERS: dict[str, Callable[[JobSpec, Node], Command]] = {
    "python": _python,
    "torchrun": _torchrun,
    "accelerate": _accelerate,
    "deepspeed": _deepspeed,
    "mpirun": _mpirun,
}


def launch_in_this_process(launcher: Literal["torchrun", "accelerate"], arguments: list[str]) -> int:
    """Run a launcher with the user's own arguments, as `trl` does, and return the exit status of its ranks.

    In a child process, the launcher would import torch again, and would report every failed rank as status 1.
    """
    from accelerate.commands import launch as accelerate
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with signals_sent_to_ranks():
        try:
            if launcher == "accelerate":
                accelerate.launch_command(accelerate.launch_command_parser().parse_args(arguments))
            else:
                torchrun.run(torchrun.parse_args(arguments))
        except ChildFailedError as error:
            # When one rank exits, the launcher kills the others. `max` prefers its status to their negative ones.
            return shell_status(max(failure.exitcode for failure in error.failures.values()))
        except subprocess.CalledProcessError as error:
            return shell_status(error.returncode)
        except SignalException as error:
            return shell_status(-error.sigval)
    return Exit.OK
