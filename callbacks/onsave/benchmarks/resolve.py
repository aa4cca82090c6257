"""Resolves the `benchmarks` list into entries with everything that their jobs need, and hashes their definitions."""

import base64
import hashlib
import inspect
import json
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, Problem, Problems
from onsave.base.files import absolute
from onsave.base.logging import SHORTEST_TOKEN, logger
from onsave.benchmarks import objects as stored_objects
from onsave.benchmarks.catalogue import Catalogue, built_in_samples, is_all
from onsave.benchmarks.checks import check_entries
from onsave.benchmarks.function import Benchmark, parse_entry
from onsave.benchmarks.harnesses.harness import task_files_in
from onsave.benchmarks.interpreters import with_interpreters
from onsave.settings.benchmarks import BenchmarkSettings, Resolved
from onsave.settings.run import Settings

# Keys that say when, where or how fast a benchmark runs. The content of task files is in `resolved.sources`.
_KEYS_OUTSIDE_DEFINITION = {"name", "every", "resources", "launcher", "python", "batch_size", "task_files", "resolved"}
_SCRIPT_SUFFIXES = (".py", ".sh")


def benchmark_problems(settings: Settings, earlier: Sequence[BenchmarkSettings] = ()) -> list[Problem]:
    """The problems that would stop the benchmarks from running. Writes nothing."""
    entries, problems = _resolve_all(settings, None)
    entries = [(index, _as_begun(entry, settings.benchmarks[index], earlier)) for index, entry in entries]
    return problems + check_entries(entries, settings)


def resolve_benchmarks(
    settings: Settings, objects: Path | None, earlier: Sequence[BenchmarkSettings] = ()
) -> list[BenchmarkSettings]:
    """Python functions and their parameters are pickled into the folder `objects`. With None, nothing is written.

    `earlier` holds the resolved benchmarks that the run has stored, if it has begun.
    """
    entries, problems = _resolve_all(settings, objects)
    if problems:
        raise Problems(problems)
    benchmarks = []
    for index, entry in entries:
        benchmarks.append(kept := _as_begun(entry, settings.benchmarks[index], earlier))
        if kept is not entry:
            logger.warning(
                f'this run began with a version of "{entry.name}" that takes one answer for each item, and keeps it. '
                "Scores that an earlier onsave measured on the hf back end were greedy, so they may differ from new "
                f"ones. The catalogue now takes {entry.samples} answers. To measure all steps in that way, "
                f"write {{name: {entry.name}, samples: {entry.samples}}} in the recipe, and run `onsave bench`."
            )
    return benchmarks


def _as_begun(
    entry: BenchmarkSettings, given: BenchmarkSettings, earlier: Sequence[BenchmarkSettings]
) -> BenchmarkSettings:
    """The entry without the catalogue's `samples`, if that is all that has changed since the run began."""
    if given.samples or not entry.samples or entry.samples != built_in_samples(entry.name):
        return entry
    old = entry.model_copy(update={"samples": None})
    began_so = any(stored.name == old.name and definition_of(stored) == definition_of(old) for stored in earlier)
    return old if began_so else entry


def definition_of(benchmark: BenchmarkSettings) -> str:
    """A digest of all that affects the score. Keys at their default are left out, so a new key does not change it."""
    keys = {key: value for key, value in benchmark.stored().items() if key not in _KEYS_OUTSIDE_DEFINITION}
    if benchmark.function:
        keys["function"] = benchmark.function.rpartition("/")[2]  # so that moving the project changes nothing
    if benchmark.resolved:
        keys |= benchmark.resolved.model_dump(include={"sources", "parameters"}, exclude_defaults=True)
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:12]


def _resolve_all(settings: Settings, objects: Path | None) -> tuple[list[tuple[int, BenchmarkSettings]], list[Problem]]:
    """The entries, each with its index in the recipe, and the problems of those that could not be resolved."""
    try:
        catalogue = Catalogue(settings.catalogue)
    except BadInput as error:
        return [], [Problem(str(error), ("onsave", "catalogue"))]
    entries: dict[str, tuple[int, BenchmarkSettings]] = {}
    problems = []
    # Expand "all" last, so that an entry listed by name replaces the one in "all".
    for index, given in sorted(enumerate(settings.benchmarks), key=lambda listed: is_all(listed[1])):
        try:
            for entry in catalogue.expand(given):
                if entry.name not in entries:
                    entries[entry.name] = (index, entry if entry.resolved else _resolve_entry(entry, settings, objects))
                elif not is_all(given):
                    raise BadInput(f'the benchmark "{entry.name}" is listed twice. Remove or rename one.')
        except BadInput as error:
            problems.append(Problem(str(error), ("benchmarks", index)))
    return sorted(entries.values(), key=lambda listed: listed[0]), problems


def _resolve_entry(entry: BenchmarkSettings, settings: Settings, objects: Path | None) -> BenchmarkSettings:
    keys = entry.stored()
    for key in ("system_prompt", "trust_remote_code"):
        keys[key] = keys.get(key, getattr(settings, key)) or None
    if entry.function and (file := entry.function.rpartition(":"))[0].endswith(".py"):
        keys["function"] = f"{absolute(file[0])}:{file[2]}"
    benchmark = entry._object if isinstance(entry._object, Benchmark) else None
    entry = parse_entry(keys)
    resolved = Resolved(
        sources=_hash_sources(entry, benchmark._function if benchmark else None),
        import_path=_import_path() if entry.function else [],
        **(_store_objects(benchmark, settings, objects) if benchmark else {}),
    )
    entry = entry.model_copy(update={"resolved": resolved})
    return with_interpreters(entry) if settings.worker else entry  # otherwise the process that submits finds them


def _store_objects(benchmark: Benchmark, settings: Settings, objects: Path | None) -> dict[str, Any]:
    tokens = [token for token in (settings.token, os.environ.get("HF_TOKEN")) if token and len(token) >= SHORTEST_TOKEN]

    def pack(value: Any, what: str) -> bytes:
        try:
            content = stored_objects.pack(value)
        except Exception as error:  # an object's own methods may raise anything
            raise BadInput(f"{benchmark!r}: {what} cannot be pickled for its jobs: {error}") from None
        if any(token.encode() in content for token in tokens):
            raise BadInput(f"{benchmark!r}: {what} holds the Hub token. Remove it, and read HF_TOKEN in the job.")
        return content

    sizer = benchmark._sizer
    return {
        "function": stored_objects.store(pack(benchmark._function, "the function"), objects),
        "parameters": {
            name: stored_objects.store(pack(value, f'the parameter "{name}"'), objects)
            for name, value in benchmark._parameters.items()
        },
        # Stored in the entry and not in a file, because a dry run needs it and writes no files.
        "sizer": base64.b64encode(pack(sizer, "the resource function")).decode() if sizer else None,
    }


def _import_path() -> list[str]:
    """The folders of `sys.path` that are not part of the installation, such as the training script's."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    folders = [Path(folder).absolute() for folder in [*sys.path, "."] if Path(folder).is_dir()]
    return list(dict.fromkeys(str(folder) for folder in folders if not any(map(folder.is_relative_to, installed))))


def _hash_sources(entry: BenchmarkSettings, function: Callable[..., Any] | None) -> str:
    """A digest of the entry's script, function or task files. None of that code is run."""
    server = [_read_if_present(file) for file in _scripts_in(entry.server)]
    if function and function.__module__ == "__main__":
        return _digest([_source_of(function), *server])  # not the whole script, with its training settings
    return _digest([*map(_read_if_present, _source_files(entry, _import_path())), *server])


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
