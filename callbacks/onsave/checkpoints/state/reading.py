"""Reads saved state without running pickled code, which a downloaded checkpoint could hold."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, distribute_tensor

from onsave.base.errors import OnsaveError
from onsave.checkpoints.dcp_metadata import check_shards

# What NumPy's arrays and scalars are rebuilt from. The Trainer's RNG files need the first.
_NUMPY = [
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilBHILefdU"},
]


def load_file(path: Path) -> Any:
    """What `torch.save` wrote. Tensors are mapped, so that they cost no memory until they are used."""
    return _load(path, path, mmap=True)


def load_copy(path: Path) -> Any:
    """The same for values that outlive the call. A mapped tensor would change when the file is written again."""
    return _load(path, path)


def _load(source: Path | io.BytesIO, origin: Path | str, **options: Any) -> Any:
    try:
        with torch.serialization.safe_globals(_NUMPY):
            return torch.load(source, map_location="cpu", weights_only=True, **options)
    except pickle.UnpicklingError:
        raise OnsaveError(
            f"{origin} holds something other than tensors and plain values, so it is not loaded."
        ) from None
    except (OSError, RuntimeError) as error:
        raise OnsaveError(f"cannot read {origin}: {error}") from None


def fill(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's share of a whole tensor into a plain or sharded one. No rank waits for another."""
    with torch.no_grad():
        if isinstance(target, ShardedTensor):
            for shard in target.local_shards():
                place = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
                shard.tensor.copy_(whole[tuple(slice(start, start + size) for start, size in place)])
        elif isinstance(target, DTensor):
            share = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
            target.to_local().copy_(share.to_local())
        else:
            target.copy_(whole)


class Shards:
    """A folder of torch.distributed.checkpoint shards, saved by any number of ranks."""

    def __init__(self, folder: Path) -> None:
        check_shards(folder)  # `.metadata` is a pickle: refuse a foreign one before torch opens it
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self.entries = metadata.state_dict_metadata
        self.paths = metadata.planner_data  # where each entry stood in the nested state

    def shape(self, name: str) -> torch.Size | None:
        """None for a value that is not a tensor."""
        return getattr(self.entries[name], "size", None)

    def read_into(self, targets: dict[str, Any]) -> None:
        """Tensors are filled in place, and other values are replaced."""
        planner = _SafePlanner()
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # each rank reads alone, on purpose
            try:
                dcp.load(targets, storage_reader=self._reader, planner=planner, no_dist=True)
            except dcp.CheckpointException as error:
                raise OnsaveError(f"cannot read {self._reader.path}: {first_cause(error)}") from None
        targets.update(planner.values)


def first_cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


class _SafePlanner(dcp.DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        self.values[name] = _load(value, f'the value "{name}"')
