"""A file that some processes append lines to, and that others follow."""

import os
from contextlib import suppress
from pathlib import Path


class LineFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode, self._position = 0, 0

    def append(self, *lines: str) -> None:
        with self._path.open("ab") as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    def follow(self) -> tuple[list[str], bool]:
        """The whole lines since the last call, and whether they begin at the start of a new file."""
        with suppress(FileNotFoundError), self._path.open("rb", buffering=0) as file:  # opening refreshes NFS's cache
            stat = os.fstat(file.fileno())
            is_new = stat.st_ino != self._inode or stat.st_size < self._position
            start = 0 if is_new else self._position
            added = os.pread(file.fileno(), stat.st_size - start, start) if stat.st_size > start else b""
            whole = added[: added.rfind(b"\n") + 1]
            self._inode, self._position = stat.st_ino, start + len(whole)
            return whole.decode(errors="replace").splitlines(), is_new
        return [], False
