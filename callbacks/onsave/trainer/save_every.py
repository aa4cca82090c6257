"""save_every: saves by the clock. Rank 0 keeps the time, and all ranks save the same step."""

import time
from typing import Any

from transformers import Trainer

from onsave.checkpoints import ranks
from onsave.trainer import internals
from onsave.trainer.exchange import Exchange


class SaveClock:
    """Any save starts it again."""

    def __init__(self, trainer: Trainer, exchange: Exchange) -> None:
        self._trainer = trainer
        self._interval = 0.0
        self._due_at: float | None = None  # None while a save is on its way
        exchange.subscribe(self._offer, self._receive)
        internals.wrap(trainer, internals.SAVE, self._save)

    def start(self, interval: float) -> None:
        self._interval = interval
        self._due_at = time.monotonic() + interval

    def _offer(self) -> bool | None:
        if not (ranks.is_main() and self._due_at and time.monotonic() >= self._due_at):
            return None
        self._due_at = None
        return True

    def _receive(self, offers: list[bool]) -> None:
        self._trainer.control.should_save = True

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self.start(self._interval)
