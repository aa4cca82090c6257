"""Reads large files and reports each read, so that slow work is not taken for stalled work."""

import hashlib
import io
from collections.abc import Callable
from pathlib import Path

BLOCK = 2**20


class ProgressFile(io.BufferedReader):
    def __init__(self, path: Path, on_read: Callable[[], None]) -> None:
        super().__init__(io.FileIO(path))
        self._on_read = on_read

    def read(self, size: int | None = -1, /) -> bytes:
        self._on_read()
        return super().read(size)


def sha256_with_progress(path: Path, on_progress: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    with ProgressFile(path, on_progress) as file:
        while block := file.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()
