"""Chooses torchrun or accelerate for a recipe, as stock trl would, and builds that launcher's arguments."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate.commands import launch as accelerate
from accelerate.commands.config import default_config_file
from torch.distributed import run as torchrun

from onsave.jobs.launchers import launch_in_this_process
from onsave.settings.scalars import parse_bool
from onsave.trl import internals
from onsave.trl.flags import Flag

_RESERVED_FLAGS = {"help", "module", "no_python", "run_path", "config"}


@cache
def known_flags() -> dict[str, tuple[str, bool]]:
    """The launchers' flags by name: how each is spelled, and whether it takes a value."""
    flags = internals.flags_of(accelerate.launch_command_parser()) | _torchrun_flags()
    flags["accelerate_config"] = ("--accelerate_config", True)
    return {name: flag for name, flag in flags.items() if name not in _RESERVED_FLAGS}


def launcher_flags(keys: Mapping[str, Any], flags: Sequence[Flag]) -> dict[str, list[str]]:
    """The launcher's arguments, by flag name, from a recipe's keys and from the command line."""
    given = {key: [str(value)] for key, value in keys.items() if value is not None}
    given |= {flag.name: list(flag.values) for flag in flags}
    words = {}
    for name, values in given.items():
        flag, takes_value = known_flags()[name]
        if takes_value or not values or parse_bool(values[0]):
            words[name] = [flag, *values] if takes_value else [flag]
    return words


def is_needed(flags: Mapping[str, list[str]]) -> bool:
    """Whether training needs a launcher, or can run in this process."""
    return bool(flags) or torch.accelerator.device_count() > 1 or Path(default_config_file).is_file()


def launch(flags: Mapping[str, list[str]], module: str, arguments: Sequence[str]) -> int:
    """Run `python -m module` on every rank, and return the exit status."""
    words = [word for flag in flags.values() for word in flag]
    program = ["--module", module, *arguments]
    if flags.keys() - _torchrun_flags().keys() or (not flags and Path(default_config_file).is_file()):
        return launch_in_this_process("accelerate", [*internals.with_accelerate_config(words), *program])
    one_per_device = ["--nproc_per_node", str(max(torch.accelerator.device_count(), 1))]
    return launch_in_this_process("torchrun", [*one_per_device, *words, *program])


@cache
def _torchrun_flags() -> dict[str, tuple[str, bool]]:
    return internals.flags_of(torchrun.get_args_parser())
