"""The steps that need torch: casts, and shards in a form that only its own reader knows."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from onsave.checkpoints.damage import parsing
from onsave.checkpoints.dcp_metadata import HARMLESS_NAMES, METADATA, ShardedTensor
from onsave.checkpoints.dtypes import ITEM_SIZE, TO_TORCH
from onsave.checkpoints.export.weight import BLOCK, Weight, in_memory


def cast(weight: Weight, dtype: str) -> Weight:
    def read(start: int, end: int) -> Iterator[memoryview]:
        start, end = (offset // ITEM_SIZE[dtype] * ITEM_SIZE[weight.dtype] for offset in (start, end))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # a block is too small to share out, and the other cores belong to training
        try:
            for block in in_memory(weight.read(start, end)):
                yield _bytes_of(torch.frombuffer(block, dtype=_dtype(weight.dtype)).to(_dtype(dtype)))
        finally:
            torch.set_num_threads(threads)

    return Weight(dtype, weight.shape, read)


def to_tensor(weight: Weight) -> torch.Tensor:
    tensor = torch.empty(weight.shape, dtype=_dtype(weight.dtype))
    target, position = _bytes_of(tensor), 0
    for block in in_memory(weight.pieces()):
        target[position : position + len(block)] = block
        position += len(block)
    return tensor


def computed(dtype: str, shape: tuple[int, ...], compute: Callable[[], torch.Tensor]) -> Weight:
    """A weight that is whole in memory while it is being read."""

    def read(start: int, end: int) -> Iterator[memoryview]:
        content = _bytes_of(compute().to(_dtype(dtype)))
        for position in range(start, end, BLOCK):
            yield content[position : min(position + BLOCK, end)]

    return Weight(dtype, shape, read)


def dcp_weights(folder: Path, tensors: Mapping[str, ShardedTensor]) -> dict[str, Weight]:
    from torch.distributed import checkpoint as dcp

    with parsing(folder / METADATA), (folder / METADATA).open("rb") as file:
        metadata = _IndexUnpickler(file).load()
    reader = dcp.FileSystemReader(folder)
    reader.read_metadata = lambda **_: metadata  # its own would run whatever the pickle names

    @lru_cache(maxsize=1)  # fused experts are read once for each expert
    def load(key: str) -> torch.Tensor:
        state = {key: torch.empty(tensors[key].shape, dtype=_dtype(tensors[key].dtype))}
        names = ", ".join(sorted({chunk.file for chunk in tensors[key].chunks}))
        with parsing(folder / names), warnings.catch_warnings(action="ignore"):
            try:
                dcp.load(state, storage_reader=reader, no_dist=True)
            except dcp.CheckpointException:  # not an Exception, and its text is a traceback
                raise ValueError(f"torch cannot load {key} from it") from None
        return state[key]

    return {key: computed(tensor.dtype, tensor.shape, partial(load, key)) for key, tensor in tensors.items()}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in HARMLESS_NAMES:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, TO_TORCH[name])


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(tensor.contiguous().view(-1).view(torch.uint8).numpy())
