"""Outside a Slurm job: submits it with sbatch, and watches it without Slurm's accounting."""

import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from onsave.base import versions
from onsave.base.errors import Problem
from onsave.base.files import write_json, write_text
from onsave.jobs.folder import (
    ACCEPTED,
    SPEC,
    Accepted,
    JobSpec,
    JobStatus,
    collect_statuses,
    read_record,
    record_outcome_if_missing,
    recorded_outcome,
)
from onsave.jobs.job import (
    FollowUpScheduler,
    Job,
    JobPostponed,
    JobRefused,
    Scheduler,
    SchedulerUnavailable,
    SubmissionFailed,
    refuse_on_errors,
)
from onsave.jobs.slurm import follow_ups, replies
from onsave.jobs.slurm.allocation import SlurmAllocation
from onsave.jobs.slurm.client import END_STATES, SlurmError, controller_is_up, is_configured, run_slurm
from onsave.jobs.slurm.options import cluster_flags, parse_options, requested
from onsave.jobs.slurm.partitions import MEMORY_OPTIONS, Partition, read_partitions, with_node_share
from onsave.jobs.slurm.queue import has_jobs_in_account, read_queue, status_of
from onsave.jobs.slurm.script import count_gpus, gpus_per_node, sbatch_environment, sbatch_script
from onsave.settings.jobs import ClusterSettings, Resources
from onsave.settings.run import Settings
from onsave.settings.types import parse_duration

SCRIPT = "job.sbatch"

_SETTINGS_KEY = ("onsave", "slurm")
_POLL_SECONDS = 30  # all users of a site share one controller
POLL_VARIABLE = "_ONSAVE_SLURM_POLL_SECONDS"  # for our tests, which have a controller of their own


class SlurmScheduler(Scheduler):
    name = "slurm"
    can_requeue = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._slurm = settings.slurm
        self._known_partitions: list[Partition] | None = None
        self.poll_interval = float(os.environ.get(POLL_VARIABLE, _POLL_SECONDS))

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        refuse_on_errors(self._job_problems(job))
        job = self._fit_to_site(job)
        self.spec(job).store(job.folder)
        write_text(job.folder / SCRIPT, sbatch_script(job, self._slurm), durable=False)
        try:
            output = self._sbatch(job, "--parsable", str(job.folder.absolute() / SCRIPT), secrets=secrets)
        except SlurmError as error:
            raise replies.translate_sbatch_error(error) from None
        # A site's wrapper may print a banner first. With --clusters, the id is followed by ";cluster".
        if not (found := re.findall(r"(?m)^(\d+)(?:;(\S+))?$", output)):
            raise SubmissionFailed(f"sbatch printed no job id. Its output was: {output.strip()}")
        job_id, cluster = found[-1]
        write_json(job.folder / ACCEPTED, asdict(Accepted(job_id, cluster=cluster, user=os.getuid())), versions.JOB)
        return job_id

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        return collect_statuses(folders, partial(read_queue, folders.values(), self._clusters), status_of)

    def cancel(self, job_id: str, folder: Path) -> None:
        if recorded_outcome(folder):
            return
        # Slurm reuses ids, so the name has to match as well.
        name = [f"--name={spec.name}"] if (spec := read_record(folder / SPEC, JobSpec)) else []
        try:
            run_slurm("scancel", *self._cluster_flags_of(folder), *name, job_id)
        except SlurmError as error:
            if not re.search("Invalid job id|already complet", str(error)):
                raise SchedulerUnavailable(f"job {job_id} could not be cancelled: {error}") from None
        record_outcome_if_missing(folder, JobStatus(job_id, *END_STATES["CANCELLED"]))

    def spec(self, job: Job) -> JobSpec:
        return replace(super().spec(job), container=self._slurm.container)

    def script(self, job: Job) -> str:
        if is_configured():  # a script can also be shown on a machine without Slurm
            with suppress(SchedulerUnavailable):
                job = self._fit_to_site(job)
        return sbatch_script(job, self._slurm)

    def check(self, job: Job) -> list[Problem]:
        """What would prevent the job from running. A temporary cause only warns, so maintenance does not end a run."""
        if not shutil.which("sbatch"):
            message = "the scheduler is slurm, but sbatch is not on the PATH. Add it, or set scheduler: local."
            return [Problem(f"{message} In a container, set worker: false.", ("onsave", "scheduler"))]
        if problems := self._job_problems(job):
            return problems
        self._known_partitions = None  # their state may have changed
        try:
            job = self._fit_to_site(job)
            return list(self._test_only_problems(job)) or list(self._partition_problems(job))
        except (JobRefused, SchedulerUnavailable) as error:
            return [Problem(str(error), _SETTINGS_KEY, warning=not isinstance(error, JobRefused))]

    def hardware(self) -> ClusterSettings:
        query = ("--noheader", "--all", "--exact", *cluster_flags(self._clusters), "--format=%P %G")
        try:
            lines = run_slurm("sinfo", *query).splitlines()
        except SlurmError as error:
            raise SchedulerUnavailable(
                f"Slurm could not be asked about its GPUs: {error}. If this continues, set cluster.gpus_per_node."
            ) from None
        counts = [
            count_gpus(gres)
            for partition, _, gres in (line.strip().partition(" ") for line in lines)
            if self._is_chosen(partition.rstrip("*"), is_default=partition.endswith("*"))
        ]
        return ClusterSettings(gpus_per_node=max(counts, default=None))

    @classmethod
    def is_detected(cls) -> bool:
        return SlurmAllocation.current() is not None or controller_is_up()

    @classmethod
    def environment_may_differ(cls, settings: Settings) -> bool:
        return bool(settings.slurm.setup or settings.slurm.container)

    def can_see(self, folder: Path) -> bool:
        return super().can_see(folder) or _cluster_is_one_machine()

    def for_follow_ups(self) -> FollowUpScheduler | None:
        return SlurmFollowUps(self._settings) if self._slurm.follow_up else None

    @property
    def _clusters(self) -> str | None:
        return requested(self._slurm, "clusters")

    def _cluster_flags_of(self, folder: Path) -> list[str]:
        accepted = read_record(folder / ACCEPTED, Accepted)
        return cluster_flags((accepted.cluster if accepted else "") or self._clusters)

    @property
    def _names_partition(self) -> bool:
        return bool(requested(self._slurm, "partition"))

    def _is_chosen(self, partition: str, is_default: bool) -> bool:
        """Whether the settings name this partition. If they name none, the default one is chosen."""
        named = requested(self._slurm, "partition")
        return partition in named.split(",") if named else is_default

    @property
    def _partitions(self) -> list[Partition]:
        return [each for each in self._all_partitions if self._is_chosen(each.name, each.is_default)]

    @property
    def _all_partitions(self) -> list[Partition]:
        if self._known_partitions is None:
            try:
                self._known_partitions = read_partitions(self._slurm)
            except SlurmError as error:
                if replies.is_outage(error):
                    raise JobPostponed(f"Slurm could not be asked about its partitions: {error}") from None
                self._known_partitions = []  # the site does not show them, so its defaults apply
        return self._known_partitions

    def _fit_to_site(self, job: Job) -> Job:
        """Fill in what depends on the partition."""
        if not job.resources.gpus:
            return job
        partitions = self._partitions
        if not self._names_partition and not any(node.gpus for each in partitions for node in each.nodes):
            partitions = self._all_partitions  # the site sends a job with GPUs to one that has them
        return replace(job, resources=with_node_share(self._asked_for(job), partitions, self._slurm))

    def _asked_for(self, job: Job) -> Resources:
        return job.resources.model_copy(update={"gpus": gpus_per_node(job, self._slurm)})

    def _environment(self, job: Job) -> dict[str, str]:
        return sbatch_environment(job, self._slurm, os.environ)

    def _sbatch(self, job: Job, *arguments: str, secrets: Mapping[str, str], stdin: str = "") -> str:
        run = partial(run_slurm, "sbatch", *arguments, env=self._environment(job) | dict(secrets), stdin=stdin)
        try:
            return run()
        except SlurmError as error:
            account = requested(self._slurm, "account")
            if not replies.may_be_wrong_account(error) or has_jobs_in_account(account, self._clusters):
                raise
        try:
            return run()  # the account's last job may have ended just now
        except SlurmError as error:
            if replies.may_be_wrong_account(error):
                raise replies.account_refusal(error) from None
            raise

    def _job_problems(self, job: Job) -> list[Problem]:
        problems = list(job.launcher_problems())
        for path in (job.folder.absolute(), job.cwd.absolute()):
            if re.search(r"[\\\r\n]", str(path)):
                problems.append(Problem(f"Slurm cannot use {str(path)!r}. Use a path without backslash or line break."))
        if self._slurm.container and job.launcher == "mpirun" and job.resources.nodes > 1:
            problems.append(Problem("mpirun cannot start a container on a second node. Use the torchrun launcher."))
        return problems

    def _test_only_problems(self, job: Job) -> Iterator[Problem]:
        try:
            self._sbatch(job, "--test-only", secrets={}, stdin=sbatch_script(job, self._slurm))
        except SlurmError as error:
            if replies.found_no_nodes(error) and any(p.fits_after_maintenance(job.resources) for p in self._partitions):
                message = f"the nodes that the job needs are down or drained ({error}). It will wait for them."
                yield Problem(message, _SETTINGS_KEY, warning=True)
            elif replies.is_submit_limit(error):
                message = f"Slurm takes no more jobs at present: {error}. If this continues, set slurm.account."
                yield Problem(message, _SETTINGS_KEY, warning=True)
            else:
                raise replies.translate_sbatch_error(error) from None

    def _partition_problems(self, job: Job) -> Iterator[Problem]:
        """Problems for which Slurm accepts a job, even with `--test-only`, and then leaves it pending."""
        if not (partitions := self._partitions):
            return
        names, asked = ",".join(each.name for each in partitions), job.resources.time or self._slurm.time
        # A QOS or a reservation may lift the limit, and a site may choose the partition by the time.
        may_start = any(requested(self._slurm, key) for key in ("qos", "reservation")) or not self._names_partition
        if asked and (limit := self._time_limit()) < parse_duration(asked):
            yield Problem(
                f"a job asks for the time {asked}, and the partition {names} allows {limit // 60:g} minutes, "
                "so it would never start. Lower the time, or choose another partition.",
                _SETTINGS_KEY,
                warning=may_start,
            )
        if not any(each.is_up for each in partitions):
            yield Problem(f"the partition {names} is down. Jobs will wait for it.", _SETTINGS_KEY, warning=True)

    def _time_limit(self) -> float:
        return max((each.time_limit for each in self._partitions), default=math.inf)


class SlurmFollowUps(SlurmScheduler, FollowUpScheduler):
    """Submits follow-up jobs, by the rules in follow_ups.py."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._slurm = follow_ups.slurm_settings(settings.slurm)

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        try:
            return super().submit(job, secrets)
        except JobRefused:
            if not self._change_to_default_partition():
                raise
        return super().submit(job, secrets)

    def _change_to_default_partition(self) -> bool:
        """Try the default partition: many GPU partitions refuse a job without GPUs. False if that is not an option."""
        if self._slurm.follow_up_partition or not self._slurm.partition:
            return False
        self._slurm = self._slurm.model_copy(update={"partition": None, "qos": self._slurm.follow_up_qos})
        self._known_partitions = None
        return True

    def can_wait_for(self, folder: Path) -> bool:
        accepted = read_record(folder / ACCEPTED, Accepted)
        return not accepted or accepted.cluster in ("", os.environ.get("SLURM_CLUSTER_NAME"))

    def release(self, job: Job, job_id: str) -> None:
        """Remove the job's dependency, and check that it will run. A dependency hides any other reason in squeue."""
        problems = self.check(job)
        if not all(problem.warning for problem in problems) and self._change_to_default_partition():
            problems = self.check(job)  # an earlier start of this training job has submitted it there
        refuse_on_errors(problems)
        if problems := [each for each in problems if not replies.is_submit_limit(each.message)]:  # it is queued
            raise SchedulerUnavailable(problems[0].message)
        try:
            run_slurm("scontrol", *self._cluster_flags_of(job.folder), "update", f"JobId={job_id}", "Dependency=")
        except SlurmError as error:
            raise SchedulerUnavailable(f"it could not be released: {error}.") from None
        for seconds in follow_ups.EXAMINATION_WAITS:
            time.sleep(seconds)
            status = self.look_up({job.name: job.folder})[job.name]
            if follow_ups.is_examined(status):
                break
        follow_ups.require_will_run(status, job.folder)

    def _fit_to_site(self, job: Job) -> Job:
        """Cut the time to the partition's limit, or the job would never start. Another follow-up continues its work."""
        minutes, seconds = divmod(int(min(parse_duration(self._slurm.follow_up_time), self._time_limit())), 60)
        changes: dict[str, object] = {"time": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"}
        if dict(parse_options(self._slurm.options)).keys() & MEMORY_OPTIONS:
            changes["memory"] = None  # sbatch accepts only one of them
        return replace(job, resources=job.resources.model_copy(update=changes))

    def _environment(self, job: Job) -> dict[str, str]:
        return follow_ups.with_hidden_variables(super()._environment(job))


def _cluster_is_one_machine() -> bool:
    try:
        return len(set(run_slurm("sinfo", "--noheader", "--format=%n", timeout=5).split())) == 1
    except SlurmError:
        return False
