"""Repeats a write of a save that has failed on a full disk or quota."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.distributed.checkpoint import CheckpointException

T = TypeVar("T")

MakeRoom = Callable[[BaseException], bool]  # whether the error means a full disk, and space has now been freed


def retry_write(make_room: MakeRoom, write: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `write` until it succeeds, or until `make_room` returns false for its error."""
    while True:
        try:
            return write(*args, **kwargs)
        except (Exception, CheckpointException) as error:
            if not make_room(error):
                raise
