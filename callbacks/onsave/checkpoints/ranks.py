"""The few things that ranks do together. Each also works in a single process."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

from onsave.base.errors import OnsaveError
from onsave.base.processes import in_background

T = TypeVar("T")


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")  # without it there is no process group
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def rank() -> int:
    return dist.get_rank() if (dist := _distributed()) else 0


def world_size() -> int:
    return dist.get_world_size() if (dist := _distributed()) else 1


def is_main() -> bool:
    return rank() == 0


def spans_hosts() -> bool:
    return world_size() > int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def barrier() -> None:
    if world_size() > 1:
        _distributed().barrier()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        _distributed().all_gather_object(values, value)
    return values


def on_all(work: Callable[[], T]) -> T:
    """Do the work on every rank. If it fails on one, it raises on all, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        gather(error if isinstance(error, OnsaveError) else OnsaveError(f"rank {rank()} failed: {error!r}"))
        raise
    for failure in gather(None):
        if failure:
            raise failure
    return result


def on_main(work: Callable[[], T]) -> T:
    """Do the work on rank 0, and give every rank its result or its error."""
    result: Any = on_all(lambda: work() if is_main() else None)
    return gather(result)[0]


def on_all_at_length(work: Callable[[], None]) -> None:
    """As `on_all`, for work that may take longer than a collective is allowed to wait."""
    outcome = in_background(work)
    while not all(gather(outcome.done())):
        wait([outcome], timeout=1)
    on_all(outcome.result)
