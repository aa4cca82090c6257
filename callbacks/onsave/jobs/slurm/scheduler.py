"""Outside a Slurm job: writes its script, submits it with sbatch, and watches it without Slurm's accounting."""

import math
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from onsave.base.errors import Problem
from onsave.base.files import write_json, write_text
from onsave.jobs.folder import (
    ACCEPTED,
    LOG,
    SETUP_FAILED,
    SPEC,
    Accepted,
    JobSpec,
    JobStatus,
    collect_statuses,
    read_record,
    record_outcome_if_missing,
    recorded_job_id,
    recorded_outcome,
    runner_command,
)
from onsave.jobs.job import Job, JobRefused, Scheduler, SchedulerUnavailable, refuse_on_errors
from onsave.jobs.processes import python_bin_dir, without_parent_job
from onsave.jobs.slurm.allocation import SlurmAllocation
from onsave.jobs.slurm.client import END_STATES, SlurmError, controller_is_up, outcome_from_log, run_slurm
from onsave.settings.jobs import ClusterSettings, SlurmSettings
from onsave.settings.run import Settings

SCRIPT = "job.sbatch"

_SETTINGS_KEY = ("onsave", "slurm")
_QUEUED = re.compile("PENDING|CONFIGURING|REQUEUE.*|RESV_DEL_HOLD|SPECIAL_EXIT")
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit")
_TEMPORARY_ERROR = re.compile(
    r"(?i)credential|authentication|munge|contact|timed out|temporar|drain|dependency problem"
)
_PERMANENT_ERROR = re.compile(
    r"(?i)invalid|unrecognized option|is ambiguous|requires an argument|mutually exclusive|not available|violates"
    r"|permission denied|not permitted|more processors|can ?not be satisfied|unspecified error|no partition specified"
)

_ASKS_FOR_GPUS = re.compile(r"--gres[= ].*gpu|--gpus|-G|--tres-per-task[= ].*gpu")
_NEEDS_GPUS = re.compile(rf"{_ASKS_FOR_GPUS.pattern}|--gpu-|--gres-flags|--\w+-per-gpu")
_MAX_SIGNAL_LEAD = 65535  # seconds; the most that --signal accepts

# The options whose SBATCH_ variable has a different name.
_VARIABLE_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "reservation": "RESERVATION"}
_ALWAYS_REMOVED = re.compile(
    r"SBATCH_(WAIT|ARRAY_INX|ERROR|(NO_)?REQUEUE|GRES.*|GPUS.*|.*_PER_GPU|GPU_.*|TRES_PER_TASK)"
)


class SlurmScheduler(Scheduler):
    name = "slurm"
    can_requeue = True

    def submit(self, job: Job, secrets: Mapping[str, str]) -> str | None:
        refuse_on_errors(_job_problems(job))
        job.spec(self.name).store(job.folder)
        write_text(job.folder / SCRIPT, self.script(job), durable=False)
        env = sbatch_environment(job, self._settings.slurm, os.environ) | dict(secrets)
        try:
            output = run_slurm("sbatch", "--parsable", str(job.folder.absolute() / SCRIPT), env=env)
        except SlurmError as error:
            if _SUBMIT_LIMIT.search(str(error)):
                return None
            raise _translate_sbatch_error(error) from None
        # A site's wrapper may print a banner first, and a federation adds ";cluster".
        if not (ids := re.findall(r"(?m)^(\d+)(?:;\S+)?$", output)):
            raise SchedulerUnavailable(f"sbatch printed no job id. Its output was: {output.strip()}")
        write_json(job.folder / ACCEPTED, asdict(Accepted(ids[-1])))
        return ids[-1]

    def look_up(self, folders: Mapping[str, Path]) -> dict[str, JobStatus]:
        return collect_statuses(folders, _read_queue, _status)

    def cancel(self, job_id: str, folder: Path) -> None:
        if recorded_outcome(folder):
            return
        # Slurm reuses ids, so the name has to match as well.
        name = [f"--name={spec.name}"] if (spec := read_record(folder / SPEC, JobSpec)) else []
        try:
            run_slurm("scancel", *name, job_id)
        except SlurmError as error:
            if not re.search("Invalid job id|already complet", str(error)):
                raise SchedulerUnavailable(f"job {job_id} could not be cancelled: {error}") from None
        record_outcome_if_missing(folder, JobStatus(job_id, *END_STATES["CANCELLED"]))

    def script(self, job: Job) -> str:
        return sbatch_script(job, self._settings.slurm)

    def check(self, job: Job) -> list[Problem]:
        if not shutil.which("sbatch"):
            message = "the scheduler is slurm, but sbatch is not on the PATH. Add it, or set scheduler: local."
            return [Problem(message, ("onsave", "scheduler"))]
        if problems := _job_problems(job):
            return problems
        env = sbatch_environment(job, self._settings.slurm, os.environ)
        try:
            run_slurm("sbatch", "--test-only", env=env, stdin=self.script(job))
        except SlurmError as error:
            failure = _translate_sbatch_error(error)
            temporary = not isinstance(failure, JobRefused)
            return [] if _SUBMIT_LIMIT.search(str(error)) else [Problem(str(failure), _SETTINGS_KEY, warning=temporary)]
        return []

    def hardware(self) -> ClusterSettings:
        try:
            lines = run_slurm("sinfo", "--noheader", "--all", "--exact", "--format=%P %G").splitlines()
        except SlurmError as error:
            raise SchedulerUnavailable(
                f"Slurm could not be asked about its GPUs: {error}. If this continues, set cluster.gpus_per_node."
            ) from None
        wanted = (self._settings.slurm.partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
        counts = [
            sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)*?:(\d+)(?=[(,]|$)", gres)))
            for partition, _, gres in (line.strip().partition(" ") for line in lines)
            if partition.rstrip("*") in wanted or (wanted == [""] and partition.endswith("*"))
        ]
        return ClusterSettings(gpus_per_node=max(counts, default=None))

    @classmethod
    def is_detected(cls) -> bool:
        return SlurmAllocation.current() is not None or controller_is_up()

    @classmethod
    def environment_may_differ(cls, settings: Settings) -> bool:
        return bool(settings.slurm.setup)

    def can_see(self, folder: Path) -> bool:
        return super().can_see(folder) or _cluster_is_one_machine()

    def for_follow_ups(self) -> Scheduler | None:
        slurm = self._settings.slurm
        if not slurm.follow_up:
            return None
        changes = {"partition": slurm.follow_up_partition or slurm.partition, "time": slurm.follow_up_time}
        return SlurmScheduler(self._settings.model_copy(update={"slurm": slurm.model_copy(update=changes)}))


def _cluster_is_one_machine() -> bool:
    try:
        return len(set(run_slurm("sinfo", "--noheader", "--format=%n", timeout=5).split())) == 1
    except SlurmError:
        return False


def _job_problems(job: Job) -> list[Problem]:
    problems = list(job.launcher_problems())
    for path in (job.folder.absolute(), job.cwd.absolute()):
        if re.search(r"[\\\r\n]", str(path)):
            problems.append(Problem(f"Slurm cannot use {str(path)!r}. Use a path without backslash or line break."))
    return problems


def _translate_sbatch_error(error: SlurmError) -> JobRefused | SchedulerUnavailable:
    """Only a known refusal is final. After any other failure of sbatch, the job may have been created."""
    if _PERMANENT_ERROR.search(str(error)) and not _TEMPORARY_ERROR.search(str(error)):
        return JobRefused(f"Slurm refuses the job: {error}. Check the slurm settings and the job's resources.")
    return SchedulerUnavailable(f"Slurm did not accept the job: {error}")


def _read_queue() -> dict[str, list[str]]:
    """The id, state and reason of the newest job of each name. squeue fetches every job even if it is given names."""
    try:
        lines = run_slurm(
            "squeue", "--noheader", "--all", "--states=all", "--sort=i", "--format=%j|%A|%T|%r"
        ).splitlines()
    except SlurmError as error:
        raise SchedulerUnavailable(f"Slurm could not be asked about its jobs: {error}") from None
    rows = (line.split("|", 3) for line in lines)
    return {name: rest for name, *rest in rows if len(rest) == 3}


def _status(folder: Path, entry: list[str] | None) -> JobStatus | None:
    if entry is None:
        if not (job_id := recorded_job_id(folder)):
            return None
        return outcome_from_log(job_id, folder) or JobStatus(job_id, "lost", "it left the queue without an exit status")
    job_id, state, reason = entry
    if state in END_STATES:
        return JobStatus(job_id, *END_STATES[state])
    if _QUEUED.fullmatch(state):
        return JobStatus(job_id, "queued", "" if reason == "None" else reason)
    # COMPLETED counts as running until the job's outcome file, and so its results, are visible on this host.
    return JobStatus(job_id, "running")


def sbatch_script(job: Job, settings: SlurmSettings) -> str:
    directives = [
        f"--{name}" if value is True else f"--{name}={shlex.quote(str(value))}"
        for name, value in _options(job, settings).items()
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in [*directives, *_extra_options(job, settings)]),
        "",
        "# The command and its environment are in job.json, beside this script.",
        f"runner=({shlex.join(runner_command(job.folder))})",
        f'export PATH={shlex.quote(python_bin_dir())}:"$PATH"',
        *_setup_lines(settings),
        'exec "${runner[@]}"',
    ]
    return "\n".join(lines) + "\n"


def sbatch_environment(job: Job, settings: SlurmSettings, environment: Mapping[str, str]) -> dict[str, str]:
    """A variable such as SBATCH_PARTITION overrides the script, so remove those whose option the script sets."""
    names = [*_options(job, settings), *(re.split("[= ]", option)[0][2:] for option in _extra_options(job, settings))]
    conflicting = {"SBATCH_" + _VARIABLE_NAMES.get(name, name.upper().replace("-", "_")) for name in names}
    return {
        name: value
        for name, value in without_parent_job(environment).items()
        if name not in conflicting and not _ALWAYS_REMOVED.fullmatch(name)
    }


def _options(job: Job, settings: SlurmSettings) -> dict[str, object]:
    resources = job.resources
    gpus_are_given = any(_ASKS_FOR_GPUS.match(option) for option in settings.options)
    options = {
        "job-name": job.name,
        "chdir": job.cwd.absolute(),
        "output": str(job.folder.absolute() / LOG).replace("%", "%%"),
        "open-mode": "append",
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "time": resources.time or settings.time,
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": resources.cpus or (None if resources.gpus else resources.nproc),
        "mem": resources.memory and f"{math.ceil(resources.memory / 2**20)}M",
        "gres": resources.gpus and not gpus_are_given and f"gpu:{resources.gpus}",
        "dependency": "?".join(f"afterany:{job_id}" for job_id in job.after),
        "requeue" if job.requeues else "no-requeue": True,
        "signal": job.requeues and f"B:USR1@{min(math.ceil(job.grace), _MAX_SIGNAL_LEAD)}",
    }
    return {name: value for name, value in options.items() if value}


def _extra_options(job: Job, settings: SlurmSettings) -> list[str]:
    return [option for option in settings.options if job.resources.gpus or not _NEEDS_GPUS.match(option)]


def _setup_lines(settings: SlurmSettings) -> list[str]:
    if not settings.setup:
        return []
    return [
        "",
        "# A set-up line that fails is recorded as the job's failure. Being ended by Slurm is not.",
        f"""trap '"${{runner[@]}}" {SETUP_FAILED} $?' EXIT""",
        "trap 'trap - EXIT; exit 143' TERM",
        "trap '' USR1",
        "set -e",
        *settings.setup,
        "",
    ]
