"""The `Harness` protocol, and the code that its implementations share."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from onsave.base.errors import Problem
from onsave.benchmarks.job import GpuLayout
from onsave.benchmarks.revision import Revision
from onsave.settings.benchmarks import BenchmarkSettings

SCRIPTS = Path(__file__).with_name("scripts")
SHARED_ARGS = frozenset({"tokenizer", "trust_remote_code", "seed"})  # `model_args` for both the client and the engine
_PROMPT_TOKENS = 4096  # reserved for the prompt, but at most a quarter of the context


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The settings of one run of a harness."""

    benchmark: BenchmarkSettings
    revision: Revision  # its `model` is a folder
    is_served: bool  # if not, the harness loads the model itself
    layout: GpuLayout
    has_gpus: bool
    output: Path  # for the harness's own files

    @property
    def uses_chat_template(self) -> bool:
        chosen = self.benchmark.chat_template
        return self.revision.facts.get("chat_template", False) if chosen is None else chosen

    @property
    def generation(self) -> dict[str, Any]:
        """The entry's settings, with `max_new_tokens` reduced for a trial, or to leave room for the prompt."""
        given = self.benchmark.generation.model_dump(exclude_none=True) if self.benchmark.generation else {}
        if limit := self.benchmark.resolved and self.benchmark.resolved.token_limit:
            given["max_new_tokens"] = min(given.get("max_new_tokens", limit), limit)
        if (context := self.revision.facts.get("context_length")) and given.get("max_new_tokens", 0) >= context:
            given["max_new_tokens"] = context - min(_PROMPT_TOKENS, context // 4)
        return given

    @property
    def vllm_max_length(self) -> int | None:
        """vLLM reserves memory for its longest sequence, which by default is the model's whole context."""
        context, generation = self.revision.facts.get("context_length"), self.benchmark.generation
        answer = generation and generation.max_new_tokens
        return min(context, answer + 2 * _PROMPT_TOKENS) if context and answer else context


@dataclass(frozen=True)
class Source:
    """A task or a group of tasks, in the names under which the harness's script records its answers."""

    tasks: list[str]
    metrics: dict[str, str]  # the script's name -> the name in the scores
    higher_is_better: dict[str, Any]  # by the name in the scores, as the task declares it


class Harness(Protocol):
    module: str  # the name that Python imports
    script: Path  # runs it, in its own interpreter
    loads_adapters: bool  # on the hf back end. If not, an adapter is merged first
    client_args: frozenset[str]  # the `model_args` that concern prompts and answers, and not the engine

    def problems(self, benchmark: BenchmarkSettings, package: Path) -> Iterator[Problem]:
        """Mistakes in an entry. `package` is the folder of the installed harness."""

    def config(self, evaluation: Evaluation) -> dict[str, Any]:
        """The content of its config file. Flags are not used, because both harnesses split their values at commas."""

    def scores(self, benchmark: BenchmarkSettings, report: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The metrics of each task, from the harness's results file."""

    def sources(self, benchmark: BenchmarkSettings, report: dict[str, Any]) -> dict[str, Source]:
        """Where the metrics of each task in `scores` come from."""


def without_none(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def rename_keys(keys: dict[str, Any], **names: str) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in keys.items()}
