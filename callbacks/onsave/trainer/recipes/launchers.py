"""Starts the ranks with torchrun or accelerate, whichever stock trl would choose, and stands in for them meanwhile."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.commands import launch as accelerate
from accelerate.commands.config import default_config_file
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from onsave.base.errors import Exit
from onsave.settings.flags import Flag
from onsave.settings.recipe import truth
from onsave.trainer.internals import trl_cli

_FORWARDED = (signal.SIGTERM, signal.SIGUSR1)
_OURS_TO_SET = {"help", "module", "no_python", "run_path", "config"}


@cache
def known_flags() -> dict[str, tuple[str, bool]]:
    flags = trl_cli.flags_of(accelerate.launch_command_parser()) | _torchrun_flags()
    flags["accelerate_config"] = ("--accelerate_config", True)
    return {name: flag for name, flag in flags.items() if name not in _OURS_TO_SET}


def launcher_flags(keys: Mapping[str, Any], flags: Sequence[Flag]) -> dict[str, list[str]]:
    """The words for the launcher, by name, from a recipe's keys and from flags."""
    given = {key: [str(value)] for key, value in keys.items() if value is not None}
    given |= {flag.name: list(flag.values) for flag in flags}
    words = {}
    for name, values in given.items():
        flag, takes_value = known_flags()[name]
        if takes_value or not values or truth(values[0]):
            words[name] = [flag, *values] if takes_value else [flag]
    return words


def is_needed(flags: Mapping[str, list[str]]) -> bool:
    return bool(flags) or torch.accelerator.device_count() > 1 or Path(default_config_file).is_file()


def launch(flags: Mapping[str, list[str]], module: str, arguments: Sequence[str]) -> int:
    """Run `python -m module` on every rank, and return the exit status."""
    words = [word for flag in flags.values() for word in flag]
    program = ["--module", module, *arguments]
    with _signals_forwarded():
        try:
            if flags.keys() - _torchrun_flags().keys() or (not flags and Path(default_config_file).is_file()):
                words = trl_cli.with_accelerate_config(words)
                accelerate.launch_command(accelerate.launch_command_parser().parse_args([*words, *program]))
            else:
                one_a_device = ["--nproc_per_node", str(max(torch.accelerator.device_count(), 1))]
                torchrun.run(torchrun.parse_args([*one_a_device, *words, *program]))
        except ChildFailedError as error:
            return _status([failure.exitcode for failure in error.failures.values()])
        except subprocess.CalledProcessError as error:
            return _status([error.returncode])
        except SignalException as error:
            return _status([-error.sigval])
    return Exit.OK


@cache
def _torchrun_flags() -> dict[str, tuple[str, bool]]:
    return trl_cli.flags_of(torchrun.get_args_parser())


def _status(statuses: list[int]) -> int:
    """The launcher ends the other ranks when one exits, so a status that a rank chose outranks a signal."""
    status = max(statuses)
    return status if status > 0 else 128 - status


@contextmanager
def _signals_forwarded() -> Iterator[None]:
    """Hand SIGTERM and SIGUSR1 to the ranks, and go on waiting for them.

    The launchers would die of SIGUSR1, kill the ranks soon after SIGTERM, in mid-save, and hide how they ended.
    """

    def forward(number: int, frame: object) -> None:
        ranks = psutil.Process().children()
        if not ranks:
            raise SystemExit(_status([-number]))
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def install_others(number: int, handler: Any) -> Any:
        return forward if number in _FORWARDED else install(number, handler)

    install = signal.signal
    previous = {number: install(number, forward) for number in _FORWARDED}
    signal.signal = install_others  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = install
        for number, handler in previous.items():
            install(number, handler)
