"""Gives the text of a training script's key the type that the script declares for it."""

import dataclasses
import math
import re
from collections.abc import Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from onsave.base.errors import unknown
from onsave.base.files import expanded
from onsave.settings.document import Unquoted, as_text, as_yaml
from onsave.settings.recipe import truth
from onsave.settings.types import canonical

ABSENT: Any = object()  # an empty key that leaves the default
_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]{0,30}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number, such as 0.5 or 1e-4", str: "text"}
_WANTED |= {list: "a list", tuple: "a list", dict: "a block of keys"}
_NAMES = ("_dir", "_path", "_name", "_revision")  # keys for which even "true" is a name
# Declared as text for the sake of the command line, yet the Trainer takes more.
_ALSO = {"resume_from_checkpoint": bool, "scale_rewards": bool, "fsdp": bool | list[str]}


def typed_value(key: str, value: Any, hint: Any, choices: Sequence[Any] | None = None) -> Any:
    """Raises `ValueError` with a message for the recipe's author."""
    if key == "report_to" and (value is None or truth(value) is False or canonical(value) == "none"):
        return "none"
    if key == "chat_template_kwargs" and isinstance(value, dict):
        return as_yaml(value)  # they are printed into prompts, so "1.10" must stay as it is
    if key.endswith(_NAMES):
        value = as_text(value)
    return _convert(value, [*_members(hint), *(_members(_ALSO[key]) if key in _ALSO else [])], choices)


def number_in(value: Any) -> int | float | None:
    if not isinstance(value, str) or not _NUMBER.fullmatch(text := value.strip()):
        return None
    text = text.replace("_", "")
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _members(hint: Any) -> list[Any]:
    return list(get_args(hint)) if get_origin(hint) in (Union, UnionType) else [hint]


def _convert(value: Any, members: list[Any], choices: Sequence[Any] | None = None) -> Any:
    kinds = {get_origin(member) or member: member for member in members}
    if value is None:
        return None if NoneType in kinds else ABSENT
    sequence = kinds.get(list) or kinds.get(tuple)
    if sequence and (isinstance(value, list) or not kinds.keys() & {str, bool}):
        item = next(iter(get_args(sequence)), Any)
        given = value if isinstance(value, list) else [value]
        return [_item(each, item, choices) for each in given if each is not None]
    enums = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Enum)]
    if isinstance(value, str) and (choices := choices or [member.value for enum in enums for member in enum]):
        return _choice(value, choices)
    if (isinstance(value, dict) and dict in kinds) or not kinds.keys() & _WANTED.keys():
        return _free(value)
    if isinstance(value, str) and (scalar := _scalar(value, kinds)) is not ABSENT:
        return scalar
    wanted = " or ".join(_WANTED[kind] for kind in kinds if kind in _WANTED)
    given_as = f'"{value[:60]}"' if isinstance(value, str) else _WANTED[type(value)]
    raise ValueError(f"must be {wanted}, not {given_as}.")


def _item(value: Any, hint: Any, choices: Sequence[Any] | None) -> Any:
    if not dataclasses.is_dataclass(hint):
        return _convert(value, _members(hint), choices)
    hints = get_type_hints(hint)
    if not isinstance(value, dict):
        raise ValueError(f"each entry must be a block with the keys {', '.join(hints)}.")
    entry = {}
    for name, given in value.items():
        if (key := canonical(name)) not in hints:
            raise ValueError(unknown("key", name, hints))
        if (converted := _convert(given, _members(hints[key]))) is not ABSENT:
            entry[key] = converted
    return entry


def _choice(text: str, choices: Sequence[Any]) -> Any:
    spellings = {canonical(str(choice)): choice for choice in choices}
    name = "no" if "no" in spellings and truth(text) is False else canonical(text)
    if name not in spellings:
        raise ValueError(unknown("value", text, map(str, choices)))
    return spellings[name]


def _scalar(text: str, kinds: dict[Any, Any]) -> Any:
    number = number_in(text)
    if number is None and isinstance(resolved := as_yaml(text), float) and math.isinf(resolved):
        number = resolved
    if bool in kinds and truth(text) is not None:
        return truth(text)
    if float in kinds and number is not None:
        return number
    if int in kinds and number is not None and number % 1 == 0:
        return int(number)
    if str in kinds:
        # A script that declares text and is used to `false` would take "false" for true.
        return as_yaml(text) if isinstance(text, Unquoted) and text.lower() in ("true", "false") else _text(text)
    return None if NoneType in kinds and text.lower() in ("none", "null") else ABSENT


def _text(text: str) -> str:
    return str(expanded("~")) + text[1:] if text.startswith("~/") else str(text)


def _free(value: Any, key: str = "") -> Any:
    """Options whose types nobody declares, such as those of `lr_scheduler_kwargs`."""
    if isinstance(value, dict):
        return {name: _free(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [item if type(item) is str else _free(item, key) for item in value]  # quoted, as stop words are
    if value is None or key.endswith("revision"):
        return value and str(value)
    if (number := number_in(value)) is not None:
        return number
    if value.lower() in ("true", "false"):
        return truth(value)
    return _text(resolved) if isinstance(resolved := as_yaml(value), str) else resolved
