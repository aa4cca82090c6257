"""Inside a job: makes a local folder of the revision, for a harness or a server to load."""

import json
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onsave.base import compat
from onsave.base.errors import OnsaveError
from onsave.base.files import write_text
from onsave.base.logging import logger
from onsave.benchmarks.revision import Revision

SCRATCH = "_model"  # in the job's folder
_THINK_TAGS = ("<think>", "</think>")
# A model that onsave did not publish may hold its weights several times.
_OTHER_FORMATS = ["original/*", "onnx/*", "*.gguf", "*.h5", "*.msgpack"]


@contextmanager
def scratch_folder(job_folder: Path) -> Iterator[Path]:
    """A folder that is removed afterwards, also when the job is cancelled. /tmp may be too small for a model."""

    def exit_once(signum: int, frame: object) -> None:
        signal.signal(signum, signal.SIG_IGN)  # it comes from the scheduler and from the runner
        sys.exit(128 + signum)

    signal.signal(signal.SIGTERM, exit_once)
    shutil.rmtree(scratch := job_folder / SCRATCH, ignore_errors=True)  # left over if the job was killed and requeued
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def on_disk(revision: Revision, scratch: Path) -> Revision:
    """The revision with a folder as its `model`: the one on the shared disk, or else a download."""
    if revision.path:
        return replace(revision, model=str(revision.path), commit="")
    if not revision.commit:
        raise OnsaveError(f"the revision's folder {revision.model} is gone, or this machine cannot see it.")
    return replace(revision, model=_download(revision, scratch / "download"), commit="")


def _download(revision: Revision, folder: Path) -> str:
    from huggingface_hub import constants, snapshot_download

    logger.info(f"{revision.model} at {revision.commit} is not on the shared disk, so it is taken from the Hub.")
    try:
        # With `local_dir`, nothing is added to the cache. Offline, the cache is the only place left to look.
        target = None if constants.HF_HUB_OFFLINE else folder
        return snapshot_download(
            revision.model, revision=revision.commit, local_dir=target, ignore_patterns=_OTHER_FORMATS
        )
    except OSError as error:
        raise OnsaveError(
            f"{revision.model} at {revision.commit} cannot be downloaded: {error}\n"
            "Run this job where the Hub can be reached, without HF_HUB_OFFLINE."
        ) from None


def whole_model(local: Revision, scratch: Path, trust_remote_code: bool) -> Revision:
    """A full model as it is, and an adapter merged into its base model."""
    if not local.facts.get("adapter"):
        return local
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from onsave.export.merge import merged_model

    folder = scratch / "merged"
    options = {"revision": local.facts.get("base_revision"), "trust_remote_code": trust_remote_code}
    base = AutoModelForCausalLM.from_pretrained(base_model_of(local), **{compat.dtype_key(): "auto"}, **options)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of(local), **options)
    rows = base.get_input_embeddings().num_embeddings
    if len(tokenizer) > rows or (len(tokenizer) < rows and _has_embeddings_for(len(tokenizer), base, local)):
        base.resize_token_embeddings(len(tokenizer))
    merged_model(PeftModel.from_pretrained(base, local.model, torch_device="cpu")).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if (own := Path(local.model, "generation_config.json")).exists():  # it has the end tokens that were trained
        shutil.copyfile(own, folder / own.name)
    return replace(local, model=str(folder), facts={**local.facts, "adapter": False})


def _has_embeddings_for(tokens: int, base: Any, adapter: Revision) -> bool:
    """Whether training has cut the base model's padded embeddings to this size."""
    from peft import load_peft_weights

    name = next(name for name, module in base.named_modules() if module is base.get_input_embeddings())
    saved = load_peft_weights(adapter.model, device="cpu")
    return any(f".{name}." in key and key.endswith("weight") and len(value) == tokens for key, value in saved.items())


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


def linked_for_harness(local: Revision, scratch: Path) -> Revision:
    """Links to the model's files in a folder of the job's own, because lighteval writes into the model's folder."""
    (folder := scratch / "model").mkdir()
    for file in Path(local.model).iterdir():
        (folder / file.name).symlink_to(file)
    _keep_think_tags(folder)
    return replace(local, model=str(folder))


def _keep_think_tags(folder: Path) -> None:
    """Make the tags ordinary tokens. Special tokens are left out of answers, so the reasoning would be graded."""
    tokens_file, config_file = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not tokens_file.exists() or not config_file.exists():
        return
    tokens, config = json.loads(tokens_file.read_bytes()), json.loads(config_file.read_bytes())
    added = [*tokens.get("added_tokens", []), *config.get("added_tokens_decoder", {}).values()]
    if not (tags := [token for token in added if token["content"] in _THINK_TAGS and token["special"]]):
        return
    for tag in tags:
        tag["special"] = False
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(config.get(key), list):
            config[key] = [token for token in config[key] if token not in _THINK_TAGS]
    # This replaces the links, and leaves the revision's files as they are.
    write_text(tokens_file, json.dumps(tokens), durable=False)
    write_text(config_file, json.dumps(config), durable=False)
