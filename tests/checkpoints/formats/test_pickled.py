"""Weights that `save_pretrained` wrote with `torch.save`."""

import json

import pytest
import torch
from safetensors.torch import load_file

from onsave.base.errors import OnsaveError
from onsave.checkpoints.integrity import find_damage
from onsave.export.model import export
from tests.support.exports import MakesAFolder

SHARED = torch.arange(6.0).reshape(2, 3)
WEIGHTS = {"a": SHARED, "tied": SHARED, "row": SHARED[1], "transposed": SHARED.T}


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint-1").mkdir()
    (folder / "trainer_state.json").write_text("{}")
    return folder


def test_shards_are_exported_and_a_damaged_one_is_noticed(checkpoint, tmp_path):
    files = {name: f"pytorch_model-0000{1 + (name == 'transposed')}-of-00002.bin" for name in WEIGHTS}
    for file in set(files.values()):
        torch.save({name: WEIGHTS[name] for name in files if files[name] == file}, checkpoint / file)
    assert find_damage(checkpoint)
    (checkpoint / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert find_damage(checkpoint) is None
    export(checkpoint, tmp_path / "dest", link=True)
    torch.testing.assert_close(load_file(tmp_path / "dest/model.safetensors"), WEIGHTS, rtol=0, atol=0)
    (shard := checkpoint / files["a"]).write_bytes(shard.read_bytes()[:-30])
    assert "cut short" in find_damage(checkpoint)


def test_an_adapter_is_preferred_to_the_whole_state_beside_it(checkpoint, tmp_path):
    torch.save(WEIGHTS, checkpoint / "pytorch_model.bin")
    torch.save({"lora": SHARED}, checkpoint / "adapter_model.bin")
    (checkpoint / "adapter_config.json").write_text('{"r": 2}')
    export(checkpoint, tmp_path / "dest")
    assert list(load_file(tmp_path / "dest/adapter_model.safetensors")) == ["lora"]


def test_no_pickle_is_run(checkpoint, tmp_path):
    torch.save({"a": SHARED, "b": MakesAFolder(tmp_path / "ran")}, checkpoint / "pytorch_model.bin")
    with pytest.raises(OnsaveError, match="other than tensors"):
        export(checkpoint, tmp_path / "dest")
    assert not (tmp_path / "ran").exists()
