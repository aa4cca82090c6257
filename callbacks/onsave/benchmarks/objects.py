"""Python objects on their way to jobs. Each is stored once a run, under the hash of its content."""

import hashlib
import io
import json
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from onsave.base.files import FORMAT, UnreadableFile, atomic_file, parse_json


class _Packer(cloudpickle.Pickler):
    """Gives equal data the same bytes in every process, so that a restart does not look like a changed benchmark."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):  # their order follows the process's hash seed
            return ("frozenset" if type(value) is frozenset else "set", sorted(value, key=repr))
        return None

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.layout == torch.strided:  # its pickle holds an address
            from safetensors.torch import save

            return _tensor_from, (save({"tensor": value.detach().cpu().contiguous()}),)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, packed: Any) -> Any:
        kind, items = packed
        return frozenset(items) if kind == "frozenset" else set(items)


def _tensor_from(content: bytes) -> Any:
    from safetensors.torch import load

    return load(content)["tensor"]


def pack(value: Any) -> bytes:
    """A line with the format version, then a pickle."""
    buffer = io.BytesIO()
    buffer.write(json.dumps({"format": FORMAT}).encode() + b"\n")
    _Packer(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def unpack(content: bytes, name: str) -> Any:
    buffer = io.BytesIO(content)
    parse_json(buffer.readline(), name)
    return _Unpacker(buffer).load()


def store(content: bytes, folder: Path | None) -> str:
    """Return the digest of packed content. Without a folder, nothing is written."""
    digest = hashlib.sha256(content).hexdigest()
    if folder and not _holds(path := folder / digest, len(content)):
        with atomic_file(path, durable=False) as temporary:
            temporary.write_bytes(content)
    return digest


def load(digest: str, folder: Path) -> Any:
    path = folder / digest
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != digest:
        raise UnreadableFile(f"{path} is missing or damaged. Delete it, and start the script that binds it again.")
    return unpack(content, str(path))


def _holds(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size
