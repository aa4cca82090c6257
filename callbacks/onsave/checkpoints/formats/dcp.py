"""Reads a torch.distributed.checkpoint (DCP) folder, as FSDP saves it: an index called `.metadata`, and shard files.

`dcp_index` reads the index. Tensors are streamed from the shard files without torch, however they are split. Only
compressed ones are read by `with_torch`.
"""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from operator import add, lt, sub
from pathlib import Path

from onsave.base.errors import BadInput
from onsave.checkpoints.formats.dcp_index import INDEX_FILE, Chunk, ShardedTensor, read_index
from onsave.checkpoints.formats.errors import DamagedCheckpoint, parsing
from onsave.checkpoints.formats.lazy_tensor import (
    BLOCK_SIZE,
    ITEM_SIZE,
    LazyTensor,
    Span,
    from_spans,
    read_blocks,
)
from onsave.checkpoints.formats.torch_save import Archive, NeedsTorch, UnknownTensorClass
from onsave.checkpoints.layout import DCP_WEIGHTS


def weight_files(checkpoint: Path) -> list[Path]:
    return [
        path for path in _weights_folder(checkpoint).iterdir() if path.name == INDEX_FILE or path.suffix == ".distcp"
    ]


def read_weights(checkpoint: Path) -> dict[str, LazyTensor]:
    folder = _weights_folder(checkpoint)
    index = read_index(folder)
    weights, for_torch = {}, []
    path_of = cache(folder.joinpath)  # a path for each tensor and rank would take most of the memory
    for key, tensor in index.tensors.items():
        try:
            weights[key] = _lazy_tensor(path_of, tensor)
        except UnknownTensorClass as error:
            raise BadInput(
                f"{folder} holds {key} as a {error}, which export cannot read. Save full state dicts during training."
            ) from None
        except NeedsTorch:
            for_torch.append(key)
        except ValueError:
            raise DamagedCheckpoint(f"{folder / INDEX_FILE} lists only a part of {key}") from None
    if for_torch:
        from onsave.checkpoints.formats.with_torch import read_dcp_tensors

        weights |= read_dcp_tensors(index, for_torch)
    return weights


def _weights_folder(checkpoint: Path) -> Path:
    return checkpoint / DCP_WEIGHTS if (checkpoint / DCP_WEIGHTS).is_dir() else checkpoint


def _lazy_tensor(path_of: Callable[[str], Path], tensor: ShardedTensor) -> LazyTensor:
    """The tensor as byte ranges of the shard files. Raises `NeedsTorch` unless every chunk is plain bytes."""
    chunks = sorted(tensor.chunks, key=lambda chunk: chunk.offsets)
    if any(chunk.encoded for chunk in chunks):
        raise NeedsTorch
    spans = tuple(_chunk_span(path_of(chunk.file), chunk, tensor.dtype) for chunk in chunks)
    if sum(math.prod(chunk.sizes) for chunk in chunks) < math.prod(tensor.shape):
        raise ValueError("chunks are missing")
    if _are_consecutive_rows(chunks, tensor.shape):
        return from_spans(tensor.dtype, tensor.shape, spans)
    return LazyTensor(
        tensor.dtype, tensor.shape, partial(_read_interleaved, tensor, list(zip(chunks, spans, strict=True)))
    )


def _are_consecutive_rows(chunks: list[Chunk], shape: tuple[int, ...]) -> bool:
    row = 0
    for chunk in chunks:
        if chunk.sizes[1:] != shape[1:] or sum(chunk.offsets) != row:
            return False
        row += chunk.sizes[0] if chunk.sizes else 1
    return True


def _read_interleaved(
    whole: ShardedTensor, parts: Sequence[tuple[Chunk, Span]], start: int, end: int
) -> Iterator[memoryview]:
    """Stream a tensor that is not split by rows alone, as under tensor parallelism.

    It is put together in small blocks: one index on the leading axes, a range on the next, and all of the others.
    What a chunk has of such a block is contiguous in its file.
    """
    import numpy as np

    shape, item = whole.shape, ITEM_SIZE[whole.dtype]
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) * item <= BLOCK_SIZE)
    row_size = math.prod(shape[axis + 1 :]) * item
    while start < end:
        *leading, first = map(int, np.unravel_index(start // row_size, shape[: axis + 1]))
        skipped = start % row_size
        rows = min(BLOCK_SIZE // row_size, shape[axis] - first, math.ceil((end - start + skipped) / row_size))
        corner = (*leading, first, *[0] * len(shape[axis + 1 :]))
        block = np.zeros((*[1] * axis, rows, *shape[axis + 1 :]), f"V{item}")
        for chunk, span in parts:
            low = tuple(map(max, corner, chunk.offsets))
            high = tuple(map(min, map(add, corner, block.shape), map(add, chunk.offsets, chunk.sizes)))
            if all(map(lt, low, high)):
                target = block[tuple(map(slice, map(sub, low, corner), map(sub, high, corner)))]
                position = int(np.ravel_multi_index(tuple(map(sub, low, chunk.offsets)), chunk.sizes)) * item
                (content,) = read_blocks([Span(span.path, span.start + position, target.nbytes)])
                target[...] = np.frombuffer(content, block.dtype).reshape(target.shape)
        piece = block.reshape(-1).view(np.uint8).data[skipped : skipped + end - start]
        start += len(piece)
        yield piece


def _chunk_span(path: Path, chunk: Chunk, dtype: str) -> Span:
    unknown_class = None  # raised outside `parsing`, which would report damage
    with parsing(path), path.open("rb", buffering=0) as file:
        try:
            archive = Archive(file, Span(path, chunk.start, chunk.length))
            found_dtype, shape, span = archive.locate(archive.content)
            if (found_dtype, shape) == (dtype, chunk.sizes):
                return span
        except (NeedsTorch, zipfile.BadZipFile) as error:
            unknown_class = error if isinstance(error, UnknownTensorClass) else None
    raise unknown_class or NeedsTorch
