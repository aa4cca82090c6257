"""The `Harness` protocol, and the code that its implementations share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from onsave.base.errors import OnsaveError, Problem
from onsave.benchmarks.job import GpuLayout
from onsave.benchmarks.revision import Revision
from onsave.settings.benchmarks import BenchmarkSettings

_PROMPT_TOKENS = 4096  # reserved for the prompt, but at most a quarter of the context
_TASK_FILE_SUFFIXES = (".py", ".yaml")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The settings of one run of a harness."""

    benchmark: BenchmarkSettings
    revision: Revision
    backend: str  # hf or vllm
    layout: GpuLayout
    has_gpus: bool
    output: Path  # for the harness's own files

    @property
    def uses_chat_template(self) -> bool:
        chosen = self.benchmark.chat_template
        return self.revision.facts.get("chat_template", False) if chosen is None else chosen

    @property
    def generation(self) -> dict[str, Any]:
        """The entry's settings, with `max_new_tokens` reduced if it would leave no room for the prompt."""
        given = self.benchmark.generation.model_dump(exclude_none=True) if self.benchmark.generation else {}
        if (context := self.revision.facts.get("context_length")) and given.get("max_new_tokens", 0) >= context:
            given["max_new_tokens"] = context - min(_PROMPT_TOKENS, context // 4)
        return given

    @property
    def vllm_max_length(self) -> int | None:
        """vLLM reserves memory for its longest sequence, which by default is the model's whole context."""
        context, answer = self.revision.facts.get("context_length"), self.generation.get("max_new_tokens")
        return min(context, answer + 2 * _PROMPT_TOKENS) if context and answer else context


class Harness(Protocol):
    module: str  # the name that Python imports

    def problems(self, benchmark: BenchmarkSettings, package: Path) -> Iterator[Problem]:
        """Mistakes in an entry. `package` is the folder of the installed harness."""

    def prepare_model(self, revision: Revision, backend: str, scratch: Path, trust_remote_code: bool) -> Revision:
        """The revision in a form that the harness can load, prepared in the folder `scratch` if necessary."""

    def config(self, evaluation: Evaluation) -> dict[str, Any]:
        """The content of its config file. Flags are not used, because both harnesses split their values at commas."""

    def arguments(self, evaluation: Evaluation, config: Path) -> list[str]:
        """The command line, without the interpreter."""

    def scores(self, benchmark: BenchmarkSettings, report: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The metrics of each task, from the harness's results file."""


def without_none(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def rename_keys(keys: dict[str, Any], **names: str) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in keys.items()}


def task_files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = []
    for folder, subfolders, names in os.walk(path):
        # Skip virtual environments and a run's _onsave folder.
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "_"))]
        found += [Path(folder, name) for name in names if name.endswith(_TASK_FILE_SUFFIXES)]
    return sorted(found)


def download_revision(revision: Revision) -> Revision:
    """The revision as a local folder."""
    if not revision.commit:
        return revision
    from huggingface_hub import snapshot_download

    return replace(revision, model=snapshot_download(revision.model, revision=revision.commit), commit="")


def base_model_of(adapter: Revision) -> str:
    if not adapter.base_model:
        raise OnsaveError(
            f"the adapter {adapter.model} names no base model. Train it on a model that is loaded with "
            "from_pretrained, so that adapter_config.json has base_model_name_or_path."
        )
    return adapter.base_model


def tokenizer_of(adapter: Revision) -> str:
    """Prefer the adapter's tokenizer to the base model's: it has the tokens and chat template used in training."""
    return adapter.model if Path(adapter.model, "tokenizer_config.json").exists() else base_model_of(adapter)


def merge_adapter(adapter: Revision, folder: Path, trust_remote_code: bool) -> Revision:
    """Merge an adapter into its base model, and save the full model in `folder`."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    adapter = download_revision(adapter)
    options = {"revision": adapter.facts.get("base_revision"), "trust_remote_code": trust_remote_code}
    base = AutoModelForCausalLM.from_pretrained(base_model_of(adapter), dtype="auto", **options)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of(adapter), **options)
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(len(tokenizer))
    PeftModel.from_pretrained(base, adapter.model, torch_device="cpu").merge_and_unload().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return replace(adapter, model=str(folder), facts={**adapter.facts, "adapter": False})
