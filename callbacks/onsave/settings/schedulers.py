"""The table of schedulers. To add one, write its `Scheduler` and its `Allocation`, and name them here.

Classes are named as text, so that settings can be checked, and a job can start, without importing every back end.
"""

from typing import NamedTuple


class Backend(NamedTuple):
    scheduler: str  # the class that submits and watches jobs
    allocation: str  # the class that runs inside a job
    auto: bool = False  # whether `scheduler: auto` tries it


SCHEDULERS = {
    "local": Backend("onsave.jobs.local:LocalScheduler", "onsave.jobs.allocation:LocalAllocation"),
    "slurm": Backend(
        "onsave.jobs.slurm.scheduler:SlurmScheduler", "onsave.jobs.slurm.allocation:SlurmAllocation", auto=True
    ),
    "ray": Backend("onsave.jobs.ray.scheduler:RayScheduler", "onsave.jobs.ray.allocation:RayAllocation"),
}
DEFAULT_SCHEDULER = "local"
