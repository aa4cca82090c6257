"""Mistakes in the set-up, gathered so that they can all be reported at once."""

from collections.abc import Iterable
from dataclasses import dataclass

from onsave.base import say
from onsave.base.errors import BadInput, OnsaveError

KeyPath = tuple[str | int, ...]

_warned_early: set[str] = set()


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
        if not problem.warning:
            errors.append(problem)
        elif problem.message in _warned_early:
            _warned_early.remove(problem.message)
        else:
            say.warning(str(problem))
    if errors:
        raise Problems(errors)


def warn_early(problem: Problem) -> None:
    """Print a warning about a recipe, which the check at the start of training will then not repeat."""
    _warned_early.add(problem.message)
    say.warning(str(problem))


def reported(error: OnsaveError) -> int:
    """Print an error without a traceback, and return its exit status."""
    for problem in error.problems if isinstance(error, Problems) else [error]:
        say.error(str(problem))
    return error.exit_status
