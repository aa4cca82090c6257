"""Reading DCP shards without torch, and shards that are damaged or contain pickled code."""

import os
import pickle
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints.formats.dcp import read_weights
from onsave.checkpoints.formats.dcp_index import read_index
from onsave.checkpoints.formats.lazy_tensor import BLOCK_SIZE, Span, same_bytes
from onsave.checkpoints.formats.with_torch import DcpReader
from onsave.export.model import export
from tests.support import ranks, tiny
from tests.support.exports import MakesAFolder, assert_same_weights, save_shards


def assert_read_as(checkpoint, state):
    read = {name: weight.to_torch() for name, weight in read_weights(checkpoint).items()}
    torch.testing.assert_close(read, {f"model.{name}": value for name, value in state.items()}, rtol=0, atol=0)


def varied_state():
    grid = torch.arange(24.0).reshape(4, 6)
    kinds = (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool)
    return {
        **{str(kind): grid.to(kind) for kind in kinds},
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "transposed": grid.clone().t(),
        "view": grid[1:3],
        "channels_last": torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "several_blocks": torch.rand(BLOCK_SIZE // 2 + 3),
    }


def test_every_kind_of_tensor(tmp_path):
    state = varied_state()
    assert_read_as(save_shards(tmp_path, state), state)


def test_a_shard_of_the_right_size_but_zeroed_is_named(tmp_path):
    shard = save_shards(tmp_path, {"w": torch.ones(2)}) / "pytorch_model_fsdp_0/__0_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size))

    with pytest.raises(OnsaveError, match=shard.name):
        assert_read_as(tmp_path, {})


def save_by_rows_and_columns(root):
    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (3,))
    model = tiny.model("moe")
    for name, axis in (("rows", 0), ("columns", -1)):
        state = {key: distribute_tensor(value, mesh, [Shard(axis)]) for key, value in model.state_dict().items()}
        dcp.save({"app": {"model": state, "optimizer": {"step": torch.tensor(1)}}}, checkpoint_id=root / name)


@pytest.mark.slow
def test_shards_of_rows_and_of_columns_give_the_same_model(tmp_path, monkeypatch):
    ranks.run(save_by_rows_and_columns, tmp_path, world=3)
    reference = tiny.save_model(tmp_path / "reference", "moe")

    for name in ("rows", "columns"):
        export(tmp_path / name, tmp_path / f"from-{name}", base=reference)
        assert_same_weights(tmp_path / f"from-{name}", reference)

    rows, columns = (read_weights(tmp_path / name) for name in ("rows", "columns"))
    for block_size in (24, 200, 2500):  # a part of a row, several rows, and several experts
        monkeypatch.setattr("onsave.checkpoints.formats.dcp.BLOCK_SIZE", block_size)
        for name, tensor in columns.items():
            assert all(map(same_bytes, tensor.slices(101), rows[name].slices(101))), name
            assert all(len(piece) <= block_size for piece in tensor.pieces())


def test_the_index_lists_only_tensors(tmp_path):
    index = read_index(save_shards(tmp_path, {"w": torch.zeros(2, 3), "lr": 0.1}) / "pytorch_model_fsdp_0")

    assert (index.tensors["model.w"].dtype, index.tensors["model.w"].shape) == ("F32", (2, 3))
    assert list(index.tensors) == ["model.w"]


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)])
def test_a_missing_or_short_file_is_named(tmp_path, name, damage):
    shards = save_shards(tmp_path, {"w": torch.zeros(2)}) / "pytorch_model_fsdp_0"
    read_index(shards)
    damage(shards / name)

    with pytest.raises(OnsaveError, match=re.escape(str(shards / name))):
        read_index(shards)


def test_no_pickle_is_run(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))

    with pytest.raises(OnsaveError, match=r"would run posix\.mkdir"):
        read_index(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_torch_uses_the_checked_index_and_does_not_open_the_file_again(tmp_path):
    shards = save_shards(tmp_path, {"w": torch.ones(2)}) / "pytorch_model_fsdp_0"
    reader, state = DcpReader(shards), {"model.w": torch.zeros(2)}
    (shards / ".metadata").unlink()

    reader.read_into(state)

    assert state["model.w"].tolist() == [1, 1]


def test_an_index_may_not_point_outside_its_folder(tmp_path):
    index = save_shards(tmp_path, {"w": torch.zeros(2)}) / "pytorch_model_fsdp_0/.metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))

    with pytest.raises(OnsaveError, match="outside its folder"):
        read_index(index.parent)


@pytest.mark.slow
def test_weights_that_torchao_wraps_for_fp8_training(tmp_path):
    float8 = pytest.importorskip("torchao.float8")  # not a development dependency: every process would import it

    model = torch.nn.Sequential(torch.nn.Linear(16, 32))
    plain = {name: value.clone() for name, value in model.state_dict().items()}
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8.convert_to_float8_training(model, config=config)
    save_shards(tmp_path, model.state_dict())

    assert b"WeightWithDynamicFloat8CastTensor" in (tmp_path / "pytorch_model_fsdp_0/__0_0.distcp").read_bytes()
    assert_read_as(tmp_path, plain)
    assert all(isinstance(piece, Span) for piece in read_weights(tmp_path)["model.0.weight"].pieces())


class OwnTensor(torch.Tensor):
    pass


def test_another_class_of_tensor_is_named_and_not_called_damage(tmp_path):
    with pytest.raises(OnsaveError, match=r"holds model\.w as a .*OwnTensor, which export cannot read"):
        read_weights(save_shards(tmp_path, {"w": torch.ones(2).as_subclass(OwnTensor)}))


def test_the_tensors_of_a_file_share_one_path_in_memory(tmp_path):
    weights = read_weights(save_shards(tmp_path / "checkpoint", {"a": torch.ones(2), "b": torch.ones(2)}))
    (one,), (other,) = (weight.pieces() for weight in weights.values())
    assert one.path is other.path
