"""Replaces the parts of the Trainer's resume that silently continue with only some of the state."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import Trainer

from onsave.checkpoints import layout, ranks
from onsave.checkpoints.formats.with_torch import load_copy
from onsave.checkpoints.layout import DCP_OPTIMIZER
from onsave.checkpoints.state.restoring import restore_optimizer, restore_weights
from onsave.trainer import internals

Check = Callable[[Path, Any], None]  # the checkpoint and the training data loader


def resume_strictly(trainer: Trainer, check: Check) -> None:
    internals.require(trainer, "_train_batch_size")
    internals.wrap(trainer, "_load_from_checkpoint", partial(_load_weights, trainer))
    internals.wrap(trainer, "_load_optimizer_and_scheduler", partial(_load_optimizer, trainer))
    internals.wrap(trainer, "_prepare_for_training", partial(_prepare, check))
    internals.wrap(trainer, "_run_epoch", partial(_run_epoch, trainer))


def micro_batch(trainer: Trainer) -> int:
    return trainer._train_batch_size


def _prepare(check: Check, original: Any, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
    if resume_from_checkpoint is not None:
        check(Path(resume_from_checkpoint), train_dataloader)
    return original(max_steps, train_dataloader, resume_from_checkpoint)


def _load_weights(trainer: Trainer, original: Any, resume_from_checkpoint: str, model: Any = None) -> None:
    if internals.is_inherited(trainer, "_load_from_checkpoint"):
        ranks.on_all(lambda: restore_weights(trainer.model if model is None else model, Path(resume_from_checkpoint)))
    else:
        original(resume_from_checkpoint, *([] if model is None else [model]))


def _load_optimizer(trainer: Trainer, original: Any, checkpoint: str | None) -> None:
    if checkpoint is None or trainer.is_deepspeed_enabled:
        original(checkpoint)
        return
    folder = Path(checkpoint).absolute()
    ranks.on_all(lambda: restore_optimizer(trainer.model, trainer.optimizer, folder))
    trainer.lr_scheduler.load_state_dict(load_copy(folder / layout.SCHEDULER))
    # Subclasses read files of their own in this method. Without optimizer files, the Trainer's part does nothing.
    with TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path.name not in (layout.OPTIMIZER, layout.GATHERED_OPTIMIZER, DCP_OPTIMIZER):
                Path(view, path.name).symlink_to(path)
        original(view)


def _run_epoch(trainer: Trainer, original: Any, *args: Any, **kwargs: Any) -> None:
    """Resumed from its last step, the Trainer would train one step more."""
    if 0 < trainer.state.max_steps <= trainer.state.global_step:
        trainer.control.should_training_stop = True
    else:
        original(*args, **kwargs)
