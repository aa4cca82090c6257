"""The supported trackers, and how the run that training logs to is found in each."""

from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from onsave.base.errors import BadInput, unknown
from onsave.base.logging import logger
from onsave.trackers.places import without_user_info
from onsave.trackers.scores import Scores

Where = dict[str, Any]  # JSON that says how to reach a run; never a secret
_NAMES = ("mlflow", "tensorboard", "trackio", "wandb")


class Tracker(Protocol):
    def find(self, output_dir: Path | None) -> Where | None:
        """The run that is active in this process, or None if the tracker is switched off. Calls no server."""

    def write(self, where: Where, scores: list[Scores]) -> None:
        """Store the scores or raise. It has its process to itself, environment included."""


class NoActiveRun(Exception):
    def __str__(self) -> str:
        return "it has no active run. Start the run before onsave starts."


def tracker(name: str) -> Tracker:
    if name not in _NAMES:
        raise BadInput(unknown("tracker", name, _NAMES))
    return cast(Tracker, import_module(f"onsave.trackers.to_{name}"))


def locate(report_to: list[str], args: Any) -> dict[str, Where]:
    """How another process can reach the run of each supported tracker. `args` are the TrainingArguments, or None."""
    asked = {name.lower() for name in report_to}
    found = {}
    for name in _NAMES:
        if name not in asked and "all" not in asked:
            continue
        try:
            if where := tracker(name).find(Path(args.output_dir) if args else None):
                found[name] = where
        except Exception as error:  # whatever is wrong with a tracker, training goes on
            if name in asked:
                logger.warning(without_user_info(f"benchmark scores will not be sent to {name}: {error}"))
    return found
