"""A rank's work at a save and at a resume must not grow with the number of ranks."""

import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from onsave import CheckpointManager, OnsaveError
from onsave.checkpoints import layout
from onsave.checkpoints.formats.with_torch import load_file
from onsave.checkpoints.stamp import make_stamp, read_stamp, sizes_of_rank
from onsave.state import shards
from tests.support import ranks
from tests.support.many_ranks import LLAMA_70B, index_of, one_rank_of, saves_of_many_ranks, write_checkpoint
from tests.support.reads import counting_reads, reads_at_resume
from tests.support.resuming import make_loop

ONE_LAYER = {name: shape for name, shape in LLAMA_70B.items() if name.startswith("layers.0.")}


@contextmanager
def file_calls():
    """Yields the paths that Python opens and lists, on any thread. Use it in a process of its own."""
    calls, active = {"open": [], "os.scandir": [], "os.listdir": []}, True
    sys.addaudithook(lambda event, args: active and event in calls and calls[event].append(str(args[0])))
    yield calls
    active = False


@pytest.mark.slow
def test_on_save_of_256_ranks_opens_no_index_and_no_other_ranks_file(tmp_path):
    def main():
        for on_save in saves_of_many_ranks(tmp_path, ONE_LAYER, 256):
            with file_calls() as calls:
                on_save()
        return calls

    (calls,) = ranks.run(main)
    opened = [path.split("checkpoint-1/")[-1] for path in calls["open"]]
    assert {layout.rank_of_file(name) for name in opened} == {None, 0}
    assert not [name for name in opened if name.endswith(".metadata")]
    stamp = read_stamp(folder := tmp_path / "checkpoint-1")
    assert len(stamp.files) == 4 * 256 + 3 and stamp.save_id == make_stamp(folder, 1).save_id


def test_a_rank_finds_its_own_files(tmp_path):
    write_checkpoint(folder := tmp_path / "checkpoint-7", index_of(ONE_LAYER, 12), 12)
    others = ["optimizer_0/__1_1.distcp", "averaged/model/pytorch_model_fsdp_0/__1_0.distcp", "extra_state_1.pt"]
    for name in (*others, *(f"global_step7/bf16_zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in (1, 11))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"...")
    expected = {name: size for name, size in make_stamp(folder, 7).files.items() if layout.rank_of_file(name) == 1}
    assert sizes_of_rank(folder, 1, 12) == expected and len(expected) == 8


@pytest.mark.slow
def test_only_rank_0_lists_a_checkpoint_and_reads_its_index(tmp_path):
    def main(saves):
        loop = make_loop("dense", "fsdp2")
        weight = loop["model"].lm_head.weight.detach().to_local()
        with file_calls() as calls, CheckpointManager(tmp_path, **loop, callbacks=["async_checkpoint"]) as manager:
            if saves:
                weight.fill_(7)
                manager.save(1)
            else:
                manager.load()
        listed = [path for path in calls["os.scandir"] + calls["os.listdir"] if "_saving/checkpoint-" in path]
        return weight.unique().tolist(), bool(listed), sum(path.endswith(".metadata") for path in calls["open"])

    assert ranks.run(main, True, world=2) == [([7], True, 2), ([7], False, 0)]  # rank 0 opens them to flush them
    assert ranks.run(main, False, world=2) == [([7], False, 2), ([7], False, 0)]


@pytest.mark.parametrize(("world", "blocks"), [(256, 1), (512, 1), (64, 4), (3, 87)])
def test_a_rank_gets_the_index_entries_that_cover_its_rows(world, blocks):
    def rows(rank, total):
        step = -(-total // world)
        return rank * step, min((rank + 1) * step, total)

    wanted = [{name: rows(rank, shape[0]) for name, shape in ONE_LAYER.items()} for rank in range(world)]
    for part, own in zip(shards._split_index(index_of(ONE_LAYER, 256), wanted), wanted, strict=True):
        assert len(part.storage_data) <= blocks * len(ONE_LAYER)
        for name, (start, end) in own.items():
            chunks = part.state_dict_metadata[name].chunks
            assert chunks[0].offsets[0] <= start and chunks[-1].offsets[0] + chunks[-1].sizes[0] >= end


@pytest.mark.parametrize(("rows", "own"), [(512, slice(510, 512)), (300, slice(0, 0))])
def test_only_a_ranks_rows_are_moved_to_its_device(rows, own, tmp_path):
    """The device is `meta`, so a tensor that is moved there as a whole counts as read, as it would on a GPU."""
    torch.save(torch.ones(rows, 256), tmp_path / "whole.pt")
    whole = load_file(tmp_path / "whole.pt")
    with one_rank_of(512, rank=511):
        mesh = DeviceMesh("meta", torch.arange(512).view(2, 256), _init_backend=False)
        local = whole[own].to("meta")
        target = DTensor.from_local(local, mesh, [Replicate(), Shard(0)], shape=whole.shape, stride=whole.stride())
        with counting_reads(tmp_path) as reads:
            shards.copy_local_part(target, whole)
    assert reads.mapped == local.nbytes


def restore_on_a_2d_mesh(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2))
    whole, uneven, one_row = (torch.arange(1.0, 1 + rows * 8).view(rows, 8) for rows in (8, 5, 1))
    blocks = {
        "hsdp": (uneven, [Replicate(), Shard(0)]),
        "empty shards": (one_row, [Shard(0), Shard(0)]),
        "fsdp and rowwise": (uneven, [Shard(0), Shard(1)]),
        "fsdp and colwise": (whole, [_StridedShard(0, split_factor=2), Shard(0)]),
    }
    interleaved = {
        "fused rows": (whole, [Replicate(), _StridedShard(0, split_factor=2)]),
        "fused columns": (uneven, [Shard(0), _StridedShard(1, split_factor=2)]),
    }
    expected = {name: distribute_tensor(full, mesh, how) for name, (full, how) in (blocks | interleaved).items()}

    def assert_filled(targets):
        for name, target in targets.items():
            assert torch.equal(target.to_local(), expected[name].to_local()), name

    def zeros(names):
        return {name: torch.zeros_like(expected[name]) for name in names}

    for name, target in (targets := zeros(expected)).items():
        shards.copy_local_part(target, (blocks | interleaved)[name][0])
    assert_filled(targets)

    line = init_device_mesh("cpu", (4,))
    saved = {name: distribute_tensor(full, line, [Shard(0)]) for name, (full, _) in (blocks | interleaved).items()}
    dcp.save(saved, checkpoint_id=folder)
    dist.gather_object = dist.scatter_object_list = None  # with NCCL they would connect rank 0 to every rank
    shards.ShardReader(folder).read_into(targets := zeros(blocks))
    assert_filled(targets)
    with pytest.raises(OnsaveError, match="interleaved parts of fused rows"):
        shards.ShardReader(folder).read_into(zeros(interleaved))


@pytest.mark.slow
def test_each_rank_of_a_2d_mesh_gets_its_own_part_from_a_whole_tensor_and_from_shards(tmp_path):
    ranks.run(restore_on_a_2d_mesh, tmp_path, world=4)


@pytest.mark.slow
def test_all_ranks_together_read_a_full_state_about_once(tmp_path):
    read = ranks.run(reads_at_resume, tmp_path / "full", hidden_size=256, intermediate_size=512, world=3)
    size = sum(path.stat().st_size for path in (tmp_path / "full").iterdir())
    assert 0.9 * size < sum(read) < 1.5 * size
