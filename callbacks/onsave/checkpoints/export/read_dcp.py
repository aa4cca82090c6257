"""Weights in FSDP shards. Blocks of whole rows are found in the shard files; anything else is left to torch."""

import zipfile
from pathlib import Path

from onsave.checkpoints.damage import DamagedCheckpoint, parsing
from onsave.checkpoints.dcp_metadata import METADATA, Chunk, ShardedTensor, check_files, read_metadata
from onsave.checkpoints.export.torch_archive import Archive, Unusual
from onsave.checkpoints.export.weight import Span, Weight, on_disk
from onsave.checkpoints.layout import DCP_WEIGHTS


def files(checkpoint: Path) -> list[Path]:
    return [path for path in _home(checkpoint).iterdir() if path.name == METADATA or path.suffix == ".distcp"]


def read(checkpoint: Path) -> dict[str, Weight]:
    folder = _home(checkpoint)
    metadata = read_metadata(folder)
    check_files(folder, metadata)
    weights, unusual = {}, {}
    for key, tensor in metadata.tensors.items():
        try:
            weights[key] = on_disk(tensor.dtype, tensor.shape, _spans(folder, tensor))
        except Unusual:
            unusual[key] = tensor
        except ValueError:
            raise DamagedCheckpoint(f"{folder / METADATA} lists only a part of {key}") from None
    if unusual:
        from onsave.checkpoints.export import with_torch

        weights |= with_torch.dcp_weights(folder, unusual)
    return weights


def _home(checkpoint: Path) -> Path:
    return checkpoint / DCP_WEIGHTS if (checkpoint / DCP_WEIGHTS).is_dir() else checkpoint


def _spans(folder: Path, tensor: ShardedTensor) -> list[Span]:
    spans, row = [], 0
    for chunk in sorted(tensor.chunks, key=lambda chunk: chunk.offsets):
        if chunk.encoded or chunk.sizes[1:] != tensor.shape[1:] or sum(chunk.offsets) != row:
            raise Unusual
        spans.append(_span(folder / chunk.file, chunk, tensor.dtype))
        row += chunk.sizes[0] if chunk.sizes else 1
    return spans


def _span(path: Path, chunk: Chunk, dtype: str) -> Span:
    with parsing(path), path.open("rb", buffering=0) as file:
        try:
            archive = Archive(file, Span(path, chunk.start, chunk.length))
            found_dtype, shape, span = archive.locate(archive.content)
            if (found_dtype, shape) == (dtype, chunk.sizes):
                return span
        except (Unusual, zipfile.BadZipFile):
            pass
    raise Unusual
