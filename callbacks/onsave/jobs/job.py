"""A job, and what a scheduler must be able to do with one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from onsave.base.errors import OnsaveError, Problem
from onsave.jobs.outcome import JobStatus
from onsave.jobs.plan import Plan
from onsave.settings.jobs import ClusterSettings, Resources
from onsave.settings.types import seconds_in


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
    launcher_config: str | None = None  # accelerate's
    hosts: Mapping[str, int] = field(default_factory=dict)  # a hostfile's slots; they replace `nodes` and `nproc`
    master_port: int | None = None
    grace: float = 30  # seconds between asking the job to end and killing it
    requeues: int = 0  # Slurm: how often a preempted job goes back into the queue

    @property
    def slots(self) -> list[int]:
        """The number of processes on each node."""
        one_a_gpu = 1 if self.launcher == "python" else max(self.resources.gpus, 1)
        return list(self.hosts.values()) or [self.resources.nproc or one_a_gpu] * self.resources.nodes

    def plan(self, scheduler: str) -> Plan:
        return Plan(
            name=self.name,
            scheduler=scheduler,
            command=list(self.command),
            cwd=str(self.cwd.absolute()),
            env=dict(self.env),
            launcher=self.launcher,
            launcher_config=self.launcher_config,
            slots=self.slots,
            hosts=list(self.hosts),
            master_port=self.master_port,
            gpus=self.resources.gpus,
            cpus=self.resources.cpus,
            memory=self.resources.memory,
            time_limit=seconds_in(self.resources.time or "0") or None,
            grace=self.grace,
            requeues=self.requeues,
        )

    def contradictions(self) -> Iterator[str]:
        """What no scheduler could run as it is asked."""
        slots = self.slots
        if self.launcher == "python" and sum(slots) > 1:
            yield f"the python launcher starts one process, not {sum(slots)}. Use the torchrun launcher."
        if self.launcher_config and self.launcher != "accelerate":
            yield f"a launcher config is for accelerate, not {self.launcher}. Use the accelerate launcher, or drop it."
        if self.launcher in ("accelerate", "deepspeed") and len(set(slots)) > 1:
            yield f"{self.launcher} needs the same number of slots on every host. Even them out, or use torchrun."


class SchedulerUnavailable(OnsaveError):
    """The scheduler did not answer. Whatever was asked of it may have happened or not."""


class JobRefused(OnsaveError):
    """The scheduler answered, and will never run this job."""


def refuse_if_any(problems: list[Problem]) -> None:
    if errors := [problem.message for problem in problems if not problem.warning]:
        raise JobRefused("\n".join(errors))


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
