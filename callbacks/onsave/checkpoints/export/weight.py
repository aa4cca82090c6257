"""A tensor that is not in memory: its type, its shape, and a way to stream any range of its bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onsave.checkpoints.damage import parsing
from onsave.checkpoints.dtypes import ITEM_SIZE

BLOCK = 1 << 20  # stays in the processor's cache between the read and the write


class Span(NamedTuple):
    path: Path
    start: int
    length: int


@dataclass(frozen=True)
class Weight:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Iterator[memoryview]]  # from one byte offset to another, in whole elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]

    def blocks(self) -> Iterator[memoryview]:
        return self.read(0, self.nbytes)

    def part(self, first_element: int, shape: tuple[int, ...]) -> "Weight":
        """A run of consecutive elements as a tensor of its own: one expert out of all, for instance."""
        shift = first_element * ITEM_SIZE[self.dtype]
        return Weight(self.dtype, shape, lambda start, end: self.read(start + shift, end + shift))


def on_disk(dtype: str, shape: Sequence[int], spans: Sequence[Span]) -> Weight:
    """The tensor whose row-major bytes are the spans, one after another. Bytes beyond its end are padding."""
    weight = Weight(dtype, tuple(shape), partial(_read_spans, spans))
    if sum(span.length for span in spans) < weight.nbytes:
        raise ValueError(f"it has too few values for a tensor of shape {list(shape)}")
    return weight


def _read_spans(spans: Sequence[Span], start: int, end: int) -> Iterator[memoryview]:
    for span in spans:
        first, last = max(start, 0), min(end, span.length)
        if first < last:
            yield from _read_file(span.path, span.start + first, span.start + last)
        start, end = start - span.length, end - span.length


def _read_file(path: Path, start: int, end: int) -> Iterator[memoryview]:
    with parsing(path), path.open("rb") as file:
        file.seek(start)
        for position in range(start, end, BLOCK):
            block = bytearray(min(BLOCK, end - position))
            if file.readinto(block) < len(block):
                raise EOFError("it shrank while it was being read")
            yield memoryview(block)
