"""Makes the ranks of a launched recipe use real FSDP on CPU, and lets a test watch and hold them."""

import os
import time
from pathlib import Path

from tests.support import ranks
from tests.support.recipes import ROOT

STEPS = "steps.txt"  # a line for each step that a rank has trained
HOLD = "hold"  # while this file exists, the ranks stay in step 3

_SITECUSTOMIZE = """
import sys
if "onsave.trl.script" in sys.orig_argv:
    from tests.support.slurm_ranks import watch
    watch()
"""


def watch_launched_ranks(folder, monkeypatch):
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}")


def watch():
    from torch.distributed.tensor import DTensor
    from transformers import Trainer

    ranks.fsdp_on_cpu()
    stock = Trainer.training_step

    def training_step(trainer, model, *args, **kwargs):
        loss = stock(trainer, model, *args, **kwargs)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        step = trainer.state.global_step + 1
        with Path(STEPS).open("a") as steps:
            steps.write(f"{os.environ['SLURMD_NODENAME']} {os.environ.get('SLURM_RESTART_COUNT', 0)} {step}\n")
        while step == 3 and Path(HOLD).exists():
            time.sleep(0.05)
        return loss

    Trainer.training_step = training_step
