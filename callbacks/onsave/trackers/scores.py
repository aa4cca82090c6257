"""What is sent to a tracker."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from onsave.base.files import read_json, write_json

PREFIX = "benchmarks"  # keeps a benchmark named "eval" or "train" out of the Trainer's own charts


@dataclass(frozen=True)
class Scores:
    """One benchmark's result for one checkpoint."""

    step: int
    benchmark: str
    values: dict[str, float]

    def tagged(self) -> dict[str, float]:
        """The values under the names that trackers show."""
        return {f"{PREFIX}/{self.benchmark}/{metric}": value for metric, value in self.values.items()}


def extend_history(file: Path, scores: list[Scores]) -> list[Scores]:
    """All scores so far in order of arrival, for a tracker whose files have to be written anew each time."""
    history = []
    with suppress(FileNotFoundError):
        history = [Scores(**stored) for stored in read_json(file)["scores"]]
    latest = {(old.step, old.benchmark): old for old in history}
    history += [new for new in scores if latest.get((new.step, new.benchmark)) != new]  # a retry adds nothing
    write_json(file, {"scores": [asdict(item) for item in history]})
    return history
