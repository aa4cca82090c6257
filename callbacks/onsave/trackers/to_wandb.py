"""Weights & Biases: writes the scores to a second run (the companion), which has its own step axis.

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
from onsave.trackers.tracker import (
    PREFIX,
    NoActiveRun,
    RunAddress,
    Scores,
    extend_history,
    require_path,
    without_credentials,
)

_AXIS = f"{PREFIX}/step"  # W&B's built-in step drops whatever is logged out of order
_UPLOAD_TIMEOUT = 60
# WANDB_* variables that would attach the companion to the training run, its sweep or its service process.
_TRAINING_VARIABLES = ("SERVICE", "RUN_", "NAME", "RESUME", "FORK_", "SWEEP_", "LAUNCH", "CONFIG_PATHS", "MODE", "DIR")


def find(output_dir: Path | None) -> RunAddress | None:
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


def write(address: RunAddress, scores: list[Scores]) -> None:
    for variable in list(os.environ):
        if variable.startswith("WANDB_") and variable.removeprefix("WANDB_").startswith(_TRAINING_VARIABLES):
            del os.environ[variable]
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_BASE_URL=address["base_url"])
    with tempfile.TemporaryDirectory() as scratch:
        if address["offline_folder"]:
            _write_offline(address, scores, scratch)
        else:
            _log(address, scores, scratch, mode="online", resume="allow")


def _write_offline(address: RunAddress, scores: list[Scores], scratch: str) -> None:
    """Rewrite one folder with every score so far. In `wandb sync`, folders with the same id replace each other."""
    training = Path(address["offline_folder"])
    runs = require_path(str(training.parent))
    history = extend_history(runs / f"onsave-{address['id']}.json", scores)
    written = _log(address, history, scratch, mode="offline")
    with whole_folder(runs / f"{training.name}-{PREFIX}") as folder:
        shutil.copytree(written, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("logs", "tmp"))


def _log(address: RunAddress, scores: list[Scores], scratch: str, **options: Any) -> Path:
    """Log to the companion run, and return its folder."""
    import wandb

    # Older versions, such as 0.26, refuse these. There, the sender's own time limit ends an upload that hangs.
    time_limit: dict[str, Any] = {"finish_timeout": _UPLOAD_TIMEOUT, "finish_timeout_raises": True}
    settings = wandb.Settings(
        console="off",
        silent=True,
        save_code=False,
        disable_git=True,
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
        **{name: value for name, value in time_limit.items() if name in wandb.Settings.model_fields},
    )
    with wandb.init(
        id=f"{address['id']}-{PREFIX}",
        name=f"{address['name']}-{PREFIX}",
        job_type=PREFIX,
        entity=address["entity"],
        project=address["project"],
        group=address["group"],
        config={"training_run": address["id"]},
        dir=scratch,
        settings=settings,
        **options,
    ) as run:
        run.define_metric(_AXIS, hidden=True)
        run.define_metric(f"{PREFIX}/*", step_metric=_AXIS)
        for item in scores:
            run.log({_AXIS: item.step, **item.by_full_name()})
        folder = Path(run.dir).parent
    wandb.teardown()
    return folder
