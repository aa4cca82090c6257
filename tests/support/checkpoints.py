"""Checkpoints of a few bytes, as a Trainer without onsave saves them."""

import json
import os
import time

import numpy as np
from safetensors.numpy import save

CONFIG = b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"}'
STATE, WEIGHTS = "trainer_state.json", "model.safetensors"


def write_checkpoint(out, step, value=None, *, only=None, age=0, **state):
    """As the Trainer saves: in place, and with its state last."""
    state = {"global_step": step, "max_steps": 30, "epoch": step / 10, "log_history": [{"loss": 0.5}], **state}
    weights = save({"w": np.full(4, step if value is None else value, np.float32)})
    files = {"config.json": CONFIG, "tokenizer_config.json": b"{}", WEIGHTS: weights, STATE: json.dumps(state).encode()}
    (folder := out / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    for name in only or files:
        (folder / name).write_bytes(files[name])
        os.utime(folder / name, ns=(now := time.time_ns() - age * 10**9, now))
    return folder
