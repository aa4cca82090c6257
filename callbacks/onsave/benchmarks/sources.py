"""Finds the user's own code behind a benchmark, without running it."""

import hashlib
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from onsave.settings.benchmarks import BenchmarkSettings

_SCRIPTS = (".py", ".sh")
_TASK_FILES = (".py", ".yaml")


def import_path() -> list[str]:
    """Where this process finds modules that are not installed, such as those beside the training script."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    folders = [Path(folder).absolute() for folder in [*sys.path, "."] if Path(folder).is_dir()]
    return list(dict.fromkeys(str(folder) for folder in folders if not any(map(folder.is_relative_to, installed))))


def task_files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = []
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith((".", "_"))]  # environments, and a run's own records
        found += [Path(folder, name) for name in names if name.endswith(_TASK_FILES)]
    return sorted(found)


def digest_of_sources(entry: BenchmarkSettings, function: Callable[..., Any] | None) -> str:
    """Changes when the entry's script, function or task files are edited."""
    if function and function.__module__ == "__main__":
        return _digest([_source_of(function)])  # not the whole script, which also holds the settings of training
    if entry.function:
        files = _file_of(entry.function.rpartition(":")[0])
    elif entry.task_files:
        files = task_files_in(Path(entry.task_files))
    else:
        files = [Path(word) for word in entry.command or [] if word.endswith(_SCRIPTS)]
    return _digest(_content_of(file) for file in files)


def _digest(contents: Iterable[bytes]) -> str:
    digests = [hashlib.sha256(content).digest() for content in contents if content]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else ""


def _content_of(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""  # the checks report a missing file, and an argument may only look like one


def _source_of(function: Callable[..., Any]) -> bytes:
    try:
        return inspect.getsource(function).encode()
    except OSError:  # typed at a prompt
        return function.__code__.co_code


def _file_of(module: str) -> list[Path]:
    if module.endswith(".py"):
        return [Path(module)]
    folders, spec = [*import_path(), *sys.path], None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders)
        # A namespace package's own list would look for its parent among the modules that are imported.
        folders = [str(Path(folder, part)) for folder in folders]
    return [Path(spec.origin)] if spec and spec.origin else []
