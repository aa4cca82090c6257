"""Saves and restores the state of a raw loop: a training loop without a Trainer."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onsave.base import compat, versions
from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import UnreadableFile
from onsave.base.logging import logger
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.formats.with_torch import load_copy, load_file
from onsave.checkpoints.integrity import world_size_of
from onsave.checkpoints.layout import TRAINER_STATE
from onsave.checkpoints.listing import Resumed
from onsave.checkpoints.stamp import read_stamp
from onsave.state import live, saving
from onsave.state.pending import PendingCheckpoint
from onsave.state.restoring import mismatch_error, restore_optimizer, restore_weights
from onsave.state.saving import ProcessorFiles
from onsave.state.shards import copy_local_part


@dataclass
class LoopState:
    model: torch.nn.Module
    optimizer: Any
    lr_scheduler: Any
    processing_class: Any
    _processor_files: ProcessorFiles = field(default_factory=ProcessorFiles)

    def capture(self, checkpoint: PendingCheckpoint, extra: Any) -> None:
        """Write the small files now, and add the tensors as deferred writes. Call on every rank."""
        sharded = live.is_sharded(self.model)
        if sharded:  # first: under FSDP1 this is a collective, and a rank that failed earlier would miss it
            saving.add_sharded(checkpoint, self.model, self.optimizer)
        rank, world_size = ranks.rank(), ranks.world_size()
        torch.save(_rng_state(), checkpoint.folder / layout.rng_file(rank, world_size))
        buffers = live.local_buffers(self.model) if world_size > 1 else {}
        rank_state = {"format": versions.RANK_STATE, "extra": extra, "buffers": buffers}
        _save_loadable(rank_state, checkpoint.folder / layout.extra_file(rank, world_size), "extra")
        if not ranks.is_main():
            return
        if not sharded:
            saving.add_plain_weights(checkpoint, self.model)
        if not sharded and self.optimizer is not None:
            saving.add_plain_optimizer(checkpoint, self.optimizer)
        if self.lr_scheduler is not None:
            _save_loadable(
                self.lr_scheduler.state_dict(), checkpoint.folder / layout.SCHEDULER, "the scheduler's state"
            )
        if self.processing_class is not None:
            self._processor_files.write(self.processing_class, checkpoint.folder)
        if sharded:
            _save_config(self.model, checkpoint.folder)
        (checkpoint.folder / TRAINER_STATE).write_text(json.dumps({"global_step": checkpoint.step}) + "\n")

    def restore(self, folder: Path) -> Resumed:
        """Load the loop's state from a checkpoint. Call on every rank."""
        ranks.on_all(lambda: restore_weights(self.model, folder))
        if self.optimizer is not None:
            ranks.on_all(lambda: restore_optimizer(self.model, self.optimizer, folder))
        return ranks.on_all(lambda: self._restore_small_files(folder))

    def _restore_small_files(self, folder: Path) -> Resumed:
        if self.lr_scheduler is not None:
            if not (folder / layout.SCHEDULER).exists():
                raise mismatch_error(folder, f"it holds no {layout.SCHEDULER}")
            self.lr_scheduler.load_state_dict(load_copy(folder / layout.SCHEDULER))
        saved_by = world_size_of(folder)
        if ranks.rank() < saved_by:  # a new rank keeps its own seed: a copy would repeat another rank's dropout
            _set_rng_state(load_copy(folder / layout.rng_file(ranks.rank(), saved_by)))
        step = json.loads((folder / TRAINER_STATE).read_bytes())["global_step"]
        stamp = read_stamp(folder)
        return Resumed(step, folder, stamp.metadata if stamp else {}, self._restore_rank_state(folder, saved_by))

    def _restore_rank_state(self, folder: Path, saved_by: int) -> Any:
        """Restores this rank's buffers, and returns its extra state."""
        same_ranks = saved_by == ranks.world_size()
        path = folder / layout.extra_file(ranks.rank() if same_ranks else 0, saved_by)
        if not path.exists():  # a Trainer's checkpoint
            return {}
        rank_state = load_copy(path)
        if rank_state["format"] > versions.RANK_STATE:
            raise UnreadableFile(f"{path} was written by a newer version of onsave. Upgrade onsave.")
        if same_ranks:
            for name, buffer in live.local_buffers(self.model).items():
                copy_local_part(buffer, rank_state["buffers"].get(name, buffer))
        elif ranks.is_main():
            logger.info(f"{folder.name} was saved by {saved_by} ranks: every rank gets the extra state of rank 0")
        return rank_state["extra"]


def _save_loadable(value: Any, path: Path, label: str) -> None:
    """Save a value and load it again, so that one which needs unsafe unpickling fails now and not at the restart."""
    torch.save(value, path)
    try:
        load_file(path)
    except OnsaveError:
        raise BadInput(
            f"{label} could not be loaded safely. Use only tensors, NumPy arrays, numbers, strings, and lists, "
            "tuples, sets and dicts of them; for an object, give its state_dict()."
        ) from None


def _save_config(model: torch.nn.Module, folder: Path) -> None:
    """Save the model's config, so that the shards can be exported without a base model."""
    model = live.unwrap(model)
    config: Any = getattr(model, "active_peft_config", None) or getattr(model, "config", None)
    if hasattr(config, "save_pretrained"):
        config.save_pretrained(folder)


def _rng_state() -> dict[str, Any]:
    """This rank's random number generators, in the format that the Trainer saves."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if kind := _accelerator():
        state[kind] = torch.get_device_module(kind).get_rng_state()
    return state


def _set_rng_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if (kind := _accelerator()) and kind in state:
        own = state[kind]
        if isinstance(own, list):  # a distributed Trainer saves every device's
            own = own[torch.accelerator.current_device_index() % len(own)]
        torch.get_device_module(kind).set_rng_state(own)


def _accelerator() -> str | None:
    device = compat.current_accelerator()
    return device.type if device else None
