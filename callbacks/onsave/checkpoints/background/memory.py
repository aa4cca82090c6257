"""How much memory a copy of the training state may take."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_HEADROOM = 0.9
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def spare_bytes(*, shared: bool) -> int:
    """Free memory, within the job's limit. `shared` says that the host's other ranks want as much at this moment."""
    free = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if shared else 1
    return int(free * _HEADROOM / neighbours)


def _room_in_cgroups() -> Iterator[int]:
    """Slurm and containers kill a job at its cgroup's limit, however much the host has free."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        root = _CGROUPS / controllers
        limit, usage = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        own = Path(name.lstrip("/"))
        for group in (root / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such file, or no limit
                room = int((group / f"memory.{limit}").read_text()) - int((group / f"memory.{usage}").read_text())
                yield room + _cached_bytes(group)


def _cached_bytes(group: Path) -> int:
    """Earlier checkpoints in the page cache count as used, but give way."""
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(f"total_{kind}", counts.get(kind, 0))) for kind in ("active_file", "inactive_file"))
