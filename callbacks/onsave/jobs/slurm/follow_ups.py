"""Submits follow-up jobs. They need no GPU, so they take from the `slurm` settings only what any job needs."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onsave.jobs.folder import ACCEPTED, Accepted, read_record
from onsave.jobs.job import FollowUpScheduler, Job, JobRefused, SchedulerUnavailable, refuse_on_errors
from onsave.jobs.slurm.client import SlurmError, run_slurm
from onsave.jobs.slurm.options import HIDDEN_PREFIX, format_option, parse_options, requested
from onsave.jobs.slurm.partitions import MEMORY_OPTIONS
from onsave.jobs.slurm.replies import is_submit_limit
from onsave.jobs.slurm.scheduler import SlurmScheduler
from onsave.settings.jobs import SlurmSettings
from onsave.settings.run import Settings
from onsave.settings.types import parse_duration

# Options that choose a benchmark's hardware, size or time. A follow-up inherits neither them nor their variables.
_NOT_INHERITED = re.compile(
    r"constraint|prefer|nodelist|nodefile|nodes|exclusive|reservation|switches|tmp|time.*|begin|deadline|dependency|hold"
    r"|signal|mem.*|(min)?cpus.*|ntasks.*|gres.*|gpu.*|tres.*|.*-per-.*|container.*"
)
_OWN_KEYS = ("partition", "account", "qos", "clusters")

# Reasons for waiting that end when other jobs do. With any other, a job may wait for ever.
_WAITS_ITS_TURN = re.compile(
    r"Priority|Resources|Licenses|Prolog|.*(higher priority|other job|MaxJobs|PerUser|PerAccount).*"
    r"|(Assoc|QOS)Grp(?!.*((?<!Run)Minutes|Wall)).*"
)
_NEVER_STARTS = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|PerJob|PerNode|QOSMin|JobHeld|Invalid|NotAllowed")
_NOT_EXAMINED_YET = ("", "Dependency")
_EXAMINATION_WAITS = (2, 8, 20)  # seconds before each look at the released job


class SlurmFollowUps(SlurmScheduler, FollowUpScheduler):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._slurm = _follow_up_settings(settings.slurm)

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        try:
            return super().submit(job, secrets)
        except JobRefused:
            if not self._change_to_default_partition():
                raise
        return super().submit(job, secrets)

    def _change_to_default_partition(self) -> bool:
        """Many GPU partitions refuse a job without GPUs. False if there is no other partition to try."""
        if self._slurm.follow_up_partition or not self._slurm.partition:
            return False
        self._slurm = self._slurm.model_copy(update={"partition": None, "qos": self._slurm.follow_up_qos})
        self._known_partitions = None
        return True

    def can_wait_for(self, folder: Path) -> bool:
        accepted = read_record(folder / ACCEPTED, Accepted)
        return not accepted or accepted.cluster in ("", os.environ.get("SLURM_CLUSTER_NAME"))

    def release(self, job: Job, job_id: str) -> None:
        """While a job has a dependency, squeue gives that as its reason, and hides any limit that it exceeds."""
        problems = self.check(job)
        if not all(problem.warning for problem in problems) and self._change_to_default_partition():
            problems = self.check(job)  # an earlier start of this training job has submitted it there
        refuse_on_errors(problems)
        if problems := [each for each in problems if not is_submit_limit(each.message)]:  # it is queued
            raise SchedulerUnavailable(problems[0].message)
        try:
            run_slurm("scontrol", *self._cluster_flags_of(job.folder), "update", f"JobId={job_id}", "Dependency=")
        except SlurmError as error:
            raise SchedulerUnavailable(f"it could not be released: {error}.") from None
        for seconds in _EXAMINATION_WAITS:
            time.sleep(seconds)
            status = self.look_up({job.name: job.folder})[job.name]
            if status.state != "queued" or status.reason not in _NOT_EXAMINED_YET:
                break
        if status.ended and status.state != "succeeded":
            raise JobRefused(f"{status.reason}. Its folder is {job.folder}.")
        if status.state != "queued" or _WAITS_ITS_TURN.fullmatch(status.reason):
            return
        if _NEVER_STARTS.search(status.reason):
            raise JobRefused(f"Slurm gives the reason {status.reason}. Check the follow_up settings of slurm.")
        if status.reason in _NOT_EXAMINED_YET:
            raise SchedulerUnavailable(f"Slurm has not examined it after {sum(_EXAMINATION_WAITS)} s.")
        raise SchedulerUnavailable(f"Slurm gives the reason {status.reason}.")

    def _fit_to_site(self, job: Job) -> Job:
        """A job over the partition's time limit would be pending for ever. A shorter one has a successor."""
        minutes, seconds = divmod(int(min(parse_duration(self._slurm.follow_up_time), self._time_limit())), 60)
        changes: dict[str, object] = {"time": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"}
        if dict(parse_options(self._slurm.options)).keys() & MEMORY_OPTIONS:
            changes["memory"] = None  # sbatch accepts only one of them
        return replace(job, resources=job.resources.model_copy(update=changes))

    def _environment(self, job: Job) -> dict[str, str]:
        """These variables must not apply to the follow-up. The benchmarks that it submits need them, though."""
        env = super()._environment(job)
        for name in os.environ:
            option = name.removeprefix("SBATCH_").lower().replace("_", "-")
            shapes_job = option in _OWN_KEYS or _NOT_INHERITED.fullmatch(option)
            if name == "SLURM_CLUSTERS" or (name.startswith("SBATCH_") and shapes_job):
                env.pop(name, None)
                env[HIDDEN_PREFIX + name] = os.environ[name]
        return env


def _follow_up_settings(slurm: SlurmSettings) -> SlurmSettings:
    inherited = [
        (name, value)
        for name, value in parse_options(slurm.options)
        if name not in _OWN_KEYS and not _NOT_INHERITED.fullmatch(name)
    ]
    options = [format_option(*option) for option in inherited]
    if clusters := requested(slurm, "clusters"):  # a job can depend only on jobs of its own cluster
        options.append(format_option("clusters", os.environ.get("SLURM_CLUSTER_NAME") or clusters))
    changes = {
        "partition": slurm.follow_up_partition or requested(slurm, "partition"),
        "account": slurm.follow_up_account or requested(slurm, "account") or os.environ.get("SLURM_JOB_ACCOUNT"),
        "qos": slurm.follow_up_qos or requested(slurm, "qos"),
        "time": slurm.follow_up_time,
        "options": [*options, *slurm.follow_up_options],
        "container": [],
    }
    return slurm.model_copy(update=changes)
