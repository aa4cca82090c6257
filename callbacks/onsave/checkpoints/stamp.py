"""The file that onsave adds to a checkpoint once every rank has finished writing it."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onsave.base.files import UnreadableFile, files_in, read_json, write_json
from onsave.checkpoints.layout import step_of

STAMP = "onsave-checkpoint.json"


@dataclass(frozen=True, kw_only=True)
class Stamp:
    step: int
    save_id: str
    files: dict[str, int]  # every other file's size
    world_size: int | None = None
    global_batch: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    # The save ids of later steps that lay beside it. Clocks and copied files' times could not tell which is newer.
    abandons: list[str] = field(default_factory=list)


def take_stock(folder: Path, step: int, **facts: Any) -> Stamp:
    """Describe the folder as it is. Two processes that look at the same save arrive at the same save id."""
    stats = {name: path.stat() for name, path in files_in(folder).items() if not name.endswith(STAMP)}
    signature = repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    save_id = hashlib.sha256(signature.encode()).hexdigest()[:12]
    return Stamp(step=step, save_id=save_id, files={name: stat.st_size for name, stat in stats.items()}, **facts)


def write_stamp(folder: Path, step: int, *, output_dir: Path | None = None, **facts: Any) -> Stamp:
    """`output_dir` is where the checkpoint will lie, if it is not there yet."""
    later = _saves_after(step, output_dir or folder.parent) if step else ()  # a baseline is no rollback
    stamp = take_stock(folder, step, abandons=sorted(later), **facts)
    # A flush here would wait for the whole checkpoint to reach the disk, and a lost stamp loses nothing.
    write_json(folder / STAMP, asdict(stamp), durable=False)
    return stamp


def read_stamp(folder: Path) -> Stamp | None:
    """None if there is no readable stamp: the folder was written without onsave, or never finished."""
    try:
        return Stamp(**read_json(folder / STAMP))
    except (FileNotFoundError, UnreadableFile, TypeError):
        return None


def save_id_of(folder: Path, step: int) -> str:
    return (read_stamp(folder) or take_stock(folder, step)).save_id


def _saves_after(step: int, output_dir: Path) -> Iterator[str]:
    """Training waits for this, so it does not use `folders_in`, which asks the disk about every folder."""
    for folder in output_dir.glob("checkpoint-*"):
        if (other := step_of(folder) or 0) > step:
            with suppress(OSError):  # retention may be removing it
                yield save_id_of(folder, other)
