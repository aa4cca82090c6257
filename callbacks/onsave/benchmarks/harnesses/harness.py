"""What onsave needs to know of a harness, and what it tells one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from onsave.base.errors import Problem
from onsave.benchmarks.revision import Revision
from onsave.benchmarks.sizing import Layout
from onsave.settings.benchmarks import BenchmarkSettings

_PROMPT_ROOM = 4096  # tokens, and at most a quarter of the context


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One run of a harness, with every choice made."""

    benchmark: BenchmarkSettings
    revision: Revision
    backend: str  # hf or vllm
    layout: Layout
    has_gpus: bool
    output: Path  # for the harness's own files

    @property
    def uses_chat_template(self) -> bool:
        chosen = self.benchmark.chat_template
        return self.revision.facts.get("chat_template", False) if chosen is None else chosen

    @property
    def generation(self) -> dict[str, Any]:
        """The entry's settings. An answer that would leave no room for the prompt is shortened to fit the model."""
        given = self.benchmark.generation.model_dump(exclude_none=True) if self.benchmark.generation else {}
        if (context := self.revision.facts.get("context_length")) and given.get("max_new_tokens", 0) >= context:
            given["max_new_tokens"] = context - min(_PROMPT_ROOM, context // 4)
        return given

    @property
    def vllm_length(self) -> int | None:
        """vLLM reserves memory for its longest sequence, which by default is the model's whole context."""
        context, answer = self.revision.facts.get("context_length"), self.generation.get("max_new_tokens")
        return min(context, answer + 2 * _PROMPT_ROOM) if context and answer else context


class Harness(Protocol):
    module: str

    def problems(self, benchmark: BenchmarkSettings, home: Path) -> Iterator[Problem]:
        """Mistakes in an entry. `home` is the folder of the installed harness."""

    def load_from(self, revision: Revision, backend: str, scratch: Path, trust_remote_code: bool) -> Revision:
        """The revision in a form that the harness can load, prepared in the folder `scratch` if need be."""

    def config(self, evaluation: Evaluation) -> dict[str, Any]:
        """Settings go in a file: on their command lines, both harnesses cut text at commas."""

    def arguments(self, evaluation: Evaluation, config: Path) -> list[str]:
        """What follows the interpreter on the command line."""

    def scores(self, benchmark: BenchmarkSettings, report: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The metrics of each task, from the harness's results file."""


def without_none(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def renamed(keys: dict[str, Any], **names: str) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in keys.items()}
