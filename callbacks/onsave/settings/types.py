"""The kinds of value that settings take.

A recipe hands over every scalar as the text that was typed, so each type here accepts text as well as a Python value.
"""

import os
import re
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from onsave.base.errors import unknown
from onsave.base.files import absolute

T = TypeVar("T")


def canonical(name: Any) -> Any:
    """A name as we spell it: `Push-To-Hub` is `push_to_hub`."""
    return name.strip().lower().replace("-", "_") if isinstance(name, str) else name


class Section(BaseModel):
    """A block of settings. Keys may come in any case or with hyphens, and an empty key means the default."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        tidy = {canonical(key): value for key, value in given.items()}
        if len(tidy) < len(given):
            raise ValueError("a key is given twice, in two spellings. Keep one.")
        return {key: value for key, value in tidy.items() if value is not None or key not in cls.model_fields}


def one_of(kind: str, *names: str) -> BeforeValidator:
    """Validates a choice, whatever its case and whether it is typed with hyphens or underscores."""
    spellings = {canonical(name): name for name in names}

    def choose(given: Any) -> str:
        if (name := spellings.get(canonical(str(given)))) is None:
            raise ValueError(unknown(kind, str(given), names))
        return name

    return BeforeValidator(choose)


def seconds_in(duration: str) -> int:
    """Read a time in any of Slurm's forms: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`."""
    match = re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})", duration.strip())
    if not match:
        raise ValueError(f'"{duration}" is not a time. Write hours:minutes:seconds, such as "2:00:00".')
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _duration(given: str) -> str:
    minutes, seconds = divmod(seconds_in(given), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _path(given: Any) -> Any:
    return str(absolute(given)) if isinstance(given, str | os.PathLike) else given


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _as_yaml_reads(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: value if str(key).endswith("revision") else _as_yaml_reads(value) for key, value in given.items()}
    if isinstance(given, list):
        return [_as_yaml_reads(value) for value in given]
    if isinstance(given, str) and re.fullmatch(r"(?i)true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?", given):
        return yaml.safe_load(given)
    return given


Duration = Annotated[str, AfterValidator(_duration)]  # normalised to H:MM:SS
AbsolutePath = Annotated[str, BeforeValidator(_path)]
Many = Annotated[list[T], BeforeValidator(_listed)]  # one item may stand for a list
Passthrough = Annotated[dict[str, Any], BeforeValidator(_as_yaml_reads)]  # options for another program
