"""Finds the checkpoints in an output folder, and the one to resume from. It reads only the folders, no records."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.logging import logger
from onsave.checkpoints import layout
from onsave.checkpoints.integrity import find_damage, why_unresumable
from onsave.checkpoints.stamp import is_among, read_stamp


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint, as `CheckpointManager` lists it."""

    step: int
    path: Path
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Resumed(Checkpoint):
    """What `CheckpointManager.load` returns."""

    extra: Any


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """None unless the folder is a complete checkpoint."""
    step = layout.step_of(folder)
    if step is None or find_damage(folder):
        return None
    stamp = read_stamp(folder)
    return Checkpoint(step, folder, stamp.metadata if stamp else {})


def complete_checkpoints(output_dir: Path) -> list[Checkpoint]:
    return list(filter(None, map(read_checkpoint, layout.folders_in(output_dir).values())))


def abandoned_saves(folders: dict[int, Path]) -> set[str]:
    """The ids of the saves that were abandoned when training went back to an earlier step (a rollback)."""
    stamps = filter(None, map(read_stamp, folders.values()))
    return {save_id for stamp in stamps for save_id in stamp.abandons}


def newest_first(output_dir: Path) -> dict[int, Path]:
    """Every folder, highest step first. Those that a rollback abandoned come last."""
    folders = layout.folders_in(output_dir)
    abandoned = _abandoned_steps(folders)
    return {step: folders[step] for step in sorted(folders, key=lambda step: (step in abandoned, -step))}


def first_resumable_step(folders: dict[int, Path]) -> int | None:
    return next((step for step, folder in folders.items() if not why_unresumable(folder)), None)


def checkpoint_containing(output_dir: Path, path: Path) -> Checkpoint | None:
    path = path.resolve()
    folders = layout.folders_in(output_dir).values()
    return next((read_checkpoint(folder) for folder in folders if path.is_relative_to(folder.resolve())), None)


def newest_resumable(output_dir: Path, needs: Sequence[str] = ()) -> Path | None:
    """None if there is no checkpoint. Raises if all are damaged: a new start would overwrite what may be repaired."""
    skipped: list[str] = []
    folders = newest_first(output_dir)
    for step, folder in folders.items():
        if reason := why_unresumable(folder, needs):
            skipped.append(f"{folder.name}: {reason}")
            continue
        if later := [str(other) for other in _abandoned_steps(folders) if other > step]:
            skipped.append(
                f"the steps that a rollback left behind ({', '.join(later)}). To resume from one of them, "
                "give its path as resume_from_checkpoint or to manager.load()."
            )
        for line in skipped:
            logger.warning(f"skipping {line}")
        return folder
    if skipped:
        advice = "Restore one of them. To train from the start, move them away or use another output folder."
        raise OnsaveError("\n".join([f"no checkpoint in {output_dir} can be resumed:", *skipped, advice]))
    return None


def require_resumable(folder: Path, needs: Sequence[str] = ()) -> Path:
    """Check a checkpoint that the user asked for by its path."""
    if reason := why_unresumable(folder, needs) if folder.is_dir() else "there is no such folder":
        raise BadInput(f"cannot resume from {folder}: {reason}. Choose another checkpoint.")
    return folder


def _abandoned_steps(folders: dict[int, Path]) -> list[int]:
    if not (abandoned := abandoned_saves(folders)):
        return []
    return sorted(step for step, folder in folders.items() if is_among(folder, step, abandoned))
