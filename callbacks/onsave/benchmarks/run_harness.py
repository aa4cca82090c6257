"""The entry point of a job that runs a harness: it configures the harness, runs it, and writes the result.

Queued job scripts contain this module's name.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from onsave.base.errors import OnsaveError
from onsave.base.files import write_text
from onsave.base.logging import logger
from onsave.benchmarks.harnesses import HARNESSES, gpus_seen_by, installed_in
from onsave.benchmarks.harnesses.harness import Evaluation
from onsave.benchmarks.job import JobInput, choose_layout
from onsave.benchmarks.result import STDERR, is_finite, validate_scores


def run(job_input: JobInput) -> None:
    benchmark, folder = job_input.benchmark, job_input.result.parent
    assert benchmark.harness and benchmark.python, "jobs are built from resolved entries"
    harness = HARNESSES[benchmark.harness]
    gpus = _usable_gpus(benchmark.python, job_input.gpus)
    backend = benchmark.backend or "hf"
    if backend == "auto":
        backend = "vllm" if gpus and installed_in(benchmark.python, "vllm") else "hf"
    # Not in /tmp: a merged model may be larger than a compute node's own disk.
    with tempfile.TemporaryDirectory(prefix="_model-", dir=folder) as scratch:
        evaluation = Evaluation(
            benchmark=benchmark,
            revision=harness.prepare_model(
                job_input.revision, backend, Path(scratch), bool(benchmark.trust_remote_code)
            ),
            backend=backend,
            layout=choose_layout(job_input.revision, gpus or 1, job_input.gpu_memory),
            has_gpus=gpus > 0,
            output=folder / benchmark.harness,
        )
        config = evaluation.output / "config.yaml"
        write_text(config, yaml.safe_dump(harness.config(evaluation), sort_keys=False))
        report = _evaluate(command_for(evaluation, config), evaluation.output)
    write_text(job_input.result, json.dumps(validate_scores(flatten_scores(harness.scores(benchmark, report)))))


def command_for(evaluation: Evaluation, config: Path) -> list[str]:
    harness = HARNESSES[str(evaluation.benchmark.harness)]
    command = [str(evaluation.benchmark.python)]
    if evaluation.backend == "hf" and evaluation.layout.copies > 1:  # vLLM starts its copies itself
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={evaluation.layout.copies}"]
    return [*command, *harness.arguments(evaluation, config)]


def flatten_scores(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One task gives plain metric names, and several `task/metric`."""
    return {
        f"{task}/{name}" if len(tasks) > 1 else name: value
        for task, metrics in tasks.items()
        for name, value in metrics.items()
        if is_finite(value) or not name.endswith(STDERR)  # with one sample, the standard error is "N/A" or NaN
    }


def _usable_gpus(python: str, allocated: int) -> int:
    gpus = min(allocated, gpus_seen_by(python)) if allocated else 0
    if gpus < allocated:
        logger.warning(f"the job has {allocated} GPUs, but the harness's torch sees {gpus}.")
    return gpus


def _evaluate(command: list[str], output: Path) -> dict[str, Any]:
    logger.info(f"running {shlex.join(command)}")
    earlier = set(output.rglob("results_*.json"))  # written before the job was requeued
    # By default vLLM forks its workers, and a forked process cannot use CUDA.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **os.environ}
    if status := subprocess.run(command, env=env).returncode:
        raise OnsaveError(f"the harness ended with status {status}. See its output above.")
    if not (reports := set(output.rglob("results_*.json")) - earlier):
        raise OnsaveError(f"the harness wrote no results under {output}. See its output above.")
    return json.loads(max(reports).read_bytes())


if __name__ == "__main__":
    try:
        run(JobInput.from_env())
    except OnsaveError as error:
        sys.exit(f"error: {error}")
