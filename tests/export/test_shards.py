"""Reading shards without torch, against torch's own reader; and shards that are damaged or hostile."""

import os
import pickle
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.tensor import Shard, distribute_tensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints.dcp_metadata import check_shards, read_metadata
from onsave.checkpoints.export import export, read_dcp, read_zero, with_torch
from onsave.checkpoints.export.weight import BLOCK
from onsave.checkpoints.safetensors_header import read_header
from tests.support import ranks, tiny
from tests.support.deepspeed_cpu import deepspeed_on_cpu, require_deepspeed, zero
from tests.support.exports import assert_same_weights, save_shards


def assert_read_as(checkpoint, state):
    read = {name: with_torch.to_tensor(weight) for name, weight in read_dcp.read(checkpoint).items()}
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
        "several_blocks": torch.rand(BLOCK // 2 + 3),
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
def test_shards_of_rows_and_of_columns_give_the_same_model(tmp_path):
    ranks.run(save_by_rows_and_columns, tmp_path, world=3)
    reference = tiny.save_model(tmp_path / "reference", "moe")

    for name in ("rows", "columns"):
        export(tmp_path / name, tmp_path / f"from-{name}", base=reference)
        assert_same_weights(tmp_path / f"from-{name}", reference)


def train_partly_frozen(root):
    deepspeed_on_cpu()
    for stage in (1, 3):
        options = {"sub_group_size": 500} if stage == 3 else {}
        trainer = tiny.trainer(root / f"stage{stage}", "tied", max_steps=2, **zero(stage, **options))
        trainer.model.model.layers[0].requires_grad_(False)
        trainer.model.register_buffer("counter", torch.arange(3))
        trainer.train()


def merge_with_deepspeed(checkpoint):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(checkpoint)


@pytest.mark.slow
def test_partitions_are_read_as_deepspeed_reads_them(tmp_path):
    require_deepspeed()
    ranks.run(train_partly_frozen, tmp_path, world=2)
    (tmp_path / "stage1/checkpoint-2/model.safetensors").unlink()

    for stage in ("stage1", "stage3"):
        checkpoint = tmp_path / stage / "checkpoint-2"
        read = {name: with_torch.to_tensor(weight) for name, weight in read_zero.read(checkpoint).items()}
        expected = merge_with_deepspeed(checkpoint)
        torch.testing.assert_close({name: read[name] for name in expected}, dict(expected), rtol=0, atol=0)
        assert set(read) == {*tiny.model("tied").state_dict(), "counter"}

    for path in sorted(checkpoint.glob("global_step2/*.pt")):
        content = path.read_bytes()
        for harm in (lambda: path.write_bytes(content[: len(content) // 2]), path.unlink):  # noqa: B023
            harm()
            with pytest.raises(OnsaveError, match=path.name):
                export(checkpoint, tmp_path / "dest")
        path.write_bytes(content)


def test_the_index_lists_only_tensors(tmp_path):
    metadata = read_metadata(save_shards(tmp_path, {"w": torch.zeros(2, 3), "lr": 0.1}) / "pytorch_model_fsdp_0")

    assert (metadata.tensors["model.w"].dtype, metadata.tensors["model.w"].shape) == ("F32", (2, 3))
    assert list(metadata.tensors) == ["model.w"]


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)])
def test_a_missing_or_short_file_is_named(tmp_path, name, harm):
    shards = save_shards(tmp_path, {"w": torch.zeros(2)}) / "pytorch_model_fsdp_0"
    check_shards(shards)
    harm(shards / name)

    with pytest.raises(OnsaveError, match=re.escape(str(shards / name))):
        check_shards(shards)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_run(tmp_path):
    payload = MakesAFolder(tmp_path / "ran")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(payload))
    (tmp_path / "zero/global_step1").mkdir(parents=True)
    state = {"module": {"w": torch.ones(2)}, "client_state": payload}
    torch.save(state, tmp_path / "zero/global_step1/mp_rank_00_model_states.pt")

    with pytest.raises(OnsaveError, match=r"would run posix\.mkdir"):
        check_shards(tmp_path / "dcp")
    assert with_torch.to_tensor(read_zero.read(tmp_path / "zero")["w"]).tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


def test_an_index_may_not_point_outside_its_folder(tmp_path):
    index = save_shards(tmp_path, {"w": torch.zeros(2)}) / "pytorch_model_fsdp_0/.metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))

    with pytest.raises(OnsaveError, match="outside its folder"):
        check_shards(index.parent)


def test_the_header_gives_type_shape_and_bytes(tmp_path):
    save_file({"w": torch.tensor([[1, 2, 3]], dtype=torch.uint8)}, path := tmp_path / "model.safetensors")

    info = read_header(path)["w"]

    assert (info.dtype, info.shape, path.read_bytes()[info.start : info.end]) == ("U8", (1, 3), b"\1\2\3")


@settings(max_examples=60)
@given(data=st.data())
def test_safetensors_cut_anywhere_are_refused_by_name(tmp_path_factory, data):
    save_file({"a": torch.ones(4), "b": torch.ones(2)}, path := tmp_path_factory.getbasetemp() / "cut.safetensors")
    os.truncate(path, data.draw(st.integers(0, path.stat().st_size - 1)))

    with pytest.raises(OnsaveError, match=r"cut\.safetensors"):
        read_header(path)
