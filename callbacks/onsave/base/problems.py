"""Mistakes in the set-up, gathered so that they can all be reported at once."""

from collections.abc import Iterable
from dataclasses import dataclass

from onsave.base import say
from onsave.base.errors import BadInput

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    message: str
    key: KeyPath = ()  # where it is in a recipe, such as ("onsave", "slurm", "time") or ("benchmarks", 0)
    warning: bool = False
    place: str = ""  # "recipes/sft.yaml, line 14", once the recipe is known

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class Problems(BadInput):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def settle(problems: Iterable[Problem]) -> None:
    """Print the warnings, and raise the errors together."""
    errors = []
    for problem in problems:
        if problem.warning:
            say.warning(str(problem))
        else:
            errors.append(problem)
    if errors:
        raise Problems(errors)
