"""Reads a recipe and flags against a script's parser, and gathers every mistake that shows in them alone."""

import argparse
import difflib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onsave.base.errors import BadInput, KeyPath, Problem, Problems, warn_early
from onsave.base.logging import logger
from onsave.settings.document import as_text
from onsave.settings.flags import Flag, override, split_flags, words_of
from onsave.settings.older import OLDER_KEYS, Translation, translate
from onsave.settings.parse import parse_settings
from onsave.settings.recipe import OUR_KEYS, Recipe, our_keys
from onsave.settings.run import STOCK_KEYS, Settings
from onsave.settings.types import canonical
from onsave.settings.values import ABSENT, typed_value
from onsave.trainer import registry
from onsave.trainer.internals import trl_cli
from onsave.trainer.recipes import launchers
from onsave.trainer.requirements import argument_problems


@dataclass
class Review:
    parser: Any
    options: dict[str, trl_cli.Option]
    recipe: Recipe
    translation: Translation
    values: argparse.Namespace = field(default_factory=argparse.Namespace, repr=False)  # of the script's keys
    keys: dict[str, Any] = field(default_factory=dict)  # ours, as `attach` takes them
    settings: Settings = field(default_factory=Settings)  # if some keys are wrong, the others
    # What neither we nor the script know:
    other_keys: dict[str, Any] = field(default_factory=dict)
    other_flags: list[Flag] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(not problem.warning for problem in self.problems)

    def add(self, problems: Iterable[Problem]) -> None:
        self.problems += self.recipe.locate(replace(problem, key=self._as_given(problem.key)) for problem in problems)

    def report(self) -> None:
        for notice in self.recipe.locate(self.translation.notices):
            logger.info(str(notice))
        for problem in sorted(self.problems, key=lambda problem: not problem.warning):
            if problem.warning:
                warn_early(problem)
            else:
                logger.error(str(problem))

    def _as_given(self, key: KeyPath) -> KeyPath:
        origins = self.translation.origins
        return (origins[str(key[0])],) if key and key[0] in origins else key


def review_recipe(parser: Any, recipe: Recipe, flags: Sequence[Flag], *, others_allowed: bool = False) -> Review:
    """Unless `others_allowed`, a key or flag that is not ours, the script's or a launcher's is a mistake."""
    options = trl_cli.options_of(parser)
    recipe, flags = override(recipe, flags, {*OUR_KEYS, *OLDER_KEYS} - options.keys())
    given_as_flags = {(flag.name,): f"--{flag.name}" for flag in flags if flag.name}
    recipe = replace(recipe, places=recipe.places | given_as_flags)
    review = Review(parser, options, recipe, translate(recipe.keys, options))
    review.add([*recipe.problems, *review.translation.problems])
    _read_script_keys(review, flags)
    _read_our_keys(review)
    if not others_allowed:
        review.add(_unknown(review))
    review.add(_callback_problems(review.settings.callbacks))
    review.add(argument_problems(review.settings, review.values))
    return review


def _read_script_keys(review: Review, flags: Sequence[Flag]) -> None:
    defaults = {}
    for key, given in review.translation.keys.items():
        if option := review.options.get(key):
            try:
                if (value := typed_value(key, given, option.hint, option.choices)) is not ABSENT:
                    defaults[option.name] = value
            except ValueError as error:
                cause = "must be text." if key == "hub_token" else error
                review.add([Problem(f"{review.translation.origins.get(key, key)}: {cause}", (key,))])
        elif key not in (*OUR_KEYS, "env"):
            review.other_keys[key] = as_text(given)
    try:
        review.values, unknown_words = trl_cli.parse_flags(review.parser, defaults, words_of(flags))
    except BadInput as error:
        raise Problems([*review.problems, Problem(str(error))]) from None
    review.other_flags = split_flags(unknown_words)


def _read_our_keys(review: Review) -> None:
    values = vars(review.values)
    # A script that declares one of our keys keeps it. We only read it, and leave it the callbacks that it defines.
    given = review.recipe.keys | {key: values[key] for key in OUR_KEYS if key in values}
    if "callbacks" in values:
        given["callbacks"] = [name for name in values["callbacks"] or [] if canonical(name) in registry.CALLBACKS]
    try:
        review.keys = our_keys(given)
    except Problems as error:
        review.add(error.problems)
        review.keys = our_keys({key: value for key, value in given.items() if (key,) != error.problems[0].key})
    keys = review.keys | {key: values[key] for key in STOCK_KEYS if values.get(key) is not None}
    try:
        review.settings = parse_settings(keys)
    except Problems as error:
        review.add(error.problems)
        review.settings = _salvaged(keys, error.problems)


def _salvaged(keys: Mapping[str, Any], problems: list[Problem]) -> Settings:
    """The settings without the wrong keys, so that the right ones can be checked in the same go."""
    wrong = {problem.key[:2] for problem in problems} | {problem.key[:1] for problem in problems}
    kept = {key: value for key, value in keys.items() if (key,) not in wrong}
    if isinstance(block := keys.get("onsave"), dict):
        kept["onsave"] = {key: value for key, value in block.items() if ("onsave", canonical(key)) not in wrong}
    if isinstance(entries := keys.get("benchmarks"), list):
        # A harmless stand-in keeps the later entries at their index, and so at their line.
        kept["benchmarks"] = [
            {"name": f"entry {index}", "command": sys.executable} if ("benchmarks", index) in wrong else entry
            for index, entry in enumerate(entries)
        ]
    try:
        return parse_settings(kept)
    except Problems:
        return Settings()


def _callback_problems(names: list[str]) -> list[Problem]:
    problems = registry.callback_problems(names)
    for index, name in enumerate(names):
        try:
            registry.CALLBACKS.get(name)  # a plugin that cannot be imported would fail only after the model has loaded
        except BadInput as error:
            problems.append(Problem(str(error), ("callbacks", index)))
    return problems


def _unknown(review: Review) -> list[Problem]:
    problems = []
    for name in [*review.other_keys, *(flag.name for flag in review.other_flags)]:
        if not name:  # it is not quoted back: it may be a token
            problems.append(Problem("a word on the command line follows no flag that takes it. Write --key value."))
        elif name not in launchers.known_flags():
            problems.append(Problem(f'unknown key "{name}". {_remedy(name, review)}', (name,)))
    return problems


def _remedy(name: str, review: Review) -> str:
    if name in Settings.model_fields:
        return f"It belongs in the onsave block, as in onsave: {{{name}: ...}} or --onsave.{name}."
    spelt = review.recipe.keys.keys()
    known = {*review.options, *OUR_KEYS, *OLDER_KEYS, "env", "nproc_per_node", "accelerate_config"} - spelt
    if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
        return f'Did you mean "{nearest[0]}"?'
    return f"Neither onsave nor {review.parser.prog} reads it. Remove it."
