"""Pickles the functions and parameters of Python benchmarks. Each is stored once per run, named by its hash."""

import hashlib
import io
import json
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from onsave.base import versions
from onsave.base.files import UnreadableFile, atomic_file, parse_json


class _StablePickler(cloudpickle.Pickler):
    """Gives equal data the same bytes in every process, so that a restart does not look like a changed benchmark."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):  # their order depends on the hash seed
            return ("frozenset" if type(value) is frozenset else "set", sorted(value, key=repr))
        return None

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.layout == torch.strided:  # its pickle has a memory address
            from safetensors.torch import save

            return _tensor_from, (save({"tensor": value.detach().cpu().contiguous()}),)
        return super().reducer_override(value)


class _StableUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A pickle names the module that defined a public name at the time. That module may have moved since."""
        is_public = module.startswith("onsave.") and name in sys.modules["onsave"].__all__
        return super().find_class("onsave" if is_public else module, name)

    def persistent_load(self, packed: Any) -> Any:
        kind, items = packed
        return frozenset(items) if kind == "frozenset" else set(items)


def _tensor_from(content: bytes) -> Any:
    """Stored pickles, and so their digests, contain this function's name and module. Do not move or rename it."""
    from safetensors.torch import load

    return load(content)["tensor"]


def pack(value: Any) -> bytes:
    """A line with the format version, then a pickle."""
    buffer = io.BytesIO()
    buffer.write(json.dumps({"format": versions.OBJECT}).encode() + b"\n")
    _StablePickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def unpack(content: bytes, name: str) -> Any:
    buffer = io.BytesIO(content)
    parse_json(buffer.readline(), name, versions.OBJECT)
    return _StableUnpickler(buffer).load()


def store(content: bytes, folder: Path | None) -> str:
    """Write packed content into the folder, if one is given, and return its digest."""
    digest = hashlib.sha256(content).hexdigest()
    if folder and not _exists_with_size(path := folder / digest, len(content)):
        with atomic_file(path, durable=False) as temporary:
            temporary.write_bytes(content)
    return digest


def load(digest: str, folder: Path) -> Any:
    path = folder / digest
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != digest:
        raise UnreadableFile(f"{path} is missing or damaged. Delete it, and run the training script again.")
    return unpack(content, str(path))


def _exists_with_size(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size
