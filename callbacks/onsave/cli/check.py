"""`onsave check`."""

from typing import Annotated

import typer


def check(
    context: typer.Context,
    recipe: Annotated[
        str, typer.Argument(help="The recipe, or a training command followed by --config: dpo --config R.")
    ],
) -> None:
    """Report everything that would stop a recipe, and print its plan. Trains nothing and creates nothing."""
    from onsave.trl.commands import run_check

    raise typer.Exit(run_check(recipe, context.args))
