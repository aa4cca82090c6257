"""The file that onsave adds to a checkpoint once every rank has finished writing it."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onsave.base.files import UnreadableFile, files_in, read_json, write_json

STAMP = "onsave-checkpoint.json"


@dataclass(frozen=True, kw_only=True)
class Stamp:
    step: int
    save_id: str
    files: dict[str, int]  # every other file's size
    world_size: int | None = None
    global_batch: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


def take_stock(folder: Path, step: int, **facts: Any) -> Stamp:
    """Describe the folder as it is. Two processes that look at the same save arrive at the same save id."""
    stats = {name: path.stat() for name, path in files_in(folder).items() if not name.endswith(STAMP)}
    signature = repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    save_id = hashlib.sha256(signature.encode()).hexdigest()[:12]
    return Stamp(step=step, save_id=save_id, files={name: stat.st_size for name, stat in stats.items()}, **facts)


def write_stamp(folder: Path, step: int, **facts: Any) -> Stamp:
    stamp = take_stock(folder, step, **facts)
    # A flush here would wait for the whole checkpoint to reach the disk, and a lost stamp loses nothing.
    write_json(folder / STAMP, asdict(stamp), durable=False)
    return stamp


def read_stamp(folder: Path) -> Stamp | None:
    """None if there is no readable stamp: the folder was written without onsave, or never finished."""
    try:
        return Stamp(**read_json(folder / STAMP))
    except (FileNotFoundError, UnreadableFile, TypeError):
        return None
