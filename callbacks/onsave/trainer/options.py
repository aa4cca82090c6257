"""Checks a callback's options against its constructor, and converts them to the types that it declares."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from onsave.base.errors import unknown
from onsave.settings.parse import what_is_wrong
from onsave.settings.scalars import as_callback_options, as_text
from onsave.settings.types import canonical

MODEL_CONFIG = "model_config"  # onsave gives this parameter itself


def checked_options(factory: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments for `factory`. Raises `ValueError` with the cause."""
    parameters = inspect.signature(factory).parameters
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    named.pop(MODEL_CONFIG, None)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    spellings, hints, options = {canonical(name): name for name in named}, _hints_of(factory), {}
    for key, value in given.items():
        name = spellings.get(canonical(key), key)
        if name not in named and not takes_any:
            raise ValueError(unknown("option", str(key), named) if named else "it takes no options. Remove them.")
        options[name] = _converted(name, value, hints.get(name, Any))
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in options]:
        raise ValueError(f"it needs the option {missing[0]}. Write {{{missing[0]}: ...}} after its name.")
    return options


def _hints_of(factory: Callable[..., Any]) -> dict[str, Any]:
    with suppress(NameError, TypeError):  # it names a type that is imported only for type checkers
        return get_type_hints(factory.__init__ if inspect.isclass(factory) else factory, include_extras=True)
    return {}


def _converted(name: str, value: Any, hint: Any) -> Any:
    """Convert a value to `hint`. Use YAML's value if it has that type, and else the text: `1.10` may be a name."""
    try:
        adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))
        with suppress(ValidationError):
            return adapter.validate_python((as_callback_options(value),), strict=True)[0]
        return adapter.validate_python((as_text(value),))[0]
    except PydanticUserError:  # a type that pydantic cannot check
        return as_callback_options(value)
    except ValidationError as error:
        raise ValueError(f"{name}: {what_is_wrong(error.errors()[0])}") from None
