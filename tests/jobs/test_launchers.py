"""The launchers' commands, where running them would take several machines or GPUs."""

import base64
import json

import pytest

from onsave.jobs.launchers import Node, launch_command
from onsave.jobs.rank import cpus_for_rank

SECOND = Node(master_address="a", master_port=29400, rank=1, devices=("6", "7"), variables=frozenset({"HF_HOME"}))


def test_torchrun_gives_each_host_its_own_slots(make_job):
    spec = make_job(launcher="torchrun", hosts={"a": 8, "b": 2}, grace=200).spec("local")
    command = launch_command(spec, SECOND)
    assert {"--nnodes=2", "--nproc-per-node=2", "--node-rank=1", "--master-addr=a"} <= set(command.argv)
    assert command.env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "200"


def test_accelerate_takes_its_rank_from_the_job_not_from_its_config(make_job):
    spec = make_job(launcher="accelerate", nodes=2, gpus=8, launcher_config="/z3.yaml").spec("slurm")
    argv = launch_command(spec, SECOND).argv
    assert {"--num_machines=2", "--num_processes=16", "--machine_rank=1", "--config_file=/z3.yaml"} <= set(argv)
    assert "--multi_gpu" not in argv


def test_deepspeed_keeps_to_the_visible_gpus(make_job):
    argv = launch_command(make_job(launcher="deepspeed", nodes=2, gpus=2).spec("slurm"), SECOND).argv
    world = next(word for word in argv if word.startswith("--world_info=")).partition("=")[2]
    assert list(json.loads(base64.urlsafe_b64decode(world)).values()) == [["6", "7"]] * 2


def test_mpirun_reaches_the_hosts_and_forwards_variables_by_name(make_job):
    spec = make_job(launcher="mpirun", hosts={"a": 8, "b": 2}, env={"PROMPT": "text"}).spec("local")
    command = launch_command(spec, SECOND)
    line = " ".join(command.argv)
    assert "-n 10 --host a:8,b:2 " in line
    assert all(f"-x {name} " in line for name in ("PROMPT", "MASTER_ADDR", "MASTER_PORT", "HF_HOME"))
    assert (command.env["MASTER_ADDR"], command.env["PROMPT"]) == ("a", "text")


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (1, [[4, 20, 5, 21, 9, 25]]),
        (2, [[4, 20], [5, 21, 9, 25]]),
        (4, [[4, 20], [4, 20], [5, 21], [9, 25]]),
    ],
)
def test_ranks_divide_the_cores_that_the_job_has(ranks, shares):
    assert [cpus_for_rank([[4, 20], [5, 21], [9, 25]], index, ranks) for index in range(ranks)] == shares
