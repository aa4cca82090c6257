"""A job's sbatch script, and the environment to submit it in. Both are pure functions."""

import math
import re
import shlex
from collections.abc import Mapping

from onsave.jobs.environment import own_programs, scrubbed
from onsave.jobs.folder import LOG
from onsave.jobs.job import Job
from onsave.jobs.plan import runner_command
from onsave.jobs.runner import SET_UP_FAILED
from onsave.settings.jobs import SlurmSettings

_ASKS_FOR_GPUS = re.compile(r"--gres[= ].*gpu|--gpus|-G|--tres-per-task[= ].*gpu")
_NEEDS_GPUS = re.compile(rf"{_ASKS_FOR_GPUS.pattern}|--gpu-|--gres-flags|--\w+-per-gpu")
_LONGEST_WARNING = 65535  # seconds; sbatch takes no more

# A variable such as SBATCH_PARTITION beats the script's own line, so it is dropped wherever the script has one.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "reservation": "RESERVATION"}
_ALWAYS_DROPPED = re.compile(
    r"SBATCH_(WAIT|ARRAY_INX|ERROR|(NO_)?REQUEUE|GRES.*|GPUS.*|.*_PER_GPU|GPU_.*|TRES_PER_TASK)"
)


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
        f'export PATH={shlex.quote(own_programs())}:"$PATH"',
        *_set_up(settings),
        'exec "${runner[@]}"',
    ]
    return "\n".join(lines) + "\n"


def sbatch_environment(job: Job, settings: SlurmSettings, environment: Mapping[str, str]) -> dict[str, str]:
    names = [*_options(job, settings), *(re.split("[= ]", option)[0][2:] for option in _extra_options(job, settings))]
    overruled = {"SBATCH_" + _VARIABLES.get(name, name.upper().replace("-", "_")) for name in names}
    return {
        name: value
        for name, value in scrubbed(environment).items()
        if name not in overruled and not _ALWAYS_DROPPED.fullmatch(name)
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
        "signal": job.requeues and f"B:USR1@{min(math.ceil(job.grace), _LONGEST_WARNING)}",
    }
    return {name: value for name, value in options.items() if value}


def _extra_options(job: Job, settings: SlurmSettings) -> list[str]:
    return [option for option in settings.options if job.resources.gpus or not _NEEDS_GPUS.match(option)]


def _set_up(settings: SlurmSettings) -> list[str]:
    if not settings.setup:
        return []
    return [
        "",
        "# A set-up line that fails is recorded as the job's failure. Being ended by Slurm is not.",
        f"""trap '"${{runner[@]}}" {SET_UP_FAILED} $?' EXIT""",
        "trap 'trap - EXIT; exit 143' TERM",
        "trap '' USR1",
        "set -e",
        *settings.setup,
        "",
    ]
