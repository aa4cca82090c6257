"""Hugging Face's lighteval."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onsave.base.errors import Problem
from onsave.benchmarks.harnesses.harness import Evaluation, renamed, without_none
from onsave.benchmarks.harnesses.models import merged, mirrored
from onsave.benchmarks.revision import Revision
from onsave.settings.benchmarks import BenchmarkSettings

_SUBCOMMANDS = {"hf": "accelerate", "vllm": "vllm"}
_AVERAGE = ":_average"  # of a family of tasks, such as mmlu:*


class Lighteval:
    module = "lighteval"

    def problems(self, benchmark: BenchmarkSettings, home: Path) -> Iterator[Problem]:
        for task in benchmark.tasks or []:
            if not re.fullmatch(r"[^|,]+(\|[0-9]+)?", task):
                older = re.fullmatch(r"[^|,]+\|([^|,]+\|[0-9]+)(\|[0-9]+)?", task)
                yield Problem(f'lighteval does not take "{task}". Write "{older[1] if older else "task|few-shots"}".')
        if benchmark.task_files and Path(benchmark.task_files).is_dir():
            yield Problem("lighteval's task_files is one Python file with a TASKS_TABLE, not a folder. Name the file.")
        if benchmark.backend in (None, "hf") and benchmark.generation and benchmark.generation.max_new_tokens:
            message = "max_new_tokens has no effect on lighteval's hf back end. Set generation_size in the task."
            yield Problem(message, warning=True)

    def load_from(self, revision: Revision, backend: str, scratch: Path, trust_remote_code: bool) -> Revision:
        if revision.facts.get("adapter"):  # lighteval's own loader of adapters fails, and its vLLM back end has none
            return merged(revision, scratch, trust_remote_code)
        return mirrored(revision, scratch)  # its cache lands inside a local model's folder

    def config(self, evaluation: Evaluation) -> dict[str, Any]:
        benchmark, revision = evaluation.benchmark, evaluation.revision
        generation = renamed(evaluation.generation, stop="stop_tokens")
        if evaluation.backend == "hf":
            generation.pop("max_new_tokens", None)  # there it cuts the prompt, and not the answer
        parameters = {
            "model_name": revision.model,
            "revision": revision.commit or None,
            "trust_remote_code": benchmark.trust_remote_code,
            "system_prompt": benchmark.system_prompt,
            "override_chat_template": evaluation.uses_chat_template,
            "generation_parameters": generation,
            "cache_dir": str(evaluation.output / "cache"),  # a shared one would answer for a task that was edited
            **_layout(evaluation),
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


def tasks_of(benchmark: BenchmarkSettings) -> list[str]:
    """In lighteval's syntax, `task|few-shots`."""
    return [task if "|" in task else f"{task}|{benchmark.num_fewshot or 0}" for task in benchmark.tasks or []]


def _layout(evaluation: Evaluation) -> dict[str, Any]:
    layout, batch_size = evaluation.layout, evaluation.benchmark.batch_size
    if evaluation.backend == "hf":
        # Its search for a batch size relies on a GPU running out of memory.
        return {"model_parallel": layout.split > 1, "batch_size": batch_size or (None if evaluation.has_gpus else 1)}
    return {
        "dtype": "auto",
        "tensor_parallel_size": layout.split,
        "data_parallel_size": layout.copies,
        "max_model_length": evaluation.vllm_length,
        "max_num_seqs": batch_size,
    }
