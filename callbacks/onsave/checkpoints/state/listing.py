"""Finds checkpoints. The folders are the only authority."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.logging import logger
from onsave.checkpoints import layout
from onsave.checkpoints.integrity import damage, unresumable
from onsave.checkpoints.stamp import read_stamp, save_id_of


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Resumed(Checkpoint):
    extra: Any


def describe(folder: Path) -> Checkpoint | None:
    """None unless the folder is a whole checkpoint."""
    step = layout.step_of(folder)
    if step is None or damage(folder):
        return None
    stamp = read_stamp(folder)
    return Checkpoint(step, folder, stamp.metadata if stamp else {})


def whole_in(output_dir: Path) -> list[Checkpoint]:
    return list(filter(None, map(describe, layout.folders_in(output_dir).values())))


def abandoned_saves(folders: dict[int, Path]) -> set[str]:
    """The ids of the saves that a rollback has left behind."""
    stamps = filter(None, map(read_stamp, folders.values()))
    return {save_id for stamp in stamps for save_id in stamp.abandons}


def newest_first(output_dir: Path) -> dict[int, Path]:
    """Every folder, highest step first. Those that a rollback has left behind come after all others."""
    folders = layout.folders_in(output_dir)
    left = _abandoned_steps(folders)
    return {step: folders[step] for step in sorted(folders, key=lambda step: (step in left, -step))}


def first_resumable_step(folders: dict[int, Path]) -> int | None:
    return next((step for step, folder in folders.items() if not unresumable(folder)), None)


def containing(output_dir: Path, path: Path) -> Checkpoint | None:
    path = path.resolve()
    folders = layout.folders_in(output_dir).values()
    return next((describe(folder) for folder in folders if path.is_relative_to(folder.resolve())), None)


def newest_resumable(output_dir: Path, needs: Sequence[str] = ()) -> Path | None:
    """None only if there is no checkpoint at all: a fresh start would overwrite damaged ones that can be mended."""
    passed_over: list[str] = []
    folders = newest_first(output_dir)
    for step, folder in folders.items():
        if reason := unresumable(folder, needs):
            passed_over.append(f"{folder.name}: {reason}")
            continue
        if later := [str(other) for other in _abandoned_steps(folders) if other > step]:
            passed_over.append(
                f"the steps that a rollback left behind ({', '.join(later)}). To go on from one of them, name it."
            )
        for line in passed_over:
            logger.warning(f"passing over {line}")
        return folder
    if passed_over:
        advice = "Restore one of them. To start afresh, move them away or use another output folder."
        raise OnsaveError("\n".join([f"no checkpoint in {output_dir} can be resumed:", *passed_over, advice]))
    return None


def resumable(folder: Path, needs: Sequence[str] = ()) -> Path:
    """A checkpoint that the user named."""
    if reason := unresumable(folder, needs) if folder.is_dir() else "there is no such folder":
        raise BadInput(f"cannot resume from {folder}: {reason}. Name another checkpoint.")
    return folder


def _abandoned_steps(folders: dict[int, Path]) -> list[int]:
    if not (abandoned := abandoned_saves(folders)):
        return []
    return sorted(step for step, folder in folders.items() if save_id_of(folder, step) in abandoned)
