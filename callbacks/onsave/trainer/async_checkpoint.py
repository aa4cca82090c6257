"""async_checkpoint: the Trainer's checkpoints are written while it trains on."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer_utils import rotate_checkpoints

from onsave.base.logging import logger
from onsave.checkpoints import ranks
from onsave.checkpoints.background.writer import Writer, unsupported
from onsave.checkpoints.state.draft import Draft, prepare_folder
from onsave.checkpoints.state.processor import ProcessorFiles
from onsave.trainer.callback import RunCallback
from onsave.trainer.internals import drafting
from onsave.trainer.internals.patching import wrap

# These change the weights outside an optimizer step, and through `.data`, where torch does not count it.
_RESTLESS_OPTIMIZERS = ("lomo", "schedule_free")


@dataclass
class _InFlight:
    folder: Path
    state: TrainerState
    on_save: Any = None  # the callback handler's, once the Trainer has called it


class AsyncCheckpointCallback(RunCallback):
    """Holds back `on_save`, rotation and `push_to_hub` until a checkpoint is whole."""

    name = "async_checkpoint"
    _writer: Writer | None = None  # only during `train()`: a thread would keep the trainer from being pickled
    _in_flight: _InFlight | None = None

    def bind(self, trainer: Trainer) -> None:
        for refusal in _refusals(trainer):
            raise unsupported(*refusal)
        self._processor_files = ProcessorFiles()
        drafting.intercept_saves(trainer, save=self._save, loop=self._loop, finalize=self._finalize)
        wrap(trainer.callback_handler, "on_save", self._hold_back)
        self.binding.pending_writes.append(self._finish_save)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        trainer = self.binding.trainer
        restless = any(word in str(args.optim).lower() for word in _RESTLESS_OPTIMIZERS)
        reserve = args.save_strategy != "no" and not args.save_only_model and not drafting.gathers(trainer)
        self._writer = Writer(trainer.model, None if restless else trainer.optimizer, reserve=reserve)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> TrainerControl:
        trainer = self.binding.trainer
        trainer.control = control
        if self._writer and self._in_flight and self._writer.is_done():
            self._finish_save()
        return trainer.control

    def _save(self, stock: Any, model: Any, trial: Any = None) -> None:
        trainer, args = self.binding.trainer, self.binding.trainer.args
        self._finish_save()
        if not (self._writer and trainer.control.should_save):
            stock(model, trial)  # a direct call, as `enable_jit_checkpoint` makes: its caller expects the files
            return
        folder = drafting.run_dir(trainer, trial)
        batch = trainer.get_total_train_batch_size(args)
        draft = Draft(Path(folder).absolute(), trainer.state.global_step, merge=True, global_batch=batch)
        drafting.capture(trainer, partial(stock, model, trial), draft, folder, self._processor_files)
        state = _as_of_now(trainer.state)
        self._in_flight = _InFlight(draft.destination, state)
        # On the writer's thread, since deleting gigabytes takes time too.
        rotate = partial(rotate_checkpoints, folder, args.save_total_limit, state.best_model_checkpoint, use_mtime=True)
        self._writer.start(draft, then=rotate)

    def _hold_back(self, stock: Any, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        if self._in_flight is None or self._in_flight.on_save:
            return stock(args, state, control, **kwargs)
        self._in_flight.on_save = partial(stock, args, self._in_flight.state, **kwargs)
        control.should_save = False
        return control

    def _finish_save(self) -> None:
        """On every rank. Wait for the save in flight, and do what the Trainer does after a save."""
        save, self._in_flight = self._in_flight, None
        if save is None or self._writer is None:
            return
        trainer = self.binding.trainer
        self._writer.wait()
        if trainer.args.push_to_hub:
            drafting.push(trainer, save.state, str(save.folder))
        if save.on_save:
            due = trainer.control.should_save  # `on_save` clears it, but by now it stands for a later step
            trainer.control = save.on_save(trainer.control)
            trainer.control.should_save |= due

    def _finalize(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        self._finish_save()  # the best model is about to be loaded
        return stock(*args, **kwargs)

    def _loop(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        prepare_folder(Path(drafting.run_dir(self.binding.trainer, kwargs.get("trial"))).absolute())
        try:
            return stock(*args, **kwargs)
        finally:
            if self._writer:
                self._writer.close()
                self._announce_after_crash()
            self._writer = self._in_flight = None

    def _announce_after_crash(self) -> None:
        # Callbacks may wait for the other ranks in `on_save`, and after a crash those may never come. The folder is
        # whole all the same, and `onsave sync` or the next start publishes it.
        if ranks.world_size() == 1:
            try:
                self._finish_save()
            except Exception as error:  # it must not hide the cause of the crash
                logger.error(str(error))


def _as_of_now(state: TrainerState) -> TrainerState:
    frozen = copy.copy(state)
    frozen.log_history = list(state.log_history)
    frozen.stateful_callbacks = copy.deepcopy(state.stateful_callbacks)
    return frozen


def _refusals(trainer: Trainer) -> Iterator[tuple[str, ...]]:
    if trainer.is_deepspeed_enabled:
        yield ("DeepSpeed", "Use FSDP2")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        yield ("FSDP1", "Use FSDP2")
    if trainer.args.device.type == "xla":
        yield ("XLA devices",)
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        yield ("a model that was sharded as it was loaded", "Shard it with the fsdp argument")
    if trainer.args.save_on_each_node:
        yield ("save_on_each_node", "Save to a folder that all nodes share")
