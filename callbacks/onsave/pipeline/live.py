"""The training process's side of a run. After `begin`, nothing here calls the network or a scheduler."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onsave.base.errors import warn_or_raise
from onsave.base.logging import logger
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.template import write_template
from onsave.ledger.ledger import Ledger
from onsave.pipeline.preflight import preflight_unless_just_passed
from onsave.pipeline.publishing import Publishing
from onsave.pipeline.recovery import fetch_state
from onsave.pipeline.retention import prune_checkpoints
from onsave.settings.run import Settings


class LiveRun:
    """Every rank has one. Only rank 0 of a run that publishes has the `Publishing` behind it."""

    def __init__(self, output_dir: Path, settings: Settings) -> None:
        self.output_dir = output_dir
        self.settings = settings
        self._begun = False
        self._publishing: Publishing | None = None

    def fetch_state(self) -> None:
        """On every rank. With `resume_from_hub`, bring the Hub's training state here if it is newer."""
        if not (self.settings.resume_from_hub and self.settings.hub_model_id):
            return
        ledger = Ledger(self.output_dir)
        ranks.on_all_at_length(lambda: fetch_state(ledger, self.settings) if ranks.is_main() else None)
        # Where the nodes share no disk, each needs a copy.
        leads_a_node = os.environ.get("LOCAL_RANK") == "0" and not ranks.is_main()
        needs_one = leads_a_node and not ledger.exists()
        ranks.on_all_at_length(lambda: fetch_state(ledger, self.settings) if needs_one else None)

    def begin(
        self,
        step: int,
        model: Any,
        processing_class: Any,
        *,
        dtypes: dict[str, str] | None = None,
        args: Any = None,
        cwd: Path | None = None,
    ) -> None:
        """On every rank, before the step after `step` is trained. A loop calls it again after it has resumed."""

        def start() -> None:
            warn_or_raise(preflight_unless_just_passed(self.settings, self.output_dir))
            if self.settings.publishes:
                self._publishing = Publishing(self.output_dir, self.settings, step, args, cwd or Path.cwd())
                write_template(self._publishing.ledger.template, model, processing_class, dtypes)
                self._publishing.start()

        if not self._begun:
            ranks.on_main(start)
            self._begun = True
        elif self._publishing:
            self._publishing.resume_at(step)

    def saved(self, folder: Path, *, step: int | None = None, last: bool = False) -> None:
        """On rank 0, from any thread, once the folder is whole and stamped."""
        try:
            if self._publishing:
                self._publishing.add(folder, int(layout.step_of(folder) or 0) if step is None else step, last)
            elif self.settings.keep:
                prune_checkpoints(self.output_dir, self.settings.keep, None)
        except OSError as error:
            logger.warning(f"{folder} could not be recorded: {error}. While it exists, `onsave sync` can publish it.")

    def make_room(self, must_leave: Callable[[], bool] = lambda: False) -> None:
        """On every rank, after a save. They all wait here, so that none times out in a collective of the next step."""
        if not self.settings.publishes or self.settings.disk.when_full != "wait":
            return
        next_warning = 0.0
        while shortage := ranks.on_main(lambda: self._publishing and self._publishing.disk.shortage()):
            if any(ranks.gather(must_leave())):
                return
            if ranks.is_main() and time.monotonic() >= next_warning:
                logger.warning(f"training waits for uploads, because {shortage}.")
                next_warning = time.monotonic() + 60
            time.sleep(0.5)

    def finish(self, step: int, *, final_checkpoint: Path | None = None) -> None:
        """Training has ended normally at this step. `final_checkpoint` is to be exported into the output folder."""
        if self._publishing:
            self._publishing.finish(step, final_checkpoint)

    def interrupt(self) -> None:
        """The process has been told to leave, so it will not wait for uploads."""
        if self._publishing:
            self._publishing.interrupt()

    def release(self) -> None:
        """No more checkpoints will come from this object, but the process lives on."""
        if self._publishing:
            self._publishing.release()

    def close(self) -> None:
        """Wait, unless a follow-up job is there to do the rest."""
        if self._publishing and not self._publishing.may_leave:
            self._publishing.wait()

    def wait(self) -> None:
        """Wait for uploads and local jobs, then print a summary."""
        if self._publishing:
            self._publishing.wait()
