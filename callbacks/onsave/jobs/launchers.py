"""Launchers: each is a pure function from a job, and a node's place in it, to the command that starts its ranks.

A launcher is never handed the job's command, only `onsave.jobs.rank`, which finds the command in its environment.
Arguments would not arrive unchanged: torchrun rewrites `$$`, and mpirun takes `:` and `--mca` for its own.
"""

import base64
import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from onsave.base.processes import module_command
from onsave.jobs import rank
from onsave.jobs.plan import PREEMPTED_FILE, Plan

# mpirun gives ranks on other hosts only the variables that it is told to.
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HF_HOME", "HF_ENDPOINT", PREEMPTED_FILE)


@dataclass(frozen=True, kw_only=True)
class Node:
    master_address: str
    master_port: int
    rank: int = 0
    devices: tuple[str, ...] = ()  # those of CUDA_VISIBLE_DEVICES
    variables: frozenset[str] = frozenset()  # the names that are set in its environment


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)  # on top of the inherited environment

    def __str__(self) -> str:
        """As a shell would take it."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " \\\n  ".join([*variables, shlex.join(self.argv)])


def launch_command(plan: Plan, node: Node) -> Command:
    command = _LAUNCHERS[plan.launcher](plan, node)
    return Command(command.argv, {**plan.env, **command.env})


def _python(plan: Plan, node: Node) -> Command:
    return Command(plan.command)


def _torchrun(plan: Plan, node: Node) -> Command:
    options = [
        f"--nnodes={plan.nodes}",
        f"--nproc-per-node={plan.slots[node.rank]}",
        f"--node-rank={node.rank}",
        f"--master-addr={node.master_address}",
        f"--master-port={node.master_port}",
        "--no-python",
    ]
    return _of_ranks(plan, module_command("torch.distributed.run", *options), _elastic_grace(plan))


def _accelerate(plan: Plan, node: Node) -> Command:
    options = [
        f"--num_machines={plan.nodes}",
        f"--num_processes={plan.world_size}",
        f"--machine_rank={node.rank}",
        f"--main_process_ip={node.master_address}",
        f"--main_process_port={node.master_port}",
        "--rdzv_backend=static",
        "--deepspeed_multinode_launcher=standard",  # every node is started already: it must not call pdsh
        "--no_python",
    ]
    if plan.launcher_config:
        options.append(f"--config_file={plan.launcher_config}")
    elif plan.world_size > 1:
        options.append("--multi_gpu")  # also on CPUs, where it would otherwise start one process
    return _of_ranks(plan, module_command("accelerate.commands.launch", *options), _elastic_grace(plan))


def _deepspeed(plan: Plan, node: Node) -> Command:
    """What the `deepspeed` command runs on each host, without its need for pdsh."""
    count = plan.slots[node.rank]
    # It overwrites CUDA_VISIBLE_DEVICES with these, so 0, 1, ... would be the GPUs of someone else.
    devices = node.devices[:count] if len(node.devices) >= count else range(count)
    world = {f"node{index}": list(devices) for index in range(plan.nodes)}
    options = [
        f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}",
        f"--node_rank={node.rank}",
        f"--master_addr={node.master_address}",
        f"--master_port={node.master_port}",
        "--no_python",
        "--no_local_rank",
    ]
    return _of_ranks(plan, module_command("deepspeed.launcher.launch", *options), {})


def _mpirun(plan: Plan, node: Node) -> Command:
    """Unlike the others, it runs on the first node only and reaches the rest itself."""
    env = {"MASTER_ADDR": node.master_address, "MASTER_PORT": str(node.master_port)}
    # Open MPI would bind to cores that the job may not have, so each rank binds itself.
    argv = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(plan.world_size)]
    if plan.hosts:
        argv += ["--host", ",".join(f"{host}:{slots}" for host, slots in zip(plan.hosts, plan.slots, strict=True))]
    else:
        argv += ["--map-by", f"ppr:{plan.slots[0]}:node"]
    for name in (*plan.env, *env, rank.VARIABLE, *(name for name in _FORWARDED if name in node.variables)):
        argv += ["-x", name]
    return _of_ranks(plan, argv, env)


def _elastic_grace(plan: Plan) -> dict[str, str]:
    return {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(plan.grace))}  # or it kills a saving rank after 30 s


def _of_ranks(plan: Plan, launcher: list[str], env: dict[str, str]) -> Command:
    orders = {"command": plan.command, "world_size": plan.world_size, "launcher": plan.launcher}
    return Command([*launcher, *module_command(rank.__name__)], {**env, rank.VARIABLE: json.dumps(orders)})


_LAUNCHERS: dict[str, Callable[[Plan, Node], Command]] = {
    "python": _python,
    "torchrun": _torchrun,
    "accelerate": _accelerate,
    "deepspeed": _deepspeed,
    "mpirun": _mpirun,
}
