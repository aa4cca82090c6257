"""Reads what the user has asked of sbatch: in the `slurm` settings, in their `options`, or in SBATCH_ variables."""

import os
import re
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onsave.settings.jobs import SlurmSettings  # slow to import, and the runner uses this module

# A variable with this prefix is hidden from sbatch or srun, and gets its own name back inside the job.
HIDDEN_PREFIX = "_ONSAVE_HIDDEN_"

# sbatch never gets these from the submitter's environment.
IGNORED_VARIABLES = re.compile(
    r"SBATCH_(WAIT|ARRAY_INX|ERROR|(NO_)?REQUEUE|GRES.*|GPUS.*|.*_PER_GPU|GPU_.*|TRES_PER_TASK)"
)

_LONG_NAMES = {
    "-A": "account",
    "-b": "begin",
    "-C": "constraint",
    "-c": "cpus-per-task",
    "-d": "dependency",
    "-G": "gpus",
    "-H": "hold",
    "-M": "clusters",
    "-N": "nodes",
    "-n": "ntasks",
    "-p": "partition",
    "-q": "qos",
    "-t": "time",
    "-w": "nodelist",
    "--cluster": "clusters",
}
# The options whose variables are not just SBATCH_ and the option's name.
_VARIABLES = {
    "time": ["SBATCH_TIMELIMIT"],
    "mem": ["SBATCH_MEM_PER_NODE"],
    "clusters": ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"],
}


def parse_options(items: Iterable[str]) -> list[tuple[str, str]]:
    """The long name and the value of each option. An item may hold several, as in `-N 1 --exclusive`."""
    options: list[tuple[str, str]] = []
    for word in (word for item in items for word in _words(item)):
        if match := re.fullmatch(r"(--[\w-]+|-[A-Za-z])=?(.*)", word):
            options.append((_LONG_NAMES.get(match[1], match[1].removeprefix("--")), match[2]))
        elif options and not options[-1][1]:
            options[-1] = (options[-1][0], word)
    return options


def _words(item: str) -> list[str]:
    try:
        return shlex.split(item)
    except ValueError:  # an unmatched quote, which sbatch will report
        return item.split()


def format_option(name: str, value: str) -> str:
    if name.startswith("-"):  # a short option whose long name is not listed
        return f"{name} {shlex.quote(value)}" if value else name
    return f"--{name}={shlex.quote(value)}" if value else f"--{name}"


def variables_of(option: str) -> list[str]:
    return _VARIABLES.get(option, ["SBATCH_" + option.upper().replace("-", "_")])


def requested(settings: "SlurmSettings", option: str) -> str | None:
    """The value that sbatch will get. It is empty for a flag, and None if the option is not given."""
    given = (
        dict(parse_options(settings.options)).get(option),
        getattr(settings, option, None),
        *(os.environ.get(name) for name in variables_of(option) if not IGNORED_VARIABLES.fullmatch(name)),
    )
    return next((value for value in given if value is not None), None)


def cluster_flags(clusters: str | None) -> list[str]:
    """The flags that send a command to these clusters. Without them, it knows only the local cluster."""
    return [f"--clusters={clusters}"] if clusters else []
