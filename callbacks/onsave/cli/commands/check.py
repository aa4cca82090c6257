"""`onsave check`."""

from typing import Annotated

import typer

from onsave.base.errors import BadInput
from onsave.cli.options import TrainingRecipe


def check(
    context: typer.Context,
    recipe: Annotated[
        str | None, typer.Argument(help="The recipe. With --config: a training command, such as dpo.")
    ] = None,
    config: TrainingRecipe = None,
    trial: Annotated[
        bool, typer.Option("--trial", help="Also run each benchmark on a few items of the starting model, as a job.")
    ] = False,
) -> None:
    """Report everything that would stop a recipe, and print its plan. Trains nothing and publishes nothing."""
    from onsave.trl.commands import run_check

    arguments = [*([recipe] if recipe else []), *context.args, *(f"--config={path}" for path in config or ())]
    if not arguments:
        raise BadInput("no recipe is given. Write: onsave check recipe.yaml")
    raise typer.Exit(run_check(arguments[0], arguments[1:], trial=trial))
