"""Finds the tensors in a file that `torch.save` wrote, without torch and without running its pickle.

Such a file is an uncompressed zip archive. It holds one pickle, and one member of raw bytes for each storage.
"""

import io
import math
import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from typing import IO, Any, ClassVar, cast

from onsave.checkpoints.formats.lazy_tensor import FROM_TORCH, ITEM_SIZE, Span, torch_name

_STORAGE_TYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.ComplexFloatStorage": "C64",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; the lengths of its name and of its extra field

_CONTAINERS = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}


class Placeholder:
    """Replaces a class or function that a pickle names, and records the arguments and state that it is given."""

    name: ClassVar[str]  # such as "torch.float32"
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.args = args
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.state = state

    # A pickle calls these to fill subclasses of dict and list.
    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...


class DataUnpickler(pickle.Unpickler):
    """Loads a pickle as data. Nothing that the pickle names is imported or called."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.names: set[str] = set()  # every class and function that the pickle names

    def find_class(self, module: str, name: str) -> Any:
        self.names.add(full_name := f"{module}.{name}")
        return _CONTAINERS.get(full_name) or type("Placeholder", (Placeholder,), {"name": full_name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


class NeedsTorch(Exception):
    """The tensor is not stored as contiguous little-endian bytes, so only torch can read it."""


class UnknownTensorClass(NeedsTorch):
    """The tensor is of a subclass of `torch.Tensor`, whose name is the argument."""


class Archive:
    """The archive in a span of an open file. `content` is what was saved, with placeholders for tensors."""

    def __init__(self, file: IO[bytes], span: Span) -> None:
        self._span = span
        self._file = _SpanFile(file.fileno(), span)
        with zipfile.ZipFile(cast(IO[bytes], self._file)) as archive:
            self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            self._little_endian = "byteorder" not in self._members or self._read(archive, "byteorder") == b"little"
            self.content = DataUnpickler(io.BytesIO(self._read(archive, "data.pkl"))).load()

    def locate(self, tensor: Any) -> tuple[str, tuple[int, ...], Span]:
        """The dtype, shape and bytes of a tensor in `content`."""
        match getattr(tensor, "name", None), getattr(tensor, "args", ()):
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", (data, *_):
                return self.locate(data)
            case "torch._tensor._rebuild_from_type_v2", (rebuild, kind, arguments, _) if kind.name == "torch.Tensor":
                return self.locate(rebuild(*arguments))  # a tensor with attributes; `rebuild` is a placeholder too
            case "torch._tensor._rebuild_from_type_v2", (_, kind, _, state):
                # For FP8 training, torchao wraps the weight, which keeps its full precision.
                if kind.name.startswith("torchao.") and isinstance(state, dict) and "_tensor" in state:
                    return self.locate(state["_tensor"])
                raise UnknownTensorClass(kind.name)
            case "torch._utils._rebuild_tensor_v2", ((_, kind, key, *_), offset, shape, strides, _, _):
                dtype = _STORAGE_TYPES.get(kind.name)
            case "torch._utils._rebuild_tensor_v3", ((_, _, key, *_), offset, shape, strides, _, _, kind):
                dtype = FROM_TORCH.get(torch_name(kind.name))
            case _:
                raise NeedsTorch
        member = self._members[f"data/{key}"]
        raw = self._little_endian and member.compress_type == zipfile.ZIP_STORED
        if not (dtype and raw and _is_row_major(shape, strides)):
            raise NeedsTorch
        start, length = offset * ITEM_SIZE[dtype], math.prod(shape) * ITEM_SIZE[dtype]
        if length and not 0 <= start <= member.file_size - length:
            raise ValueError("a tensor is larger than its storage")
        return dtype, tuple(shape), Span(self._span.path, self._data_start(member) + start, length)

    def _read(self, archive: zipfile.ZipFile, name: str) -> bytes:
        return archive.read(self._members[name])

    def _data_start(self, member: zipfile.ZipInfo) -> int:
        self._file.seek(member.header_offset)
        skipped: int = sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size)))
        return self._span.start + member.header_offset + _LOCAL_HEADER.size + skipped


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


class _SpanFile(io.RawIOBase):
    """A span that can be read as a file. A DCP shard file is many archives, one after another."""

    def __init__(self, descriptor: int, span: Span) -> None:
        self._descriptor, self._span, self._position = descriptor, span, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._span.length}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._span.length - self._position, 0)
        data = os.pread(self._descriptor, left if size < 0 else min(size, left), self._span.start + self._position)
        self._position += len(data)
        return data
