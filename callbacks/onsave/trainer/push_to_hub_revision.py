"""push_to_hub_revision: each checkpoint becomes a revision, and each revision gets its benchmarks.

The training thread only pins and records a checkpoint. The worker process exports, uploads and verifies it, submits
its benchmarks and collects their scores: see `worker/reconcile.py`.
"""

from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState

from onsave.base.errors import BadInput
from onsave.checkpoints import layout, ranks
from onsave.checkpoints.progress import Progress
from onsave.settings.run import PUSH
from onsave.state.averaged_weights import schedule_free
from onsave.trainer.callback import OnsaveCallback
from onsave.trainer.events import EventRelay
from onsave.trainer.internals import patching, published_weights, saves
from onsave.trainer.internals.full_disk import retry_model_writes


class PushToHubRevisionCallback(OnsaveCallback):
    """Turns publishing on for its trainer.

    `**keys` are the recipe's keys, with those of the `onsave:` block beside them. What is not given is read from the
    training arguments.
    """

    name = PUSH
    _relay: EventRelay | None = None

    def set_up(self, trainer: Trainer) -> None:
        if self.shared.publisher is None:
            # A subclass may override an event without calling `super()`, so a plain instance does the work.
            publisher = self if type(self) is PushToHubRevisionCallback else PushToHubRevisionCallback()
            publisher._shared, self.shared.publisher = self.shared, publisher
            self.shared.place_publisher()
            patching.wrap(trainer, patching.FINALIZE, publisher._save_last_step)
            retry_model_writes(trainer, self.shared.run.make_room)
            self._relay = EventRelay(self.shared)
            published_weights.save_averaged_weights_too(trainer)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self._shared is None:  # it came through `add_callback`, which fires no event
            self.connect(patching.calling_trainer())
            self.shared.on_train_begin(args, state, control)
            if self._relay:
                self._relay.begin()
        if self.shared.trainer.is_deepspeed_enabled and schedule_free(self.shared.trainer.optimizer):
            raise BadInput(
                "DeepSpeed gives no access to the averaged weights of a schedule-free optimizer, which are the ones "
                "to publish. Use FSDP2 or DDP, or another optimizer."
            )

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """Add the checkpoint to the run, which pins and records it. It is complete and stamped by now."""
        if self is not self.shared.publisher:
            return
        run, step = self.shared.run, state.global_step
        if ranks.is_main():
            folder, progress = layout.folder_of(run.output_dir, step), Progress.of_trainer_state(vars(state))
            run.add(folder, step, last=step >= state.max_steps, progress=progress)
        if not control.should_training_stop:
            run.wait_for_disk_space(self.shared.is_preempted)  # only with `disk.when_full: wait`

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """Record that training has ended. This does not wait for uploads: the process waits when it exits."""
        shared, run = self.shared, self.shared.run
        if self is not shared.publisher:
            return
        if shared.saving.stopped_by_jit:
            run.preempt()
            return
        best = args.load_best_model_at_end and state.best_model_checkpoint
        final = Path(best) if best else layout.folder_of(run.output_dir, state.global_step)
        only_shards = saves.saves_only_shards(shared.trainer)  # then `save_model` writes no loadable model
        run.finish(state.global_step, final_checkpoint=final if only_shards else None)
        if shared.trial:
            run.let_worker_exit()

    def _save_last_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Save and pin the last step, before the Trainer deletes all but the best checkpoint."""
        if not self.shared.saving.stopped_by_jit:
            self.shared.saving.save_now()
            self.shared.run.finish(self.shared.trainer.state.global_step)
        return original(*args, **kwargs)
