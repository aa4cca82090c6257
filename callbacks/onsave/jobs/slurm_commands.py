"""Runs Slurm's commands, each with a timeout."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from onsave.jobs.environment import scrubbed

TIMEOUT = 60.0
_PING_TIMEOUT = 5.0
_CONFIG_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/etc", "/usr/local/etc", "/run/slurm/conf")
_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_")  # a user's defaults would hide jobs, which then count as lost


class SlurmError(Exception):
    """A command failed or timed out. The message is Slurm's own."""


def slurm(*argv: str, env: Mapping[str, str] | None = None, text: str = "", timeout: float | None = None) -> str:
    """The output of a command that is given `text` as its input."""
    if env is None:
        env = {name: value for name, value in scrubbed(os.environ).items() if not name.startswith(_FILTERS)}
    if (config := env.get("SLURM_CONF")) and not Path(config).is_file():  # Slurm would wait a minute for it
        raise SlurmError(f"SLURM_CONF names {config}, which does not exist")
    timeout = timeout or TIMEOUT
    try:
        done = subprocess.run(
            argv, env=env, input=text, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} timed out after {timeout:g} s") from None
    except OSError as error:
        raise SlurmError(f"{argv[0]} could not be run: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{argv[0]} exited with status {done.returncode}")
    return done.stdout


def controller_answers() -> bool:
    if not _is_configured():
        return False
    try:
        return " UP" in slurm("scontrol", "ping", timeout=_PING_TIMEOUT)
    except SlurmError:
        return False


def _is_configured() -> bool:
    """Where Slurm is installed but not set up, its commands would search the DNS for a controller."""
    if not (scontrol := shutil.which("scontrol")):
        return False
    folders = [*map(Path, _CONFIG_FOLDERS), Path(scontrol).resolve().parent.parent / "etc"]
    named = os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER")
    return bool(named) or any((folder / "slurm.conf").is_file() for folder in folders)
