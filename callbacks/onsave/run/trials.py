"""Keeps the trials of a sweep apart: each has its own folder and its own branch prefix."""

import re
import sys
from pathlib import Path

from onsave.base.logging import logger
from onsave.ledger.ledger import Ledger
from onsave.settings.run import Settings


def for_trial(settings: Settings, trial: str) -> Settings:
    name = re.sub(r"[^A-Za-z0-9_+-]+", "_", trial)[-48:]
    return settings.model_copy(update={"hub_model_revision": f"{settings.prefix[:50]}-{name}"})


def tune_trial() -> str | None:
    """The name of the Ray Tune trial that this process runs, if it runs one."""
    if "ray.tune" not in sys.modules:
        return None
    from ray.tune.trainable.trainable_fn_utils import _in_tune_session

    return f"run-{sys.modules['ray.tune'].get_context().get_trial_id()}" if _in_tune_session() else None


def folder_for(trial: str, output_dir: Path) -> Path:
    """The trial's folder: `output_dir` for the first trial that asks, and a subfolder of it for each other trial."""
    claim = Ledger(output_dir).root / "trial"
    claim.parent.mkdir(parents=True, exist_ok=True)
    try:
        claim.symlink_to(trial)  # a link is created atomically with its content, also on NFS
    except FileExistsError:
        if str(claim.readlink()) != trial:
            logger.info(f"{output_dir} belongs to another trial, so this one saves to {output_dir / trial}")
            return output_dir / trial
    return output_dir
