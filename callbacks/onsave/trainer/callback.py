"""What onsave's callbacks have in common: a base class, and one shared callback for each trainer."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from onsave.base.errors import BadInput, warn_or_raise
from onsave.base.files import NFS_PATIENCE, remove_folder
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.export.template import loaded_dtypes
from onsave.checkpoints.integrity import find_damage
from onsave.checkpoints.pin import prepare_rewrite
from onsave.checkpoints.stamp import read_stamp, write_stamp
from onsave.checkpoints.state.pending import prepare_output_dir
from onsave.ledger.ledger import Ledger
from onsave.run.manager import CheckpointManager
from onsave.run.trials import folder_for, for_trial, tune_trial
from onsave.settings.parse import flattened, parse_settings
from onsave.settings.run import TRAINER_KEYS, Settings
from onsave.trainer import internals
from onsave.trainer.arguments import argument_problems


class SharedCallback(TrainerCallback):
    """Holds a trainer's settings and its `CheckpointManager`, begins the run, and stamps each checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.settings = Settings()
        self.stopped_by_jit = False  # by the Trainer's `enable_jit_checkpoint`
        # Set by push_to_hub_revision, async_checkpoint and save_on_preemption.
        self.publisher: TrainerCallback | None = None
        self.finish_async_save: Callable[[], None] | None = None
        self.is_preempted: Callable[[], bool] = lambda: False
        self._keys: dict[str, Any] = {}
        self._cwd = Path.cwd()  # Ray Tune runs trials in a directory of its own
        self._dtypes = loaded_dtypes(trainer.model) if trainer.model is not None else None
        self._saved_step = 0
        self._tune_trial = tune_trial()
        if self._tune_trial:
            trainer.args.output_dir = str(folder_for(self._tune_trial, Path(trainer.args.output_dir)))
        self.trial = self._tune_trial  # the name of the sweep's trial that is being trained
        self.output_dir = internals.run_dir(trainer)
        self.manager = CheckpointManager(self.output_dir)
        internals.require(trainer, internals.FINALIZE)
        internals.wrap(trainer, internals.SAVE, self._before_save)

    @classmethod
    def of(cls, trainer: Trainer) -> "SharedCallback":
        callbacks = trainer.callback_handler.callbacks
        shared = next((callback for callback in callbacks if isinstance(callback, cls)), None)
        if shared is None:  # a new list, because the handler may be iterating over the old one
            trainer.callback_handler.callbacks = [*callbacks, shared := cls(trainer)]
        return shared

    def place_publisher(self) -> None:
        """push_to_hub_revision gets each event directly after this callback, because it needs the stamp."""
        if self.publisher:
            others = [other for other in self.trainer.callback_handler.callbacks if other is not self.publisher]
            others.insert(others.index(self) + 1, self.publisher)
            self.trainer.callback_handler.callbacks = others

    def configure(self, names: list[str], keys: Mapping[str, Any]) -> None:
        """Add callbacks and keys. What is not given is read from the training arguments."""
        from_arguments = {key: getattr(self.trainer.args, key, None) for key in TRAINER_KEYS}
        self._keys |= {key: value for key, value in flattened(keys).items() if value is not None}
        callbacks = list(dict.fromkeys([*self.settings.callbacks, *names]))
        self.settings = parse_settings({**from_arguments, **self._keys, "callbacks": callbacks})
        self.update_manager()

    def update_manager(self) -> None:
        """The Trainer's folder can change until it trains, and each trial of a sweep has its own."""
        self.output_dir = internals.run_dir(self.trainer)
        self.trial = self.output_dir.name if self.trainer.state.is_hyper_param_search else self._tune_trial
        settings = for_trial(self.settings, self.trial) if self.trial else self.settings
        self.manager._use_for_trainer(self.output_dir, settings)

    def save_now(self) -> None:
        """On every rank. Make sure that the current step has a complete checkpoint."""
        if self.finish_async_save:
            self.finish_async_save()
        if self._saved_step != self.trainer.state.global_step:
            internals.save_checkpoint(self.trainer)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        trainer, step, only_shards = self.trainer, state.global_step, internals.saves_only_shards(self.trainer)
        ranks.on_main(lambda: warn_or_raise(argument_problems(self.settings, args, only_shards=only_shards)))
        self.update_manager()
        self.place_publisher()  # also if `remove_callback` has taken it out: the settings still say to publish
        self._saved_step, self.stopped_by_jit = step, False
        if only_shards and not self.finish_async_save:
            prepare_output_dir(self.output_dir)  # refuses a folder that the ranks do not share
        processor = internals.processor_of(trainer)
        self.manager._begin(step, trainer.model, processor, dtypes=self._dtypes, training_args=args, cwd=self._cwd)
        if self.settings.baseline and step == 0:
            self._publish_baseline()

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        ranks.barrier()  # the Trainer has none here, and the other ranks may still be writing
        self._saved_step = step = state.global_step
        if not ranks.is_main():
            return
        folder = layout.folder_of(self.output_dir, step)
        if folder.is_dir() and not read_stamp(folder):
            self._wait_for_other_hosts(folder)
            batch = self.trainer.get_total_train_batch_size(args)
            write_stamp(folder, step, world_size=ranks.world_size(), global_batch=batch)
        if not self.settings.publishes:
            self.manager._add(folder, step)  # only applies `keep`. With publishing, push_to_hub_revision calls it

    def _before_save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        folder = layout.folder_of(internals.run_dir(self.trainer), self.trainer.state.global_step)
        self.stopped_by_jit |= (
            folder / layout.INCOMPLETE_MARKER
        ).exists() and self.trainer.control.should_training_stop
        if ranks.is_main():
            prepare_rewrite(folder)
        return original(*args, **kwargs)

    def _publish_baseline(self) -> None:
        folder = Ledger(self.output_dir).root / "baseline"
        ranks.on_main(lambda: remove_folder(folder))
        internals.save_weights(self.trainer, folder)
        ranks.barrier()
        if ranks.is_main():
            self.manager._add(folder, 0)
            remove_folder(folder)

    def _wait_for_other_hosts(self, folder: Path) -> None:
        """NFS may show another host's shards late."""
        if internals.saves_only_shards(self.trainer) and ranks.spans_hosts():
            deadline = time.monotonic() + NFS_PATIENCE
            while find_damage(folder) and time.monotonic() < deadline:
                time.sleep(0.2)


class OnsaveCallback(TrainerCallback):
    """A callback that needs the trainer itself. Subclasses set `name` and override `set_up`."""

    name: str

    def __init__(self, model_config: Any = None, **keys: Any) -> None:
        trusted = {"trust_remote_code": True} if getattr(model_config, "trust_remote_code", False) else {}
        self._keys = trusted | keys
        self._shared: SharedCallback | None = None
        parse_settings(self._keys)  # so that a mistake is reported before a model is loaded

    @property
    def shared(self) -> SharedCallback:
        if self._shared is None:
            raise self._added_too_late()
        return self._shared

    def connect(self, trainer: Trainer) -> None:
        self._shared = SharedCallback.of(trainer)
        self._shared.configure([self.name], self._keys)
        self.set_up(trainer)

    def set_up(self, trainer: Trainer) -> None:
        """Called once, on every rank, after the trainer is built."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.connect(internals.calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._shared is None:
            raise self._added_too_late()

    def _added_too_late(self) -> BadInput:
        return BadInput(f'add_callback is too late for {self.name}. Use onsave.attach(trainer, ["{self.name}"]).')
