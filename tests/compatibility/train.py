"""A user's training script, which the test runs first with an earlier release and then with today's code.

`train.py FOLDER STEPS [--crash]` trains a sharded model, and saves every second step.
"""

import json
import os
import sys
from pathlib import Path

import psutil
import torch

import onsave
from tests.support import runs, tiny
from tests.support.waiting import wait_until

DIRECTION = torch.linspace(-1, 2, 16)


def projection(revision, direction, log):
    """A score that depends on the revision's weights and on the bound tensor. Each call is logged."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    with Path(log).open("a") as file:
        print(json.dumps([revision.step, onsave.__file__]), file=file)
    weights = load_file(hf_hub_download(revision.model, "model.safetensors", revision=revision.commit))
    return {"value": (weights["lm_head.weight"] @ direction).sum()}


def main(folder, steps, crash):
    def before_step(done):
        with (folder / "steps.jsonl").open("a") as file:
            print(json.dumps([done + 1, onsave.__file__]), file=file)
        wait_until(lambda: not (folder / f"pause-after-{done}").exists())

    benchmark = onsave.Benchmark(projection).with_parameters(direction=DIRECTION, log=str(folder / "calls.jsonl"))
    keys = {
        "callbacks": ["push_to_hub_revision", "auto_resume"],
        "hub_model_id": runs.REPO,
        "benchmarks": [benchmark.with_resources(lambda revision: {"gpus": 0}), runs.probe(resources={"gpus": 0})],
        "scheduler": "slurm",
        "slurm": {"partition": "cpu"},
    }
    arguments = {**tiny.FSDP2, "max_steps": steps, "save_steps": 2, "save_total_limit": 1}
    runs.train(folder / "out", keys, arguments, events={"on_step_begin": before_step})
    if crash:  # as when the node fails: the upload worker dies too
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os._exit(9)


if __name__ == "__main__":
    sys.modules.setdefault("deepspeed", None)  # accelerate imports it wherever it is installed, which takes seconds
    main(Path(sys.argv[1]), int(sys.argv[2]), "--crash" in sys.argv)
