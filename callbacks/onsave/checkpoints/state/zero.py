"""DeepSpeed restores its own partitions. This finds out first whether it can, and whether that is safe."""

from pathlib import Path

import torch

from onsave.base.errors import BadInput, OnsaveError
from onsave.checkpoints import ranks
from onsave.checkpoints.integrity import world_size_of
from onsave.checkpoints.state.reading import load_file


def check_partitions(folder: Path, *, deepspeed: bool) -> None:
    """On every rank, of a run with or without DeepSpeed."""
    partitions = [path.name for path in folder.glob("global_step*")]
    if bool(partitions) != deepspeed:
        saved, now = ("with", "without") if partitions else ("without", "with")
        raise BadInput(
            f"{folder} was saved {saved} DeepSpeed, and cannot be resumed {now} it. Train {saved} DeepSpeed, or "
            "start a new run from its weights: onsave export CHECKPOINT DEST"
        )
    if not deepspeed:
        return
    if (saved_by := world_size_of(folder)) != ranks.world_size():
        raise BadInput(
            f"{folder} was saved by {saved_by} ranks, and DeepSpeed cannot resume it on {ranks.world_size()}. "
            f"Train on {saved_by} ranks."
        )
    if (tag := (folder / "latest").read_text(errors="replace").strip()) not in partitions:
        raise OnsaveError(f"{folder / 'latest'} does not name {partitions[0]}. Write that name into it.")
    _refuse_pickled_code(sorted((folder / tag).glob("*.pt"))[ranks.rank() :: ranks.world_size()])


def _refuse_pickled_code(files: list[Path]) -> None:
    """DeepSpeed unpickles without restriction. What a restricted load gets through holds no other code."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    with torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]):
        for path in files:
            load_file(path)
