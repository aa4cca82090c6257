"""The training process's side of a run."""

from pathlib import Path
from typing import Any

from onsave.settings.run import Settings


class LiveRun:
    def __init__(self, output_dir: Path, settings: Settings) -> None:
        self.output_dir = output_dir
        self.settings = settings

    def fetch_state(self) -> None:
        """On every rank. With `resume_from_hub`, bring the store's training state here if it is newer."""

    def begin(self, step: int, model: Any, processing_class: Any) -> None:
        """On every rank, before the step after `step` is trained."""

    def saved(self, folder: Path) -> None:
        """On rank 0, from any thread, once the folder is whole and stamped."""

    def finish(self, step: int) -> None:
        """On rank 0: training has ended normally at this step."""

    def wait(self) -> None:
        """On any rank: wait for uploads and local jobs."""
