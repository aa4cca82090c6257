"""Turns the `benchmarks` list into entries that carry everything their jobs need."""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, Problem, Problems
from onsave.base.files import absolute
from onsave.base.logging import SHORTEST_TOKEN
from onsave.benchmarks import objects as stored_objects
from onsave.benchmarks.catalogue import Catalogue, is_all
from onsave.benchmarks.checks import problems_of
from onsave.benchmarks.function import Benchmark, parse_entry
from onsave.benchmarks.harnesses import interpreter_for
from onsave.benchmarks.sources import digest_of_sources, import_path
from onsave.settings.benchmarks import BenchmarkSettings, Resolved
from onsave.settings.run import Settings

# Keys that say when, where or how fast a benchmark runs. The content of task files is in `resolved.sources`.
_NOT_OF_THE_SCORE = {"name", "every", "resources", "launcher", "python", "batch_size", "task_files", "resolved"}


def benchmark_problems(settings: Settings) -> list[Problem]:
    """What would keep the benchmarks from running. Creates nothing."""
    entries, problems = _resolve(settings, None)
    return problems + problems_of(entries, settings)


def resolve_benchmarks(settings: Settings, objects: Path | None) -> list[BenchmarkSettings]:
    """Data bound to Python benchmarks is stored under `objects`. With None, nothing is written."""
    entries, problems = _resolve(settings, objects)
    if problems:
        raise Problems(problems)
    return [entry for _, entry in entries]


def definition_of(benchmark: BenchmarkSettings) -> str:
    """A digest of what decides the score. Keys at their default are left out, so that new keys do not change it."""
    keys = {key: value for key, value in benchmark.stored().items() if key not in _NOT_OF_THE_SCORE}
    if benchmark.function:
        keys["function"] = benchmark.function.rpartition("/")[2]  # the same wherever the project lies
    if benchmark.resolved:
        keys |= benchmark.resolved.model_dump(include={"sources", "parameters"}, exclude_defaults=True)
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:12]


def _resolve(settings: Settings, objects: Path | None) -> tuple[list[tuple[int, BenchmarkSettings]], list[Problem]]:
    """The entries, each with its index in the recipe, and the problems of those that could not be resolved."""
    try:
        catalogue = Catalogue(settings.catalogue)
    except BadInput as error:
        return [], [Problem(str(error), ("onsave", "catalogue"))]
    entries: dict[str, tuple[int, BenchmarkSettings]] = {}
    problems = []
    # "all" comes last, and yields to entries that are listed beside it.
    for index, given in sorted(enumerate(settings.benchmarks), key=lambda listed: is_all(listed[1])):
        try:
            for entry in catalogue.expand(given):
                if entry.name not in entries:
                    entries[entry.name] = (index, entry if entry.resolved else _resolved(entry, settings, objects))
                elif not is_all(given):
                    raise BadInput(f'the benchmark "{entry.name}" is listed twice. Remove or rename one.')
        except BadInput as error:
            problems.append(Problem(str(error), ("benchmarks", index)))
    return sorted(entries.values(), key=lambda listed: listed[0]), problems


def _resolved(entry: BenchmarkSettings, settings: Settings, objects: Path | None) -> BenchmarkSettings:
    keys = entry.stored()
    for key in ("system_prompt", "trust_remote_code"):
        keys[key] = keys.get(key, getattr(settings, key)) or None
    if entry.harness:
        keys["python"] = entry.python or interpreter_for(entry.harness)
    if entry.function and (file := entry.function.rpartition(":"))[0].endswith(".py"):
        keys["function"] = f"{absolute(file[0])}:{file[2]}"
    benchmark = entry._object if isinstance(entry._object, Benchmark) else None
    entry = parse_entry(keys)
    resolved = Resolved(
        sources=digest_of_sources(entry, benchmark._function if benchmark else None),
        import_path=import_path() if entry.function else [],
        **(_store(benchmark, settings, objects) if benchmark else {}),
    )
    return entry.model_copy(update={"resolved": resolved})


def _store(benchmark: Benchmark, settings: Settings, objects: Path | None) -> dict[str, Any]:
    tokens = [token for token in (settings.token, os.environ.get("HF_TOKEN")) if token and len(token) >= SHORTEST_TOKEN]

    def pack(value: Any, what: str) -> bytes:
        try:
            content = stored_objects.pack(value)
        except Exception as error:  # an object's own methods may raise anything
            raise BadInput(f"{benchmark!r}: {what} cannot be pickled for its jobs: {error}") from None
        if any(token.encode() in content for token in tokens):
            raise BadInput(f"{benchmark!r}: {what} holds the Hub token, which is never stored. Jobs get HF_TOKEN.")
        return content

    sizer = benchmark._sizer
    return {
        "function": stored_objects.store(pack(benchmark._function, "the function"), objects),
        "parameters": {
            name: stored_objects.store(pack(value, f'the parameter "{name}"'), objects)
            for name, value in benchmark._parameters.items()
        },
        # Kept in the entry itself: a dry run needs it, and stores nothing.
        "sizer": base64.b64encode(pack(sizer, "the resource function")).decode() if sizer else None,
    }
