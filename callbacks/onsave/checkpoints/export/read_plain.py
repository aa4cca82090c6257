"""Weights that are safetensors already."""

import json
from pathlib import Path

from onsave.base.errors import BadInput
from onsave.checkpoints.damage import DamagedCheckpoint, parsing
from onsave.checkpoints.export.weight import Span, Weight, on_disk
from onsave.checkpoints.layout import ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX, is_weights_file
from onsave.checkpoints.safetensors_header import read_header


def home(checkpoint: Path) -> Path:
    """The folder with the weights. PEFT puts an adapter that is not called "default" in a subfolder."""
    if any(checkpoint.glob("*.safetensors*")):
        return checkpoint
    adapters = sorted(path.parent for path in checkpoint.glob(f"*/{ADAPTER_WEIGHTS}"))
    if len(adapters) > 1:
        raise BadInput(
            f'{checkpoint} holds several adapters, none called "default". Export one, such as {adapters[0]}.'
        )
    return adapters[0] if adapters else checkpoint


def files(checkpoint: Path) -> list[Path]:
    return [path for path in home(checkpoint).iterdir() if is_weights_file(path.name)]


def shards(checkpoint: Path) -> dict[Path, list[str]]:
    """The files that `from_pretrained` would read, each with the tensors that an index expects in it."""
    folder = home(checkpoint)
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


def read(checkpoint: Path) -> dict[str, Weight]:
    weights = {}
    for path, expected in shards(checkpoint).items():
        header = read_header(path)
        if absent := set(expected) - set(header):
            raise DamagedCheckpoint(f"{path} lacks {min(absent)}, which the index places there")
        with parsing(path):
            for name, info in header.items():
                weights[name] = on_disk(info.dtype, info.shape, [Span(path, info.start, info.end - info.start)])
    return weights
