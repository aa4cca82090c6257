"""A pin is a folder of hard links. It keeps a checkpoint's files after rotation has deleted the checkpoint."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from onsave.base.files import files_in, link_or_copy, remove_folder, whole_folder
from onsave.checkpoints.export import AVERAGED_WEIGHTS
from onsave.checkpoints.layout import SUPPLEMENT, TRAINER_STATE
from onsave.checkpoints.stamp import STAMP

PinnedFiles = dict[str, list[int]]  # each file's `file_signature`, by its name


def pin(checkpoint: Path, names: Iterable[str], dest: Path) -> PinnedFiles:
    """Link the named files of a checkpoint into `dest`."""
    pinned = {}
    with whole_folder(dest) as folder:
        for name in names:
            # RNG files are copied: another rank may overwrite its file before rank 0 has run `prepare_rewrite`.
            keep = shutil.copy2 if name.startswith("rng_state") else link_or_copy
            keep(checkpoint / name, folder / name)
            pinned[name] = file_signature(folder / name)
    return pinned


def file_signature(path: Path) -> list[int]:
    """The size, the modification time in nanoseconds, and the inode."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ino]


def prepare_rewrite(checkpoint: Path) -> None:
    """Call before a step is saved again. The Trainer overwrites files in place, which would change their pins too.

    This unlinks the pinned files. It also removes the stamp and the trainer state, so that the folder does not look
    complete while it holds a mix of old and new files.
    """
    for name in (STAMP, TRAINER_STATE, SUPPLEMENT):  # a resume would trust the last, and the new save may have none
        (checkpoint / name).unlink(missing_ok=True)
    remove_folder(checkpoint / AVERAGED_WEIGHTS)  # export prefers them, and the new save may have none
    for name, path in files_in(checkpoint).items():
        if not name.startswith("rng_state") and path.stat().st_nlink > 1:
            path.unlink()


def first_changed_file(folder: Path, pinned: PinnedFiles) -> str | None:
    """The name of a file that has changed or disappeared since it was pinned, or None."""
    for name, (size, mtime, inode) in pinned.items():
        try:
            stat = (folder / name).stat()
        except FileNotFoundError:
            return name
        # A different inode means that the run's folder was copied. Copying can change times, so ignore them then.
        if stat.st_size != size or (stat.st_ino == inode and stat.st_mtime_ns != mtime):
            return name
    return None
