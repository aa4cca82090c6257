"""Converts the scalars of a recipe, which the reader leaves as text, to numbers and booleans.

Only the user of a key knows its type: `1.10` is a number for `learning_rate` and a name for `hub_model_revision`.
Every conversion is in this module, except those that pydantic makes for a field with a declared type.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from onsave.base.errors import KeyPath
from onsave.base.files import expanded

_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]{0,30}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_PLAIN_NUMBER_OR_BOOL = re.compile(r"(?i)true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_NUMBER_AND_BOOL_TAGS = [f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool")]


class Unquoted(str):
    """Text that was written without quotes. YAML reads it as a number or a boolean if it looks like one."""


def parse_bool(value: Any) -> bool | None:
    """The value of a word such as "yes" or "False", or None if it is not a boolean."""
    try:
        return TypeAdapter(bool).validate_python(as_text(value))
    except ValidationError:
        return None


def parse_number(value: Any) -> int | float | None:
    """The value of a decimal number, or None. Unlike PyYAML, it reads `1e-4` as a number and `010` as ten."""
    if not isinstance(value, str) or not _NUMBER.fullmatch(text := value.strip()):
        return None
    text = text.replace("_", "")
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def expand_home(text: str) -> str:
    return str(expanded("~")) + text[1:] if text.startswith("~/") else str(text)


def as_text(value: Any) -> Any:
    """A copy in which every `Unquoted` is a plain `str`."""
    return _convert_scalars(value, lambda text, key: str(text) if isinstance(text, Unquoted) else text)


def as_yaml(value: Any) -> Any:
    """A copy in which unquoted numbers and booleans are converted as a YAML loader would convert them."""
    return _convert_scalars(value, lambda text, key: _yaml_value(text) if isinstance(text, Unquoted) else text)


def as_trainer_options(value: Any) -> Any:
    """Convert a block of the training script whose keys have no declared types, such as `lr_scheduler_kwargs`."""

    def convert(text: str, key: KeyPath) -> Any:
        quoted_list_item = key and isinstance(key[-1], int) and not isinstance(text, Unquoted)  # such as a stop word
        if quoted_list_item or _is_revision(key):
            return str(text)
        if (number := parse_number(text)) is not None:
            return number
        if text.lower() in ("true", "false"):
            return parse_bool(text)
        return expand_home(converted) if isinstance(converted := as_yaml(text), str) else converted

    return _convert_scalars(value, convert)


def as_callback_options(value: Any) -> Any:
    """Like `as_yaml`, but `1e-4` is a number too."""

    def convert(text: str, key: KeyPath) -> Any:
        number = parse_number(text) if isinstance(text, Unquoted) else None
        return as_yaml(text) if number is None else number

    return _convert_scalars(value, convert)


def as_harness_options(value: Any) -> Any:
    """Convert a block that is passed on to a harness, such as `model_args`.

    It converts fewer forms than `as_trainer_options`: `007` and `no` stay text. The result is stored as part of the
    benchmark's definition, so a change to these rules would change stored runs.
    """

    def convert(text: str, key: KeyPath) -> Any:
        return _yaml_value(text) if _PLAIN_NUMBER_OR_BOOL.fullmatch(text) and not _is_revision(key) else text

    return _convert_scalars(value, convert)


def _convert_scalars(value: Any, convert: Callable[[str, KeyPath], Any], key: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {name: _convert_scalars(item, convert, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_scalars(item, convert, (*key, index)) for index, item in enumerate(value)]
    return convert(value, key) if isinstance(value, str) else value


def _is_revision(key: KeyPath) -> bool:
    """Whether the key holds a revision, which stays text even if it looks like a number."""
    return next((part for part in reversed(key) if isinstance(part, str)), "").endswith("revision")


def _yaml_value(text: str) -> Any:
    if yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False)) not in _NUMBER_AND_BOOL_TAGS:
        return str(text)
    try:
        return yaml.safe_load(text)
    except ValueError:  # "0x_", or thousands of digits: YAML's pattern matches, but `int` fails
        return str(text)
