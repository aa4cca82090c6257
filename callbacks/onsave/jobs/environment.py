"""The environment that a job starts with."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from onsave.jobs.plan import PREEMPTED_FILE

# These describe the submitting process's place in its own job. A job that inherits them joins the wrong process
# group, or asks Slurm for the submitter's tasks and GPUs.
_OF_THE_SUBMITTER = re.compile(
    r"(SLURMD?|SRUN|PMIX?|OMPI|ORTE|MASTER|TORCHELASTIC|PET|ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM)_.*"
    r"|((LOCAL|GROUP|ROLE|CROSS|NODE)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    rf"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|{PREEMPTED_FILE}"
)
_REACH_THE_CONTROLLER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


def scrubbed(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in _REACH_THE_CONTROLLER or not _OF_THE_SUBMITTER.fullmatch(name)
    }


def own_programs() -> str:
    """The folder of this interpreter and of the programs installed with it."""
    return str(Path(sys.executable).parent)


def with_own_programs(environment: Mapping[str, str]) -> dict[str, str]:
    """As if this interpreter's virtual environment were activated."""
    others = [folder for folder in os.get_exec_path(environment) if folder != own_programs()]
    return {**environment, "PATH": os.pathsep.join([own_programs(), *others])}
