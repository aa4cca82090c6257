"""What stock trl does instead once a recipe has our keys. `_onsave_hook` routes two of trl's methods here."""

import atexit
import dataclasses
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from onsave.base.errors import BadInput, OnsaveError, Problems, report_error
from onsave.base.files import decoded, expanded
from onsave.settings.flags import Flag, recipe_of, split_flags, words_of
from onsave.settings.recipe import OUR_KEYS, load_recipe
from onsave.settings.types import canonical
from onsave.trainer import script
from onsave.trainer.internals import trl_cli
from onsave.trainer.recipes.environment import apply_environment

if TYPE_CHECKING:
    from onsave.trainer.recipes.adopt import Adoption

_SIGNS = frozenset(OUR_KEYS) - {"system_prompt"}  # which many recipes have for reasons of their own


def run_command(stock: Callable[..., int], command: Any, args: Namespace, context: Any) -> int:
    """`trl sft` and the other training commands."""
    name, arguments = trl_cli.command_line_of(command, context)
    if not uses_onsave(split_flags(arguments)):
        return stock(command, args, context)
    return script.run(name, arguments, start_ranks=True)


def parse_arguments(
    stock: Callable[..., Any], parser: Any, args: Iterable[str] | None = None, *options: Any, **named: Any
) -> Any:
    """`TrlParser.parse_args_and_config`, in trl's scripts and in anyone else's."""
    arguments = sys.argv[1:] if args is None else list(args)
    flags = split_flags(arguments)
    if not uses_onsave(flags, declared=trl_cli.options_of(parser)):
        return stock(parser, arguments, *options, **named)
    try:
        return _parse(parser, flags, *options, **named)
    except OnsaveError as error:
        sys.exit(report_error(error))


def uses_onsave(flags: Sequence[Flag], declared: Container[str] = ()) -> bool:
    """Whether one of our keys is given that the script does not declare itself."""
    names = {flag.name.partition(".")[0] for flag in flags}
    for path in (path for flag in flags if flag.name == "config" for path in flag.values):
        names |= _keys_in(path)
    return any(name not in declared for name in names & _SIGNS)


def _keys_in(name: str) -> set[str]:
    if not (os.access(path := expanded(name), os.R_OK) and path.is_file()):
        return set()  # trl's to report; and a pipe can be read only once
    try:
        return set(load_recipe(path).keys)
    except Problems:  # trl might read it all the same, and then ignore our keys
        text = decoded(path.read_bytes(), errors="replace")
        return set(map(canonical, re.findall(r"""(?m)^[ \t]*["']?([\w-]+)["']?[ \t]*:""", text)))


def _parse(
    parser: Any,
    flags: Sequence[Flag],
    return_remaining_strings: bool = False,
    fail_with_unknown_args: bool = True,  # with onsave it always does: a misspelt key would change training
    separate_remaining_strings: bool = False,
) -> tuple[Any, ...]:
    apply_environment(recipe := recipe_of(flags))
    from transformers import TrainingArguments

    from onsave.trainer.recipes.adopt import Adoption
    from onsave.trainer.recipes.review import review_recipe

    if not any(issubclass(kind, TrainingArguments) for kind in parser.dataclass_types):
        raise BadInput(
            "this script parses no training arguments, so the recipe's callbacks cannot be attached. "
            "If it does not train, run it with ONSAVE_DISABLE_HOOK=1."
        )
    review = review_recipe(parser, recipe, flags, others_allowed=return_remaining_strings)
    adoption = Adoption(review)
    _end_cleanly(adoption)
    fields = {field.name for kind in parser.dataclass_types for field in dataclasses.fields(kind)}
    added = {name: value for name, value in vars(review.values).items() if name not in fields}  # by add_argument
    parsed = (*adoption.arguments, *([Namespace(**added)] if added else []))
    if not return_remaining_strings:
        return parsed
    from_recipe = [word for key, value in review.other_keys.items() for word in (f"--{key}", str(value))]
    from_flags = words_of(review.other_flags)
    return (*parsed, from_recipe, from_flags) if separate_remaining_strings else (*parsed, from_recipe + from_flags)


def _end_cleanly(adoption: "Adoption") -> None:
    """In a script that is not ours: show our errors without a traceback, and fail if no trainer took the callbacks."""
    stock = sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        atexit.unregister(on_exit)
        if isinstance(error, OnsaveError):
            sys.exit(report_error(error))
        stock(kind, error, traceback)

    def on_exit() -> None:
        try:
            adoption.require_attached()
        except OnsaveError as error:
            sys.stdout.flush()
            os._exit(report_error(error))  # the only way left to change the status

    sys.excepthook = on_error
    atexit.register(on_exit)
