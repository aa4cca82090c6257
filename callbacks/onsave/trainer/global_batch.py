"""Refuses to resume with another global batch.

The Trainer skips the steps already trained by counting batches. At another size it would skip or repeat samples.
"""

import math
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import has_length

from onsave.base.errors import BadInput
from onsave.base.logging import logger
from onsave.checkpoints import ranks
from onsave.checkpoints.integrity import world_size_of
from onsave.checkpoints.stamp import read_stamp
from onsave.trainer.internals.resume import micro_batch

_MAX_ACCUMULATION = 4096


def check_global_batch(trainer: Trainer, folder: Path, dataloader: Any) -> None:
    """Raise if the global batch differs from the checkpoint's. Call once `trainer.state` is loaded from it."""
    now = trainer.get_total_train_batch_size(trainer.args)
    stamp = read_stamp(folder)
    possible = [stamp.global_batch] if stamp and stamp.global_batch else _from_progress(trainer, folder, dataloader)
    if not possible and ranks.is_main():
        logger.warning(
            f"{folder.name} does not record its global batch. If it was not {now}, samples are skipped or repeated."
        )
    if possible and now not in possible:
        raise BadInput(
            f"{folder} was trained with a global batch of {possible[0]}, and this run has {now}: samples would be "
            f"skipped or repeated. {_remedy(trainer, possible[0])}"
        )


def _replicas(trainer: Trainer) -> int:
    """The number of data-parallel replicas."""
    per_replica = micro_batch(trainer) * trainer.args.gradient_accumulation_steps
    return trainer.get_total_train_batch_size(trainer.args) // per_replica


def _remedy(trainer: Trainer, saved: int) -> str:
    replicas = _replicas(trainer)
    per_pass = replicas * micro_batch(trainer)
    if saved % per_pass == 0:
        return f"Set gradient_accumulation_steps: {saved // per_pass}"
    if saved % replicas:
        return f"No batch size gives {saved} on {replicas} ranks. Use a number of ranks that divides it."
    size = math.gcd(saved // replicas, micro_batch(trainer))
    return f"Set per_device_train_batch_size: {size} and gradient_accumulation_steps: {saved // replicas // size}"


def _from_progress(trainer: Trainer, folder: Path, dataloader: Any) -> list[int]:
    """The global batch sizes that fit the recorded step and epoch. For a checkpoint made without onsave."""
    state = trainer.state
    if not (state.epoch and state.train_batch_size and has_length(dataloader)):
        return []
    per_pass = state.train_batch_size * max(_replicas(trainer) * world_size_of(folder) // ranks.world_size(), 1)
    rounded = math.floor if trainer.args.dataloader_drop_last else math.ceil
    passes = (
        len(dataloader)
        if _same_split(trainer, folder)
        else max(rounded(trainer.num_examples(dataloader) / per_pass), 1)
    )

    def epoch_with(accumulation: int) -> float:
        epochs, steps = divmod(state.global_step, math.ceil(passes / accumulation))
        return epochs + steps * accumulation / passes

    fitting = (each for each in range(1, _MAX_ACCUMULATION + 1) if math.isclose(epoch_with(each), state.epoch))
    return [per_pass * accumulation for accumulation in fitting]


def _same_split(trainer: Trainer, folder: Path) -> bool:
    return trainer.state.train_batch_size == micro_batch(trainer) and world_size_of(folder) == ranks.world_size()
