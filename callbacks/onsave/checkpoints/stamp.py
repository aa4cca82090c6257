"""The stamp: a JSON file that identifies a save and lists its files. It is added after every rank has written."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onsave.base.files import NFS_PATIENCE, UnreadableFile, files_in, read_json, write_json
from onsave.checkpoints.layout import rank_of_file, step_of

STAMP = "onsave-checkpoint.json"


@dataclass(frozen=True, kw_only=True)
class Stamp:
    step: int
    save_id: str
    files: dict[str, int]  # the size of every file except the stamp
    world_size: int | None = None
    global_batch: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    # After a rollback: the save ids of the higher steps that already existed. This records that they are older than
    # this save. File times could not, because clocks differ and copying changes them.
    abandons: list[str] = field(default_factory=list)


def make_stamp(folder: Path, step: int, **fields: Any) -> Stamp:
    """The save id is a hash of the files' names, sizes and times, so every process computes the same one."""
    stats = {name: path.stat() for name, path in files_in(folder).items() if not name.endswith(STAMP)}
    signature = repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    save_id = hashlib.sha256(signature.encode()).hexdigest()[:12]
    return Stamp(step=step, save_id=save_id, files={name: stat.st_size for name, stat in stats.items()}, **fields)


def write_stamp(
    folder: Path, step: int, *, output_dir: Path | None = None, sizes: Mapping[str, int] | None = None, **fields: Any
) -> Stamp:
    """Give `output_dir` if `folder` is a temporary folder that will be moved there.

    `sizes` are those that other ranks report for their files. They count, because NFS may show this host older ones.
    """
    later = _saves_after(step, output_dir or folder.parent) if step else ()  # step 0 is a baseline, not a rollback
    stamp = make_stamp(folder, step, abandons=sorted(later), **fields)
    stamp = replace(stamp, files=stamp.files | dict(sizes or {}))
    # No fsync: it would wait until the whole checkpoint is on disk, and a checkpoint is usable without its stamp.
    write_json(folder / STAMP, asdict(stamp), durable=False)
    return stamp


def sizes_of_rank(folder: Path, rank: int) -> dict[str, int]:
    """The files that carry this rank's number."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob(f"*{rank}*"))
    return {name: (folder / name).stat().st_size for name in names if rank_of_file(name) == rank}


def wait_for_files(folder: Path, sizes: Mapping[str, int]) -> str | None:
    """Wait until this host sees files that other hosts wrote. Returns the name of one that did not arrive in time."""
    deadline = time.monotonic() + NFS_PATIENCE
    for name, size in sizes.items():
        while _current_size(folder / name) != size:
            if time.monotonic() > deadline:
                return name
            time.sleep(0.2)
    return None


def _current_size(path: Path) -> int | None:
    with suppress(FileNotFoundError), path.open("rb") as file:  # unlike `stat`, `open` makes NFS ask the server
        return os.fstat(file.fileno()).st_size
    return None


def read_stamp(folder: Path) -> Stamp | None:
    """None if there is no readable stamp: the folder was written without onsave, or never finished."""
    try:
        return Stamp(**read_json(folder / STAMP))
    except (FileNotFoundError, UnreadableFile, TypeError):
        return None


def save_id_of(folder: Path, step: int) -> str:
    return (read_stamp(folder) or make_stamp(folder, step)).save_id


def _saves_after(step: int, output_dir: Path) -> Iterator[str]:
    """This runs on the training thread, so it avoids `folders_in`, which calls `stat` on every folder."""
    for folder in output_dir.glob("checkpoint-*"):
        if (other := step_of(folder) or 0) > step:
            with suppress(OSError):  # retention may be removing it
                yield save_id_of(folder, other)
