"""The exported folder: what it holds, what it shares with the checkpoint, and how much memory making it takes."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in, link_or_copy, sha256_of
from onsave.export.model import export, source_files
from tests.support import tiny
from tests.support.exports import assert_same_weights, config_in, sharded_run, tensors_in

PUBLISHED = {
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A stock Trainer's checkpoint, with a token in it and a stray file."""
    out = tmp_path_factory.mktemp("plain")
    tiny.trainer(out, max_steps=2, hub_token="hf_plantedPlantedPlantedPlanted").train()
    (out / "checkpoint-2/secrets.json").write_text("{}")
    return out / "checkpoint-2"


def test_only_the_model_is_read_and_published(plain, tmp_path):
    assert set(source_files(plain)) == PUBLISHED

    export(plain, tmp_path / "dest")

    assert set(files_in(tmp_path / "dest")) == PUBLISHED
    assert config_in(plain)["use_cache"] is False
    assert config_in(tmp_path / "dest") == config_in(plain) | {"use_cache": True}


def test_a_copy_has_the_same_bytes_shares_nothing_and_follows_the_umask(plain, tmp_path):
    before = os.umask(0o027)
    try:
        hashes = export(plain, tmp_path / "dest")
    finally:
        os.umask(before)

    assert hashes == {"model.safetensors": sha256_of(plain / "model.safetensors")}
    assert hashes["model.safetensors"] == sha256_of(tmp_path / "dest/model.safetensors")
    stats = [path.stat() for path in files_in(tmp_path / "dest").values()]
    assert {(stat.st_nlink, stat.st_mode & 0o777) for stat in stats} == {(1, 0o640)}


def test_only_unchanged_weights_are_linked(plain, tmp_path):
    export(plain, tmp_path / "same", link=True)
    export(plain, tmp_path / "cast", link=True, dtype="bfloat16")

    assert (tmp_path / "same/model.safetensors").samefile(plain / "model.safetensors")
    expected = {name: tensor.bfloat16() for name, tensor in tensors_in(plain).items()}
    torch.testing.assert_close(tensors_in(tmp_path / "cast"), expected, rtol=0, atol=0)
    assert config_in(tmp_path / "cast")["dtype"] == "bfloat16"


def test_without_copy_file_range_the_bytes_are_the_same(plain, tmp_path, monkeypatch):
    def across_file_systems(*_):
        raise OSError(18, "Invalid cross-device link")

    export(plain, tmp_path / "kernel", hashes=False)
    monkeypatch.setattr(os, "copy_file_range", across_file_systems, raising=False)
    export(plain, tmp_path / "python", hashes=False)

    assert len({sha256_of(folder / "model.safetensors") for folder in (plain, *tmp_path.iterdir())}) == 1


@pytest.mark.parametrize("link", [False, True])
def test_output_shards_have_an_index_and_can_be_exported_again(plain, tmp_path, link):
    export(plain, split := tmp_path / "split", max_shard_size=8000, link=link)
    export(split, again := tmp_path / "again", link=link)

    index = config_in(split, "model.safetensors.index.json")
    assert set(index["weight_map"].values()) == {path.name for path in split.glob("*.safetensors")}
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors_in(plain).values())
    for folder in (split, again):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        torch.testing.assert_close(dict(loaded), tensors_in(plain), rtol=0, atol=0)

    (lost := next(split.glob("model-00002-*"))).unlink()
    with pytest.raises(OnsaveError, match=f"{lost.name} is missing"):
        export(split, tmp_path / "never")


def test_the_source_files_are_all_that_export_needs(tmp_path):
    checkpoint, template, reference = sharded_run(tmp_path, tiny.model("moe"))
    for name in source_files(checkpoint):
        link_or_copy(checkpoint / name, tmp_path / "pin" / name)

    export(tmp_path / "pin", tmp_path / "dest", base=template)

    assert_same_weights(tmp_path / "dest", reference)


def test_a_shard_truncated_during_export_leaves_no_output(tmp_path, monkeypatch):
    checkpoint, template, _ = sharded_run(tmp_path, tiny.model())
    shard = checkpoint / "pytorch_model_fsdp_0/__0_0.distcp"
    copy = getattr(os, "copy_file_range", lambda *_: 0)  # conda-forge builds Python without it

    def truncate_and_copy(*arguments):
        os.truncate(shard, 2000)
        return copy(*arguments)

    monkeypatch.setattr(os, "copy_file_range", truncate_and_copy, raising=False)

    with pytest.raises(OnsaveError, match=shard.name):
        export(checkpoint, tmp_path / "to/dest", base=template, hashes=False)

    assert not any((tmp_path / "to").iterdir())


def test_quantized_weights_are_not_cast(plain, tmp_path, capsys):
    export(plain, source := tmp_path / "quantized")
    (source / "config.json").write_text(json.dumps(config_in(source) | {"quantization_config": {"bits": 4}}))

    export(source, tmp_path / "dest", dtype="bfloat16")

    assert_same_weights(tmp_path / "dest", source)
    assert "quantized" in capsys.readouterr().err


def in_a_new_process(checkpoint, dest, template, **options):
    """Export, and return whether torch was imported and how many MiB that process grew by while exporting."""
    code = f"""
import sys
from pathlib import Path
from onsave.export.model import export
peak = lambda: int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
if {"dtype" in options}:
    import torch
before = peak()
export(Path(sys.argv[1]), Path(sys.argv[2]), base=sys.argv[3], **{options})
print("torch" in sys.modules, peak() - before)
"""
    imported, growth = subprocess.check_output([sys.executable, "-c", code, checkpoint, dest, template]).split()
    return imported == b"True", int(growth)


@pytest.mark.slow
def test_memory_stays_far_below_one_tensor_and_only_a_cast_imports_torch(tmp_path):
    model = tiny.model("moe", vocab_size=2_000_000, tie_word_embeddings=True)  # the embeddings are 122 MiB
    checkpoint, template, reference = sharded_run(tmp_path, model)

    for source in (checkpoint, reference):
        imported, growth = in_a_new_process(source, tmp_path / "dest", template)
        assert not imported
        assert growth < 40
        assert_same_weights(tmp_path / "dest", reference)
    assert in_a_new_process(checkpoint, tmp_path / "dest", template, dtype="bfloat16")[1] < 40

    for dtype in ("auto", "bfloat16"):  # far more blocks than there are buffers
        hashes = export(checkpoint, tmp_path / "dest", base=template, dtype=dtype)
        assert hashes == {"model.safetensors": sha256_of(tmp_path / "dest/model.safetensors")}
