"""Restores the state of the callbacks that export one, such as the patience counter of early stopping."""

from collections import defaultdict
from typing import Any

from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState


def restore_callback_states(trainer: Trainer) -> None:
    """Restore the callbacks' attributes from `trainer.state`, once that is loaded from the checkpoint.

    `restore_callback_states_from_checkpoint` builds new callbacks from the saved arguments. This keeps the script's
    objects and their arguments, so that a changed recipe takes effect.
    """
    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
    by_class: dict[str, list[Any]] = defaultdict(list)
    for callback in callbacks:
        by_class[type(callback).__name__].append(callback)
    for name, group in by_class.items():
        saved = trainer.state.stateful_callbacks.get(name, [])
        # For several callbacks of one class, the Trainer appends their states to one list at each save.
        latest = saved[-len(group) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(group, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
    trainer.control = TrainerControl()  # the saved control still has `should_save` set
    # The Trainer's next save fails on a callback that has no entry here, such as one that was added since.
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=[*callbacks, trainer.control]).stateful_callbacks
