"""Cuts work into batches of similar lengths, and makes them smaller when memory runs out."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from onsave.base.errors import OnsaveError
from onsave.base.logging import logger

T = TypeVar("T")
R = TypeVar("R")

# Not every library raises torch's OutOfMemoryError.
_NO_MEMORY = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")


class Batcher:
    """It remembers how many tokens were too many, so a batch of shorter sequences can be large again."""

    def __init__(self, size: int) -> None:
        self._size, self._tokens = size, math.inf

    def run(
        self,
        work: Callable[[Sequence[T]], list[R]],
        items: Iterable[T],
        length: Callable[[T], int],
        kind: Callable[[T], Hashable],
    ) -> Iterator[R]:
        """The results of `work` on batches of one kind. The longest come first, so a lack of memory shows early."""
        groups = defaultdict(list)
        for item in sorted(items, key=length, reverse=True):
            groups[kind(item)].append(item)
        for group in groups.values():
            done = 0
            while done < len(group):
                longest = max(1, length(group[done]))
                batch = group[done : done + max(1, int(min(self._size, self._tokens / longest)))]
                if (results := _unless_out_of_memory(work, batch)) is None:
                    self._back_off(len(batch), longest)
                else:
                    done += len(batch)
                    yield from results

    def _back_off(self, size: int, longest: int) -> None:
        if size == 1:
            raise OnsaveError(
                f"the memory ran out on a single sequence of up to {longest:,} tokens. Lower max_new_tokens or "
                "num_fewshot, or split the model over the job's GPUs with model_args: {parallelize: true}."
            )
        self._tokens = size // 2 * longest
        logger.info(f"the memory ran out on {size} sequences of up to {longest:,} tokens. Trying {size // 2}.")
        gc.collect()
        torch.cuda.empty_cache()


def _unless_out_of_memory(work: Callable[[Sequence[T]], list[R]], batch: Sequence[T]) -> list[R] | None:
    """The exception ends here, because its traceback holds the tensors of the batch."""
    try:
        return work(batch)
    except (MemoryError, torch.OutOfMemoryError):
        return None
    except RuntimeError as error:
        if any(words in str(error) for words in _NO_MEMORY):
            return None
        raise
