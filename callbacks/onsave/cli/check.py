"""`onsave check`."""

from typing import Annotated

import typer


def check(
    context: typer.Context,
    recipe: Annotated[
        str, typer.Argument(help="The recipe. Or, as for train, a command with --config: dpo --config R.")
    ],
) -> None:
    """Report everything that would stop a recipe, and print its plan. Trains nothing and creates nothing."""
    from onsave.settings.flags import recipe_of, split_flags
    from onsave.trainer.internals import trl_cli
    from onsave.trainer.recipes.environment import apply_environment

    flags = split_flags([recipe, *context.args])
    command = None
    if not any(flag.name == "config" for flag in flags):
        flags = split_flags([f"--config={recipe}", *context.args])
    elif not flags[0].name:
        command = trl_cli.command_named(" ".join(flags.pop(0).values))
    apply_environment(loaded := recipe_of(flags))
    trl_cli.commands()  # says so if trl is missing
    from onsave.trainer.recipes.check import check_recipe  # imports torch, so it follows the env

    raise typer.Exit(check_recipe(command, loaded, flags))
