"""The index of a torch.distributed.checkpoint folder, read without torch and without running the pickle it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.checkpoints.damage import DamagedCheckpoint, check_size, parsing
from onsave.checkpoints.dtypes import FROM_TORCH, torch_name
from onsave.checkpoints.inert_pickle import InertUnpickler

METADATA = ".metadata"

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
# All that torch's own index names. One that passes is therefore also safe to hand to torch's reader.
HARMLESS_NAMES = frozenset(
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
    encoded: bool  # compressed, for one


@dataclass(frozen=True)
class ShardedTensor:
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Metadata:
    tensors: dict[str, ShardedTensor]
    file_sizes: dict[str, int]  # the least that each shard file must have


def read_metadata(folder: Path) -> Metadata:
    path = folder / METADATA
    with parsing(path), path.open("rb") as file:
        unpickler = InertUnpickler(file)
        index = unpickler.load()
        if foreign := unpickler.names - HARMLESS_NAMES:
            raise DamagedCheckpoint(f"{path} is not a plain index of shards: loading it would run {min(foreign)}")
        return _interpret(index.state["state_dict_metadata"], index.state["storage_data"])


def check_shards(folder: Path) -> None:
    """Raise an error that names the first file that is missing or short."""
    check_files(folder, read_metadata(folder))


def check_files(folder: Path, metadata: Metadata) -> None:
    for name, size in sorted(metadata.file_sizes.items()):
        check_size(folder / name, size)


def _interpret(entries: dict[str, Any], storage: dict[Any, Any]) -> Metadata:
    places = {(key.state["fqn"], key.state.get("offset")): place.state for key, place in storage.items()}
    file_sizes: dict[str, int] = {}
    for place in places.values():
        name = place["relative_path"]
        if Path(name).name != name:
            raise ValueError(f"it points outside its folder, at {name}")
        file_sizes[name] = max(file_sizes.get(name, 0), place["offset"] + place["length"])

    def chunk(key: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Chunk:
        place = places[key, offsets]
        encoded = bool(place.get("transform_descriptors"))
        return Chunk(offsets, sizes, place["relative_path"], place["offset"], place["length"], encoded)

    tensors = {
        key: ShardedTensor(
            FROM_TORCH[torch_name(entry.state["properties"].state[0].name)],
            entry.state["size"],
            # More ranks than rows leave some with an empty block.
            tuple(chunk(key, **block.state) for block in entry.state["chunks"] if all(block.state["sizes"])),
        )
        for key, entry in entries.items()
        if entry.name.endswith("TensorStorageMetadata")
    }
    return Metadata(tensors, file_sizes)
