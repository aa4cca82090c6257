"""Everything that onsave does around one save of the Trainer, in a fixed order.

`_save` replaces the Trainer's `_save_checkpoint`, and `complete` runs in the `on_save` that follows. After that,
push_to_hub_revision adds the checkpoint to the run. Callbacks do not wrap the save themselves, so their order in
`callbacks` has no effect on it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from transformers import Trainer

from onsave.base.logging import logger
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.pin import prepare_rewrite
from onsave.checkpoints.stamp import STAMP, file_stats, read_stamp, sizes_of_rank, wait_for_files, write_stamp
from onsave.export.generation_config import allow_saving_generation_config
from onsave.run.training_run import TrainingRun
from onsave.state.pending import PendingCheckpoint
from onsave.trainer.internals import patching, saves
from onsave.trainer.internals.full_disk import retrying_checkpoint_writes
from onsave.trainer.save_every import SaveClock


class AsyncSaver(Protocol):
    """What the sequence needs from async_checkpoint."""

    def can_save_now(self) -> bool: ...

    def capture(self, trainer_save: Callable[..., Any], model: Any, trial: Any = None) -> PendingCheckpoint: ...

    def start_writing(self, checkpoint: PendingCheckpoint) -> None: ...

    def finish_save(self) -> None: ...


class SaveSequence:
    """Each trainer has one. Call its methods on every rank."""

    def __init__(self, trainer: Trainer, run: TrainingRun) -> None:
        self._trainer, self._run = trainer, run
        self._saved_step = 0
        self.stopped_by_jit = False  # whether the Trainer's `enable_jit_checkpoint` has saved and stopped training
        self.clock: SaveClock | None = None  # with `save_every`
        self.async_saver: AsyncSaver | None = None  # with async_checkpoint
        self.written_in_background: Path | None = None  # async_checkpoint sets it for the `on_save` that follows
        patching.wrap(trainer, patching.SAVE, self._save)

    def begin(self, step: int) -> None:
        """Call when training begins or resumes at `step`."""
        self._saved_step, self.stopped_by_jit = step, False

    def save_now(self) -> None:
        """Make sure that the current step has a complete checkpoint."""
        self.finish_async_save()
        if self._saved_step != self._trainer.state.global_step:
            saves.save_checkpoint(self._trainer)

    def finish_async_save(self) -> None:
        """Wait for the checkpoint that is being written in the background, if any, and run its `on_save`."""
        if self.async_saver:
            self.async_saver.finish_save()

    def _save(self, trainer_save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Write the checkpoint of the current step, or start to write it in the background."""
        try:
            self.finish_async_save()
            allow_saving_generation_config(self._trainer.model)  # a callback may have changed the config
            if self.async_saver and self.async_saver.can_save_now():
                with self._retrying_on_full_disk():
                    checkpoint = self.async_saver.capture(trainer_save, *args, **kwargs)
                self.async_saver.start_writing(checkpoint)
                return None
            self._prepare_folder()
            with self._retrying_on_full_disk():
                return trainer_save(*args, **kwargs)
        finally:
            if self.clock:
                self.clock.restart()

    def complete(self, step: int) -> None:
        """Wait until all ranks have written the checkpoint of `step`, and stamp it as complete."""
        self._saved_step = step
        folder = layout.folder_of(self._run.output_dir, step)
        already_complete, self.written_in_background = self.written_in_background, None
        sizes = {} if folder == already_complete else self._wait_for_all_ranks(folder)
        if ranks.is_main() and folder.is_dir() and not read_stamp(folder):
            self._stamp(folder, step, sizes)

    def _retrying_on_full_disk(self) -> AbstractContextManager[None]:
        """Repeat writes that fail on a full disk. Only a run that publishes has pinned files to delete for space."""
        return retrying_checkpoint_writes(self._run.make_room) if self._run.settings.publishes else nullcontext()

    def _prepare_folder(self) -> None:
        """Note a save by `enable_jit_checkpoint`, and protect the pins of an earlier save of the same step."""
        trainer = self._trainer
        folder = layout.folder_of(saves.run_dir(trainer), trainer.state.global_step)
        self.stopped_by_jit |= (folder / layout.INCOMPLETE_MARKER).exists() and trainer.control.should_training_stop
        if ranks.is_main():
            prepare_rewrite(folder)

    def _wait_for_all_ranks(self, folder: Path) -> dict[str, int]:
        """Wait, since the Trainer has no barrier after a save. Returns the file sizes that other hosts report."""
        if not ranks.spans_hosts() or self._trainer.args.save_on_each_node:
            ranks.barrier()
            return {}
        own = sizes_of_rank(folder, ranks.rank(), ranks.world_size())
        return {name: size for sizes in ranks.gather(own) for name, size in sizes.items()}

    def _stamp(self, folder: Path, step: int, sizes: dict[str, int]) -> None:
        stats = file_stats(folder)
        unseen = {name: size for name, size in sizes.items() if name not in stats or stats[name].st_size != size}
        if not saves.saves_only_shards(self._trainer):  # then the hosts need not share a disk
            unseen = {name: size for name, size in unseen.items() if (folder / name).exists() or "/" in name}
        elif missing := wait_for_files(folder, unseen):
            reason = f"{missing}, which another rank wrote, has not arrived"
            self._run.mark_incomplete(folder, reason)
            logger.warning(f"{folder} is incomplete on this host: {reason}. Older checkpoints are kept.")
            return
        batch = self._trainer.get_total_train_batch_size(self._trainer.args)
        try:
            fields: dict[str, Any] = {"world_size": ranks.world_size(), "global_batch": batch}
            write_stamp(folder, step, sizes=unseen, stats=None if unseen else stats, **fields)
        except OSError as error:  # the checkpoint can be used without it
            logger.warning(f"{folder / STAMP} could not be written: {error}")
