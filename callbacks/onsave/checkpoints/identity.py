"""Which save a checkpoint folder holds."""

from pathlib import Path

from onsave.checkpoints.stamp import save_id_of
from onsave.ledger.view import Entry


def entry_of(folder: Path, step: int, entries: list[Entry]) -> Entry | None:
    """Which of a step's saves the folder holds."""
    if not entries:
        return None
    by_id = {entry.save.save_id: entry for entry in entries}
    return by_id.get(save_id_of(folder, step))
