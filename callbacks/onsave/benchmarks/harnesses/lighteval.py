"""Hugging Face's lighteval."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onsave.base.errors import Problem
from onsave.benchmarks.harnesses.harness import Evaluation, merge_adapter, rename_keys, without_none
from onsave.benchmarks.revision import Revision
from onsave.settings.benchmarks import BenchmarkSettings

_SUBCOMMANDS = {"hf": "accelerate", "vllm": "vllm"}
_AVERAGE = ":_average"  # the row for a group of tasks, such as mmlu:*


class Lighteval:
    module = "lighteval"

    def problems(self, benchmark: BenchmarkSettings, package: Path) -> Iterator[Problem]:
        for task in benchmark.tasks or []:
            if not re.fullmatch(r"[^|,]+(\|[0-9]+)?", task):
                legacy = re.fullmatch(r"[^|,]+\|([^|,]+\|[0-9]+)(\|[0-9]+)?", task)
                yield Problem(f'lighteval does not take "{task}". Write "{legacy[1] if legacy else "task|few-shots"}".')
        if benchmark.task_files and Path(benchmark.task_files).is_dir():
            yield Problem("lighteval's task_files is one Python file with a TASKS_TABLE, not a folder. Name the file.")
        if benchmark.backend in (None, "hf") and benchmark.generation and benchmark.generation.max_new_tokens:
            message = "max_new_tokens has no effect on lighteval's hf back end. Set generation_size in the task."
            yield Problem(message, warning=True)

    def prepare_model(self, revision: Revision, backend: str, scratch: Path, trust_remote_code: bool) -> Revision:
        if revision.facts.get("adapter"):  # lighteval's adapter loading fails on hf, and does not exist on vLLM
            return merge_adapter(revision, scratch, trust_remote_code)
        return _link_model(revision, scratch)

    def config(self, evaluation: Evaluation) -> dict[str, Any]:
        benchmark, revision = evaluation.benchmark, evaluation.revision
        generation = rename_keys(evaluation.generation, stop="stop_tokens")
        if evaluation.backend == "hf":
            generation.pop("max_new_tokens", None)  # on hf it truncates the prompt, and not the answer
        parameters = {
            "model_name": revision.model,
            "revision": revision.commit or None,
            "trust_remote_code": benchmark.trust_remote_code,
            "system_prompt": benchmark.system_prompt,
            "override_chat_template": evaluation.uses_chat_template,
            "generation_parameters": generation,
            "cache_dir": str(evaluation.output / "cache"),  # a shared cache would reuse old answers for an edited task
            **_gpu_args(evaluation),
        }
        return {"model_parameters": {**without_none(parameters), **(benchmark.model_args or {})}}

    def arguments(self, evaluation: Evaluation, config: Path) -> list[str]:
        benchmark = evaluation.benchmark
        options = {
            "--output-dir": evaluation.output,
            "--custom-tasks": benchmark.task_files,
            "--max-samples": benchmark.limit,
        }
        flags = [str(word) for option in without_none(options).items() for word in option]
        return ["-m", self.module, _SUBCOMMANDS[evaluation.backend], str(config), ",".join(tasks_of(benchmark)), *flags]

    def scores(self, benchmark: BenchmarkSettings, report: dict[str, Any]) -> dict[str, dict[str, Any]]:
        rows = {task: row for task, row in report["results"].items() if task != "all"}
        asked = {task: re.sub(r"@[^|]*", "", task) for task in tasks_of(benchmark)}  # without its metrics' options
        found = {task: rows.get(name) or rows.get(name.replace("|", _AVERAGE + "|")) for task, name in asked.items()}
        rows = found if all(found.values()) else rows
        names = [task.partition("|")[0] for task in rows]
        return dict(zip(names, rows.values(), strict=True)) if len(set(names)) == len(rows) else rows


def _link_model(revision: Revision, folder: Path) -> Revision:
    """Link a local model's files into `folder`, because lighteval writes its cache into the model's folder."""
    if revision.commit:
        return revision
    for file in Path(revision.model).absolute().iterdir():
        (folder / file.name).symlink_to(file)
    return replace(revision, model=str(folder))


def tasks_of(benchmark: BenchmarkSettings) -> list[str]:
    """The entry's tasks in lighteval's syntax, `task|few-shots`."""
    return [task if "|" in task else f"{task}|{benchmark.num_fewshot or 0}" for task in benchmark.tasks or []]


def _gpu_args(evaluation: Evaluation) -> dict[str, Any]:
    layout, batch_size = evaluation.layout, evaluation.benchmark.batch_size
    if evaluation.backend == "hf":
        # The automatic batch size needs a GPU: it is found by running out of GPU memory.
        return {"model_parallel": layout.split > 1, "batch_size": batch_size or (None if evaluation.has_gpus else 1)}
    return {
        "dtype": "auto",
        "tensor_parallel_size": layout.split,
        "data_parallel_size": layout.copies,
        "max_model_length": evaluation.vllm_max_length,
        "max_num_seqs": batch_size,
    }
