"""Weights & Biases: the scores are a companion run, with a step axis of their own.

A second process that writes to a W&B run overwrites rows of its history and changes its state, so the training run is
never opened.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from onsave.base.files import whole_folder
from onsave.trackers.known import NoActiveRun, Where
from onsave.trackers.places import existing, without_credentials
from onsave.trackers.scores import PREFIX, Scores, extend_history

_AXIS = f"{PREFIX}/step"  # W&B's built-in step drops whatever is logged out of order
_UPLOAD_TIMEOUT = 60
# Inherited from training, these would tie the companion to its run, its sweep or its service process.
_OF_THE_TRAINING_RUN = ("SERVICE", "RUN_", "NAME", "RESUME", "FORK_", "SWEEP_", "LAUNCH", "CONFIG_PATHS", "MODE", "DIR")


def find(output_dir: Path | None) -> Where | None:
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is None:
        raise NoActiveRun
    if run.disabled:
        return None
    return {
        "base_url": without_credentials(run.settings.base_url),
        "entity": run.entity or None,
        "project": run.project or None,
        "group": run.group or None,
        "id": run.id,
        "name": run.name or run.id,
        "offline_folder": str(Path(run.dir).parent.resolve()) if run.offline else None,
    }


def write(where: Where, scores: list[Scores]) -> None:
    for variable in list(os.environ):
        if variable.startswith("WANDB_") and variable.removeprefix("WANDB_").startswith(_OF_THE_TRAINING_RUN):
            del os.environ[variable]
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=where["base_url"])
    with tempfile.TemporaryDirectory() as scratch:
        if where["offline_folder"]:
            _write_offline(where, scores, scratch)
        else:
            _log(where, scores, scratch, mode="online", resume="allow")


def _write_offline(where: Where, scores: list[Scores], scratch: str) -> None:
    """Offline folders with one id replace each other in `wandb sync`, so there is one, and it holds every score."""
    training = Path(where["offline_folder"])
    runs = existing(str(training.parent))
    history = extend_history(runs / f"onsave-{where['id']}.json", scores)
    written = _log(where, history, scratch, mode="offline")
    with whole_folder(runs / f"{training.name}-{PREFIX}") as folder:
        shutil.copytree(written, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("logs", "tmp"))


def _log(where: Where, scores: list[Scores], scratch: str, **options: Any) -> Path:
    """Log to the companion run, and return its folder."""
    import wandb

    settings = wandb.Settings(
        console="off",
        silent=True,
        save_code=False,
        disable_git=True,
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
        finish_timeout=_UPLOAD_TIMEOUT,
        finish_timeout_raises=True,
    )
    with wandb.init(
        id=f"{where['id']}-{PREFIX}",
        name=f"{where['name']}-{PREFIX}",
        job_type=PREFIX,
        entity=where["entity"],
        project=where["project"],
        group=where["group"],
        config={"training_run": where["id"]},
        dir=scratch,
        settings=settings,
        **options,
    ) as run:
        run.define_metric(_AXIS, hidden=True)
        run.define_metric(f"{PREFIX}/*", step_metric=_AXIS)
        for item in scores:
            run.log({_AXIS: item.step, **item.tagged()})
        folder = Path(run.dir).parent
    wandb.teardown()
    return folder
