"""`backend: vllm`: finds vLLM's environment, and builds the `vllm serve` command."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onsave.benchmarks.interpreters import configured_interpreter, installed_in
from onsave.evaluate.harnesses.harness import Evaluation, rename_keys, without_none
from onsave.evaluate.harnesses.registry import HARNESSES
from onsave.evaluate.server import ServerCommand
from onsave.settings.benchmarks import BenchmarkSettings

INSTALL = "python -m venv .venv-vllm && .venv-vllm/bin/pip install vllm==0.35.0"
# The harnesses' names for settings of the engine.
_ENGINE_NAMES = {"max_length": "max_model_len", "max_model_length": "max_model_len", "max_batch_size": "max_num_seqs"}
# These chose another model, or set something that vLLM no longer has.
IGNORED_ARGS = {
    *("pretrained", "model_name", "revision", "subfolder", "lora_local_path", "max_lora_rank"),
    *("swap_space", "device", "is_async", "cache_dir", "batch_size", "multichoice_continuations_start_space"),
}


def find_vllm(benchmark: BenchmarkSettings, find: Callable[..., dict[str, Path]] = installed_in) -> str | None:
    """The interpreter that has vLLM: the one that is set up for it, or else the harness's or this one."""
    chosen = (benchmark.resolved and benchmark.resolved.vllm_python) or configured_interpreter("vllm")
    candidates = [chosen] if chosen else dict.fromkeys([benchmark.python or sys.executable, sys.executable])
    return next((python for python in candidates if "vllm" in find(python, "vllm")), None)


def engine_args(benchmark: BenchmarkSettings) -> dict[str, Any]:
    """The entry's `model_args` that are for the engine, under vLLM's names."""
    others = IGNORED_ARGS | HARNESSES[str(benchmark.harness)].client_args
    given = {key: value for key, value in (benchmark.model_args or {}).items() if key not in others}
    return rename_keys(without_none(given), **_ENGINE_NAMES)


def engine_options(evaluation: Evaluation) -> dict[str, Any]:
    benchmark, layout, given = evaluation.benchmark, evaluation.layout, engine_args(evaluation.benchmark)
    # If the user chooses the split, the copies fill the GPUs that remain.
    split = given.get("tensor_parallel_size", layout.split)
    copies = max(1, layout.gpus // (split * given.get("pipeline_parallel_size", 1)))
    options = {
        "tensor_parallel_size": split,
        "data_parallel_size": copies,
        "data_parallel_backend": "mp",  # not Ray
        "distributed_executor_backend": "mp",
        "max_model_len": evaluation.vllm_max_length,
        "max_num_seqs": benchmark.batch_size,
        "generation_config": "vllm",  # or the model's generation_config.json would add to the benchmark's settings
        "seed": 0,
        "trust_remote_code": benchmark.trust_remote_code or None,
    }
    return {**without_none(options), **given}


def vllm_command(python: str, evaluation: Evaluation, socket: Path) -> ServerCommand:
    """It listens on a Unix socket, because on a port some of its routes are open to all users, even with a key."""
    flags = [word for name, value in engine_options(evaluation).items() for word in _flag(name, value)]
    serve = [python, "-m", "vllm.entrypoints.cli.main", "serve", evaluation.revision.model]
    path = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])  # it compiles kernels with its own ninja
    return ServerCommand(argv=[*serve, "--uds", str(socket), *flags], socket=socket, env={"PATH": path})


def _flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
