"""A job's sbatch script, and the environment that sbatch is run in."""

import math
import re
import shlex
import time
from collections.abc import Mapping

from onsave.jobs.folder import LOG, SETUP_FAILED, runner_command
from onsave.jobs.job import Job
from onsave.jobs.processes import python_bin_dir, without_parent_job
from onsave.jobs.slurm.options import IGNORED_VARIABLES, parse_options, variables_of
from onsave.settings.jobs import SlurmSettings

_ASKS_FOR_GPUS = re.compile(r"--gres[= ].*gpu|--gpus|-G|--tres-per-task[= ].*gpu")
_NEEDS_GPUS = re.compile(rf"{_ASKS_FOR_GPUS.pattern}|--gpu-|--gres-flags|--\w+-per-gpu")
_MAX_SIGNAL_LEAD = 65535  # seconds; the most that --signal accepts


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
    """The environment for sbatch, without variables such as SBATCH_PARTITION that would override the script."""
    names = [*_options(job, settings), *dict(parse_options(_extra_options(job, settings)))]
    conflicting = {variable for name in names for variable in variables_of(name)}
    return {
        name: value
        for name, value in without_parent_job(environment).items()
        if name not in conflicting and not IGNORED_VARIABLES.fullmatch(name)
    }


def gpus_per_node(job: Job, settings: SlurmSettings) -> int:
    """The GPUs that the script asks for. A request in `options` replaces the job's own."""
    for name, value in parse_options(filter(_ASKS_FOR_GPUS.match, _extra_options(job, settings))):
        if name == "gpus":  # for the whole job
            return math.ceil(count_gpus(f"gpu:{value}") / job.resources.nodes)
        if count := count_gpus(f"gpu:{value}" if name.startswith("gpus-") else value):
            return count
    return job.resources.gpus


def count_gpus(gres: str) -> int:
    """The number of GPUs in a list such as `gpu:h100:8(S:0-1),shard:16`. A GPU without a count is one."""
    found = re.findall(r"(?:^|,)(?:gres[/:])?gpu(?::[^:=,(]+)*?(?:[:=](\d+))?(?=[(,]|$)", gres)
    return sum(int(count or 1) for count in found)


def _options(job: Job, settings: SlurmSettings) -> dict[str, object]:
    resources = job.resources
    gpus_are_given = any(_ASKS_FOR_GPUS.match(option) for option in settings.options)
    delay = math.ceil(job.not_before - time.time())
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
        "mem": settings.request_memory and resources.memory and f"{math.ceil(resources.memory / 2**20)}M",
        "gres": resources.gpus and not gpus_are_given and f"gpu:{resources.gpus}",
        "dependency": "?".join(f"afterany:{job_id}" for job_id in job.after),
        "begin": delay > 0 and f"now+{delay}",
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
