"""The `Tracker` protocol, the table of trackers, and the code that they share.

Each tracker is a module `to_NAME` with the protocol's two functions. It imports its library only inside them.
"""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from onsave.base import versions
from onsave.base.errors import BadInput, OnsaveError, unknown
from onsave.base.files import read_json, write_json

TRACKERS = ("mlflow", "tensorboard", "trackio", "wandb")
PREFIX = "benchmarks"  # keeps a benchmark named "eval" or "train" out of the Trainer's own charts
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")

RunAddress = dict[str, Any]  # JSON that says how to reach a tracker's run. It is stored, so it holds no credentials.


@dataclass(frozen=True)
class Scores:
    """One benchmark's result for one checkpoint."""

    step: int
    benchmark: str
    values: dict[str, float]

    def by_full_name(self) -> dict[str, float]:
        """The values under the names that trackers show."""
        return {f"{PREFIX}/{self.benchmark}/{metric}": value for metric, value in self.values.items()}


class Tracker(Protocol):
    def find(self, output_dir: Path | None) -> RunAddress | None:
        """In the training process: the active run, or None if the tracker is disabled. Calls no server."""

    def write(self, address: RunAddress, scores: list[Scores]) -> None:
        """In a subprocess: store the scores, or raise. It may change the environment."""


class NoActiveRun(Exception):
    def __str__(self) -> str:
        return "it has no active run. Start the run before onsave starts."


def load_tracker(name: str) -> Tracker:
    if name not in TRACKERS:
        raise BadInput(unknown("tracker", name, TRACKERS))
    return cast(Tracker, import_module(f"onsave.trackers.to_{name}"))


def extend_history(file: Path, scores: list[Scores]) -> list[Scores]:
    """Add scores to a file, and return all so far in order of arrival. For trackers that rewrite the whole curve."""
    history = []
    with suppress(FileNotFoundError):
        history = [Scores(**stored) for stored in read_json(file, versions.TRACKER_SCORES)["scores"]]
    latest = {(old.step, old.benchmark): old for old in history}
    history += [new for new in scores if latest.get((new.step, new.benchmark)) != new]  # a retry adds nothing
    write_json(file, {"scores": [asdict(item) for item in history]}, versions.TRACKER_SCORES)
    return history


def without_user_info(text: str) -> str:
    """Remove `user:password@` from every URL in the text."""
    return _USER_INFO.sub("", text)


def without_credentials(url: str) -> str:
    """Remove the user info and the query, which may hold a password or a token."""
    return without_user_info(url).partition("?")[0]


def require_path(path: str) -> Path:
    """Raise if the path is missing. A tracker would create a new, empty store there, which nobody reads."""
    if not Path(path).exists():
        raise OnsaveError(f"{path} does not exist. Run onsave sync on a machine that has it.")
    return Path(path)
