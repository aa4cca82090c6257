"""How far training had come at a save, for the axes of a curve."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from onsave.checkpoints.layout import TRAINER_STATE
from onsave.checkpoints.stamp import read_stamp


@dataclass(frozen=True)
class Progress:
    """Each field is None where it is not known."""

    tokens: int | None = None
    epoch: float | None = None
    loss: float | None = None  # the last training loss that was logged

    @classmethod
    def of_trainer_state(cls, state: Mapping[str, Any]) -> Self:
        if not state.get("global_step"):
            return cls(0, 0)
        losses = (logged["loss"] for logged in reversed(state.get("log_history") or []) if "loss" in logged)
        tokens = state.get("num_input_tokens_seen") or None  # 0 means that the Trainer does not count them
        return cls.of_metadata({"tokens": tokens, "epoch": state.get("epoch"), "loss": next(losses, None)})

    @classmethod
    def of_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """A loop without a Trainer gives the fields by name, in the `metadata` of a save."""
        tokens, epoch, loss = (_number(metadata.get(name)) for name in ("tokens", "epoch", "loss"))
        return cls(None if tokens is None else int(tokens), epoch, loss)

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self:
        """The Trainer's state grows with its log, so the training thread does not use this."""
        try:
            return cls.of_trainer_state(json.loads((folder / TRAINER_STATE).read_bytes()))
        except (OSError, ValueError):
            return cls.of_metadata(stamp.metadata if (stamp := read_stamp(folder)) else {})


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
