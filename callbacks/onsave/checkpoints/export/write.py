"""Streams weights into safetensors files, hashing them on the way."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from onsave.checkpoints.dtypes import ITEM_SIZE
from onsave.checkpoints.export.weight import Piece, Span, Weight, in_memory
from onsave.checkpoints.safetensors_header import ANNOTATIONS, LENGTH_BYTES

_HASH_BACKLOG = 8  # blocks that may wait for the hashing thread


def split(weights: Mapping[str, Weight], name: str, max_shard_size: float) -> dict[str, dict[str, Weight]]:
    """Share the weights out among files, named as `save_pretrained` names them."""
    shards: list[dict[str, Weight]] = [{}]
    size = 0
    for key, weight in weights.items():
        if shards[-1] and size + weight.nbytes > max_shard_size:
            shards.append({})
            size = 0
        shards[-1][key] = weight
        size += weight.nbytes
    if len(shards) == 1:
        return {name: shards[0]}
    numbered = name.replace(".", "-{:05d}-of-{:05d}.")
    return {numbered.format(number, len(shards)): shard for number, shard in enumerate(shards, 1)}


def index_of(shards: Mapping[str, Mapping[str, Weight]]) -> dict[str, object]:
    return {
        "metadata": {"total_size": sum(weight.nbytes for shard in shards.values() for weight in shard.values())},
        "weight_map": {key: name for name, shard in shards.items() for key in shard},
    }


def safetensors_bytes(weights: Mapping[str, Weight], annotations: Mapping[str, str]) -> Iterator[Piece]:
    # Widest elements first, so that every tensor is aligned when the file is mapped into memory.
    ordered = sorted(weights.items(), key=lambda item: -ITEM_SIZE[item[1].dtype])
    entries: dict[str, object] = {ANNOTATIONS: {"format": "pt", **annotations}}
    position = 0
    for key, weight in ordered:
        span = [position, position + weight.nbytes]
        entries[key] = {"dtype": weight.dtype, "shape": weight.shape, "data_offsets": span}
        position += weight.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    yield memoryview(len(header).to_bytes(LENGTH_BYTES, "little") + header)
    for _, weight in ordered:
        yield from weight.pieces()


def write(path: Path, pieces: Iterable[Piece]) -> None:
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, Span):
                file.flush()
                piece = _copy_in_kernel(piece, file.fileno())
            file.writelines(in_memory([piece]))


def _copy_in_kernel(span: Span, target: int) -> Span:
    """Copy as `cp` does. Return what is left, which is all of it where the file systems do not support that."""
    path, start, length = span
    if hasattr(os, "copy_file_range"):
        with suppress(OSError), path.open("rb", buffering=0) as source:
            while length and (copied := os.copy_file_range(source.fileno(), target, length, start)):
                start, length = start + copied, length - copied
    return Span(path, start, length)


def write_and_hash(path: Path, pieces: Iterable[Piece]) -> str:
    """Return the file's sha256. It takes about as long as the writing, so it runs on a thread beside it."""
    digest = hashlib.sha256()
    waiting: list[Future[None]] = []
    with ThreadPoolExecutor(1) as hasher, path.open("wb") as file:
        for block in in_memory(pieces, buffers=_HASH_BACKLOG + 1):
            waiting.append(hasher.submit(digest.update, block))
            file.write(block)
            if len(waiting) > _HASH_BACKLOG:
                waiting.pop(0).result()
    return digest.hexdigest()
