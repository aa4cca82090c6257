"""save_every: saves at a time interval. Rank 0 measures the time, and all ranks save the same step."""

import time

from transformers import Trainer

from onsave.checkpoints import ranks
from onsave.trainer.exchange import Exchange


class SaveClock:
    """Asks for a save when the interval has passed since the last one. `SaveSequence` restarts it at every save."""

    def __init__(self, trainer: Trainer, exchange: Exchange) -> None:
        self._trainer = trainer
        self._interval = 0.0
        self._due_at: float | None = None  # None once rank 0 has asked for a save
        self._asked_at_step = self._saved_step = -1
        exchange.subscribe(self._offer, self._receive)

    def start(self, interval: float) -> None:
        self._interval = interval
        self.restart()

    def restart(self) -> None:
        self._due_at = time.monotonic() + self._interval
        self._asked_at_step, self._saved_step = -1, self._trainer.state.global_step

    def _offer(self) -> int | None:
        self._receive([self._asked_at_step])  # `save_strategy: best` may have cancelled the last step's request
        if not (ranks.is_main() and self._due_at and time.monotonic() >= self._due_at):
            return None
        self._due_at = None
        return int(self._trainer.state.global_step)

    def _receive(self, steps: list[int]) -> None:
        self._asked_at_step = max(steps)
        if self._asked_at_step > self._saved_step:
            self._trainer.control.should_save = True
