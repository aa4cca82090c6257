"""A job, and what a scheduler must be able to do with one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from onsave.base.errors import OnsaveError
from onsave.base.problems import Problem
from onsave.settings.jobs import ClusterSettings, Resources


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str  # the same for the same work, so that it can be looked up
    command: tuple[str, ...]
    folder: Path  # holds its script, `log.txt` and exit status
    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict)  # stored with the job: never a secret
    resources: Resources = field(default_factory=Resources)
    launcher: str = "python"
    after: tuple[str, ...] = ()  # Slurm: start once any of these job ids has ended, however it ended


@dataclass(frozen=True)
class JobStatus:
    job_id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled", "lost"]  # lost: worth another attempt
    reason: str = ""


class SchedulerUnavailable(OnsaveError):
    """The scheduler did not answer. Whatever was asked of it may have happened or not."""


class JobRefused(OnsaveError):
    """The scheduler answered, and will never run this job."""


class Scheduler(Protocol):
    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        """Return the job's id, or None if there is no room for it yet. Secrets travel in the environment only."""

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        """The status of jobs given as name and folder, from one query. Those that left no trace are left out."""

    def cancel(self, job_id: str, folder: Path) -> None: ...

    def script(self, job: Job) -> str:
        """What `submit` would run, for a person to read."""

    def check(self, job: Job) -> list[Problem]:
        """What would keep the job from running. Creates nothing."""

    def hardware(self) -> ClusterSettings:
        """The GPUs that a job can have on one node, as far as the scheduler knows."""
