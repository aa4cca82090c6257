"""A training command line: the recipe that it names, and the flags that override the recipe's keys."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onsave.base.errors import Problem, Problems
from onsave.base.files import expanded
from onsave.settings.document import parse_document
from onsave.settings.recipe import Recipe, load_recipe
from onsave.settings.scalars import Unquoted
from onsave.settings.types import canonical

_FLAG = re.compile(r"--([\w.-]+)(?:=(.*))?", re.DOTALL)
# Only these flags take YAML. Others do not, because a prompt or a template may also begin with "{".
_YAML_FLAGS = ("onsave", "callbacks", "benchmarks", "dataset_mixture")


@dataclass(frozen=True)
class Flag:
    name: str  # canonical; empty for the words before the first flag
    values: tuple[str, ...]
    words: tuple[str, ...]  # as typed


def split_flags(arguments: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in arguments:
        if match := _FLAG.fullmatch(word):
            flags.append(Flag(canonical(match[1]), () if match[2] is None else (match[2],), (word,)))
        else:
            last = flags.pop() if flags else Flag("", (), ())
            flags.append(Flag(last.name, (*last.values, word), (*last.words, word)))
    return flags


def words_of(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag.words]


def recipe_of(flags: Sequence[Flag]) -> Recipe:
    """The recipe that `--config` names, or an empty one."""
    paths = [flag.values for flag in flags if flag.name == "config"]
    if not paths:
        return Recipe()
    if len(paths) > 1 or len(paths[0]) != 1:
        raise Problems([Problem("--config takes one recipe. Put a path with spaces in quotes.")])
    return load_recipe(expanded(paths[0][0]))


def apply_flags(recipe: Recipe, flags: Sequence[Flag], keys: Container[str]) -> tuple[Recipe, list[Flag]]:
    """Apply the flags for `keys` to the recipe. Returns the new recipe and the remaining flags.

    Dots select a key inside a block, as in `--onsave.slurm.partition gpu`.
    """
    others = []
    for flag in flags:
        key = tuple(flag.name.split("."))
        if key[0] in keys:
            value = _value_of(flag, key[0] in _YAML_FLAGS)
            for part in reversed(key):
                value = {part: value}
            places = {at: place for at, place in recipe.places.items() if at[: len(key)] != key}
            recipe = replace(recipe, keys=_merged(recipe.keys, value), places=places | {key: f"--{flag.name}"})
        elif flag.name != "config":
            others.append(flag)
    return recipe, others


def _value_of(flag: Flag, takes_yaml: bool) -> Any:
    values = [
        parse_document(word.encode(errors="surrogatepass"), f"--{flag.name}").content
        if takes_yaml and word[:1] in ("{", "[")
        else Unquoted(word)
        for word in flag.values or ["true"]
    ]
    return values[0] if len(values) == 1 else values


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    spellings = {canonical(key): key for key in old}
    merged = dict(old)
    for key, value in new.items():
        name = spellings.get(canonical(key), key)
        merged[name] = _merged(old.get(name), value)
    return merged
