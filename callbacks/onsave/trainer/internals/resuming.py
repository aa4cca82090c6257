"""Replaces the parts of the Trainer's resume that go on silently with a part of the state."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import Trainer

from onsave.checkpoints import ranks
from onsave.checkpoints.layout import DCP_OPTIMIZER
from onsave.checkpoints.state import names
from onsave.checkpoints.state.optimizer import restore_optimizer
from onsave.checkpoints.state.reading import load_copy
from onsave.checkpoints.state.weights import restore_weights
from onsave.trainer.internals import core
from onsave.trainer.internals.patching import is_stock, wrap

Check = Callable[[Path, Any], None]  # the checkpoint and the training data loader


def resume_strictly(trainer: Trainer, check: Check) -> None:
    core.require(trainer, "_train_batch_size")
    wrap(trainer, "_load_from_checkpoint", partial(_load_weights, trainer))
    wrap(trainer, "_load_optimizer_and_scheduler", partial(_load_optimizer, trainer))
    wrap(trainer, "_prepare_for_training", partial(_prepare, check))
    wrap(trainer, "_run_epoch", partial(_run_epoch, trainer))


def micro_batch(trainer: Trainer) -> int:
    return trainer._train_batch_size


def _prepare(check: Check, stock: Any, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
    if resume_from_checkpoint is not None:
        check(Path(resume_from_checkpoint), train_dataloader)
    return stock(max_steps, train_dataloader, resume_from_checkpoint)


def _load_weights(trainer: Trainer, stock: Any, resume_from_checkpoint: str, model: Any = None) -> None:
    if is_stock(trainer, "_load_from_checkpoint"):
        ranks.on_all(lambda: restore_weights(trainer.model if model is None else model, Path(resume_from_checkpoint)))
    else:
        stock(resume_from_checkpoint, *([] if model is None else [model]))


def _load_optimizer(trainer: Trainer, stock: Any, checkpoint: str | None) -> None:
    if checkpoint is None or trainer.is_deepspeed_enabled:
        stock(checkpoint)
        return
    folder = Path(checkpoint).absolute()
    ranks.on_all(lambda: restore_optimizer(trainer.model, trainer.optimizer, folder))
    trainer.lr_scheduler.load_state_dict(load_copy(folder / names.SCHEDULER))
    # Subclasses read files of their own in this method. Shown no optimizer, the Trainer's part of it does nothing.
    with TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path.name not in (names.OPTIMIZER, names.GATHERED_OPTIMIZER, DCP_OPTIMIZER):
                Path(view, path.name).symlink_to(path)
        stock(view)


def _run_epoch(trainer: Trainer, stock: Any, *args: Any, **kwargs: Any) -> None:
    """Resumed from its last step, the Trainer would train one step more."""
    if 0 < trainer.state.max_steps <= trainer.state.global_step:
        trainer.control.should_training_stop = True
    else:
        stock(*args, **kwargs)
