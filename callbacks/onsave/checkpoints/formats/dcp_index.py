"""Reads the index of a torch.distributed.checkpoint (DCP) folder, which says where each block of each tensor is.

The index is a pickle. Only this module loads it, and it refuses one that would run code.
"""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onsave.checkpoints.formats.errors import DamagedCheckpoint, check_size, parsing
from onsave.checkpoints.formats.lazy_tensor import (
    FROM_TORCH,
    torch_name,
)
from onsave.checkpoints.formats.torch_save import DataUnpickler

INDEX_FILE = ".metadata"

_CLASSES = (
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_MEM_FORMAT_ENCODING",
)
# The classes and functions that an index written by torch refers to. An index with any other name is refused.
_ALLOWED_NAMES = frozenset(
    {
        *(f"torch.distributed.checkpoint.metadata.{name}" for name in _CLASSES),
        *(f"torch.{dtype}" for dtype in FROM_TORCH),
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.serialization._get_layout",
        "torch.Size",
        "collections.OrderedDict",
        "pathlib.PosixPath",
        "pathlib._local.PosixPath",
    }
)


@dataclass(frozen=True)
class Chunk:
    """A block of a tensor, and the bytes of a shard file that hold it."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    start: int
    length: int
    encoded: bool  # stored through a transform, such as compression


@dataclass(frozen=True)
class ShardedTensor:
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Index:
    folder: Path
    tensors: dict[str, ShardedTensor]
    pickled: bytes = field(repr=False)

    def to_torch(self) -> Any:
        """The index as torch's own `Metadata` object. This imports torch."""
        with parsing(self.folder / INDEX_FILE):
            return _AllowListUnpickler(io.BytesIO(self.pickled)).load()


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_NAMES:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def read_index(folder: Path) -> Index:
    """Load the index, and check the shard files against it. The error names the first file that is missing or short."""
    path = folder / INDEX_FILE
    with parsing(path):
        pickled = path.read_bytes()
        unpickler = DataUnpickler(io.BytesIO(pickled))
        content = unpickler.load()
        if forbidden := unpickler.names - _ALLOWED_NAMES:
            raise DamagedCheckpoint(f"{path} is not a plain index of shards: loading it would run {min(forbidden)}")
        tensors, file_sizes = _parse_index(content.state["state_dict_metadata"], content.state["storage_data"])
    for name, size in sorted(file_sizes.items()):
        check_size(folder / name, size)
    return Index(folder, tensors, pickled)


def _parse_index(entries: dict[str, Any], storage: dict[Any, Any]) -> tuple[dict[str, ShardedTensor], dict[str, int]]:
    """The tensors, and the minimum size of each shard file."""
    locations = {(key.state["fqn"], key.state.get("offset")): location.state for key, location in storage.items()}
    file_sizes: dict[str, int] = {}
    for location in locations.values():
        name = location["relative_path"]
        if Path(name).name != name:
            raise ValueError(f"it points outside its folder, at {name}")
        file_sizes[name] = max(file_sizes.get(name, 0), location["offset"] + location["length"])

    def chunk(key: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Chunk:
        location = locations[key, offsets]
        encoded = bool(location.get("transform_descriptors"))
        return Chunk(offsets, sizes, location["relative_path"], location["offset"], location["length"], encoded)

    tensors = {
        key: ShardedTensor(
            FROM_TORCH[torch_name(entry.state["properties"].state[0].name)],
            entry.state["size"],
            # With more ranks than rows, some ranks save an empty block.
            tuple(chunk(key, **block.state) for block in entry.state["chunks"] if all(block.state["sizes"])),
        )
        for key, entry in entries.items()
        if entry.name.endswith("TensorStorageMetadata")
    }
    return tensors, file_sizes
