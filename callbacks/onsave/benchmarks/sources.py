"""The files that belong to a benchmark's definition: its script, its function's module or its task files."""

import hashlib
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from onsave.settings.benchmarks import BenchmarkSettings

_SCRIPT_SUFFIXES = (".py", ".sh")
_TASK_FILE_SUFFIXES = (".py", ".yaml")


def user_import_path() -> list[str]:
    """The folders of `sys.path` that are not part of the installation, such as the training script's."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    folders = [Path(folder).absolute() for folder in [*sys.path, "."] if Path(folder).is_dir()]
    return list(dict.fromkeys(str(folder) for folder in folders if not any(map(folder.is_relative_to, installed))))


def hash_sources(entry: BenchmarkSettings, function: Callable[..., Any] | None) -> str:
    """A digest of the entry's script, function or task files. None of that code is run."""
    server = [_read_if_present(file) for file in _scripts_in(entry.server)]
    if function and function.__module__ == "__main__":
        return _digest([_source_of(function), *server])  # not the whole script, with its training settings
    return _digest([*map(_read_if_present, _source_files(entry, user_import_path())), *server])


def with_present_sources(entry: BenchmarkSettings, cwd: Path) -> BenchmarkSettings:
    """A resolved entry, with the digest of its files as they are now. Unchanged if this machine lacks one of them."""
    if not entry.resolved or (entry.function or "").startswith("__main__:"):  # that function is stored as a pickle
        return entry
    own = _source_files(entry, entry.resolved.import_path)
    files = [cwd / file for file in (*own, *_scripts_in(entry.server))]
    if (entry.function and not own) or not files or not all(os.access(file, os.R_OK) for file in files):
        return entry
    with suppress(OSError):
        digest = _digest(file.read_bytes() for file in files)
        return entry.model_copy(update={"resolved": entry.resolved.model_copy(update={"sources": digest})})
    return entry


def task_files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = []
    for folder, subfolders, names in os.walk(path):
        # Skip virtual environments and a run's _onsave folder.
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "_"))]
        found += [Path(folder, name) for name in names if name.endswith(_TASK_FILE_SUFFIXES)]
    return sorted(found)


def _source_files(entry: BenchmarkSettings, import_path: Sequence[str]) -> list[Path]:
    if entry.function:
        return _find_module_file(entry.function.rpartition(":")[0], import_path)
    return task_files_in(Path(entry.task_files)) if entry.task_files else _scripts_in(entry.command)


def _scripts_in(command: list[str] | None) -> list[Path]:
    return [Path(word) for word in command or [] if word.endswith(_SCRIPT_SUFFIXES)]


def _digest(contents: Iterable[bytes]) -> str:
    digests = [hashlib.sha256(content).digest() for content in contents if content]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else ""


def _read_if_present(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""  # `checks` reports missing files, and an argument that ends in .py may not be a file


def _source_of(function: Callable[..., Any]) -> bytes:
    try:
        return inspect.getsource(function).encode()
    except OSError:  # defined in an interactive session
        return function.__code__.co_code


def _find_module_file(module: str, import_path: Sequence[str]) -> list[Path]:
    if module.endswith(".py"):
        return [Path(module)]
    folders, spec = [*import_path, *sys.path], None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders)
        # Not spec.submodule_search_locations: for a namespace package, that needs the parent to be imported.
        folders = [str(Path(folder, part)) for folder in folders]
    return [Path(spec.origin)] if spec and spec.origin else []
