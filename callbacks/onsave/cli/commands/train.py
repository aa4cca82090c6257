"""`onsave train`."""

from typing import Annotated

import typer

from onsave.cli.options import TrainingRecipe


def train(
    context: typer.Context,
    command: Annotated[str, typer.Argument(help="One of trl's training commands, such as sft, dpo or grpo.")],
    config: TrainingRecipe = None,
) -> None:
    """Train with a recipe's callbacks: onsave train sft --config RECIPE."""
    from onsave.trl.commands import run_training

    arguments = [*context.args, *(f"--config={path}" for path in config or ())]
    raise typer.Exit(run_training(command, arguments, start_ranks=True))
