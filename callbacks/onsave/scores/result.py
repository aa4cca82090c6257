"""Reads and validates the result file that a job writes into its folder."""

import json
import math
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.base.errors import OnsaveError

RESULT = "result.json"
WRITTEN_ITEMS = "items.jsonl"  # where a program may write its answers. `items` then compresses them
ITEM_SCORES = "item-scores.npz"
STDERR = "_stderr"
TRUNCATED = "_truncated"
_MAX_BYTES = 16 * 2**20
_EXAMPLE = 'Write an object of metric names and numbers, such as {"accuracy": 0.5}.'


class InvalidResult(OnsaveError):
    """A job's result is missing or invalid."""


@dataclass(frozen=True)
class JobOutput:
    scores: dict[str, float]
    stderr: dict[str, float]  # standard errors, by metric
    truncated: float | None = None  # the share of answers that were cut off at the token limit, if it is known


def read_result(folder: Path) -> JobOutput:
    content = _read_file(folder / RESULT)
    try:
        given = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidResult(f"the result is not JSON: {error}. {_EXAMPLE}") from None
    numbers = validate_scores(given)
    truncated = numbers.pop(TRUNCATED, None)
    errors = {name: numbers[name + STDERR] for name in numbers if name + STDERR in numbers}
    error_names = {name + STDERR for name in errors}
    return JobOutput({name: value for name, value in numbers.items() if name not in error_names}, errors, truncated)


def validate_scores(given: Any) -> dict[str, float]:
    """The result as floats. Raises unless it maps printable names to finite numbers."""
    if not isinstance(given, dict):
        raise InvalidResult(f"the result is not an object, but {given!r:.60}. {_EXAMPLE}")
    if not given.keys() - {TRUNCATED}:
        raise InvalidResult(f"the result is empty. {_EXAMPLE}")
    for name, value in given.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise InvalidResult(f"the result has a metric named {name!r:.60}. Name it with printable text.")
        if not is_finite(value):
            raise InvalidResult(f'the result\'s "{name:.60}" is {value!r:.60}, which is not a finite number.')
    if not 0 <= given.get(TRUNCATED, 0) <= 1:
        raise InvalidResult(f'the result\'s "{TRUNCATED}" is {given[TRUNCATED]}. Write a share, from 0 to 1.')
    return {name: float(value) for name, value in given.items()}


def is_finite(value: Any) -> bool:
    try:
        return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would block forever
            raise InvalidResult(f"the result is not a file. {_EXAMPLE}")
        if status.st_size > _MAX_BYTES:
            raise InvalidResult(f"the result is over 16 MiB ({status.st_size:,} bytes). Put samples in another file.")
        return path.read_bytes()
    except FileNotFoundError:
        raise InvalidResult("the job wrote no result. It must write JSON to the path in ONSAVE_RESULT.") from None
    except PermissionError as error:  # any other OSError may be temporary, so the caller tries again
        raise InvalidResult(f"the result cannot be read: {error}") from None
