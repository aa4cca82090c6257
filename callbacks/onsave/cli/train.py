"""`onsave train`."""

from typing import Annotated

import typer


def train(
    context: typer.Context,
    command: Annotated[str, typer.Argument(help="One of trl's training commands, such as sft, dpo or grpo.")],
) -> None:
    """Train with a recipe's callbacks: onsave train sft --config RECIPE. Any key can also be given as a flag."""
    from onsave.trl.commands import run_training

    raise typer.Exit(run_training(command, context.args, start_ranks=True))
