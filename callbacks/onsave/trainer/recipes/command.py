"""Runs one of trl's training commands on a recipe: as the command that starts the ranks, or as one of them."""

import os
from collections.abc import Sequence

from onsave.base.errors import Exit, Problem
from onsave.settings.flags import Flag, words_of
from onsave.settings.recipe import Recipe
from onsave.trainer.internals import trl_cli
from onsave.trainer.recipes import launchers
from onsave.trainer.recipes.adopt import Adoption
from onsave.trainer.recipes.inputs import input_problems
from onsave.trainer.recipes.review import Review, review_recipe
from onsave.trainer.recipes.site import check_site

# From the command to the ranks that it starts:
_LAUNCHED = "_ONSAVE_LAUNCHED"  # the recipe's keys for the launcher have been obeyed
_TOKEN = "_ONSAVE_HUB_TOKEN"  # the value of --hub_token, which anyone could read in their argv


def review_command(command: str, recipe: Recipe, flags: Sequence[Flag]) -> Review:
    review = review_recipe(trl_cli.parser_of(command), recipe, flags)
    review.add(input_problems(review))
    return review


def train(command: str, recipe: Recipe, flags: Sequence[Flag]) -> int:
    review = review_command(command, recipe, flags)
    if review.failed:
        check_site(review)
        review.report()
        return Exit.BAD_INPUT
    for_launcher = launchers.launcher_flags(review.other_keys, review.other_flags)
    if not launchers.is_needed(for_launcher):
        return _train_here(command, review)  # a child would import everything again, and miss our signals
    token = review.values.hub_token
    for_ranks = [flag for flag in flags if flag not in review.other_flags and token not in flag.values]
    os.environ[_LAUNCHED] = "1"
    if any(token in flag.values for flag in flags):
        os.environ[_TOKEN] = token
    return launchers.launch(for_launcher, "onsave.trainer.script", [command, *words_of(for_ranks)])


def train_as_rank(command: str, recipe: Recipe, flags: Sequence[Flag]) -> int:
    if token := os.environ.pop(_TOKEN, None):
        recipe.keys["hub_token"] = token
    review = review_command(command, recipe, flags)
    if not os.environ.pop(_LAUNCHED, None):
        for name in [*review.other_keys, *(flag.name for flag in review.other_flags)]:
            if name in launchers.known_flags():
                message = f"{name} is for the launcher of `trl {command}`, and has no effect under another. Remove it."
                review.add([Problem(message, (name,), warning=True)])
    return _train_here(command, review)


def _train_here(command: str, review: Review) -> int:
    adoption = Adoption(review)
    trl_cli.train(command, adoption.arguments)
    adoption.require_attached()
    return Exit.OK
