"""Settings of jobs and of the schedulers that run them."""

from typing import Annotated

from pydantic import ByteSize, NonNegativeInt, PositiveInt

from onsave.settings.types import Duration, Many, Section, one_of

SchedulerName = Annotated[str, one_of("scheduler", "auto", "slurm", "local", "ray")]
LauncherName = Annotated[str, one_of("launcher", "python", "torchrun", "accelerate", "mpirun", "deepspeed")]


class Resources(Section):
    """What a job needs. `gpus`, `cpus`, `memory` and `nproc` count per node."""

    nodes: PositiveInt = 1
    gpus: NonNegativeInt = 0
    cpus: PositiveInt | None = None
    memory: ByteSize | None = None
    nproc: PositiveInt | None = None  # default: one process a GPU, and at least one
    time: Duration | None = None


class SlurmSettings(Section):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: Duration | None = None  # of jobs whose resources name none
    setup: Many[str] = []
    options: Many[str] = []
    follow_up: bool = True
    follow_up_partition: str | None = None
    follow_up_time: Duration = "4:00:00"


class LocalSettings(Section):
    max_jobs: PositiveInt = 1
    gpus: Many[str] = []  # the devices that benchmarks may use


class RaySettings(Section):
    address: str | None = None


class ClusterSettings(Section):
    """The hardware that benchmarks are sized for. Default: what the scheduler reports."""

    gpus_per_node: NonNegativeInt | None = None
    gpu_memory: ByteSize | None = None


class LaunchSettings(Section):
    """How `onsave launch --config` starts the recipe's training."""
