"""`CheckpointManager`: every checkpoint of a run goes through it, under a Trainer or in a loop without one."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import index
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from onsave.base.errors import BadInput, unknown, warn_or_raise
from onsave.base.files import absolute, expanded, write_text
from onsave.base.logging import logger
from onsave.benchmarks.catalogue import Catalogue
from onsave.benchmarks.resolve import resolve_benchmarks
from onsave.checkpoints import layout, listing, ranks
from onsave.checkpoints.integrity import find_damage
from onsave.checkpoints.listing import Checkpoint, Resumed
from onsave.checkpoints.progress import Progress
from onsave.checkpoints.ranks import RankGroup
from onsave.checkpoints.stamp import read_stamp
from onsave.checks.model import Training, check_model
from onsave.checks.preflight import preflight_unless_just_passed
from onsave.export.generation_config import allow_saving_generation_config
from onsave.export.template import write_template
from onsave.intake.intake import Intake
from onsave.ledger.ledger import Ledger
from onsave.publish.retention import prune_checkpoints
from onsave.report.spreadsheet import score_rows
from onsave.run import startup
from onsave.run.changed_settings import describe_training
from onsave.run.disk import DiskGuard, FullDisk
from onsave.run.lock import lock, unlock
from onsave.run.supervisor import WorkerSupervisor
from onsave.run.trials import folder_for, for_trial, tune_trial
from onsave.scoring.collect import read_with_results
from onsave.settings.parse import parse_settings
from onsave.settings.run import PUSH, Settings
from onsave.state import averaged_weights, live
from onsave.state.async_writer import AsyncWriter
from onsave.state.loop import LoopState
from onsave.state.pending import PendingCheckpoint, prepare_output_dir
from onsave.worker import final_model

_ASYNC = "async_checkpoint"
_NEED_A_TRAINER = {
    "auto_resume": "Call manager.load() instead.",
    "stop_on_plateau": "Read manager.scores() in the loop.",
    "save_on_preemption": "Handle the signal in the loop, and call manager.save().",
}


class CheckpointManager:
    """Saves, finds, restores and publishes the checkpoints in `output_dir`.

    `**keys` are a recipe's keys. With several ranks, every rank makes a manager, once the model is wrapped and the
    process group is up, and calls `load` and `save` on it. Without a model, a manager only lists checkpoints.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        model: Any = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        processing_class: Any = None,
        **keys: Any,
    ) -> None:
        self._settings, self._output_dir = _settings_for_a_loop(keys), absolute(output_dir)
        if model is not None and (trial := tune_trial()):
            self._settings, self._output_dir = for_trial(self._settings, trial), folder_for(trial, self._output_dir)
        self._loop = None if model is None else LoopState(model, optimizer, lr_scheduler, processing_class)
        self._has_trainer = False
        self._writer: AsyncWriter | None = None
        self._step: int | None = None  # a loop's last saved or loaded step; None until the run has begun
        self._is_loaded = False  # whether a loop has said where it resumes
        self._incomplete: dict[Path, str] = {}  # checkpoints that lack files of other hosts, and why
        self._restore_records: Callable[[], Intake] | None = None
        self._full_disk: FullDisk | None = None  # on every rank of a run that publishes
        # These three exist on rank 0 of a run that publishes, from `_begin` on.
        self._intake: Intake | None = None
        self._disk: DiskGuard | None = None
        self._worker: WorkerSupervisor | None = None

    def __enter__(self) -> Self:
        if self._loop and self._step is None:
            self._fetch_state()  # on an empty disk, this also restores the run's id
            self._begin_loop(0)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
        if self._loop:
            unlock(self._output_dir)
        if error is not None:
            return
        if writer:
            writer.wait()
        if self._step is not None:
            self._finish(self._step)
            if self._worker and self._worker.waits_at_exit:
                self._worker.wait()

    def load(self, path: str | os.PathLike[str] | None = None) -> Resumed | None:
        """Restore the newest complete checkpoint, or the one at `path`. None if there is none yet."""
        loop = self._require_loop()
        if self._writer:
            self._writer.wait()
        self._fetch_state()
        if path is None:
            folder = ranks.on_main(lambda: listing.newest_resumable(self._output_dir))
        else:
            folder = ranks.on_main(lambda: listing.require_resumable(absolute(path)))
        resumed = loop.restore(folder) if folder else None
        if resumed and ranks.is_main():
            logger.info(f"resuming from {folder}")
        self._begin_loop(resumed.step if resumed else 0)
        self._is_loaded = True
        return resumed

    def save(self, step: int, *, extra: Any = None, metadata: Mapping[str, Any] | None = None) -> Path:
        """Save the state after `step` steps, and return its folder.

        `extra` is this rank's own, and comes back from `load`. `metadata` is JSON, and is listed by `checkpoints`.
        With `async_checkpoint` the folder appears later: see `wait`.
        """
        loop, step, metadata = self._require_loop(), _whole_number(step), _as_json(metadata)
        if self._step is None:
            self._begin_loop(step)
        if self._intake and not self._is_loaded:  # the loop may have restored its state by itself
            self._intake.continue_from(max(step - 1, 0), is_resumed=False)
        self._is_loaded = True
        if self._writer:
            self._writer.wait()
        checkpoint = PendingCheckpoint(self._output_dir, step, metadata=metadata)
        checkpoint.make_room = self._make_room

        def when_complete() -> None:
            write_text(self._output_dir / layout.LATEST_STEP, str(step), durable=False)
            self._add(checkpoint.destination, step)

        if self._settings.publishes:
            with checkpoint.defer_errors():
                averaged_weights.save_for_loop(checkpoint.folder, loop.model, loop.optimizer)
        with checkpoint.defer_errors():
            loop.capture(checkpoint, {} if extra is None else extra)
        if self._writer:
            self._writer.start(checkpoint, when_complete)
        else:
            checkpoint.complete(RankGroup(), when_complete)
        self._step = step
        self._wait_for_disk_space()
        return checkpoint.destination

    def checkpoints(self) -> list[Checkpoint]:
        """The complete checkpoints in order of step, each with its `step`, `path` and `metadata`."""
        return listing.complete_checkpoints(self._output_dir)

    def latest(self) -> Checkpoint | None:
        """The newest complete checkpoint. After a rollback it need not have the highest step."""
        return next(filter(None, map(listing.read_checkpoint, listing.newest_first(self._output_dir).values())), None)

    def containing(self, path: str | os.PathLike[str]) -> Checkpoint | None:
        """The complete checkpoint that contains a file or folder."""
        return listing.checkpoint_containing(self._output_dir, expanded(path))

    def scores(self) -> list[dict[str, Any]]:
        """The rows of `onsave report --csv`, as the run's records are now. An empty cell is None."""
        return score_rows(read_with_results(self._output_dir))

    def wait(self, *, jobs: bool = False) -> None:
        """Wait for the save in flight, and then for uploads and local benchmarks. Prints a summary.

        With `jobs`, it also waits for the benchmarks that run on Slurm or Ray.
        """
        if self._writer:
            self._writer.wait()
        if self._worker:
            self._worker.wait(jobs=jobs)

    # The life of a run. The methods above and the Trainer's callbacks both call these. They are not public.
    # After `_begin`, none of them calls the network or a scheduler.

    def _use_for_trainer(self, output_dir: Path, settings: Settings) -> None:
        """The Trainer saves and loads, and its callbacks call the methods below."""
        self._output_dir, self._settings, self._has_trainer = output_dir, settings, True

    def _lock(self) -> None:
        """On every rank. Raises if another process is training in the output folder."""
        ranks.on_main(lambda: lock(self._output_dir))

    def _fetch_state(self) -> None:
        """On every rank. With `resume_from_hub`, download the Hub's training state if it is newer."""
        self._lock()
        if self._settings.resume_from_hub:
            startup.fetch_state(Ledger(self._output_dir), self._settings)

    def _begin(
        self,
        step: int,
        model: Any,
        processing_class: Any,
        *,
        dtypes: dict[str, str] | None = None,
        training_args: Any = None,
        cwd: Path | None = None,
        saves_own_way: bool = False,
    ) -> None:
        """On every rank, before the step after `step`: check the set-up, write the run's record, start the worker."""

        def on_rank_0() -> None:
            self._let_worker_exit()  # the worker of an earlier `train()` call
            self._intake = self._disk = self._worker = None
            lock(self._output_dir)
            warn_or_raise(preflight_unless_just_passed(self._settings, self._output_dir))
            if self._settings.publishes:
                ledger = Ledger(self._output_dir)
                training = Training(
                    uses_harness=_uses_harness(self._settings),
                    saves_own_way=saves_own_way,
                    arguments=training_args,
                    resumed_template=ledger.template if step else None,
                )
                base_commit = check_model(model, processing_class, training)
                template = partial(write_template, ledger.template, model, processing_class, dtypes, base_commit)
                settings, self._intake = startup.open_records(
                    ledger, self._settings, step, training_args, describe_training(model, training_args), cwd, template
                )
                self._disk = DiskGuard(ledger, settings.disk)
                self._worker = WorkerSupervisor(ledger, settings, before_exit=self._catch_up)
                self._worker.events.begin(step)
                self._worker.start()

                def restore_records() -> Intake:
                    resolve_benchmarks(self._settings, ledger.objects)  # stores their pickles again
                    template()
                    intake.restore()
                    return intake

                intake, self._restore_records = self._intake, restore_records

        allow_saving_generation_config(model)
        ranks.on_main(on_rank_0)
        self._full_disk = FullDisk(Ledger(self._output_dir)) if self._settings.publishes else None

    def _add(self, folder: Path, step: int, *, last: bool = False, progress: Progress | None = None) -> None:
        """On rank 0, from any thread, when a checkpoint is complete. Pin and record it, for the worker to publish."""
        try:
            if self._intake and self._disk and self._worker:
                self._catch_up()
                incomplete, progress = self._incomplete.get(folder), progress or (None if step else Progress(0, 0))
                save = self._intake.add(folder, step, last=last, incomplete=incomplete, progress=progress)
                stamp = read_stamp(folder)
                self._disk.add(save, sum(stamp.files.values()) if stamp else 0)
                if self._settings.disk.when_full == "skip":
                    self._disk.skip_until_it_fits()
                self._worker.ensure_running()
            elif self._settings.keep:  # in a run that publishes, the worker applies `keep` and logs it
                for deleted in prune_checkpoints(self._output_dir, self._settings.keep, None):
                    logger.info(f"deleted {deleted.name}, which the keep policy does not keep.")
        except OSError as error:
            logger.warning(f"{folder} could not be recorded: {error}. While it exists, `onsave sync` can publish it.")

    def _catch_up(self) -> None:
        """On rank 0. Repair what a removed folder, a full disk or a slow file system has left undone."""
        if not (self._intake and self._worker and self._restore_records):
            return
        with suppress(OSError):  # the next save tries again
            if not (ledger := Ledger(self._output_dir)).exists():
                logger.warning(
                    f"{ledger.root} was removed during training. The scores and the unpublished checkpoints in it are "
                    "lost. New checkpoints are published as before."
                )
                self._worker.drain()
                self._intake = self._restore_records()
            self._intake.write_unwritten()
            for folder in list(self._incomplete):
                if not folder.is_dir():
                    del self._incomplete[folder]
                elif (saves := ledger.read_step(step := layout.step_of(folder) or 0)) and not find_damage(folder):
                    self._intake.retry_skipped(saves[-1])
                    self._intake.add(folder, step, last=saves[-1].record.last)
                    del self._incomplete[folder]

    def _make_room(self, error: BaseException) -> bool:
        """On any rank, when a write of a save has failed. Returns whether there is now room to repeat it."""
        return self._full_disk is not None and self._full_disk.make_room(error)

    def _wait_for_disk_space(self, is_preempted: Callable[[], bool] = lambda: False) -> None:
        """On every rank, after a save. All ranks wait here, so that none times out in the next step's collectives."""
        if not self._settings.publishes or self._settings.disk.when_full != "wait":
            return
        next_warning = 0.0
        while shortage := ranks.on_main(lambda: self._disk and self._disk.shortage()):
            if any(ranks.gather(is_preempted())):
                return
            if ranks.is_main() and time.monotonic() >= next_warning:
                logger.warning(f"training waits for uploads, because {shortage}.")
                next_warning = time.monotonic() + 60
            time.sleep(0.5)

    def _finish(self, step: int, *, final_checkpoint: Path | None = None) -> None:
        """Training has ended normally at this step. `final_checkpoint` is to be exported into the output folder."""
        if not (self._intake and self._worker):
            return
        self._catch_up()
        self._worker.finished = True
        ledger = Ledger(self._output_dir)
        for save in ledger.read_step(step)[-1:]:
            if not save.record.last:
                self._intake.mark_last(save)
                self._worker.ensure_running()
        if final_checkpoint:
            final_model.request(ledger, final_checkpoint)
            self._worker.ensure_running()

    def _preempt(self) -> None:
        """Training stops early because the job is being taken away. The process will not wait for uploads."""
        if self._intake and self._worker:
            self._worker.preempted = True
            self._intake.adopt()
            if self._settings.state_every:
                self._intake.keep_newest_state()

    def _let_worker_exit(self) -> None:
        """No more checkpoints will come, although this process goes on. The worker exits when its work is done."""
        if self._worker:
            self._worker.drain()

    def _begin_loop(self, step: int) -> None:
        """A loop calls this again when it resumes, because it may have entered the `with` block first."""
        loop = self._require_loop()
        self._lock()
        prepare_output_dir(self._output_dir)
        if self._step is None:
            self._begin(step, live.unwrap(loop.model), loop.processing_class)
        elif self._intake and self._worker:
            self._intake.claim_existing(up_to=step)
            self._intake.continue_from(step)
            self._worker.events.begin(step)
            self._worker.ensure_running()
        self._step = step
        if self._writer:
            self._writer.reset_change_tracking()
        elif _ASYNC in self._settings.callbacks:
            self._writer = AsyncWriter(loop.model, loop.optimizer)

    def _require_loop(self) -> LoopState:
        if self._has_trainer:
            raise BadInput("the Trainer saves and loads this run. Use its save_steps, and the auto_resume callback.")
        if self._loop is None:
            raise BadInput("this manager has no model. Give it one: CheckpointManager(folder, model=model).")
        return self._loop


def _settings_for_a_loop(keys: Mapping[str, Any]) -> Settings:
    settings = parse_settings(keys)
    for name in settings.callbacks:
        if name in _NEED_A_TRAINER:
            raise BadInput(f"the callback {name} needs a Trainer. {_NEED_A_TRAINER[name]}")
        if name not in (PUSH, _ASYNC):
            raise BadInput(unknown("callback", name, (PUSH, _ASYNC)))
    if settings.save_every:
        raise BadInput("save_every needs a Trainer. Keep the time in the loop, and call manager.save().")
    if settings.baseline:
        raise BadInput("baseline needs a Trainer. Call manager.save(0) before the first step instead.")
    if not settings.publishes and (settings.hub_model_id or settings.hub_model_revision or settings.benchmarks):
        return parse_settings({**keys, "callbacks": [*settings.callbacks, PUSH]})
    return settings


def _uses_harness(settings: Settings) -> bool:
    catalogue = Catalogue(settings.catalogue)
    return any(save.harness for given in settings.benchmarks for save in catalogue.expand(given))


def _whole_number(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise BadInput(f"a step is a whole number from 0 up, not {step!r}.")
    return index(step)


def _as_json(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(metadata or {}))))
    except (TypeError, ValueError) as error:
        raise BadInput(f"metadata must be a JSON object: {error}. Put tensors in extra, or use .item().") from None
