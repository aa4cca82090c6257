"""Repeats a write of the Trainer's save that has failed on a full disk or quota, after freeing space for it.

The whole save cannot be repeated: when one rank fails, the others are already waiting in its next collective.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers import Trainer, TrainerState

from onsave.checkpoints import ranks
from onsave.state.retry import MakeRoom, retry_write
from onsave.trainer.internals import patching


def retry_model_writes(trainer: Trainer, make_room: MakeRoom) -> None:
    """From now on, repeat a failed write of the model's files: in a checkpoint, and also after training."""
    patching.wrap(trainer, "_save", partial(_save_model, trainer, make_room))


def _save_model(trainer: Trainer, make_room: MakeRoom, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Retry only inside the output folder: freeing space there does not help a write to another disk."""
    folder = (args[0] if args else kwargs.get("output_dir")) or trainer.args.output_dir
    is_inside = Path(folder).resolve().is_relative_to(Path(trainer.args.output_dir).resolve())
    return retry_write(lambda error: is_inside and make_room(error), original, *args, **kwargs)


@contextmanager
def retrying_checkpoint_writes(make_room: MakeRoom) -> Iterator[None]:
    """Within the block, repeat a failed write of a checkpoint's other files, such as the optimizer's state."""
    torch_save, save_state = torch.save, TrainerState.save_to_json

    def save_file(value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        write = partial(retry_write, make_room, torch_save) if isinstance(f, str | os.PathLike) else torch_save
        write(value, f, *args, **kwargs)

    def make_room_together(error: BaseException) -> bool:
        """Make room on rank 0 and tell all ranks. They all get a `CheckpointException` when one of them fails."""
        return isinstance(error, dcp.CheckpointException) and ranks.on_main(lambda: make_room(error))

    with (
        patching.replaced(torch, save=save_file),
        patching.replaced(dcp, save=partial(retry_write, make_room_together, dcp.save)),
        patching.replaced(TrainerState, save_to_json=lambda *args: retry_write(make_room, save_state, *args)),
    ):
        yield
