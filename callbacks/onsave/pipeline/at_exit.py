"""Closes a process's runs when it exits.

That is later than `on_train_end`, which a crash skips, and after which rank 0 is still needed in collectives.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onsave.base.errors import Exit

_closers: dict[Path, tuple[int, Callable[[], Exit]]] = {}


def register(run: Path, close: Callable[[], Exit]) -> None:
    """A run that is started again in this process replaces its earlier self."""
    _closers[run] = (os.getpid(), close)


@atexit.register  # at import, so that it runs after the handlers of trackers and writers that start later
def _close_all() -> None:
    statuses = []
    with suppress(KeyboardInterrupt):
        statuses = [close() for pid, close in _closers.values() if pid == os.getpid()]
    crashed = hasattr(sys, "last_value")  # its status is a failing one already
    if any(statuses) and not crashed:
        sys.stdout.flush()
        os._exit(max(statuses))  # by now there is no other way to change it
