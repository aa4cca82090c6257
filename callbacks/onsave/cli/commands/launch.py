"""`onsave launch`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def launch(
    command: Annotated[list[str] | None, Argument(help="After --: a script or program, and its arguments.")] = None,
    config: Annotated[Path | None, Option(help="A recipe to train. Its launch block gives the defaults.")] = None,
    trl: Annotated[str | None, Option(help="The trl command that trains the recipe. Default: sft.")] = None,
    scheduler: Annotated[str | None, Option(help="local (default), slurm or ray.")] = None,
    launcher: Annotated[str | None, Option(help="python, torchrun, accelerate, mpirun or deepspeed.")] = None,
    launcher_config: Annotated[Path | None, Option(help="accelerate's config file.")] = None,
    nodes: Annotated[int | None, Option(help="How many nodes.")] = None,
    nproc: Annotated[int | None, Option(help="Processes per node. Default: one per GPU.")] = None,
    gpus: Annotated[int | None, Option(help="GPUs per node.")] = None,
    cpus: Annotated[int | None, Option(help="CPUs per node.")] = None,
    memory: Annotated[str | None, Option(help="Memory per node, such as 64GiB.")] = None,
    time: Annotated[str | None, Option(help="The time limit, such as 2:00:00.")] = None,
    hostfile: Annotated[Path | None, Option(help="One `host slots=N` per line, with the master first.")] = None,
    master_port: Annotated[int | None, Option(help="The port that the ranks connect to. Default: a free port.")] = None,
    partition: Annotated[str | None, Option(help="Slurm's partition.")] = None,
    requeues: Annotated[int | None, Option(help="How many times Slurm requeues the job after a preemption.")] = None,
    detach: Annotated[bool, Option("--detach", help="Return once Slurm or Ray has accepted the job.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would run, and run nothing.")] = False,
) -> None:
    """Start a command, or a recipe's training, on processes, hosts, Slurm or Ray. Exits with its status."""
    from onsave.launching.launch import launch as start

    status = start(
        command or (),
        config=config,
        detach=detach,
        dry_run=dry_run,
        trl=trl,
        scheduler=scheduler,
        launcher=launcher,
        launcher_config=launcher_config,
        nodes=nodes,
        nproc=nproc,
        gpus=gpus,
        cpus=cpus,
        memory=memory,
        time=time,
        hostfile=hostfile,
        master_port=master_port,
        slurm={"partition": partition} if partition else None,
        requeues=requeues,
    )
    raise typer.Exit(status)
