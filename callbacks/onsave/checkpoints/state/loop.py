"""Everything that a loop without a Trainer needs in order to go on."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import FORMAT, UnreadableFile
from onsave.base.logging import logger
from onsave.checkpoints import ranks
from onsave.checkpoints.integrity import world_size_of
from onsave.checkpoints.layout import TRAINER_STATE
from onsave.checkpoints.stamp import read_stamp
from onsave.checkpoints.state import live, names, parts
from onsave.checkpoints.state.draft import Draft
from onsave.checkpoints.state.listing import Resumed
from onsave.checkpoints.state.optimizer import restore_optimizer
from onsave.checkpoints.state.processor import ProcessorFiles
from onsave.checkpoints.state.reading import fill, load_copy, load_file
from onsave.checkpoints.state.rng import rng_state, set_rng_state
from onsave.checkpoints.state.weights import mismatch, restore_weights


@dataclass
class Loop:
    model: torch.nn.Module
    optimizer: Any
    lr_scheduler: Any
    processing_class: Any
    _processor_files: ProcessorFiles = field(default_factory=ProcessorFiles)

    def capture(self, draft: Draft, extra: Any) -> None:
        """On every rank. Writes the small files, and lists the tensors."""
        sharded = live.is_sharded(self.model)
        if sharded:  # first, since under FSDP1 it is a collective that a failed rank must not miss
            parts.add_sharded(draft, self.model, self.optimizer)
        place = ranks.rank(), ranks.world_size()
        torch.save(rng_state(), draft.folder / names.rng(*place))
        own = {"format": FORMAT, "extra": extra, "buffers": live.local_buffers(self.model) if place[1] > 1 else {}}
        _save_loadable(own, draft.folder / names.extra(*place), "extra")
        if not ranks.is_main():
            return
        if not sharded:
            parts.add_plain_weights(draft, self.model)
        if not sharded and self.optimizer is not None:
            parts.add_plain_optimizer(draft, self.optimizer)
        if self.lr_scheduler is not None:
            _save_loadable(self.lr_scheduler.state_dict(), draft.folder / names.SCHEDULER, "the scheduler's state")
        if self.processing_class is not None:
            self._processor_files.write(self.processing_class, draft.folder)
        if sharded:
            _describe_model(self.model, draft.folder)
        (draft.folder / TRAINER_STATE).write_text(json.dumps({"global_step": draft.step}) + "\n")

    def restore(self, folder: Path) -> Resumed:
        """On every rank."""
        ranks.on_all(lambda: restore_weights(self.model, folder))
        if self.optimizer is not None:
            ranks.on_all(lambda: restore_optimizer(self.model, self.optimizer, folder))
        return ranks.on_all(lambda: self._restore_small_files(folder))

    def _restore_small_files(self, folder: Path) -> Resumed:
        if self.lr_scheduler is not None:
            if not (folder / names.SCHEDULER).exists():
                raise mismatch(folder, f"it holds no {names.SCHEDULER}")
            self.lr_scheduler.load_state_dict(load_copy(folder / names.SCHEDULER))
        saved_by = world_size_of(folder)
        if ranks.rank() < saved_by:  # a new rank keeps its own seed: a copy would repeat another rank's dropout
            set_rng_state(load_copy(folder / names.rng(ranks.rank(), saved_by)))
        step = json.loads((folder / TRAINER_STATE).read_bytes())["global_step"]
        stamp = read_stamp(folder)
        return Resumed(step, folder, stamp.metadata if stamp else {}, self._restore_own(folder, saved_by))

    def _restore_own(self, folder: Path, saved_by: int) -> Any:
        """Restores this rank's buffers, and returns its extra state."""
        same_ranks = saved_by == ranks.world_size()
        path = folder / names.extra(ranks.rank() if same_ranks else 0, saved_by)
        if not path.exists():  # a Trainer's checkpoint
            return {}
        own = load_copy(path)
        if own["format"] > FORMAT:
            raise UnreadableFile(f"{path} was written by a later onsave. Upgrade onsave.")
        if same_ranks:
            for name, buffer in live.local_buffers(self.model).items():
                fill(buffer, own["buffers"].get(name, buffer))
        elif ranks.is_main():
            logger.info(f"{folder.name} was saved by {saved_by} ranks: every rank gets the extra state of rank 0")
        return own["extra"]


def _save_loadable(value: Any, path: Path, label: str) -> None:
    """Find out now, and not at the restart, that a value cannot be loaded without running pickled code."""
    torch.save(value, path)
    try:
        load_file(path)
    except OnsaveError:
        raise BadInput(
            f"{label} could not be loaded safely. Use only tensors, NumPy arrays, numbers, strings, and lists, "
            "tuples, sets and dicts of them; for an object, give its state_dict()."
        ) from None


def _describe_model(model: torch.nn.Module, folder: Path) -> None:
    """With its config beside them, shards can be exported without naming a base model."""
    model = live.unwrap(model)
    config: Any = getattr(model, "active_peft_config", None) or getattr(model, "config", None)
    if hasattr(config, "save_pretrained"):
        config.save_pretrained(folder)
