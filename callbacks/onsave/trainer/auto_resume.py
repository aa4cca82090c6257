"""auto_resume: one command for the first launch and for every restart."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from onsave.base.errors import BadInput
from onsave.base.files import absolute
from onsave.base.logging import logger
from onsave.checkpoints import layout, listing, ranks
from onsave.checkpoints.state.restoring import check_zero_partitions
from onsave.trainer import internals
from onsave.trainer.arguments import NOTHING_TO_RESUME
from onsave.trainer.callback import OnsaveCallback
from onsave.trainer.global_batch import check_global_batch
from onsave.trainer.internals.resume import resume_strictly


class AutoResumeCallback(OnsaveCallback):
    """Makes `train()` resume from the newest complete checkpoint. It restores all of its state, or raises."""

    name = "auto_resume"

    def set_up(self, trainer: Trainer) -> None:
        if trainer.args.save_only_model:
            raise BadInput(NOTHING_TO_RESUME)
        internals.wrap(trainer, "train", self._train)
        resume_strictly(trainer, self._check_batch)

    def _train(
        self, original: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **more: Any
    ) -> Any:
        if trial is not None:  # the search decides where a trial starts
            return original(resume_from_checkpoint, trial, *args, **more)
        trainer = self.shared.trainer
        self.shared.update_manager()
        self.shared.manager._fetch_state()
        named = _path_in(resume_from_checkpoint) or _path_in(trainer.args.resume_from_checkpoint)
        folder = ranks.on_main(lambda: self._choose(named))
        if folder:
            ranks.on_all(lambda: check_zero_partitions(folder, deepspeed=trainer.is_deepspeed_enabled))
        return original(folder and str(folder), None, *args, **more)

    def _choose(self, named: Path | None) -> Path | None:
        trainer = self.shared.trainer
        output_dir = Path(trainer.args.output_dir).absolute()
        needs = [layout.SCALER] if trainer.accelerator.scaler is not None else []
        folder: Path | None
        if named and named.resolve().parent == output_dir.resolve():
            folder = listing.require_resumable(named, needs)
            logger.warning(f"every start goes back to {named.name} for as long as resume_from_checkpoint names it.")
        elif named and not layout.folders_in(output_dir):
            folder = listing.require_resumable(named, needs)
        else:
            folder = listing.newest_resumable(output_dir, needs)
        logger.info(f"resuming from {folder}" if folder else f"no checkpoint in {output_dir} yet: starting from step 0")
        return folder

    def _check_batch(self, folder: Path, dataloader: Any) -> None:
        if not self.shared.trainer.state.is_hyper_param_search:  # a search may change the batch on purpose
            check_global_batch(self.shared.trainer, folder, dataloader)


def _path_in(given: Any) -> Path | None:
    """`true` and `false` name no checkpoint. From a recipe they arrive as text."""
    if not given or str(given).lower() in ("true", "false"):
        return None
    return absolute(given)
