"""What the callbacks of one trainer share."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from onsave.base.errors import warn_or_raise
from onsave.base.files import NFS_PATIENCE, remove_folder
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.integrity import damage
from onsave.checkpoints.pin import prepare_rewrite
from onsave.checkpoints.stamp import read_stamp, write_stamp
from onsave.checkpoints.state.draft import prepare_folder
from onsave.checkpoints.template import loaded_dtypes
from onsave.ledger.ledger import Ledger
from onsave.manager import CheckpointManager
from onsave.pipeline.live import LiveRun
from onsave.pipeline.trials import folder_for, for_trial, tune_trial
from onsave.settings.parse import flattened, parse_settings
from onsave.settings.run import STOCK_KEYS, Settings
from onsave.trainer.internals import core
from onsave.trainer.internals.patching import wrap
from onsave.trainer.requirements import argument_problems


class Binding(TrainerCallback):
    """Holds a trainer's settings and its run, and hands the run each folder that the Trainer writes."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.settings = Settings()
        self.manager = CheckpointManager._of(self.current_run)
        self.pending_writes: list[Callable[[], None]] = []  # each returns once its saves are whole and announced
        self.must_leave: Callable[[], bool] = lambda: False  # whether this rank has been told to exit
        self._keys: dict[str, Any] = {}
        self._cwd = Path.cwd()  # Ray Tune runs trials in a directory of its own
        self._dtypes = loaded_dtypes(trainer.model) if trainer.model is not None else None
        self._run: LiveRun | None = None
        self._saved_step = 0
        self._stopped_by_jit = False
        self._tune_trial = tune_trial()
        if self._tune_trial:
            trainer.args.output_dir = str(folder_for(self._tune_trial, Path(trainer.args.output_dir)))
        wrap(trainer, core.SAVE, self._save)
        wrap(trainer, core.FINALIZE, self._finalize)

    @classmethod
    def of(cls, trainer: Trainer) -> "Binding":
        callbacks = trainer.callback_handler.callbacks
        binding = next((callback for callback in callbacks if isinstance(callback, cls)), None)
        if binding is None:  # a new list, because the handler may be going through the old one
            trainer.callback_handler.callbacks = [*callbacks, binding := cls(trainer)]
        return binding

    def configure(self, names: list[str], keys: Mapping[str, Any]) -> None:
        """Add callbacks and keys. What is not given is read from the training arguments."""
        stock = {key: getattr(self.trainer.args, key, None) for key in STOCK_KEYS}
        self._keys |= {key: value for key, value in flattened(keys).items() if value is not None}
        callbacks = list(dict.fromkeys([*self.settings.callbacks, *names]))
        self.settings = parse_settings({**stock, **self._keys, "callbacks": callbacks})

    def current_run(self) -> LiveRun:
        return self._run or self._new_run()

    def fetch_state(self) -> None:
        """With `resume_from_hub`, bring the Hub's training state into the output folder if it is newer."""
        self._new_run().fetch_state()

    def save_now(self) -> None:
        """On every rank. Make sure that the current step has a whole checkpoint."""
        for finish in self.pending_writes:
            finish()
        if self._saved_step != self.trainer.state.global_step:
            core.save_checkpoint(self.trainer)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        trainer, only_shards = self.trainer, core.saves_only_shards(self.trainer)
        ranks.on_main(lambda: warn_or_raise(argument_problems(self.settings, args, only_shards=only_shards)))
        if self._run:
            self._run.release()
        self._run = run = self._new_run()
        self._saved_step, self._stopped_by_jit = state.global_step, False
        if only_shards and not self.pending_writes:
            prepare_folder(run.output_dir)  # refuses a folder that the ranks do not share
        processor = core.processor_of(trainer)
        run.begin(state.global_step, trainer.model, processor, dtypes=self._dtypes, args=args, cwd=self._cwd)
        if self.settings.baseline and state.global_step == 0:
            self._publish_baseline(run)

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        run, step = self.current_run(), state.global_step
        ranks.barrier()  # the Trainer has none here, and the other ranks may still be writing
        self._saved_step = step
        if ranks.is_main():
            folder = layout.folder_of(run.output_dir, step)
            if folder.is_dir() and not read_stamp(folder):
                self._await_shards(folder)
                batch = self.trainer.get_total_train_batch_size(args)
                write_stamp(folder, step, world_size=ranks.world_size(), global_batch=batch)
            run.saved(folder, last=step >= state.max_steps)
        if not control.should_training_stop:
            run.make_room(self.must_leave)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        run = self.current_run()
        if self._stopped_by_jit:
            run.interrupt()
            return
        best = args.load_best_model_at_end and state.best_model_checkpoint
        final = Path(best) if best else layout.folder_of(run.output_dir, state.global_step)
        run.finish(state.global_step, final_checkpoint=final if core.saves_only_shards(self.trainer) else None)
        if self._tune_trial or state.is_hyper_param_search:
            run.release()

    def _new_run(self) -> LiveRun:
        folder = core.run_dir(self.trainer)
        trial = folder.name if self.trainer.state.is_hyper_param_search else self._tune_trial
        return LiveRun(folder, for_trial(self.settings, trial) if trial else self.settings)

    def _save(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        folder = layout.folder_of(core.run_dir(self.trainer), self.trainer.state.global_step)
        self._stopped_by_jit |= (folder / layout.JIT_MARK).exists() and self.trainer.control.should_training_stop
        if ranks.is_main():
            prepare_rewrite(folder)
        return stock(*args, **kwargs)

    def _finalize(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if self.settings.publishes and not self._stopped_by_jit:
            self.save_now()  # the last step may fall between two saves
            self.current_run().finish(self._saved_step)  # now: the Trainer may delete all but the best checkpoint
        return stock(*args, **kwargs)

    def _publish_baseline(self, run: LiveRun) -> None:
        folder = Ledger(run.output_dir).root / "baseline"
        ranks.on_main(lambda: remove_folder(folder))
        core.save_weights(self.trainer, folder)
        ranks.barrier()
        if ranks.is_main():
            run.saved(folder, step=0)
            remove_folder(folder)

    def _await_shards(self, folder: Path) -> None:
        if core.saves_only_shards(self.trainer) and ranks.spans_hosts():
            deadline = time.monotonic() + NFS_PATIENCE
            while damage(folder) and time.monotonic() < deadline:
                time.sleep(0.2)
