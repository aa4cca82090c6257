"""Limits the share of a process's time that repeated work takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE_PER_SECOND = 30  # of CPU time


class Throttle:
    """For work that looks at the whole run. The longer that takes, the less often it is done."""

    def __init__(self) -> None:
        self._not_before = 0.0

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self._not_before

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._not_before = time.monotonic() + _PAUSE_PER_SECOND * (time.thread_time() - began)
