"""Chooses and opens a scheduler."""

from onsave.jobs.job import Scheduler
from onsave.jobs.local import LocalScheduler
from onsave.jobs.ray_scheduler import RayScheduler
from onsave.jobs.slurm import SlurmScheduler
from onsave.jobs.slurm_allocation import current_job_id
from onsave.jobs.slurm_commands import controller_answers
from onsave.settings.run import Settings


def resolve_scheduler(name: str) -> str:
    if name != "auto":
        return name
    return "slurm" if current_job_id() or controller_answers() else "local"


def open_scheduler(settings: Settings) -> Scheduler:
    match resolve_scheduler(settings.scheduler):
        case "slurm":
            return SlurmScheduler(settings.slurm)
        case "ray":
            return RayScheduler(settings.ray)
        case _:
            return LocalScheduler(settings.local)
