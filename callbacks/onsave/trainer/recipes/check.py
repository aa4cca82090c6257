"""Everything that would stop a recipe, found without training."""

import re
from collections.abc import Sequence

from onsave.base.errors import Exit, Problems
from onsave.jobs.launch import launch_problems
from onsave.settings.flags import Flag
from onsave.settings.recipe import Recipe
from onsave.settings.values import number_in
from onsave.trainer.internals import trl_cli
from onsave.trainer.recipes.command import review_command
from onsave.trainer.recipes.inputs import build_arguments
from onsave.trainer.recipes.plan import describe_plan
from onsave.trainer.recipes.review import Review
from onsave.trainer.recipes.site import check_site, output_dir_of


def check_recipe(command: str | None, recipe: Recipe, flags: Sequence[Flag]) -> int:
    """Print the problems, or else the plan, and return the exit status."""
    command = command or guess_command(recipe, flags)
    review = review_command(command, recipe, flags)
    build_arguments(review, trial=True, world_size=_world_size(review))
    estimate = check_site(review)
    if "launch" in review.settings.model_fields_set:  # not in `check_site`: training has been launched already
        review.add(launch_problems(review.settings, output_dir_of(review)))
    review.report()
    if review.failed:
        return Exit.BAD_INPUT
    print(describe_plan(command, review, estimate))
    return Exit.OK


def guess_command(recipe: Recipe, flags: Sequence[Flag]) -> str:
    """The command that the recipe names, or else the one that knows most of its keys, or else that in its path."""
    try:
        if "trl" in (launch := recipe.settings.launch).model_fields_set:
            return trl_cli.command_named(launch.trl)
    except Problems:
        pass  # the review reports them
    given = {*recipe.keys, *(flag.name for flag in flags)}
    words = re.split(r"[\W_]", recipe.name.lower())

    def fit(command: str) -> tuple[int, bool]:
        return len(given & trl_cli.options_of(trl_cli.parser_of(command)).keys()), command in words

    return max(trl_cli.commands(), key=fit)


def _world_size(review: Review) -> int | None:
    given = review.other_keys | {flag.name: "".join(flag.values) for flag in review.other_flags}
    count = {name: int(number) for name, text in given.items() if (number := number_in(text)) and number >= 1}
    if "num_processes" in count:
        return count["num_processes"]
    if "nproc_per_node" in count:
        return count["nproc_per_node"] * count.get("nnodes", 1)
    launch = review.settings.launch
    return (launch.nproc or launch.gpus) * launch.nodes or None
