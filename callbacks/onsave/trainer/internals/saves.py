"""Where and in which form a Trainer saves, and how to make it save now."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from onsave.trainer.internals.patching import require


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
