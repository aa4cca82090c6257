"""A pin keeps a checkpoint's files alive, by hard links, after rotation has deleted its folder."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from onsave.base.files import files_in, link_or_copy, whole_folder
from onsave.checkpoints.layout import TRAINER_STATE
from onsave.checkpoints.stamp import STAMP

Pinned = dict[str, list[int]]  # name -> size, mtime in ns, inode


def pin(checkpoint: Path, names: Iterable[str], dest: Path) -> Pinned:
    pinned = {}
    with whole_folder(dest) as folder:
        for name in names:
            # Each rank rewrites its RNG file whenever it likes, so `prepare_rewrite` could not protect a link.
            keep = shutil.copy2 if name.startswith("rng_state") else link_or_copy
            keep(checkpoint / name, folder / name)
            pinned[name] = facts_of(folder / name)
    return pinned


def facts_of(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ino]


def prepare_rewrite(checkpoint: Path) -> None:
    """Call before a step is saved again: the Trainer writes into the old files, and would change their pins too.

    Without its stamp and trainer state, the folder also cannot pass for whole while it is half old and half new.
    """
    for name in (STAMP, TRAINER_STATE):
        (checkpoint / name).unlink(missing_ok=True)
    for name, path in files_in(checkpoint).items():
        if not name.startswith("rng_state") and path.stat().st_nlink > 1:
            path.unlink()


def altered(folder: Path, pinned: Pinned) -> str | None:
    """The name of a pinned file that is no longer what was pinned."""
    for name, (size, mtime, inode) in pinned.items():
        try:
            stat = (folder / name).stat()
        except FileNotFoundError:
            return name
        # Under another inode the run was copied elsewhere, which may change times and nothing else.
        if stat.st_size != size or (stat.st_ino == inode and stat.st_mtime_ns != mtime):
            return name
    return None
