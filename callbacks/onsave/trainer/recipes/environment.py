"""The `env` block of a recipe."""

import os

from onsave.base.errors import Problem
from onsave.settings.recipe import Recipe


def apply_environment(recipe: Recipe) -> None:
    """Set the variables, as trl does. Call it before importing torch or the Hub client, which read theirs once."""
    block = recipe.keys.get("env") or {}
    if isinstance(block, dict) and all(_is_variable(name, value) for name, value in block.items()):
        os.environ.update({name: str(value or "") for name, value in block.items()})
    else:
        recipe.problems.append(Problem("env must be a block of variables, such as env: {NAME: value}.", ("env",)))


def _is_variable(name: str, value: object) -> bool:
    return bool(name) and "=" not in name and isinstance(value, str | None)
