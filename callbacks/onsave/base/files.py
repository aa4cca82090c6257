"""File operations that leave either the old state or the new one, whenever the process dies."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError

FORMAT = 1
NFS_PATIENCE = 90  # seconds; NFS may hide another host's new file for 60


class UnreadableFile(OnsaveError):
    """A stored file is damaged, or was written by a later version."""


class DamagedFile(UnreadableFile):
    pass


def expanded(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # "~name" of no known user is an ordinary name
        return Path(path)


def absolute(path: str | os.PathLike[str]) -> Path:
    return expanded(path).absolute()


def decoded(content: bytes, errors: str = "strict") -> str:
    """Text as any editor saves it: UTF-8 or UTF-16, with or without a BOM, with any line ends."""
    return content.decode(json.detect_encoding(content), errors).replace("\r\n", "\n").replace("\r", "\n")


def scratch_beside(path: Path) -> Path:
    """An unused name on the same file system. The underscore hides it from rotation and from `push_to_hub`."""
    return path.with_name(f"_tmp-{secrets.token_hex(4)}-{path.name}")


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a file atomically. A `durable` file also keeps its content when the machine loses power."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
    try:
        with scratch.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, fields: dict[str, Any], *, durable: bool = True) -> None:
    """Store a JSON object under the current format version."""
    write_text(path, json.dumps({"format": FORMAT, **fields}, indent=1) + "\n", durable=durable)


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` stored. A missing file raises `FileNotFoundError`."""
    return parse_json(path.read_bytes(), str(path))


def parse_json(content: bytes, name: str) -> dict[str, Any]:
    try:
        fields = json.loads(content.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{name} is damaged: {error}") from None
    if not isinstance(fields, dict) or not isinstance(version := fields.pop("format", None), int):
        raise DamagedFile(f"{name} is damaged: it has no format version")
    if version > FORMAT:
        raise UnreadableFile(f"{name} has format {version}, and this onsave reads up to {FORMAT}. Upgrade onsave.")
    return fields


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` if the block succeeds, and vanishes if not."""
    scratch = scratch_beside(path)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        replace_folder(scratch, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def replace_folder(source: Path, path: Path) -> None:
    """Rename `source` to `path`. A folder that was there is deleted only afterwards."""
    old = scratch_beside(path)
    if path.exists():
        path.rename(old)
    source.rename(path)
    shutil.rmtree(old, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Delete a folder, if there is one, without ever showing a part of it under its name."""
    doomed = scratch_beside(path)
    try:
        path.rename(doomed)
    except FileNotFoundError:
        return
    shutil.rmtree(doomed, ignore_errors=True)


def remove_scratch(folder: Path, of: str = "*") -> None:
    """Delete the scratch folders that a killed process left. The caller must be the only one that makes them."""
    for scratch in folder.glob(f"_tmp-*-{of}"):
        shutil.rmtree(scratch, ignore_errors=True)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy2(source, target)


def files_in(folder: Path) -> dict[str, Path]:
    """Every file below a folder, by its relative name."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
