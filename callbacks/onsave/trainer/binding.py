"""What the callbacks of one trainer share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from onsave.checkpoints import layout, ranks
from onsave.checkpoints.stamp import STAMP, write_stamp
from onsave.settings.parse import parse_settings
from onsave.settings.run import STOCK_KEYS, Settings
from onsave.trainer.internals import core


class Binding(TrainerCallback):
    """Holds a trainer's settings and its run, and hands the run each folder that the Trainer writes."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.settings = Settings()
        self.output_dir = Path(trainer.args.output_dir).absolute()
        self.pending_writes: list[Callable[[], None]] = []  # each returns once its saves are whole and announced
        self._keys: dict[str, Any] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> "Binding":
        callbacks = trainer.callback_handler.callbacks
        binding = next((callback for callback in callbacks if isinstance(callback, cls)), None)
        if binding is None:
            trainer.callback_handler.callbacks = [*callbacks, binding := cls(trainer)]
        return binding

    def configure(self, name: str, keys: Mapping[str, Any]) -> None:
        stock = {key: getattr(self.trainer.args, key, None) for key in STOCK_KEYS}
        self._keys |= keys
        self.settings = parse_settings({**stock, **self._keys, "callbacks": [*self.settings.callbacks, name]})

    def fetch_state(self) -> None:
        """With `resume_from_hub`, bring the store's training state into the output folder if it is newer."""

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        ranks.barrier()
        folder = layout.folder_of(self.output_dir, state.global_step)
        if ranks.is_main():
            batch = self.trainer.get_total_train_batch_size(args)
            write_stamp(folder, state.global_step, world_size=ranks.world_size(), global_batch=batch)


class RunCallback(TrainerCallback):
    """A callback that works on the trainer itself. Subclasses set `name` and override `bind`."""

    name: str
    binding: Binding

    def __init__(self, model_config: Any = None, **keys: Any) -> None:
        self._keys = keys

    def join(self, trainer: Trainer) -> None:
        self.binding = Binding.of(trainer)
        self.binding.configure(self.name, self._keys)
        self.bind(trainer)

    def bind(self, trainer: Trainer) -> None:
        """Called once, on every rank, after the trainer is built and before `train()`."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.join(core.calling_trainer())
