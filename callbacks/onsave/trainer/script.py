"""`python -m onsave.trainer.script sft --config R`: trl's script for that command, as one rank under any launcher."""

import sys
from collections.abc import Sequence

from onsave.base.errors import OnsaveError, report_error
from onsave.settings.flags import recipe_of, split_flags
from onsave.trainer.internals import trl_cli
from onsave.trainer.recipes.environment import apply_environment


def run(command: str, arguments: Sequence[str], *, start_ranks: bool) -> int:
    """Train, and return the exit status. With `start_ranks`, do so on as many processes as `trl` would."""
    try:
        command = trl_cli.command_named(command)
        flags = split_flags(arguments)
        apply_environment(recipe := recipe_of(flags))
        from onsave.trainer.recipes.command import train, train_as_rank  # imports torch, so it follows the env

        return (train if start_ranks else train_as_rank)(command, recipe, flags)
    except OnsaveError as error:
        return report_error(error)


if __name__ == "__main__":
    sys.exit(run("".join(sys.argv[1:2]), sys.argv[2:], start_ranks=False))
