"""`onsave check`."""

from typing import Annotated

import typer


def check(
    context: typer.Context,
    recipe: Annotated[
        str, typer.Argument(help="The recipe, or a training command followed by --config: dpo --config R.")
    ],
    trial: Annotated[
        bool, typer.Option("--trial", help="Also run each benchmark on a few items of the starting model, as a job.")
    ] = False,
) -> None:
    """Report everything that would stop a recipe, and print its plan. Trains nothing and publishes nothing."""
    from onsave.trl.commands import run_check

    raise typer.Exit(run_check(recipe, context.args, trial=trial))
