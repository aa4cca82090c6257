"""Records why training ended, so that the same command does not continue training when it is run again."""

import copy
import inspect
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState

from onsave.base import versions
from onsave.base.files import read_json, write_json
from onsave.base.logging import logger
from onsave.checkpoints import layout, listing, ranks
from onsave.checkpoints.stamp import save_id_of
from onsave.run.changed_settings import differences, storable
from onsave.trainer.internals import patching

_JIT_CALLBACK = "JITCheckpointCallback"  # it stops training for a preemption, which is not the end of the run


@dataclass(frozen=True)
class Stop:
    step: int
    max_steps: int
    callback: str | None  # the class that stopped training, if it was not the normal end
    settings: dict[str, Any]  # that callback's


class RunEnd:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.begin()
        patching.wrap(trainer.callback_handler, "call_event", self._call_event)

    def begin(self) -> None:
        """Reset the state, and note the callbacks' settings. Call at each `train()`."""
        self.has_ended = False  # before this `train()`
        self._stopped_by: str | None = None
        self._stop_in_checkpoint: tuple[int, Stop | None] | None = None
        self._settings: dict[str, dict[str, Any]] = {}
        for callback in self._trainer.callback_handler.callbacks:
            self._settings.setdefault(type(callback).__name__, _settings_of(callback))

    def state(self) -> dict[str, Any] | None:
        """The stop to store in the checkpoint that is being saved, or None if training continues."""
        stopping = self._trainer.control.should_training_stop and self._stopped_by != _JIT_CALLBACK
        stop = self._stop() if stopping else None
        self._stop_in_checkpoint = self._trainer.state.global_step, stop
        return asdict(stop) if stop else None

    def record(self, output_dir: Path) -> None:
        """On rank 0, after training. Write the stop to a file, unless the newest checkpoint holds it already.

        The stop can come after that save, and with `save_total_limit: 1` the Trainer keeps only the best checkpoint.
        """
        folders, stop = listing.newest_first(output_dir), self._stop()
        step = listing.first_resumable_step(folders)
        if step is None or self._stop_in_checkpoint == (step, stop):
            return
        try:
            write_json(
                output_dir / layout.RUN_END,
                {"save_id": save_id_of(folders[step]), "stop": asdict(stop)},
                versions.RUN_END,
            )
        except OSError as error:
            logger.warning(f"cannot record that training has ended, so a restart would train further: {error}")

    def check(self, folder: Path, saved: dict[str, Any] | None, *, is_named: bool, is_same_run: bool) -> None:
        """On every rank, once the state is restored. Set `has_ended`, and warn if no step will be trained.

        `is_named` means that `resume_from_checkpoint` names the checkpoint. Training always continues from a named
        checkpoint of another run. Many scripts always name their own newest one, so naming that cancels only a stop by
        a callback without a state, such as a time limit.
        """
        state = self._trainer.state
        stop = (
            None
            if is_named and not is_same_run
            else ranks.on_main(lambda: self._stop_that_still_applies(folder, saved))
        )
        if stop and is_named and self._is_stateless(stop.callback):
            stop = None
        self.has_ended = stop is not None or 0 < state.max_steps <= state.global_step
        if stop:
            state.global_step = stop.step
        if not self.has_ended or not ranks.is_main():
            return
        if stop and stop.callback:
            by_name = f" Or set resume_from_checkpoint to {folder}, once." if self._is_stateless(stop.callback) else ""
            longer = "" if self._receives_scores(stop.callback) else ", or raise max_steps or num_train_epochs"
            logger.warning(
                f"{stop.callback} ended this run at step {stop.step}, so no step is trained. To continue, change or "
                f"remove that callback{longer}.{by_name}"
            )
        else:
            logger.warning(
                f"this run ended at step {state.global_step}, so no step is trained. "
                "To continue, raise max_steps or num_train_epochs."
            )

    def _is_stateless(self, name: str | None) -> bool:
        callbacks = self._trainer.callback_handler.callbacks
        has_no_state = any(type(each).__name__ == name and not isinstance(each, ExportableState) for each in callbacks)
        return has_no_state and not self._receives_scores(name)

    def _receives_scores(self, name: str | None) -> bool:
        """Whether the callback has `on_scored`. It gets the earlier scores again, and so would stop again."""
        callbacks = self._trainer.callback_handler.callbacks
        return any(type(each).__name__ == name and hasattr(each, "on_scored") for each in callbacks)

    def _stop_that_still_applies(self, folder: Path, saved: dict[str, Any] | None) -> Stop | None:
        state, path = self._trainer.state, folder.parent / layout.RUN_END
        if path.exists() and (recorded := read_json(path, versions.RUN_END))["save_id"] == save_id_of(folder):
            saved = recorded["stop"]
        stop = Stop(**saved) if saved else None if (folder / layout.SUPPLEMENT).exists() else self._early_stop()
        if stop is None or state.max_steps > stop.max_steps:
            return None
        if stop.callback is None:
            return stop
        settings = self._settings.get(stop.callback)
        return stop if settings is not None and not differences(stop.settings, settings) else None

    def _early_stop(self) -> Stop | None:
        """The stop that early stopping's restored counter shows. For a checkpoint saved without auto_resume."""
        for callback in self._trainer.callback_handler.callbacks:
            if (
                isinstance(callback, EarlyStoppingCallback)
                and callback.early_stopping_patience_counter >= callback.early_stopping_patience > 0
            ):
                state = self._trainer.state
                return Stop(state.global_step, state.max_steps, type(callback).__name__, {})
        return None

    def _stop(self) -> Stop:
        state, name = self._trainer.state, self._stopped_by
        name = name if name in self._settings and name != DefaultFlowCallback.__name__ else None
        return Stop(state.global_step, state.max_steps, name, self._settings[name] if name else {})

    def _call_event(self, original: Any, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Give the event to one callback at a time, to see which of them stops training."""
        handler = self._trainer.callback_handler
        single = copy.copy(handler)
        for callback in handler.callbacks:
            single.callbacks, was_stopping = [callback], control.should_training_stop
            control = type(handler).call_event(single, event, args, state, control, **kwargs)
            if control.should_training_stop and not was_stopping:
                self._stopped_by = type(callback).__name__
        return control


def _settings_of(callback: Any) -> dict[str, Any]:
    """A callback's constructor arguments: those that it exports, or keeps as attributes of the same name."""
    if isinstance(callback, ExportableState):
        return storable(callback.state().get("args", {}))
    names = inspect.signature(type(callback).__init__).parameters
    return storable({name: value for name, value in vars(callback).items() if name.removeprefix("_") in names})
