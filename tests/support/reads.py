"""Counts the bytes that a process reads from a folder, through `read` or through memory maps."""

from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onsave.checkpoints import layout
from onsave.state import live
from onsave.state.restoring import restore_optimizer, restore_weights
from tests.support import tiny
from tests.support.resuming import assert_same, state_of


class _MappedReads(TorchDispatchMode):
    """Adds up the inputs of torch's operations that lie in a mapped file. A view reads nothing."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.mapped, self.by_calls = str(folder), 0, 0

    @property
    def bytes(self):
        return self.mapped + self.by_calls

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and operation.overloadpacket is not torch.ops.aten.set_:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is torch.Tensor]
            self.mapped += sum(tensor.nbytes for tensor in tensors if self._is_mapped(tensor))
        return operation(*args, **(kwargs or {}))

    def _is_mapped(self, tensor):
        if tensor.nbytes < 1024 or tensor.untyped_storage().resizable():  # torch's own memory is resizable
            return False
        before = _read_by_calls()
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if self.folder in line]
        self.by_calls -= _read_by_calls() - before
        ranges = ([int(address, 16) for address in line.split()[0].split("-")] for line in lines)
        return any(start <= tensor.data_ptr() < end for start, end in ranges)


def _read_by_calls():
    return psutil.Process().io_counters().read_chars


@contextmanager
def counting_reads(folder):
    """Yields an object whose `bytes` is right after the block. `read` calls on other files count too."""
    with _MappedReads(folder) as counter:
        torch.zeros(1)  # torch imports modules at the first operation
        before = _read_by_calls()
        yield counter
    counter.by_calls += _read_by_calls() - before


def reads_at_resume(folder, **sizes):
    """On every rank. Saves the two files of FSDP's FULL_STATE_DICT, and returns the bytes that restoring them reads."""
    dist.init_process_group("gloo")
    model = tiny.model(**sizes)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.ones(1, 4, dtype=torch.long)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        folder.mkdir()
        torch.save(model.state_dict(), folder / layout.GATHERED_WEIGHTS)
        torch.save(live.named_optimizer_state(model, optimizer), folder / layout.GATHERED_OPTIMIZER)
    dist.barrier()

    sharded = fully_shard(tiny.model(**sizes), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    resumed = torch.optim.AdamW(sharded.parameters())
    with counting_reads(folder) as reads:
        restore_weights(sharded, folder)
        restore_optimizer(sharded, resumed, folder)
    assert_same(state_of(sharded, resumed), state_of(model, optimizer))
    return reads.bytes
