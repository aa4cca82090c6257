"""The entry point of a job that runs a harness: it configures the harness, runs it, and keeps its scores."""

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
from onsave.benchmarks.assignment import Assignment
from onsave.benchmarks.harnesses import HARNESSES
from onsave.benchmarks.harnesses.harness import Evaluation
from onsave.benchmarks.harnesses.interpreter import gpus_seen_by, installed_in
from onsave.benchmarks.result import STDERR, is_finite, numbers_in
from onsave.benchmarks.sizing import lay_out


def run(assignment: Assignment) -> None:
    benchmark, folder = assignment.benchmark, assignment.result.parent
    assert benchmark.harness and benchmark.python, "jobs are built from resolved entries"
    harness = HARNESSES[benchmark.harness]
    gpus = _usable_gpus(benchmark.python, assignment.gpus)
    backend = benchmark.backend or "hf"
    if backend == "auto":
        backend = "vllm" if gpus and installed_in(benchmark.python, "vllm") else "hf"
    # Not in /tmp: a merged model may be larger than a compute node's own disk.
    with tempfile.TemporaryDirectory(prefix="_model-", dir=folder) as scratch:
        evaluation = Evaluation(
            benchmark=benchmark,
            revision=harness.load_from(assignment.revision, backend, Path(scratch), bool(benchmark.trust_remote_code)),
            backend=backend,
            layout=lay_out(assignment.revision, gpus or 1, assignment.gpu_memory),
            has_gpus=gpus > 0,
            output=folder / benchmark.harness,
        )
        config = evaluation.output / "config.yaml"
        write_text(config, yaml.safe_dump(harness.config(evaluation), sort_keys=False))
        report = _evaluate(command_for(evaluation, config), evaluation.output)
    write_text(assignment.result, json.dumps(numbers_in(flattened(harness.scores(benchmark, report)))))


def command_for(evaluation: Evaluation, config: Path) -> list[str]:
    harness = HARNESSES[str(evaluation.benchmark.harness)]
    command = [str(evaluation.benchmark.python)]
    if evaluation.backend == "hf" and evaluation.layout.copies > 1:  # vLLM starts its copies itself
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={evaluation.layout.copies}"]
    return [*command, *harness.arguments(evaluation, config)]


def flattened(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One task gives plain metric names, and several `task/metric`."""
    return {
        f"{task}/{name}" if len(tasks) > 1 else name: value
        for task, metrics in tasks.items()
        for name, value in metrics.items()
        if is_finite(value) or not name.endswith(STDERR)  # of one sample, the standard error is "N/A" or NaN
    }


def _usable_gpus(python: str, granted: int) -> int:
    gpus = min(granted, gpus_seen_by(python)) if granted else 0
    if gpus < granted:
        logger.warning(f"the job has {granted} GPUs, but the harness's torch sees {gpus}.")
    return gpus


def _evaluate(command: list[str], output: Path) -> dict[str, Any]:
    logger.info(f"running {shlex.join(command)}")
    earlier = set(output.rglob("results_*.json"))  # of a run before the job was requeued
    # Forked workers are the default of vLLM, and cannot use CUDA.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **os.environ}
    if status := subprocess.run(command, env=env).returncode:
        raise OnsaveError(f"the harness ended with status {status}. Its own message is above.")
    if not (reports := set(output.rglob("results_*.json")) - earlier):
        raise OnsaveError(f"the harness wrote no results under {output}. Its own message is above.")
    return json.loads(max(reports).read_bytes())


if __name__ == "__main__":
    try:
        run(Assignment.from_env())
    except OnsaveError as error:
        sys.exit(f"error: {error}")
