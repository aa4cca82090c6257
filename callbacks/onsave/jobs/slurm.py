"""Runs jobs through sbatch, and follows them without Slurm's accounting."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from onsave.base.errors import Problem
from onsave.base.files import write_json, write_text
from onsave.jobs.folder import ACCEPTED, PLAN, Accepted, known_id, read_record
from onsave.jobs.job import Job, JobRefused, SchedulerUnavailable, refuse_if_any
from onsave.jobs.outcome import JobStatus, recorded_outcome, settled, status_by_name
from onsave.jobs.plan import Plan
from onsave.jobs.slurm_commands import SlurmError, slurm
from onsave.jobs.slurm_log import ENDS, logged_end
from onsave.jobs.slurm_script import sbatch_environment, sbatch_script
from onsave.settings.jobs import ClusterSettings, SlurmSettings

SCRIPT = "job.sbatch"

_KEY = ("onsave", "slurm")
_QUEUED = re.compile("PENDING|CONFIGURING|REQUEUE.*|RESV_DEL_HOLD|SPECIAL_EXIT")
_NO_ROOM = re.compile(r"(Max|Grp)Submit")
_PASSING = re.compile(r"(?i)credential|authentication|munge|contact|timed out|temporar|drain|dependency problem")
_FOR_GOOD = re.compile(
    r"(?i)invalid|unrecognized option|is ambiguous|requires an argument|mutually exclusive|not available|violates"
    r"|permission denied|not permitted|more processors|can ?not be satisfied|unspecified error|no partition specified"
)


class SlurmScheduler:
    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        refuse_if_any(_mistakes_in(job))
        job.plan("slurm").store(job.folder)
        write_text(job.folder / SCRIPT, self.script(job), durable=False)
        env = sbatch_environment(job, self._settings, os.environ) | dict(secrets)
        try:
            answer = slurm("sbatch", "--parsable", str(job.folder.absolute() / SCRIPT), env=env)
        except SlurmError as error:
            if _NO_ROOM.search(str(error)):
                return None
            raise _explained(error) from None
        # A site's wrapper may print a banner first, and a federation adds ";cluster".
        if not (ids := re.findall(r"(?m)^(\d+)(?:;\S+)?$", answer)):
            raise SchedulerUnavailable(f"sbatch gave no job id, but: {answer.strip()}")
        write_json(job.folder / ACCEPTED, asdict(Accepted(ids[-1])))
        return ids[-1]

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        return status_by_name(folders, _queue, _status)

    def cancel(self, job_id: str, folder: Path) -> None:
        if recorded_outcome(folder):
            return
        # Slurm reuses ids, so the name has to match as well.
        name = [f"--name={plan.name}"] if (plan := read_record(folder / PLAN, Plan)) else []
        try:
            slurm("scancel", *name, job_id)
        except SlurmError as error:
            if not re.search("Invalid job id|already complet", str(error)):
                raise SchedulerUnavailable(f"job {job_id} could not be cancelled: {error}") from None
        settled(folder, JobStatus(job_id, *ENDS["CANCELLED"]))

    def script(self, job: Job) -> str:
        return sbatch_script(job, self._settings)

    def check(self, job: Job) -> list[Problem]:
        if not shutil.which("sbatch"):
            message = "the scheduler is slurm, but sbatch is not on the PATH. Add it, or set scheduler: local."
            return [Problem(message, ("onsave", "scheduler"))]
        if mistakes := _mistakes_in(job):
            return mistakes
        env = sbatch_environment(job, self._settings, os.environ)
        try:
            slurm("sbatch", "--test-only", env=env, text=self.script(job))
        except SlurmError as error:
            failure = _explained(error)
            passing = not isinstance(failure, JobRefused)
            return [] if _NO_ROOM.search(str(error)) else [Problem(str(failure), _KEY, warning=passing)]
        return []

    def hardware(self) -> ClusterSettings:
        try:
            lines = slurm("sinfo", "--noheader", "--all", "--exact", "--format=%P %G").splitlines()
        except SlurmError as error:
            raise SchedulerUnavailable(
                f"Slurm could not be asked about its GPUs: {error}. If that lasts, set cluster.gpus_per_node."
            ) from None
        wanted = (self._settings.partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
        counts = [
            sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)*?:(\d+)(?=[(,]|$)", gres)))
            for partition, _, gres in (line.strip().partition(" ") for line in lines)
            if partition.rstrip("*") in wanted or (wanted == [""] and partition.endswith("*"))
        ]
        return ClusterSettings(gpus_per_node=max(counts, default=None))


def _mistakes_in(job: Job) -> list[Problem]:
    problems = [Problem(message) for message in job.contradictions()]
    for path in (job.folder.absolute(), job.cwd.absolute()):
        if re.search(r"[\\\r\n]", str(path)):
            problems.append(Problem(f"Slurm cannot take {str(path)!r}. Use a path without backslash or line break."))
    return problems


def _explained(error: SlurmError) -> JobRefused | SchedulerUnavailable:
    """Only a known refusal is final: after any other failure, the job may exist."""
    if _FOR_GOOD.search(str(error)) and not _PASSING.search(str(error)):
        return JobRefused(f"Slurm refuses the job: {error}. Check the slurm settings and the job's resources.")
    return SchedulerUnavailable(f"Slurm did not take the job: {error}")


def _queue() -> dict[str, list[str]]:
    """The id, state and reason of the newest job of each name. squeue fetches every job even if it is given names."""
    try:
        lines = slurm("squeue", "--noheader", "--all", "--states=all", "--sort=i", "--format=%j|%A|%T|%r").splitlines()
    except SlurmError as error:
        raise SchedulerUnavailable(f"Slurm could not be asked about its jobs: {error}") from None
    rows = (line.split("|", 3) for line in lines)
    return {name: rest for name, *rest in rows if len(rest) == 3}


def _status(folder: Path, listed: list[str] | None) -> JobStatus | None:
    if listed is None:
        if not (job_id := known_id(folder)):
            return None
        return logged_end(job_id, folder) or JobStatus(job_id, "lost", "it left the queue without an exit status")
    job_id, state, reason = listed
    if state in ENDS:
        return JobStatus(job_id, *ENDS[state])
    if _QUEUED.fullmatch(state):
        return JobStatus(job_id, "queued", "" if reason == "None" else reason)
    # COMPLETED counts as running too: the job's own record, and its results, have yet to show on this host.
    return JobStatus(job_id, "running")
