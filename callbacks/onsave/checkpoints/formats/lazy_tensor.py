"""A tensor whose data stays on disk until it is streamed. Every reader returns these.

torch is imported inside the functions that need it, so that a plain copy of tensors runs without it.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onsave.checkpoints.formats.errors import parsing

if TYPE_CHECKING:
    import torch

# name in safetensors: (name in torch, bytes per element)
_TYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("complex64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
TO_TORCH = {name: torch_name for name, (torch_name, _) in _TYPES.items()}
FROM_TORCH = {torch_name: name for name, torch_name in TO_TORCH.items()}
ITEM_SIZE = {name: size for name, (_, size) in _TYPES.items()}
FLOATS = ("F64", "F32", "F16", "BF16")  # the dtypes that can be cast; 8-bit floats need their scale factors


BLOCK_SIZE = 1 << 20  # small enough to stay in the CPU cache between the read and the write


def torch_name(dtype: object) -> str:
    """`bfloat16` for `torch.bfloat16`."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> "torch.dtype":
    """`torch.bfloat16` for `BF16`."""
    import torch

    return getattr(torch, TO_TORCH[name])


class Span(NamedTuple):
    """A range of bytes in a file."""

    path: Path
    start: int
    length: int


Piece = Span | memoryview  # bytes that are still in a file, or bytes in memory


@dataclass(frozen=True)
class LazyTensor:
    dtype: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]
    read: Callable[[int, int], Iterator[Piece]]  # takes a start and an end in bytes, at element boundaries
    only_spans: bool = False  # no piece is computed, so listing the pieces reads nothing
    in_memory: bool = False  # any read loads a whole tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]

    def pieces(self) -> Iterator[Piece]:
        return self.read(0, self.nbytes)

    def part(self, first_element: int, shape: tuple[int, ...]) -> "LazyTensor":
        """A contiguous range of elements as a tensor, such as one expert of a fused MoE weight."""
        shift = first_element * ITEM_SIZE[self.dtype]
        return replace(self, shape=shape, read=lambda start, end: self.read(start + shift, end + shift))

    def slices(self, elements: int) -> Iterator["LazyTensor"]:
        """All its elements, as flat tensors of at most this size."""
        total = math.prod(self.shape)
        return (self.part(first, (min(elements, total - first),)) for first in range(0, total, elements))

    def cast(self, dtype: str) -> "LazyTensor":
        """The same values in another dtype. Each block is converted when it is read."""
        import torch

        def read(start: int, end: int) -> Iterator[memoryview]:
            start, end = (offset // ITEM_SIZE[dtype] * ITEM_SIZE[self.dtype] for offset in (start, end))
            for block in read_blocks(self.read(start, end)):
                yield bytes_of(torch.frombuffer(block, dtype=torch_dtype(self.dtype)).to(torch_dtype(dtype)))

        return LazyTensor(dtype, self.shape, read, in_memory=self.in_memory)

    def to_torch(self) -> "torch.Tensor":
        """Load the whole tensor into memory."""
        import torch

        tensor = torch.empty(self.shape, dtype=torch_dtype(self.dtype))
        target, position = bytes_of(tensor), 0
        for block in read_blocks(self.pieces()):
            target[position : position + len(block)] = block
            position += len(block)
        return tensor


def from_spans(dtype: str, shape: Sequence[int], spans: Sequence[Span]) -> LazyTensor:
    """The tensor whose row-major bytes are the spans, one after another. Bytes beyond its end are padding."""
    tensor = LazyTensor(dtype, tuple(shape), partial(_slice_spans, spans), only_spans=True)
    if sum(span.length for span in spans) < tensor.nbytes:
        raise ValueError(f"it has too few values for a tensor of shape {list(shape)}")
    return tensor


def _slice_spans(spans: Sequence[Span], start: int, end: int) -> Iterator[Span]:
    for span in spans:
        first, last = max(start, 0), min(end, span.length)
        if first < last:
            yield Span(span.path, span.start + first, last - first)
        start, end = start - span.length, end - span.length


def from_function(dtype: str, shape: tuple[int, ...], compute: Callable[[], "torch.Tensor"]) -> LazyTensor:
    """The tensor that `compute` returns. It is called on each read, and the whole result is in memory meanwhile."""

    def read(start: int, end: int) -> Iterator[memoryview]:
        content = bytes_of(compute().to(torch_dtype(dtype)))
        for position in range(start, end, BLOCK_SIZE):
            yield content[position : min(position + BLOCK_SIZE, end)]

    return LazyTensor(dtype, shape, read, in_memory=True)


def bytes_of(tensor: "torch.Tensor") -> memoryview:
    import torch

    return memoryview(tensor.contiguous().view(-1).view(torch.uint8).numpy())


def same_bytes(one: LazyTensor, other: LazyTensor) -> bool:
    """Whether two tensors are equal. Most that differ do so in their first block, and are not read further."""

    def digest(tensor: LazyTensor, end: int) -> bytes:  # their pieces may have different lengths
        hashed = hashlib.sha256()
        for block in read_blocks(tensor.read(0, end)):
            hashed.update(block)
        return hashed.digest()

    ends = sorted({min(BLOCK_SIZE, one.nbytes), one.nbytes})
    return (one.dtype, one.shape) == (other.dtype, other.shape) and all(
        digest(one, end) == digest(other, end) for end in ends
    )


def read_blocks(pieces: Iterable[Piece], buffers: int = 1) -> Iterator[memoryview]:
    """Yield the bytes of the pieces. A block is overwritten once `buffers` more blocks have been read.

    The buffers are reused because allocating new memory takes as long as reading into it.
    """
    ring = cycle(memoryview(bytearray(BLOCK_SIZE)) for _ in range(buffers))
    for piece in pieces:
        yield from _read_span(piece, ring) if isinstance(piece, Span) else [piece]


def _read_span(span: Span, buffers: Iterator[memoryview]) -> Iterator[memoryview]:
    with parsing(span.path), span.path.open("rb") as file:
        file.seek(span.start)
        for position in range(0, span.length, BLOCK_SIZE):
            block = next(buffers)[: span.length - position]
            if file.readinto(block) < len(block):
                raise EOFError("it was truncated while it was being read")
            yield block
