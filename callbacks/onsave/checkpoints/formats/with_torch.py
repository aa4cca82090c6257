"""Loads `torch.save` files and DCP shards with torch's own readers, for resume and for the rare export that needs them.

A downloaded checkpoint could contain pickled code, so only tensors and plain values are loaded.
"""

import io
import pickle
import warnings
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from onsave.base import compat
from onsave.base.errors import OnsaveError
from onsave.checkpoints.formats.dcp_index import Index, read_index
from onsave.checkpoints.formats.errors import parsing
from onsave.checkpoints.formats.lazy_tensor import LazyTensor, from_function, torch_dtype

# The functions and classes that unpickle NumPy arrays and scalars. The Trainer's RNG files contain an array.
_NUMPY_GLOBALS = [
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilBHILefdU"},
]


def load_file(path: Path) -> Any:
    """Load a `torch.save` file. Its tensors are memory-mapped, so they use no memory until they are read."""
    return _load(path, path, mmap=True)


def load_copy(path: Path) -> Any:
    """Load a `torch.save` file into memory, for values that are kept: a mapped tensor changes if its file does."""
    return _load(path, path)


def _load(source: Path | io.BytesIO, origin: Path | str, **options: Any) -> Any:
    try:
        with torch.serialization.safe_globals(_NUMPY_GLOBALS):
            return torch.load(source, map_location="cpu", weights_only=True, **options)
    except pickle.UnpicklingError:
        raise OnsaveError(
            f"{origin} holds something other than tensors and plain values, so it is not loaded."
        ) from None
    except (OSError, RuntimeError) as error:
        raise OnsaveError(f"cannot read {origin}: {error}") from None


class DcpReader:
    """Reads a DCP folder that was saved by any number of ranks."""

    def __init__(self, folder: Path) -> None:
        self._reader = _IndexedReader(read_index(folder))
        metadata = self._reader.read_metadata()
        self.entries = metadata.state_dict_metadata
        self.paths = metadata.planner_data  # the keys of each entry in the nested state dict

    def shape(self, name: str) -> torch.Size | None:
        """The shape of an entry, or None if it is not a tensor."""
        return getattr(self.entries[name], "size", None)

    def read_into(self, targets: dict[str, Any]) -> None:
        """Load the entries that `targets` names. Tensors are filled in place, and other values are replaced."""
        planner = _SafePlanner()
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # each rank reads alone, on purpose
            try:
                compat.load_shards_alone(targets, storage_reader=self._reader, planner=planner)
            except dcp.CheckpointException as error:
                raise OnsaveError(f"cannot read {self._reader.path}: {first_cause(error)}") from None
        targets.update(planner.values)


def first_cause(error: dcp.CheckpointException) -> BaseException:
    """The exception of the first rank that failed."""
    return next(iter(error.failures.values()))[0]


class _SafePlanner(dcp.DefaultLoadPlanner):
    """Loads the values that are not tensors with `weights_only=True`."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        self.values[name] = _load(value, f'the value "{name}"')


class _IndexedReader(dcp.FileSystemReader):
    """Uses an index that has been checked. torch's own `read_metadata` would run any code in the pickle."""

    def __init__(self, index: Index) -> None:
        super().__init__(index.folder)
        self._metadata = index.to_torch()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata


def read_dcp_tensors(index: Index, keys: Iterable[str]) -> dict[str, LazyTensor]:
    """Tensors that `dcp.read_weights` cannot stream. Each is loaded whole when it is read."""
    reader, tensors = _IndexedReader(index), index.tensors

    @lru_cache(maxsize=1)  # a tensor of fused experts is read once for each expert
    def load(key: str) -> torch.Tensor:
        state = {key: torch.empty(tensors[key].shape, dtype=torch_dtype(tensors[key].dtype))}
        names = ", ".join(sorted({chunk.file for chunk in tensors[key].chunks}))
        with parsing(index.folder / names), warnings.catch_warnings(action="ignore"):
            try:
                compat.load_shards_alone(state, storage_reader=reader)
            except dcp.CheckpointException:  # it is a BaseException, and its message is a traceback
                raise ValueError(f"torch cannot load {key} from it") from None
        return state[key]

    return {key: from_function(tensors[key].dtype, tensors[key].shape, partial(load, key)) for key in keys}
