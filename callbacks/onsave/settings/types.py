"""The base class and the field types of the settings.

The recipe reader leaves every scalar as text, so each type here accepts both text and a Python value.
"""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from onsave.base.errors import unknown
from onsave.base.files import absolute
from onsave.settings.scalars import as_harness_options

T = TypeVar("T")

STORED = "stored"  # the `context` for validating settings that a run's records hold


def canonical(name: Any) -> Any:
    """The standard spelling of a name: `Push-To-Hub` becomes `push_to_hub`."""
    return name.strip().lower().replace("-", "_") if isinstance(name, str) else name


class Section(BaseModel):
    """A block of settings. Keys may come in any case or with hyphens, and an empty key means the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keys = {canonical(key): value for key, value in given.items()}
        if len(keys) < len(given):
            raise ValueError("a key is given twice, in two spellings. Keep one.")
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


def one_of(kind: str, *names: str) -> BeforeValidator:
    """A validator that accepts one of `names`, in any case and with hyphens or underscores."""
    spellings = {canonical(name): name for name in names}

    def choose(given: Any) -> str:
        if (name := spellings.get(canonical(str(given)))) is None:
            raise ValueError(unknown(kind, str(given), names))
        return name

    return BeforeValidator(choose)


def plausible(accepts: Callable[[Any], bool], expected: str) -> AfterValidator:
    """A validator that refuses implausible values in new settings. Settings stored in a run's records always pass."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if info.context != STORED and not accepts(value):
            raise ValueError(f"must be {expected}, not {str(value)[:60]}.")
        return value

    return AfterValidator(check)


def at_most(limit: int) -> AfterValidator:
    return plausible(lambda count: count <= limit, f"at most {limit}")


def parse_duration(duration: str) -> int:
    """The seconds of a time in any of Slurm's forms: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`."""
    match = re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})", duration.strip())
    if not match:
        raise ValueError(f'"{duration}" is not a time. Write hours:minutes:seconds, such as "2:00:00".')
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _normalised_duration(given: str) -> str:
    minutes, seconds = divmod(parse_duration(given), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _absolute_path(given: Any) -> Any:
    return str(absolute(given)) if isinstance(given, str | os.PathLike) else given


def as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Duration = Annotated[str, AfterValidator(_normalised_duration)]  # normalised to H:MM:SS
AbsolutePath = Annotated[str, BeforeValidator(_absolute_path)]
Many = Annotated[list[T], BeforeValidator(as_list)]  # a list; a single item is read as a list of one
HarnessOptions = Annotated[dict[str, Any], BeforeValidator(as_harness_options)]
