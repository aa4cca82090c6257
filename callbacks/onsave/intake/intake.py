"""Pins a saved checkpoint and writes its record. Training does this at each save, and `onsave sync` for missed ones."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in
from onsave.base.logging import logger
from onsave.checkpoints import layout
from onsave.checkpoints.identity import entry_of
from onsave.checkpoints.integrity import find_damage
from onsave.checkpoints.listing import newest_first
from onsave.checkpoints.pin import file_signature, first_changed_file, pin
from onsave.checkpoints.progress import Progress
from onsave.checkpoints.stamp import STAMP, save_id_of
from onsave.export.model import source_files
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import NOT_OURS, RunRecord, SaveRecord, Skip, SkipKind, off_cadence
from onsave.ledger.view import Entry
from onsave.scoring.dispatch import BenchmarkPlan
from onsave.settings.parse import stored_settings
from onsave.settings.run import is_due
from onsave.stores.manifest import Manifest, read_manifest

# What `resume_from_hub` uploads. Not training_args.bin, which holds the token, nor the files of other callbacks.
_TRAINING_STATE = re.compile(
    r"onsave-checkpoint\.json|trainer_state\.json|latest|(scheduler|scaler|optimizer)\.pt|(rng|extra)_state(_\d+)?\.pth?"
    r"|onsave-resume\.json|onsave_state(_\d+)?\.pt|entropy_ctrl_state\.json"
    r"|([\w.-]+/)?adapter_(model\.safetensors|config\.json)"
    r"|(optimizer|pytorch_model_fsdp)\.bin|(optimizer_0|pytorch_model_fsdp_0|global_step\d+)/.+"
)


class Intake:
    def __init__(self, ledger: Ledger, run: RunRecord | None = None) -> None:
        self._ledger = ledger
        self._run = run = run or ledger.read_run()
        self._unwritten: list[SaveRecord] = []  # the disk was full
        self._settings = stored_settings(run.settings)
        self._plans = {
            benchmark.name: ledger.write_plan(BenchmarkPlan(benchmark, self._settings, Path(run.cwd)).stored())
            for benchmark in self._settings.benchmarks
        }

    def continue_from(self, step: int, *, is_resumed: bool = True) -> None:
        """Training goes on after this step. Unless that is the newest one, the later steps are abandoned.

        Without `is_resumed`, it is not known where the weights came from. Then a step back counts as a fresh start.
        """
        view = self._ledger.read()
        own = [entry for entry in view.current if entry.is_trained_here]
        if not own:
            return
        newest, tip = view.newest_training, max((entry.step for entry in own if not entry.abandoned), default=0)
        resumed = next((entry for entry in own if entry.step == step), None)
        if step > 0 and step >= tip and not (resumed and resumed.abandoned and is_resumed):
            training, ancestors = newest.training, newest.ancestors
        else:
            training, parent = (
                max(entry.save.training for entry in view.entries) + 1,
                resumed.save if resumed else newest,
            )
            kept = {**parent.ancestors, str(parent.training): step} if step > 0 and is_resumed else {}
            ancestors = {number: min(last, step) for number, last in kept.items() if number != str(training)}
        self._run = replace(self._run, training=training, ancestors=ancestors)
        self._ledger.write_run(self._run)

    def add(
        self,
        folder: Path,
        step: int,
        *,
        last: bool = False,
        incomplete: str | None = None,
        adopted: bool = False,
        progress: Progress | None = None,
    ) -> SaveRecord:
        """Pin and record a checkpoint, if not done yet. A failure is recorded, and never stops training.

        `incomplete` says which of its files had not arrived from other hosts. `progress` is by default the folder's.
        """
        earlier = self._ledger.read_step(step)
        if known := entry_of(folder, step, earlier):
            return self.mark_last(known) if last else known.save
        save = self._new_record(step, save_id_of(folder, step), earlier, last)
        save = replace(save, adopted=adopted, **asdict(progress or Progress.of_checkpoint(folder)))
        if incomplete:
            save = replace(save, skipped=save.skipped or Skip(SkipKind.ERROR, f"it is incomplete: {incomplete}"))
        else:
            save = self._pin(folder, save)
        self._write(save)
        return save

    def write_unwritten(self) -> None:
        """Write the records that a full disk has held up. Raises OSError if it is still full."""
        while self._unwritten:
            save = self._unwritten[0]
            if not (entry_folder := self._ledger.folder_of(save.step, save.save_id)).joinpath("save.json").exists():
                self._ledger.write_save(save)
            if (entry := Entry(entry_folder, save)).is_lost:
                self.retry_skipped(entry)
            self._unwritten.pop(0)

    def _write(self, save: SaveRecord) -> None:
        try:
            self._ledger.write_save(save)
        except OSError as error:
            self._unwritten.append(save)
            logger.warning(f"the record of step {save.step} could not be written, and will be tried again: {error}")

    def mark_last(self, entry: Entry) -> SaveRecord:
        """The last step is always published, and gets every benchmark."""
        save = replace(entry.save, last=True, plans=self._plans)
        folder = layout.folder_of(self._ledger.output_dir, entry.step)
        if entry.is_off_cadence and folder.is_dir():
            save = self._pin(folder, replace(save, skipped=None))
        elif folder.is_dir() and not entry.is_lost:
            save = self._pin_state(folder, save)
        self._write(save)
        return save

    def keep_newest_state(self) -> None:
        """At a preemption, the newest training state is uploaded whatever `state_every` says."""
        for step, folder in list(newest_first(self._ledger.output_dir).items())[:1]:
            if (entry := entry_of(folder, step, self._ledger.read_step(step))) and not entry.is_lost:
                self._write(self._pin_state(folder, entry.save))

    def adopt(self) -> None:
        """Add the complete checkpoints that have no record: the process died first, or `on_save` was not called."""
        for step, folder in self._unrecorded():
            if not self.add(folder, step, last=ends_training(folder, step), adopted=True).skipped:
                logger.info(f"adopted {folder.name}, which had no record.")
        for folder in self._ledger.without_save_record():
            self._rebuild_record(folder)

    def skip_existing(self, beyond: int) -> None:
        """Skip the checkpoints after the step at which a new run starts: another run left them."""
        for step, folder in self._unrecorded():
            if step > beyond:
                save = self._new_record(step, save_id_of(folder, step), [], last=False)
                self._ledger.write_save(replace(save, skipped=NOT_OURS))

    def claim_existing(self, up_to: int) -> None:
        """Undo `skip_existing` up to the step that the run has resumed from: those checkpoints are its own."""
        for entry in self._ledger.read().in_state("skipped"):
            if entry.skip_kind is SkipKind.NOT_OURS and entry.step <= up_to:
                self.retry_skipped(entry)

    def retry_skipped(self, entry: Entry) -> None:
        """Pin a skipped checkpoint after all, if its folder is still there."""
        folder = layout.folder_of(self._ledger.output_dir, entry.step)
        if folder.is_dir() and entry_of(folder, entry.step, [entry]) and not find_damage(folder):
            self._ledger.write_save(self._pin(folder, replace(entry.save, skipped=None)))

    def _unrecorded(self) -> Iterator[tuple[int, Path]]:
        for step, folder in layout.folders_in(self._ledger.output_dir).items():
            try:
                known = entry_of(folder, step, self._ledger.read_step(step))
                if known and _was_saved_over(folder, known):
                    (folder / STAMP).unlink()
                    known = None
                complete_and_new = not known and not find_damage(folder)
            except FileNotFoundError:  # a live run has just deleted it (save_total_limit)
                continue
            if complete_and_new:
                yield step, folder

    def _rebuild_record(self, folder: Path) -> None:
        """Rebuild a damaged or missing record whose checkpoint is gone, from its revision's manifest or its pin."""
        entry = Entry(folder, self._new_record(int(folder.parent.name), folder.name, [], last=False))
        if manifest := read_manifest(entry.folder):
            self._ledger.write_save(replace(record_from(manifest, entry.save.revision), plans=entry.save.plans))
        elif entry.pin.is_dir():
            files = {name: file_signature(path) for name, path in files_in(entry.pin).items()}
            self._ledger.write_save(replace(entry.save, saved_at=entry.pin.stat().st_mtime, files=files, skipped=None))
        elif not self._ledger.read_step(entry.step) and not (folder / "push.json").exists():
            skip = entry.save.skipped or Skip(SkipKind.ERROR, "its checkpoint was deleted before it could be pinned")
            self._ledger.write_save(replace(entry.save, saved_at=folder.stat().st_mtime, skipped=skip))

    def _new_record(self, step: int, save_id: str, earlier: list[Entry], last: bool) -> SaveRecord:
        # A step whose branch holds an abandoned save is published whatever `publish_every` says.
        every = None if any(entry.push.commit for entry in earlier) else self._settings.publish_every
        due = [benchmark.name for benchmark in self._settings.benchmarks if is_due(benchmark.every, step, last)]
        return SaveRecord(
            step=step,
            save_id=save_id,
            # A host with a slow clock must still supersede the earlier save.
            saved_at=max([time.time(), *(entry.save.saved_at + 0.001 for entry in earlier)]),
            revision=self._settings.branch(step),
            plans={name: self._plans[name] for name in due},
            last=last,
            training=self._run.training,
            ancestors=self._run.ancestors,
            skipped=None if is_due(every, step, last) else off_cadence(every),
        )

    def _pin(self, folder: Path, save: SaveRecord) -> SaveRecord:
        entry = Entry(self._ledger.folder_of(save.step, save.save_id), save)
        try:
            if not save.skipped:
                save = replace(save, files=pin(folder, source_files(folder), entry.pin))
        except (OSError, OnsaveError) as error:
            logger.warning(f"step {save.step} will not be published, because it could not be pinned: {error}")
            return replace(save, skipped=Skip(SkipKind.ERROR, f"it could not be pinned: {error}"))
        return self._pin_state(folder, save) if is_due(self._settings.state_every, save.step, save.last) else save

    def _pin_state(self, folder: Path, save: SaveRecord) -> SaveRecord:
        entry = Entry(self._ledger.folder_of(save.step, save.save_id), save)
        try:
            if self._settings.resume_from_hub and not save.state_files and save.step > 0:
                save = replace(save, state_files=pin(folder, _state_files(folder), entry.state_pin))
        except OSError as error:
            logger.warning(f"the training state of step {save.step} will not go to the Hub: {error}")
        return save


def record_from(manifest: Manifest, branch: str) -> SaveRecord:
    return SaveRecord(
        step=manifest.step,
        save_id=manifest.save_id,
        saved_at=manifest.saved_at,
        revision=branch,
        training=manifest.training,
        ancestors=manifest.ancestors,
    )


def _state_files(checkpoint: Path) -> list[str]:
    return sorted({*source_files(checkpoint), *filter(_TRAINING_STATE.fullmatch, files_in(checkpoint))})


def _was_saved_over(folder: Path, entry: Entry) -> bool:
    """Whether a Trainer without onsave has saved the step again, and left our stamp beside the new files."""
    stamp, state = folder / STAMP, folder / layout.TRAINER_STATE
    is_outdated = stamp.exists() and state.exists() and state.stat().st_mtime_ns > stamp.stat().st_mtime_ns
    return is_outdated and bool(first_changed_file(folder, entry.save.files))


def ends_training(folder: Path, step: int) -> bool:
    try:
        return step >= json.loads((folder / layout.TRAINER_STATE).read_bytes())["max_steps"] > 0
    except (OSError, ValueError, KeyError, TypeError):
        return False
