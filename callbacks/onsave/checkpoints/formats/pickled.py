"""Reads pytorch_model.bin, its shards and adapter_model.bin, which `save_pretrained` wrote before safetensors."""

import json
from functools import partial
from pathlib import Path

from onsave.checkpoints.formats.errors import DamagedCheckpoint, parsing
from onsave.checkpoints.formats.lazy_tensor import FROM_TORCH, LazyTensor, Span, from_function, from_spans, torch_name
from onsave.checkpoints.formats.torch_save import Archive, NeedsTorch
from onsave.checkpoints.layout import PICKLED_ADAPTER, PICKLED_INDEX, PICKLED_WEIGHTS, is_pickled_weights_file


def weight_files(checkpoint: Path) -> list[Path]:
    """The files that `from_pretrained` would read."""
    for name in (PICKLED_ADAPTER, PICKLED_WEIGHTS):
        if (checkpoint / name).exists():
            return [checkpoint / name]
    return [checkpoint / name for name in (PICKLED_INDEX, *sorted(set(_index(checkpoint).values())))]


def read_weights(checkpoint: Path) -> dict[str, LazyTensor]:
    weights: dict[str, LazyTensor] = {}
    listed: dict[str, str] = {}
    for path in weight_files(checkpoint):
        if path.name == PICKLED_INDEX:
            listed = _index(checkpoint)
        else:
            weights |= _read_file(path)
    for name in sorted(listed.keys() - weights.keys()):
        raise DamagedCheckpoint(f"{checkpoint / listed[name]} does not contain {name}, although the index lists it")
    return weights


def _index(checkpoint: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    with parsing(checkpoint / PICKLED_INDEX):
        files = json.loads((checkpoint / PICKLED_INDEX).read_bytes())["weight_map"]
        for name in files.values():
            if not is_pickled_weights_file(name):
                raise ValueError(f"it points at {name}")
        return files


def _read_file(path: Path) -> dict[str, LazyTensor]:
    with parsing(path), path.open("rb", buffering=0) as file:
        archive = Archive(file, Span(path, 0, path.stat().st_size))
        try:
            located = {name: archive.locate(tensor) for name, tensor in archive.content.items()}
        except NeedsTorch:
            return _read_with_torch(path)
        return {name: from_spans(dtype, shape, [span]) for name, (dtype, shape, span) in located.items()}


def _read_with_torch(path: Path) -> dict[str, LazyTensor]:
    """Load a file that cannot be streamed: it has a transposed tensor, or values that are not tensors."""
    import torch

    from onsave.checkpoints.formats.with_torch import load_file

    return {
        name: from_function(FROM_TORCH[torch_name(value.dtype)], tuple(value.shape), partial(torch.detach, value))
        for name, value in load_file(path).items()
        if isinstance(value, torch.Tensor)
    }
