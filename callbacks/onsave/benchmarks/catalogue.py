"""Benchmarks that a recipe can list by name: the built-in ones, and the user's from files or Python."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput, Problem, Problems, unknown
from onsave.benchmarks.function import Benchmark, parse_entry
from onsave.settings.benchmarks import KINDS, BenchmarkSettings
from onsave.settings.document import place, read_document
from onsave.settings.scalars import as_text
from onsave.settings.types import canonical

ALL = "all"
# A fixed list, so that a new built-in benchmark does not make an existing recipe start more jobs.
_BUILT_INS_IN_ALL = ("math_500", "aime24", "aime25", "gpqa", "lcb", "lcb_v4")
_MERGED_BLOCKS = ("generation", "model_args", "resources")

_registered: dict[str, BenchmarkSettings] = {}


def register_benchmark(benchmark: Benchmark | str, /, **keys: Any) -> None:
    """Add to the catalogue of this process: a `Benchmark`, or a name with the keys of a recipe's entry."""
    entry = parse_entry({**keys, "name": benchmark} if isinstance(benchmark, str) else benchmark)
    if keys and not isinstance(benchmark, str):
        entry = _with_overrides(entry, parse_entry({"name": entry.name, **keys}))
    _registered[canonical(entry.name)] = _fill_in(entry, {**_built_in(), **_registered})


class Catalogue:
    """An entry from a file replaces a registered one of the same name, and both replace a built-in one."""

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        self._custom = dict(_registered)
        for file in files:
            for entry in _read_file(Path(file)):
                self._custom[canonical(entry.name)] = _fill_in(entry, self.entries)

    @property
    def entries(self) -> dict[str, BenchmarkSettings]:
        return {**_built_in(), **self._custom}

    @property
    def in_all(self) -> list[BenchmarkSettings]:
        return [entry for name, entry in self.entries.items() if name in _BUILT_INS_IN_ALL or name in self._custom]

    def expand(self, entry: BenchmarkSettings) -> list[BenchmarkSettings]:
        """The complete entries for one entry of a recipe: several for "all", otherwise one."""
        if is_all(entry):
            return [_with_overrides(known, entry.model_copy(update={"name": known.name})) for known in self.in_all]
        return [_fill_in(entry, self.entries)]


def is_all(entry: BenchmarkSettings) -> bool:
    return not entry.is_defined and canonical(entry.name) == ALL


def _with_overrides(base: BenchmarkSettings, overrides: BenchmarkSettings) -> BenchmarkSettings:
    keys, changes = base.stored(), overrides.model_dump(mode="json", exclude_unset=True)
    for block in _MERGED_BLOCKS:
        if block in keys and block in changes:
            changes[block] = {**keys[block], **changes[block]}
    entry = parse_entry({**keys, **changes})
    entry._object = base._object
    return entry


def _fill_in(entry: BenchmarkSettings, known: Mapping[str, BenchmarkSettings]) -> BenchmarkSettings:
    if entry.is_defined:
        return entry
    if (base := known.get(canonical(entry.name))) is None:
        message = unknown("benchmark", entry.name, [ALL, *(other.name for other in known.values())])
        raise BadInput(f"{message} To define it, give it one of: {', '.join(KINDS)}.")
    return _with_overrides(base, entry.model_copy(update={"name": base.name}))


@cache
def _built_in() -> dict[str, BenchmarkSettings]:
    return {entry.name: entry for entry in _read_file(Path(__file__).with_name("catalogue.yaml"))}


def _read_file(file: Path) -> list[BenchmarkSettings]:
    """A catalogue file maps names to entries, or lists entries as a recipe does."""
    document = read_document(file)
    given, problems, entries = as_text(document.content) or [], document.problems, []
    listed: dict[str | int, Any] = dict(enumerate(given if isinstance(given, list) else [given]))
    if isinstance(given, dict):
        if not all(isinstance(keys, dict) for keys in given.values()):
            message = "a catalogue maps names to entries, such as mine: {command: [python, my_eval.py]}."
            raise Problems([Problem(message, place=str(file))])
        listed = {canonical(name): {**keys, "name": name} for name, keys in given.items()}
    for key, keys in listed.items():
        try:
            entries.append(parse_entry(keys))
        except Problems as error:
            problems += [replace(found, place=place(str(file), document.lines.get((key,)))) for found in error.problems]
    if problems:
        raise Problems(problems)
    return entries
