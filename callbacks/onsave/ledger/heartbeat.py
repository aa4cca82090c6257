"""An empty file whose modification time tells other processes, on any host, that something happened."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_throttled_beat = 0.0

    def beat(self) -> None:
        with suppress(OSError):  # only a hint: readers also poll the records
            self._path.touch()

    def beat_throttled(self) -> None:
        """Beat, at most twice a second."""
        if time.monotonic() - self._last_throttled_beat > 0.5:
            self._last_throttled_beat = time.monotonic()
            self.beat()

    def read(self) -> int:
        """A number that changes with each beat. Do not compare it with this host's clock: clocks disagree."""
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return 0


@contextmanager
def keep_beating(beat: Callable[[], None], *, every: float = 0.5) -> Iterator[None]:
    """Call `beat` every so many seconds, for as long as the block runs."""
    done = threading.Event()

    def loop() -> None:
        while not done.wait(every):
            beat()

    threading.Thread(target=loop, daemon=True).start()
    try:
        yield
    finally:
        done.set()
