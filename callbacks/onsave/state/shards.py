"""Writes and reads each rank's own part of sharded tensors, so that its work does not grow with the number of ranks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Shard, _StridedShard

from onsave.base.errors import BadInput
from onsave.checkpoints import ranks
from onsave.checkpoints.formats.with_torch import DcpReader
from onsave.checkpoints.ranks import RankGroup
from onsave.state.store_group import StoreGroup

_Rows = tuple[int, int]  # the first row, and the one after the last


class ShardWriter:
    """The stages of `dcp.save`, which itself needs a process group. The folder is the same as it would write."""

    def __init__(self, folder: Path, state: Any) -> None:
        self._state, self._planner = state, dcp.DefaultSavePlanner()
        self._writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # that copy would use CUDA

    def plan(self) -> dcp.SavePlan:
        self._planner.set_up_planner(self._state, self._writer.storage_meta(), is_coordinator=ranks.is_main())
        self._writer.set_up_storage_writer(ranks.is_main())
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def combine_plans(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Decide which rank writes each value that several ranks hold. Call on rank 0."""
        plans, self._index = self._planner.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def write(self, plan: dcp.SavePlan) -> list[Any]:
        return self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def write_index(self, results: list[list[Any]]) -> None:
        """Write the folder's index. Call on rank 0."""
        self._writer.finish(self._index, results)


class ShardReader(DcpReader):
    """Reads each rank's own rows from a shard folder. Use it on every rank. Only rank 0 parses the index.

    The index lists every rank's block of every tensor: over half a million for the optimizer of 70B on 256 ranks.
    """

    def __init__(self, folder: Path) -> None:
        def parse() -> tuple[dict[str, Any], Any]:
            DcpReader.__init__(self, folder)
            self._index = self._reader.read_metadata()
            return {name: _with_blocks(entry, []) for name, entry in self.entries.items()}, self.paths

        self._folder = folder
        self.entries, self.paths = ranks.on_main(parse)

    def read_into(self, targets: dict[str, Any]) -> None:
        # NCCL's gather and scatter would connect rank 0 to every rank, and keep those buffers in its GPU memory.
        group = StoreGroup() if ranks.world_size() > 1 else RankGroup()
        with group.taking_part():
            wanted = group.to_main(group.on_all(lambda: self._wanted_rows(targets)))
            parts = group.on_all(lambda: _split_index(self._index, wanted) if wanted else [])
            self._reader = _ReaderOfPart(self._folder, group.from_main(parts))
        super().read_into(targets)

    def _wanted_rows(self, targets: dict[str, Any]) -> dict[str, _Rows | None]:
        if name := next((name for name, target in targets.items() if _interleaved_indices(target)), None):
            raise BadInput(
                f"{self._folder} cannot be resumed in this run: the ranks hold interleaved parts of {name}, which "
                "torch would read wrongly from shards. Resume without tensor parallelism, or from a full checkpoint."
            )
        return {name: _local_rows(target) for name, target in targets.items()}


class _ReaderOfPart(dcp.FileSystemReader):
    def __init__(self, folder: Path, part: Metadata) -> None:
        super().__init__(folder)
        self._part = part

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._part


def _split_index(index: Metadata, wanted: list[dict[str, _Rows | None]]) -> list[Metadata]:
    """For each rank, an index with only the blocks that may overlap its rows."""
    parts = [Metadata({}, storage_data={}) for _ in wanted]
    for name, entry in index.state_dict_metadata.items():
        blocks = sorted(getattr(entry, "chunks", ()), key=lambda block: block.offsets)
        starts = [sum(block.offsets[:1]) for block in blocks]
        ends = list(accumulate((sum(block.offsets[:1]) + sum(block.sizes[:1]) for block in blocks), max))
        keys = [MetadataIndex(name, block.offsets) for block in blocks] or [MetadataIndex(name)]
        for part, rows_of in zip(parts, wanted, strict=True):
            if name in rows_of:
                rows = rows_of[name] if blocks else None
                own = slice(bisect_right(ends, rows[0]), bisect_left(starts, rows[1])) if rows else slice(None)
                part.state_dict_metadata[name] = _with_blocks(entry, blocks[own])
                part.storage_data |= {key: index.storage_data[key] for key in keys[own] if key in index.storage_data}
    return parts


def _with_blocks(entry: Any, blocks: list[Any]) -> Any:
    return replace(entry, chunks=blocks) if isinstance(entry, TensorStorageMetadata) else entry


def _local_rows(target: Any) -> _Rows | None:
    """The rows that this rank holds of a sharded tensor. None for a value that it needs whole."""
    if not isinstance(target, DTensor | ShardedTensor) or not target.size():
        return None
    rows = [(offsets[0], offsets[0] + len(block)) for offsets, block in _local_blocks(target)]
    return min((start for start, _ in rows), default=0), max((end for _, end in rows), default=0)


def copy_local_part(target: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's part of a whole tensor into a plain or sharded one, without a collective.

    The part is cut out before anything is moved to a GPU. So if `whole` is memory-mapped, only that part is read.
    """
    with torch.no_grad():
        interleaved = _interleaved_indices(target)
        for offsets, block in _local_blocks(target):
            part = whole
            for dim, start in enumerate(offsets):
                if dim not in interleaved:
                    part = part[(*[slice(None)] * dim, slice(start, start + block.size(dim)))]
            for dim, indices in interleaved.items():
                part = part.index_select(dim, indices)
            block.copy_(part)


def _interleaved_indices(tensor: Any) -> dict[int, torch.Tensor]:
    """This rank's indices in each dimension in which they are not consecutive.

    Tensor parallelism shards a fused weight that way: a rank has some rows of the gate, and some of the up projection.
    """
    if not isinstance(tensor, DTensor) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return {}
    found = {}
    for dim in {placement.dim for placement in tensor.placements if isinstance(placement, _StridedShard)}:
        indices = torch.arange(tensor.size(dim), device="cpu").view([1] * dim + [-1])
        for placement, count, own in zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True):
            if isinstance(placement, Shard | _StridedShard) and placement.dim == dim:
                indices = placement._split_tensor(indices, count, with_padding=False)[0][own]
        if (indices.diff() != 1).any():
            found[dim] = indices.flatten()
    return found


def _local_blocks(tensor: torch.Tensor) -> Iterator[tuple[Sequence[int], torch.Tensor]]:
    """Each block that this rank holds, with its position in the whole tensor. A plain tensor has no position."""
    if isinstance(tensor, ShardedTensor):
        yield from ((shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards())
    elif not isinstance(tensor, DTensor):
        yield (), tensor
    elif tensor.device_mesh.get_coordinate() is not None:
        yield tensor.__create_chunk_list__()[0].offsets, tensor.to_local()
