"""Real DeepSpeed ZeRO under the Trainer, on CPU ranks."""

import importlib.util
import os
import sys

from tests.support.needs import missing


def require_deepspeed():
    if importlib.util.find_spec("deepspeed") is None:
        missing("deepspeed is not installed")


def deepspeed_on_cpu():
    """Call once in each rank, before the first `TrainingArguments`."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    if sys.modules.get("deepspeed") is None:
        sys.modules.pop("deepspeed", None)  # forked ranks hide it
    import deepspeed

    # Skips a minute's C++ build. As an attribute, `deepspeed.comm.torch` is torch itself and not this module.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")


def zero(stage, **options):
    """The training arguments for a ZeRO stage."""
    config = {
        "zero_optimization": {"stage": stage, **options},
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
    }
    return {"deepspeed": config, "optim": "adamw_torch"}
