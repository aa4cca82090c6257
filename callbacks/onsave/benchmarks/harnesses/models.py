"""Brings a revision into the forms that harnesses can load."""

from dataclasses import replace
from pathlib import Path

from onsave.base.errors import OnsaveError
from onsave.benchmarks.revision import Revision


def downloaded(revision: Revision) -> Revision:
    if not revision.commit:
        return revision
    from huggingface_hub import snapshot_download

    return replace(revision, model=snapshot_download(revision.model, revision=revision.commit), commit="")


def base_of(adapter: Revision) -> str:
    if not adapter.base_model:
        raise OnsaveError(
            f"the adapter {adapter.model} names no base model. Train it on a model that is loaded with "
            "from_pretrained, so that adapter_config.json has base_model_name_or_path."
        )
    return adapter.base_model


def tokenizer_of(adapter: Revision) -> str:
    """The adapter's own, which has the tokens and the chat template of training, or else that of its base."""
    return adapter.model if Path(adapter.model, "tokenizer_config.json").exists() else base_of(adapter)


def merged(adapter: Revision, folder: Path, trust_remote_code: bool) -> Revision:
    """A full model in `folder`, made of an adapter and its base model."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    adapter = downloaded(adapter)
    options = {"revision": adapter.facts.get("base_revision"), "trust_remote_code": trust_remote_code}
    base = AutoModelForCausalLM.from_pretrained(base_of(adapter), dtype="auto", **options)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of(adapter), **options)
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(len(tokenizer))
    PeftModel.from_pretrained(base, adapter.model, torch_device="cpu").merge_and_unload().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return replace(adapter, model=str(folder), facts={**adapter.facts, "adapter": False})


def mirrored(revision: Revision, folder: Path) -> Revision:
    """A folder of links to a local model's files, for a harness that writes into the model's folder."""
    if revision.commit:
        return revision
    for file in Path(revision.model).absolute().iterdir():
        (folder / file.name).symlink_to(file)
    return replace(revision, model=str(folder))
