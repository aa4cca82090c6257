"""The stamp: a JSON file that identifies a save and lists its files. It is added after every rank has written."""

import hashlib
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from onsave.base import versions
from onsave.base.files import NFS_PATIENCE, DamagedFile, read_json, write_json
from onsave.checkpoints import layout
from onsave.checkpoints.layout import AVERAGED_WEIGHTS, DCP_OPTIMIZER, DCP_WEIGHTS, step_of

STAMP = "onsave-checkpoint.json"
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file, for a fingerprint

FileStats = dict[str, os.stat_result]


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


def make_stamp(folder: Path, step: int, *, stats: FileStats | None = None, **fields: Any) -> Stamp:
    """The save id is a hash of the files' names, sizes and times. It is stored, so a copy of the folder keeps it."""
    stats = stats or file_stats(folder)
    signature = repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    save_id = hashlib.sha256(signature.encode()).hexdigest()[:12]
    return Stamp(step=step, save_id=save_id, files={name: stat.st_size for name, stat in stats.items()}, **fields)


def file_stats(folder: Path) -> FileStats:
    """For the files of `files_in`, and in its order. Several times faster, for the thousand files of 256 ranks."""
    return {name: stat for name, stat in _stats_in(folder) if not name.endswith(STAMP)}


def _stats_in(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    listed = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        listed = sorted(entries, key=lambda entry: entry.name)
    for entry in listed:
        if entry.is_dir(follow_symlinks=False):
            yield from _stats_in(entry.path, f"{prefix}{entry.name}/")
        elif entry.is_file():
            yield prefix + entry.name, entry.stat()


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
    write_json(folder / STAMP, vars(stamp), versions.STAMP, durable=False)
    return stamp


def sizes_of_rank(folder: Path, rank: int, world_size: int) -> dict[str, int]:
    """The files that carry this rank's number. They are looked up by name, or every rank would list all ranks'."""
    names = [name(rank, world_size) for name in (layout.rng_file, layout.extra_file, layout.supplement_file)]
    for shards in (DCP_WEIGHTS, DCP_OPTIMIZER, f"{AVERAGED_WEIGHTS}/{DCP_WEIGHTS}"):
        numbered = (f"{shards}/__{rank}_{number}.distcp" for number in count())
        names += takewhile(lambda name: (folder / name).exists(), numbered)
    partitions = f"global_step{step_of(folder)}"  # DeepSpeed's names vary with its settings
    names += (f"{partitions}/{path.name}" for path in (folder / partitions).glob(f"*zero_pp_rank_{rank}_*"))
    return {name: size for name in names if (size := _current_size(folder / name)) is not None}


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
    """None if the folder was written without onsave, or never finished. A stamp of a later format is an error."""
    try:
        return Stamp(**read_json(folder / STAMP, versions.STAMP))
    except (FileNotFoundError, DamagedFile, TypeError):
        return None


def save_id_of(folder: Path) -> str:
    return stamp.save_id if (stamp := read_stamp(folder)) else fingerprint_of(folder)


def fingerprint_of(folder: Path) -> str:
    """An id for a checkpoint without a stamp, which survives any copy: a digest of samples of its weights and state.

    It reads little, so two saves that differ in only a few numbers may share it.
    """
    digest = hashlib.sha256()
    for name, stat in file_stats(folder).items():
        if name == layout.TRAINER_STATE or layout.holds_weights(name):
            digest.update(f"{name} {stat.st_size}".encode(errors="replace"))
            with (folder / name).open("rb", buffering=0) as file:
                for start in range(0, stat.st_size, max(_SAMPLE_BYTES, stat.st_size // _SAMPLES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()[:12]


def is_among(folder: Path, step: int, save_ids: Collection[str]) -> bool:
    """Whether a stamp's `abandons` names this folder. One without a stamp may be named by the times of its files."""
    return save_id_of(folder) in save_ids or (not read_stamp(folder) and make_stamp(folder, step).save_id in save_ids)


def _saves_after(step: int, output_dir: Path) -> Iterator[str]:
    """This runs on the training thread, so it avoids `folders_in`, which calls `stat` on every folder."""
    for folder in output_dir.glob("checkpoint-*"):
        if (step_of(folder) or 0) > step:
            with suppress(OSError):  # retention may be removing it
                yield save_id_of(folder)
