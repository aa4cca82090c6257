"""Reads and writes safetensors files, and folders of them as `save_pretrained` writes them, without torch.

The safetensors library works on whole tensors in memory. This module works on byte ranges, so it can stream.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput
from onsave.checkpoints.formats import DamagedCheckpoint, check_size, parsing
from onsave.checkpoints.formats.lazy_tensor import ITEM_SIZE, LazyTensor, Piece, Span, from_spans, read_blocks
from onsave.checkpoints.layout import ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX, is_weights_file

_METADATA_KEY = "__metadata__"
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_HASH_BACKLOG = 8  # blocks that may wait for the hashing thread


# Reading a header


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # such as "BF16"
    shape: tuple[int, ...]
    start: int  # bytes from the beginning of the file
    end: int


def read_header(path: Path) -> dict[str, TensorInfo]:
    """The file's tensors, in the order of their data. Raises `DamagedCheckpoint` if the file is too short for them."""
    with parsing(path):
        entries, data_start = _read_json(path)
        tensors = {
            name: _tensor_info(name, entry, data_start) for name, entry in entries.items() if name != _METADATA_KEY
        }
    check_size(path, max((info.end for info in tensors.values()), default=0))
    return dict(sorted(tensors.items(), key=lambda item: item[1].start))


def read_metadata(path: Path) -> dict[str, str]:
    """The header's `__metadata__` strings, where some quantizers keep their settings."""
    with parsing(path):
        return dict(_read_json(path)[0].get(_METADATA_KEY) or {})


def _read_json(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and the offset at which the data begins."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ValueError("it has no safetensors header")
        check_size(path, _LENGTH_BYTES + length)
        return json.loads(file.read(length)), _LENGTH_BYTES + length


def _tensor_info(name: str, entry: dict[str, Any], data_start: int) -> TensorInfo:
    dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(isinstance(number, int) and number >= 0 for number in (*shape, start, end)):
        raise ValueError(f"{name} has an invalid shape or offset")
    if dtype in ITEM_SIZE and end - start != math.prod(shape) * ITEM_SIZE[dtype]:
        raise ValueError(f"the size of {name} does not match its shape")
    return TensorInfo(dtype, shape, data_start + start, data_start + end)


# Reading a folder


def weights_folder(checkpoint: Path) -> Path:
    """The folder with the weights. PEFT puts an adapter that is not called "default" in a subfolder."""
    if any(checkpoint.glob("*.safetensors*")):
        return checkpoint
    adapters = named_adapters(checkpoint)
    if len(adapters) > 1:
        raise BadInput(
            f'{checkpoint} holds several adapters, none called "default". Export one, such as {adapters[0]}.'
        )
    return adapters[0] if adapters else checkpoint


def named_adapters(checkpoint: Path) -> list[Path]:
    return sorted(path.parent for path in checkpoint.glob(f"*/{ADAPTER_WEIGHTS}"))


def weight_files(checkpoint: Path) -> list[Path]:
    """With those of every adapter."""
    folders = [checkpoint, *named_adapters(checkpoint)]
    return [path for folder in folders for path in folder.iterdir() if is_weights_file(path.name)]


def files_to_load(checkpoint: Path) -> dict[Path, list[str]]:
    """The files that `from_pretrained` would read, each with the tensors that the index lists for it."""
    folder = weights_folder(checkpoint)
    for name in (ADAPTER_WEIGHTS, WEIGHTS):
        if (folder / name).exists():
            return {folder / name: []}
    expected: dict[Path, list[str]] = {}
    with parsing(folder / WEIGHTS_INDEX):
        for tensor, name in json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].items():
            if "/" in name or not is_weights_file(name):
                raise ValueError(f"it points at {name}")
            expected.setdefault(folder / name, []).append(tensor)
    return dict(sorted(expected.items()))


def read_weights(checkpoint: Path) -> dict[str, LazyTensor]:
    weights = {}
    for path, expected in files_to_load(checkpoint).items():
        header = read_header(path)
        if missing := set(expected) - set(header):
            raise DamagedCheckpoint(
                f"{path} does not contain {min(missing)}, although the index lists it for this file"
            )
        with parsing(path):
            for name, info in header.items():
                weights[name] = from_spans(info.dtype, info.shape, [Span(path, info.start, info.end - info.start)])
    return weights


# Writing


def split_into_shards(
    weights: Mapping[str, LazyTensor], name: str, max_shard_size: float
) -> dict[str, dict[str, LazyTensor]]:
    """Divide the weights among files, which are named as `save_pretrained` names them."""
    shards: list[dict[str, LazyTensor]] = [{}]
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


def shard_index(shards: Mapping[str, Mapping[str, LazyTensor]]) -> dict[str, object]:
    """The content of model.safetensors.index.json."""
    return {
        "metadata": {"total_size": sum(weight.nbytes for shard in shards.values() for weight in shard.values())},
        "weight_map": {key: name for name, shard in shards.items() for key in shard},
    }


def serialize(weights: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> Iterator[Piece]:
    """The content of one file, for `write` or `write_and_hash`."""
    # Widest elements first, so that every tensor is aligned when the file is mapped into memory.
    ordered = sorted(weights.items(), key=lambda item: -ITEM_SIZE[item[1].dtype])
    entries: dict[str, object] = {_METADATA_KEY: {"format": "pt", **metadata}}
    position = 0
    for key, weight in ordered:
        span = [position, position + weight.nbytes]
        entries[key] = {"dtype": weight.dtype, "shape": weight.shape, "data_offsets": span}
        position += weight.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    yield memoryview(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    for _, weight in ordered:
        yield from weight.pieces()


def write(path: Path, pieces: Iterable[Piece]) -> None:
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, Span):
                file.flush()
                piece = _copy_in_kernel(piece, file.fileno())
            file.writelines(read_blocks([piece]))


def _copy_in_kernel(span: Span, target: int) -> Span:
    """Copy as `cp` does. Return the part that was not copied: all of it, if the file system has no support."""
    path, start, length = span
    if hasattr(os, "copy_file_range"):
        with suppress(OSError), path.open("rb", buffering=0) as source:
            while length and (copied := os.copy_file_range(source.fileno(), target, length, start)):
                start, length = start + copied, length - copied
    return Span(path, start, length)


def write_and_hash(path: Path, pieces: Iterable[Piece]) -> str:
    """Return the file's sha256. Hashing takes about as long as writing, so it runs in a second thread."""
    digest = hashlib.sha256()
    waiting: list[Future[None]] = []
    with ThreadPoolExecutor(1) as hasher, path.open("wb") as file:
        for block in read_blocks(pieces, buffers=_HASH_BACKLOG + 1):
            waiting.append(hasher.submit(digest.update, block))
            file.write(block)
            if len(waiting) > _HASH_BACKLOG:
                waiting.pop(0).result()
    return digest.hexdigest()
