"""What a safetensors file holds and where, without reading its tensors or importing torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.checkpoints.damage import check_size, parsing
from onsave.checkpoints.dtypes import ITEM_SIZE

ANNOTATIONS = "__metadata__"
LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorInfo:
    dtype: str  # such as "BF16"
    shape: tuple[int, ...]
    start: int  # bytes from the beginning of the file
    end: int


def read_header(path: Path) -> dict[str, TensorInfo]:
    """The tensors in the order of their bytes. Raises, naming the file, unless all of them are there."""
    with parsing(path):
        entries, data_start = _read_json(path)
        tensors = {name: _info(name, entry, data_start) for name, entry in entries.items() if name != ANNOTATIONS}
    check_size(path, max((info.end for info in tensors.values()), default=0))
    return dict(sorted(tensors.items(), key=lambda item: item[1].start))


def read_annotations(path: Path) -> dict[str, str]:
    """The free text in the header, where some quantizers keep their settings."""
    with parsing(path):
        return dict(_read_json(path)[0].get(ANNOTATIONS) or {})


def _read_json(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if not 0 < length <= _LONGEST_HEADER:
            raise ValueError("it has no safetensors header")
        check_size(path, LENGTH_BYTES + length)
        return json.loads(file.read(length)), LENGTH_BYTES + length


def _info(name: str, entry: dict[str, Any], data_start: int) -> TensorInfo:
    dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(isinstance(number, int) and number >= 0 for number in (*shape, start, end)):
        raise ValueError(f"{name} has no valid shape and place")
    if dtype in ITEM_SIZE and end - start != math.prod(shape) * ITEM_SIZE[dtype]:
        raise ValueError(f"the size of {name} does not match its shape")
    return TensorInfo(dtype, shape, data_start + start, data_start + end)
