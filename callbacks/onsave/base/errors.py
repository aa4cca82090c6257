"""Errors that users are meant to read, and the exit statuses that go with them."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    PENDING = 3
    PREEMPTED = 75  # EX_TEMPFAIL: run the same command again


class OnsaveError(Exception):
    """Something failed. The message says what happened, to what, and what to do."""

    exit_status = Exit.FAILED


class BadInput(OnsaveError, ValueError):
    """A mistake in a recipe, an argument or the set-up."""

    exit_status = Exit.BAD_INPUT


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    return f'unknown {kind} "{name}".{hint} Known: {", ".join(names)}.'
