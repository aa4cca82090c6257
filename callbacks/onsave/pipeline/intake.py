"""Takes checkpoint folders into the ledger: pin, then record."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onsave.base import say
from onsave.base.errors import OnsaveError
from onsave.checkpoints import layout
from onsave.checkpoints.export import source_files
from onsave.checkpoints.integrity import damage
from onsave.checkpoints.pin import pin
from onsave.checkpoints.stamp import read_stamp, take_stock
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import NOT_OURS, OFF_CADENCE, SaveRecord
from onsave.ledger.view import Entry
from onsave.pipeline.plans import Plan, is_due
from onsave.pipeline.training_state import state_files
from onsave.settings.run import Settings


class Intake:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        run = ledger.read_run()
        self._settings = Settings.model_validate(run.settings)
        self._plans = {
            benchmark.name: ledger.write_plan(Plan(benchmark, self._settings, Path(run.cwd)).stored())
            for benchmark in self._settings.benchmarks
        }

    def take(self, folder: Path, step: int, *, last: bool = False) -> SaveRecord:
        """Pin and record a whole checkpoint, unless that is done. A failure is recorded, and never stops training."""
        earlier = self._ledger.read_step(step)
        if known := entry_of(folder, step, earlier):
            return self.mark_last(known) if last else known.save
        save = self._pinned(folder, self._record(folder, step, earlier, last))
        self._ledger.write_save(save)
        return save

    def mark_last(self, entry: Entry) -> SaveRecord:
        """The last step is published and benchmarked whatever the cadence."""
        save = replace(entry.save, last=True, plans=self._plans)
        folder = layout.folder_of(self._ledger.output_dir, entry.step)
        if entry.is_off_cadence and folder.is_dir():
            save = self._pinned(folder, replace(save, skipped=None))
        self._ledger.write_save(save)
        return save

    def adopt(self) -> None:
        """Take the whole checkpoints that have no record: the process died first, or no `on_save` was fired."""
        for step, folder in self._unrecorded():
            if not self.take(folder, step, last=_ends_training(folder, step)).skipped:
                say.note(f"adopted {folder.name}, which had no record.")

    def disown(self, beyond: int) -> None:
        """Checkpoints ahead of the step at which a new run starts were left by something else."""
        for step, folder in self._unrecorded():
            if step > beyond:
                self._ledger.write_save(replace(self._record(folder, step, [], last=False), skipped=NOT_OURS))

    def take_again(self, entry: Entry) -> None:
        """Give a skipped checkpoint another chance, if its folder is still there."""
        folder = layout.folder_of(self._ledger.output_dir, entry.step)
        if folder.is_dir() and entry_of(folder, entry.step, [entry]):
            self._ledger.write_save(self._pinned(folder, replace(entry.save, skipped=None)))

    def _unrecorded(self) -> Iterator[tuple[int, Path]]:
        for step, folder in layout.folders_in(self._ledger.output_dir).items():
            try:
                whole_and_new = not entry_of(folder, step, self._ledger.read_step(step)) and not damage(folder)
            except FileNotFoundError:  # a live run has just rotated it away
                continue
            if whole_and_new:
                yield step, folder

    def _record(self, folder: Path, step: int, earlier: list[Entry], last: bool) -> SaveRecord:
        every = self._settings.publish_every
        due = [benchmark.name for benchmark in self._settings.benchmarks if is_due(benchmark.every, step, last)]
        return SaveRecord(
            step=step,
            save_id=(read_stamp(folder) or take_stock(folder, step)).save_id,
            # A host with a slow clock must still supersede the earlier save.
            saved_at=max([time.time(), *(entry.save.saved_at + 0.001 for entry in earlier)]),
            revision=self._settings.branch(step),
            plans={name: self._plans[name] for name in due},
            last=last,
            skipped=None if is_due(every, step, last) else f"{OFF_CADENCE} is {every}",
        )

    def _pinned(self, folder: Path, save: SaveRecord) -> SaveRecord:
        entry = Entry(self._ledger.folder_of(save.step, save.save_id), save)
        try:
            if not save.skipped:
                save = replace(save, files=pin(folder, source_files(folder), entry.pin))
        except (OSError, OnsaveError) as error:
            say.warning(f"step {save.step} will not be published, because it could not be pinned: {error}")
            return replace(save, skipped=f"it could not be pinned: {error}")
        try:
            if self._settings.resume_from_hub and not save.state_files and save.step > 0:
                save = replace(save, state_files=pin(folder, state_files(folder), entry.state_pin))
        except OSError as error:
            say.warning(f"the training state of step {save.step} will not go to the Hub: {error}")
        return save


def entry_of(folder: Path, step: int, entries: list[Entry]) -> Entry | None:
    """Which of a step's saves the folder holds."""
    if not entries:
        return None
    by_id = {entry.save.save_id: entry for entry in entries}
    return by_id.get((read_stamp(folder) or take_stock(folder, step)).save_id)


def _ends_training(folder: Path, step: int) -> bool:
    try:
        return step >= json.loads((folder / layout.TRAINER_STATE).read_bytes())["max_steps"] > 0
    except (OSError, ValueError, KeyError):
        return False
