"""Runs the Trainer's save in a temporary folder, and defers the tensor writes.

The Trainer, its subclasses and the stateful callbacks still write every small file, so the folder is the usual one.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainerState

from onsave.checkpoints import layout
from onsave.state import saving
from onsave.state.pending import PendingCheckpoint
from onsave.state.saving import ProcessorFiles
from onsave.trainer.internals import patching, saves

_WRITES = ("_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def wrap_training(trainer: Trainer, *, loop: Any, finalize: Any) -> None:
    """Wrap the training loop and its end. Each function gets the original method as its first argument."""
    patching.require(trainer, "_get_output_dir", "_push_from_checkpoint", *_WRITES)
    patching.wrap(trainer, "_inner_training_loop", loop)
    patching.wrap(trainer, patching.FINALIZE, finalize)


def run_dir(trainer: Trainer, trial: Any) -> str:
    """The output folder exactly as the Trainer spells it, because rotation compares paths as text."""
    return trainer._get_output_dir(trial=trial)


def gathers_state(trainer: Trainer) -> bool:
    return trainer.is_fsdp_enabled and not saves.saves_fsdp_shards(trainer)


def capture(
    trainer: Trainer, save: Callable[[], None], checkpoint: PendingCheckpoint, folder: str, files: ProcessorFiles
) -> None:
    """Run `save`, the Trainer's own save, into `checkpoint`. `folder` is the output folder, as `run_dir` gives it.

    The errors of its single writes are deferred, so a rank that fails still joins the collectives between them. Any
    other error is raised at once: the rank may have missed a collective, and only its exit ends the others' wait.
    """
    writes: dict[str, Any] = {name: getattr(trainer, name) for name in _WRITES}
    if patching.is_inherited(trainer, "_save") and not trainer.is_fsdp_enabled:
        writes["_save"] = partial(_add_weights, trainer, checkpoint, files, trainer._save)
    if patching.is_inherited(trainer, "_save_optimizer_and_scheduler"):
        writes["_save_optimizer_and_scheduler"] = partial(_add_optimizer, trainer, checkpoint)
    elif trainer.is_fsdp_enabled:
        del writes["_save_optimizer_and_scheduler"]  # the subclass's has collectives

    def deferring(write: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        with checkpoint.defer_errors():
            write(*args, **kwargs)

    changes: dict[str, Any] = {
        **{name: partial(deferring, write) for name, write in writes.items()},
        "_get_output_dir": lambda trial: str(checkpoint.folder.parent),  # so rotation finds nothing to delete yet
        "_push_from_checkpoint": lambda checkpoint_folder: None,
    }
    state = trainer.state

    def save_state(path: str) -> None:
        deferring(type(state).save_to_json, state, path)  # looked up now, because `full_disk` replaces it

    with patching.replaced(trainer, **changes), patching.replaced(state, save_to_json=save_state):
        save()
    with checkpoint.defer_errors():
        _correct_best_path(trainer, checkpoint, folder)


def push(trainer: Trainer, state: TrainerState, folder: str) -> None:
    """Upload a finished checkpoint, as the Trainer does with `push_to_hub`."""
    with patching.replaced(trainer, state=state):
        trainer._push_from_checkpoint(folder)


def _add_weights(
    trainer: Trainer,
    checkpoint: PendingCheckpoint,
    files: ProcessorFiles,
    original: Any,
    output_dir: str,
    state_dict: Any = None,
) -> None:
    if state_dict is not None or output_dir != str(checkpoint.folder):  # a subclass's `save_model` saves something else
        original(output_dir, state_dict)
    elif trainer.args.should_save:
        saving.add_plain_weights(checkpoint, trainer.model)
        if (processor := saves.processor_of(trainer)) is not None:
            files.write(processor, checkpoint.folder)
        torch.save(trainer.args, checkpoint.folder / layout.ARGUMENTS)


def _add_optimizer(trainer: Trainer, checkpoint: PendingCheckpoint, output_dir: str) -> None:
    if trainer.is_fsdp_enabled:
        (saving.add_gathered if gathers_state(trainer) else saving.add_sharded)(
            checkpoint, trainer.model, trainer.optimizer
        )
    elif trainer.args.should_save:
        saving.add_plain_optimizer(checkpoint, trainer.optimizer)
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), checkpoint.folder / layout.SCHEDULER)


def _correct_best_path(trainer: Trainer, checkpoint: PendingCheckpoint, folder: str) -> None:
    """Set `best_model_checkpoint`. The Trainer could not, because it looked in the temporary folder."""
    state = trainer.state
    if not state.best_global_step:
        return
    best = layout.folder_of(checkpoint.destination.parent, state.best_global_step)
    path = os.path.join(folder, best.name)  # noqa: PTH118 (Path would drop a leading "./")
    if state.best_model_checkpoint != path and (best == checkpoint.destination or best.exists()):
        state.best_model_checkpoint = path
        if trainer.args.should_save:
            state.save_to_json(checkpoint.folder / layout.TRAINER_STATE)
