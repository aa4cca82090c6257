"""Which recorded save a checkpoint folder holds."""

from pathlib import Path

from onsave.checkpoints.pin import file_signature, first_changed_file
from onsave.checkpoints.stamp import fingerprint_of, read_stamp
from onsave.ledger.save import Save


def save_in(folder: Path, saves: list[Save]) -> Save | None:
    """`saves` are those of the folder's step. A stamp names its save. Without one, the folder's content does."""
    if not saves:
        return None
    unstamped = [save for save in reversed(saves) if save.record.fingerprint]
    if stamp := read_stamp(folder):
        named = (save for save in saves if save.record.save_id == stamp.save_id)
        # `onsave sync` may have recorded the folder a moment before training stamped it.
        return next(named, None) or next((save for save in unstamped if _has_same_files(folder, save)), None)
    fingerprint = fingerprint_of(folder) if unstamped else None
    alike = (save for save in unstamped if save.record.fingerprint == fingerprint)
    return next((save for save in alike if not first_changed_file(folder, save.record.files)), None)


def _has_same_files(folder: Path, save: Save) -> bool:
    pinned = save.record.files
    return bool(pinned) and all(
        (folder / name).exists() and file_signature(folder / name) == pinned[name] for name in pinned
    )
