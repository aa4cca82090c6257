"""A tensor that is not in memory: its type, its shape, and a way to stream any range of its bytes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from onsave.checkpoints.damage import parsing
from onsave.checkpoints.dtypes import ITEM_SIZE

BLOCK = 1 << 20  # stays in the processor's cache between the read and the write


class Span(NamedTuple):
    path: Path
    start: int
    length: int


Piece = Span | memoryview  # bytes that are still in a file, or bytes in memory


@dataclass(frozen=True)
class Weight:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Iterator[Piece]]  # from one byte offset to another, in whole elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]

    def pieces(self) -> Iterator[Piece]:
        return self.read(0, self.nbytes)

    def part(self, first_element: int, shape: tuple[int, ...]) -> "Weight":
        """A run of consecutive elements as a tensor of its own: one expert out of all, for instance."""
        shift = first_element * ITEM_SIZE[self.dtype]
        return Weight(self.dtype, shape, lambda start, end: self.read(start + shift, end + shift))


def on_disk(dtype: str, shape: Sequence[int], spans: Sequence[Span]) -> Weight:
    """The tensor whose row-major bytes are the spans, one after another. Bytes beyond its end are padding."""
    weight = Weight(dtype, tuple(shape), partial(_cut, spans))
    if sum(span.length for span in spans) < weight.nbytes:
        raise ValueError(f"it has too few values for a tensor of shape {list(shape)}")
    return weight


def _cut(spans: Sequence[Span], start: int, end: int) -> Iterator[Span]:
    for span in spans:
        first, last = max(start, 0), min(end, span.length)
        if first < last:
            yield Span(span.path, span.start + first, last - first)
        start, end = start - span.length, end - span.length


def in_memory(pieces: Iterable[Piece], buffers: int = 1) -> Iterator[memoryview]:
    """Blocks take turns in so many buffers, and then are overwritten: fresh memory costs as much as the reading."""
    turns = cycle(memoryview(bytearray(BLOCK)) for _ in range(buffers))
    for piece in pieces:
        yield from _read(piece, turns) if isinstance(piece, Span) else [piece]


def _read(span: Span, buffers: Iterator[memoryview]) -> Iterator[memoryview]:
    with parsing(span.path), span.path.open("rb") as file:
        file.seek(span.start)
        for position in range(0, span.length, BLOCK):
            block = next(buffers)[: span.length - position]
            if file.readinto(block) < len(block):
                raise EOFError("it shrank while it was being read")
            yield block
