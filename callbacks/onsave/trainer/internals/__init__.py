"""Every use of a private name of the Trainer is in this package. This module has those that all callbacks need."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from onsave.base.errors import BadInput

SAVE = "_save_checkpoint"
AFTER_STEP = "_maybe_log_save_evaluate"  # runs after each step, and once more after each epoch
FINALIZE = "_finalize_training"  # runs while the model still has the last step's weights

_SAME_AS_STOCK: set[Any] = set()  # methods of subclasses: see `treat_saves_as_stock`


def calling_trainer() -> Trainer:
    """The trainer whose event is being handled. Callbacks are not given it, so it is taken from the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    raise BadInput("this callback was not called by a Trainer. Add it with onsave.attach(trainer, ...).")


def require(owner: object, *names: str) -> None:
    """Stop before step 1 if this version of a library lacks a private name that we use."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise BadInput(
            f"{label} has no {', '.join(missing)}, which onsave relies on. "
            "Install the library versions that this onsave supports, or upgrade onsave."
        )


def run_dir(trainer: Trainer) -> Path:
    """Where checkpoints go: in a hyperparameter search, the trial's own folder."""
    require(trainer, "_get_output_dir")
    return Path(trainer._get_output_dir(trial=_trial(trainer))).absolute()


def processor_of(trainer: Trainer) -> Any:
    """The tokenizer or processor that the Trainer saves with a checkpoint."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)


def save_checkpoint(trainer: Trainer) -> None:
    """On every rank. Save as the Trainer does when a save is due."""
    trainer._save_checkpoint(trainer.model_wrapped, _trial(trainer))
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def save_weights(trainer: Trainer, folder: Path) -> None:
    """On every rank. The optimizer is left out: saving a sharded one before its first step would make it step."""
    trainer.save_model(str(folder), _internal_call=True)
    if saves_fsdp_shards(trainer):
        from accelerate.utils import save_fsdp_model

        from onsave.trainer.internals.compat import fsdp_save_options

        plugin = trainer.accelerator.state.fsdp_plugin
        save_fsdp_model(plugin, trainer.accelerator, trainer.model, str(folder), **fsdp_save_options())


def saves_fsdp_shards(trainer: Trainer) -> bool:
    return trainer.is_fsdp_enabled and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)


def saves_only_shards(trainer: Trainer) -> bool:
    """Whether the weights are saved as one file for each rank, and never as a loadable model."""
    if trainer.is_deepspeed_enabled:
        zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {})
        return zero.get("stage") == 3 and zero.get("stage3_gather_16bit_weights_on_model_save") is not True
    return saves_fsdp_shards(trainer)


def _trial(trainer: Trainer) -> Any:
    if trainer.hp_search_backend is None or not trainer.is_in_train:
        return None
    require(trainer, "_trial")
    return trainer._trial


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` calls `around(original method, ...)`. Other objects of its class are unchanged."""
    require(owner, name)
    setattr(owner, name, partial(around, getattr(owner, name)))


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Replaces attributes of an object, a module or a class. Another thread never finds one of them missing."""
    kind: Any = type if isinstance(owner, type) else object  # not the owner's own `__setattr__`
    former = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        kind.__setattr__(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in former:
                kind.__setattr__(owner, name, former[name])
            else:
                kind.__delattr__(owner, name)


def is_inherited(trainer: Trainer, name: str) -> bool:
    """False if a subclass overrides the method. Then only that subclass knows the format of its files."""
    return getattr(type(trainer), name) in (getattr(Trainer, name), *_SAME_AS_STOCK)


def treat_saves_as_stock(subclass: type[Trainer]) -> None:
    """This subclass overrides how weights and optimizer are saved, but writes the same files as the Trainer."""
    _SAME_AS_STOCK.update((subclass._save, subclass._save_optimizer_and_scheduler))
