"""The rules for follow-up jobs: which settings and variables they inherit, and when a queued one is sure to run.

They need no GPU, so they take from the `slurm` settings only what any job needs.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from onsave.jobs.folder import JobStatus
from onsave.jobs.job import JobRefused, SchedulerUnavailable
from onsave.jobs.slurm.options import HIDDEN_PREFIX, format_option, parse_options, requested
from onsave.settings.jobs import SlurmSettings

# Options that choose a benchmark's hardware, size or time. A follow-up inherits neither them nor their variables.
_NOT_INHERITED = re.compile(
    r"constraint|prefer|nodelist|nodefile|nodes|exclusive|reservation|switches|tmp|time.*|begin|deadline|dependency|hold"
    r"|signal|mem.*|(min)?cpus.*|ntasks.*|gres.*|gpu.*|tres.*|.*-per-.*|container.*"
)
_OWN_KEYS = ("partition", "account", "qos", "clusters")

# Pending reasons that end when other jobs finish. With any other reason, a job may wait for ever.
_WAITS_FOR_OTHER_JOBS = re.compile(
    r"Priority|Resources|Licenses|Prolog|.*(higher priority|other job|MaxJobs|PerUser|PerAccount).*"
    r"|(Assoc|QOS)Grp(?!.*((?<!Run)Minutes|Wall)).*"
)
_NEVER_STARTS = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|PerJob|PerNode|QOSMin|JobHeld|Invalid|NotAllowed")
_NOT_EXAMINED_YET = ("", "Dependency")
EXAMINATION_WAITS = (2, 8, 20)  # seconds before each query about the released job


def slurm_settings(slurm: SlurmSettings) -> SlurmSettings:
    """The `slurm` settings of a follow-up job, made from those of the benchmarks."""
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


def with_hidden_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Hide the variables that must not apply to the follow-up. The benchmarks that it submits get them back."""
    env = dict(environment)
    for name in os.environ:
        option = name.removeprefix("SBATCH_").lower().replace("_", "-")
        shapes_job = option in _OWN_KEYS or _NOT_INHERITED.fullmatch(option)
        if name == "SLURM_CLUSTERS" or (name.startswith("SBATCH_") and shapes_job):
            env.pop(name, None)
            env[HIDDEN_PREFIX + name] = os.environ[name]
    return env


def is_examined(status: JobStatus) -> bool:
    """Whether Slurm has considered the job for scheduling since it was released."""
    return status.state != "queued" or status.reason not in _NOT_EXAMINED_YET


def require_will_run(status: JobStatus, folder: Path) -> None:
    """Check that a released job has started, or only waits for other jobs to end."""
    if status.ended and status.state != "succeeded":
        raise JobRefused(f"{status.reason}. Its folder is {folder}.")
    if status.state != "queued" or _WAITS_FOR_OTHER_JOBS.fullmatch(status.reason):
        return
    if _NEVER_STARTS.search(status.reason):
        raise JobRefused(f"Slurm gives the reason {status.reason}. Check the follow_up settings of slurm.")
    if status.reason in _NOT_EXAMINED_YET:
        raise SchedulerUnavailable(f"Slurm has not examined it after {sum(EXAMINATION_WAITS)} s.")
    raise SchedulerUnavailable(f"Slurm gives the reason {status.reason}.")
