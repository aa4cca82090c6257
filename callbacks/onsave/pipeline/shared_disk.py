"""Whether jobs on other machines can see the output folder."""

from pathlib import Path

import psutil

from onsave.jobs.slurm_commands import SlurmError, slurm

_NODE_LOCAL = {"ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay"}


def is_hidden_from_jobs(folder: Path, scheduler: str) -> bool:
    if scheduler == "local" or _file_system(folder) not in _NODE_LOCAL:
        return False
    return scheduler != "slurm" or not _slurm_has_one_machine()


def _file_system(folder: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def _slurm_has_one_machine() -> bool:
    try:
        return len(set(slurm("sinfo", "--noheader", "--format=%n", timeout=5).split())) == 1
    except SlurmError:
        return False
