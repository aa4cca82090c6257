"""The entry point of a job that runs a harness: it starts any server, runs the harness, and writes the result."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from onsave.base import versions
from onsave.base.errors import OnsaveError
from onsave.base.files import id_of, read_json, write_json, write_text
from onsave.base.logging import logger
from onsave.benchmarks.interpreters import gpus_seen_by, require_right_reader
from onsave.benchmarks.job import JobInput, choose_layout
from onsave.evaluate.harnesses.harness import Evaluation, Source
from onsave.evaluate.harnesses.registry import HARNESSES
from onsave.evaluate.model_folder import linked_for_harness, on_disk, scratch_folder, whole_model
from onsave.evaluate.server import custom_command, serving
from onsave.evaluate.vllm import INSTALL, engine_options, find_vllm, vllm_command
from onsave.scores.items import Answer, keep_items, read_lines
from onsave.scores.method import Method, write_method
from onsave.scores.result import STDERR, TRUNCATED, is_finite, validate_scores

# In the harness's output folder. The scripts that run the harnesses know these names too.
_CONFIG = "config.yaml"
_OPTIONS = "onsave.json"
_ANSWER_COUNTS = "answers.json"
_ITEMS = "items-*.jsonl"

# Harnesses take the order of tasks, and sometimes of choices, from sets. It must be the same on all ranks, which
# gather their answers by position, and at all steps.
_SAME_ORDER = {"PYTHONHASHSEED": "0"}

_REQUESTS_PER_COPY = 256
_REQUESTS_ON_CPU = 4


def run(job_input: JobInput) -> None:
    benchmark, folder = job_input.benchmark, job_input.result.parent
    assert benchmark.harness and benchmark.python, "jobs are built from resolved entries"
    harness, vllm = HARNESSES[benchmark.harness], _vllm_for(job_input)
    is_served = bool(benchmark.server or vllm)
    gpus = job_input.gpus if is_served else _usable_gpus(benchmark.python, job_input.gpus)
    output = folder / benchmark.harness
    for earlier in [*output.rglob("results_*.json"), *output.glob(_ITEMS), output / _ANSWER_COUNTS]:
        earlier.unlink(missing_ok=True)  # from before the job was requeued
    with scratch_folder(folder) as scratch:
        local = on_disk(job_input.revision, scratch)
        if is_served or not harness.loads_adapters:
            local = whole_model(local, scratch, bool(benchmark.trust_remote_code))
        for python in filter(None, (benchmark.python, vllm)):
            require_right_reader(python, Path(local.model))
        evaluation = Evaluation(
            benchmark=benchmark,
            revision=linked_for_harness(local, scratch),
            is_served=is_served,
            layout=choose_layout(job_input.revision, gpus or 1, job_input.gpu_memory),
            has_gpus=gpus > 0,
            output=output,
        )
        write_text(output / _CONFIG, yaml.safe_dump(harness.config(evaluation), sort_keys=False))
        status = _run_served(evaluation, vllm) if is_served else _run_in_process(evaluation)
    if status:
        raise OnsaveError(f"the harness ended with status {status}. See its output above.")
    if not (reports := sorted(output.rglob("results_*.json"))):
        raise OnsaveError(f"the harness wrote no results under {output}. See its output above.")
    report = json.loads(reports[-1].read_bytes())
    scores = flatten_scores(harness.scores(benchmark, report))
    sources = harness.sources(benchmark, report)
    write_method(
        folder, _method_of(evaluation, "server" if benchmark.server else "vllm" if vllm else "hf", report, sources)
    )
    write_text(job_input.result, json.dumps(validate_scores(scores | _truncated_share(output))))
    if files := sorted(output.glob(_ITEMS)):
        if warning := keep_items(folder, named_answers(files, sources)):
            logger.warning(warning)
        for file in files:
            with suppress(OSError):
                file.unlink()


def _method_of(evaluation: Evaluation, engine: str, report: dict[str, Any], sources: dict[str, Source]) -> Method:
    """A harness raises a task's version when it changes how the task is asked or graded."""
    benchmark = evaluation.benchmark
    generation = benchmark.generation.model_dump(exclude_none=True) if benchmark.generation else {}
    return Method(
        decoding=id_of({"generation": generation, "samples": benchmark.answers_per_item}),
        grader=id_of({"harness": benchmark.harness, "tasks": report.get("versions")}),
        engine=engine,
        dtype=str((benchmark.model_args or {}).get("dtype", "")),
        directions={
            f"{task}/{name}" if len(sources) > 1 else name: "max" if is_higher else "min"
            for task, source in sources.items()
            for name, is_higher in source.higher_is_better.items()
            if isinstance(is_higher, bool)
        },
    )


def _vllm_for(job_input: JobInput) -> str | None:
    """vLLM's interpreter, if this job is to use vLLM."""
    benchmark = job_input.benchmark
    if not benchmark.wants_vllm(has_gpus=job_input.gpus > 0):
        return None
    if not (python := find_vllm(benchmark)):
        if benchmark.needs_vllm:
            raise OnsaveError(f"vllm is not installed where this job runs. Install it with: {INSTALL}")
        logger.warning(f"vllm is not installed, so the slow hf back end is used. Install it with: {INSTALL}")
    return python


def _usable_gpus(python: str, allocated: int) -> int:
    gpus = min(allocated, gpus_seen_by(python)) if allocated else 0
    if gpus < allocated:
        logger.warning(f"the job has {allocated} GPUs, but the harness's torch sees {gpus}.")
    return gpus


def _run_in_process(evaluation: Evaluation) -> int:
    return subprocess.run(_prepare(evaluation), env={**os.environ, **_SAME_ORDER}).returncode


def _run_served(evaluation: Evaluation, vllm: str | None) -> int:
    model = evaluation.revision.model
    # Only its owner can open this folder. It is not in the job's folder, because a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="onsave-") as private:
        if vllm:
            command = vllm_command(vllm, evaluation, Path(private, "vllm.sock"))
        else:
            command = custom_command(evaluation.benchmark.server or [], model)
        address = {"url": command.base_url, "socket": command.socket and str(command.socket), "model": model}
        with serving(command, evaluation.output.parent) as server:
            argv = _prepare(evaluation, {**address, **client_limits(evaluation)})
            # Not OPENAI_API_KEY, which a task may need for a model that judges the answers.
            return server.run_client(argv, {"ONSAVE_SERVER_KEY": server.key, **_SAME_ORDER})


def client_limits(evaluation: Evaluation) -> dict[str, Any]:
    """How many tokens the server takes for a prompt and its answer, and how many requests keep it busy."""
    benchmark, options = evaluation.benchmark, engine_options(evaluation)
    context = evaluation.revision.facts.get("context_length")
    if benchmark.server:
        in_flight = _REQUESTS_PER_COPY * evaluation.layout.gpus if evaluation.has_gpus else _REQUESTS_ON_CPU
        return {"context": context, "in_flight": benchmark.batch_size or in_flight}
    length = options.get("max_model_len")  # vLLM also takes -1 and "auto"
    return {
        "context": length if isinstance(length, int) and length > 0 else context,
        "in_flight": options.get("max_num_seqs", _REQUESTS_PER_COPY) * options["data_parallel_size"],
    }


def _prepare(evaluation: Evaluation, server: dict[str, Any] | None = None) -> list[str]:
    """Write the options for the script that runs the harness, and return its command."""
    options = {"samples": evaluation.benchmark.answers_per_item, "server": server}
    write_json(evaluation.output / _OPTIONS, options, versions.HARNESS_FILES, durable=False)
    logger.info(f"running {shlex.join(command := command_for(evaluation))}")
    return command


def command_for(evaluation: Evaluation) -> list[str]:
    command = [str(evaluation.benchmark.python)]
    if not evaluation.is_served and evaluation.layout.copies > 1:  # a server starts its copies itself
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={evaluation.layout.copies}"]
    return [*command, str(HARNESSES[str(evaluation.benchmark.harness)].script), str(evaluation.output)]


def flatten_scores(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One task gives plain metric names, and several `task/metric`."""
    return {
        f"{task}/{name}" if len(tasks) > 1 else name: value
        for task, metrics in tasks.items()
        for name, value in metrics.items()
        if is_finite(value) or not name.endswith(STDERR)  # with one item, the standard error is "N/A" or NaN
    }


def named_answers(files: list[Path], sources: dict[str, Source]) -> Iterator[Answer]:
    """The answers that the harness's script recorded, with the names of `flatten_scores`.

    With several tasks, an item's id is `task/number`.
    """
    names: dict[str, list[tuple[str, str]]] = {}  # by task. One metric may count for the task and for its group
    for label, source in sources.items():
        prefix = f"{label}/" if len(sources) > 1 else ""
        for task in source.tasks:
            names.setdefault(task, []).extend((key, prefix + name) for key, name in source.metrics.items())
    for file in files:
        for answer in read_lines(file):
            task, given = answer["task"], answer["scores"]
            scores = {name: given[key] for key, name in names.get(task, []) if key in given}
            yield {**answer, "id": f"{task}/{answer['id']}" if len(names) > 1 else answer["id"], "scores": scores}


def _truncated_share(output: Path) -> dict[str, float]:
    if not (output / _ANSWER_COUNTS).exists():  # only a server says why an answer ended
        return {}
    counts = read_json(output / _ANSWER_COUNTS, versions.HARNESS_FILES)
    logger.info(f"{counts['truncated']:,} of {counts['answers']:,} answers were cut off at the token limit.")
    return {TRUNCATED: counts["truncated"] / counts["answers"]}


if __name__ == "__main__":
    try:
        run(JobInput.from_env())
    except OnsaveError as error:
        sys.exit(f"error: {error}")
