"""An empty file whose time stamp tells other processes, on any host, that something happened."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Pulse:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_murmur = 0.0

    def beat(self) -> None:
        with suppress(OSError):  # only a hint: listeners also look by themselves from time to time
            self._path.touch()

    def murmur(self) -> None:
        """Beat, at most twice a second."""
        if time.monotonic() - self._last_murmur > 0.5:
            self._last_murmur = time.monotonic()
            self.beat()

    def read(self) -> int:
        """A number that differs after each beat. It is not a time to compare with: hosts' clocks disagree."""
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return 0


@contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Call `beat` again and again, for as long as the block runs."""
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(0.5):
            beat()

    threading.Thread(target=keep_beating, daemon=True).start()
    try:
        yield
    finally:
        done.set()
