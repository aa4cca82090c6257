"""The base of onsave's own callbacks."""

from typing import Any

from transformers import Trainer, TrainerCallback

from onsave.base.errors import BadInput
from onsave.settings.parse import parse_settings
from onsave.trainer.binding import Binding
from onsave.trainer.internals import core


class RunCallback(TrainerCallback):
    """A callback that works on the trainer itself. Subclasses set `name` and override `bind`."""

    name: str

    def __init__(self, model_config: Any = None, **keys: Any) -> None:
        trusted = {"trust_remote_code": True} if getattr(model_config, "trust_remote_code", False) else {}
        self._keys = trusted | keys
        self._binding: Binding | None = None
        parse_settings(self._keys)  # a mistake shows here, before a model is loaded

    @property
    def binding(self) -> Binding:
        if self._binding is None:
            raise self._added_too_late()
        return self._binding

    def join(self, trainer: Trainer) -> None:
        self._binding = Binding.of(trainer)
        self._binding.configure([self.name], self._keys)
        self.bind(trainer)

    def bind(self, trainer: Trainer) -> None:
        """Called once, on every rank, after the trainer is built."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.join(core.calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._binding is None:
            raise self._added_too_late()

    def _added_too_late(self) -> BadInput:
        return BadInput(f'add_callback is too late for {self.name}. Use onsave.attach(trainer, ["{self.name}"]).')
