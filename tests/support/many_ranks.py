"""One process as one rank of hundreds: torch's fake process group, and the files that the other ranks would write."""

import os
import pickle
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the back end)

import onsave
from onsave.checkpoints import layout
from onsave.checkpoints.stamp import sizes_of_rank
from onsave.ledger.ledger import Ledger
from onsave.trainer.callback import SharedCallback
from tests.support import tiny


def decoder_shapes(layers, hidden, intermediate, vocabulary):
    """The parameters of a decoder with 8 key-value heads."""
    layer = {"q": (hidden, hidden), "k": (1024, hidden), "v": (1024, hidden), "o": (hidden, hidden)}
    layer |= {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    layer |= {"input_norm": (hidden,), "attention_norm": (hidden,)}
    shapes = {f"layers.{number}.{name}.weight": shape for number in range(layers) for name, shape in layer.items()}
    return shapes | {
        "embed.weight": (vocabulary, hidden),
        "norm.weight": (hidden,),
        "head.weight": (vocabulary, hidden),
    }


LLAMA_70B = decoder_shapes(80, 8192, 28672, 128256)
QWEN_32B = decoder_shapes(64, 5120, 27648, 152064)


@contextmanager
def one_rank_of(world, rank=0):
    """With 8 ranks on each host. Collectives return at once, and move no data."""
    dist.init_process_group("fake", rank=rank, world_size=world, store=dist.HashStore())
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCAL_WORLD_SIZE", "8")
            yield
    finally:
        dist.destroy_process_group()


def index_of(shapes, world):
    """The index that FSDP2 writes, except that each block claims to take one byte."""
    entries, storage = {}, {}
    for position, (name, (rows, *rest)) in enumerate(shapes.items()):
        step, blocks = -(-rows // world), []
        for rank, start in enumerate(range(0, rows, step)):
            offsets = torch.Size([start, *(0 for _ in rest)])
            blocks.append(ChunkStorageMetadata(offsets, torch.Size([min(step, rows - start), *rest])))
            storage[MetadataIndex(name, offsets, rank)] = _StorageInfo(f"__{rank}_0.distcp", position, 1)
        entries[name] = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size([rows, *rest]), blocks)
    return Metadata(entries, storage_data=storage)


def write_checkpoint(folder, index, world):
    """Every file of a sharded checkpoint that `auto_resume` saved. Both shard folders get this index."""
    content = bytes(len(index.state_dict_metadata))
    for shards in (layout.DCP_WEIGHTS, layout.DCP_OPTIMIZER):
        Path(folder, shards).mkdir(parents=True)
        for rank in range(world):
            Path(folder, shards, f"__{rank}_0.distcp").write_bytes(content)
    pickled = pickle.dumps(index)
    for shards in (layout.DCP_WEIGHTS, layout.DCP_OPTIMIZER):
        Path(folder, shards, ".metadata").write_bytes(pickled)
    for rank in range(world):
        Path(folder, layout.rng_file(rank, world)).write_bytes(content)
        Path(folder, layout.supplement_file(rank, world)).write_bytes(content)
    Path(folder, layout.TRAINER_STATE).write_text(f'{{"global_step": {layout.step_of(folder)}}}')


def saves_of_many_ranks(output_dir, shapes, world, *, saves=1):
    """For each save, yields a function that runs `on_save` as rank 0 of a run that publishes. It has no worker."""
    trainer = tiny.trainer(output_dir, max_steps=saves + 1)
    onsave.attach(trainer, callbacks=["push_to_hub_revision"], worker=False)
    trainer.state.max_steps = saves + 1
    SharedCallback.of(trainer).on_train_begin(trainer.args, trainer.state, trainer.control)
    write_checkpoint(first := layout.folder_of(output_dir, 1), index_of(shapes, world), world)
    pickled = [pickle.dumps(sizes_of_rank(first, rank, world)) for rank in range(world)]

    def all_gather_object(values, own):
        values[:] = map(pickle.loads, pickled)

    on_save = partial(trainer.callback_handler.on_save, trainer.args, trainer.state, trainer.control)
    shutil.copytree(first, unstamped := output_dir / "_unstamped", copy_function=os.link)
    with one_rank_of(world), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather_object", all_gather_object)
        patch.setattr("onsave.trainer.internals.saves.saves_only_shards", lambda trainer: True)
        for trainer.state.global_step in range(1, saves + 1):
            if not (folder := layout.folder_of(output_dir, trainer.state.global_step)).exists():
                shutil.copytree(unstamped, folder, copy_function=os.link)  # not earlier: that would be a rollback
            yield on_save
    for step in range(1, saves + 1):
        (entry,) = Ledger(output_dir).read_step(step)
        assert entry.state == "pending" and len(entry.record.files) > world, entry
