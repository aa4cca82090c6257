"""Builds the `vllm serve` command."""

import json
import os
from pathlib import Path
from typing import Any

from onsave.benchmarks.job import GpuLayout
from onsave.evaluate.engines.setup import EngineSetup, text_config
from onsave.evaluate.server import ServerCommand

_WHAT_FITS = -1  # the model's whole context, or as much of it as the memory holds
_MAX_STOP_STRINGS = 1024  # vLLM's default is 4
_WEIGHT_DTYPES = ("float32", "bfloat16", "float16")
# With `backend: auto`, an entry may have these for the jobs that use hf.
_FOR_HF = (
    *("device", "parallelize", "model_parallel", "max_memory_per_gpu", "max_cpu_memory", "offload_folder"),
    *("attn_implementation", "use_fast_tokenizer", "logits_cache", "softmax_dtype", "mixed_precision_dtype"),
    *("compile", "continuous_batching", "low_cpu_mem_usage"),
)
# These say how transformers loads the model, and may change its scores. Each is the start of a name.
_ONLY_FOR_HF = ("load_in_", "bnb_", "llm_int8_", "device_map", "model_loading_kwargs")


def args_only_for_hf(setup: EngineSetup) -> list[str]:
    """The `model_args` that vLLM cannot follow. One that is false or empty asks for nothing."""
    names = [name for name, value in setup.model_args.items() if value and name.startswith(_ONLY_FOR_HF)]
    return [*names, f"dtype: {setup.chosen_dtype}"] if setup.chosen_dtype in ("4bit", "8bit") else names


def vllm_options(setup: EngineSetup) -> dict[str, Any]:
    """By the names of vLLM's flags. The revision is a whole model."""
    layout, config = setup.layout or GpuLayout(), text_config(setup.revision)
    unused = [name for name in setup.model_args if name.startswith(_ONLY_FOR_HF)]
    given = setup.other_args("max_batch_size", *_FOR_HF, *unused)
    # If the user chooses the split, the copies fill the GPUs that remain.
    split = given.get("tensor_parallel_size", layout.split)
    # vLLM's own "auto" casts float32 to 16 bits.
    stored = (config.get("dtype"), config.get("torch_dtype"), setup.revision.facts.get("dtype"))
    options = {
        "tensor_parallel_size": split,
        "data_parallel_size": max(1, layout.gpus // (split * given.get("pipeline_parallel_size", 1))),
        "data_parallel_backend": "mp",  # not Ray
        "distributed_executor_backend": "mp",
        "dtype": setup.chosen_dtype or next((dtype for dtype in stored if dtype in _WEIGHT_DTYPES), None),
        "max_model_len": setup.chosen_context or _WHAT_FITS,
        "max_num_seqs": setup.model_args.get("max_batch_size", setup.batch_size),
        "seed": 0,
        "trust_remote_code": setup.trust_remote_code or None,
        "language_model_only": "vision_config" in config or None,  # so that it needs no image processor
        **given,
        "generation_config": "vllm",  # or the model's generation_config.json would add to the benchmark's settings
        "logprobs_mode": "raw_logprobs",
    }
    return {name: value for name, value in options.items() if value is not None}


def serve_command(python: str, model: str, options: dict[str, Any], socket: Path) -> ServerCommand:
    """It listens on a Unix socket, because on a port some of its routes are open to all users, even with a key."""
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    serve = [python, "-m", "vllm.entrypoints.cli.main", "serve", model]
    path = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])  # it compiles kernels with its own ninja
    env = {"PATH": path, "VLLM_MAX_STOP_STRINGS": str(_MAX_STOP_STRINGS)}
    return ServerCommand(argv=[*serve, "--uds", str(socket), *flags], socket=socket, env=env)


def _flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
