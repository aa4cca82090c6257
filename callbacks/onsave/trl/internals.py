"""Every use of trl's command line, parser and scripts that goes beyond its documented interface."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NoReturn, get_type_hints

from onsave.base.errors import BadInput, unknown
from onsave.settings.types import canonical


@dataclass(frozen=True)
class Option:
    """A key that a script's parser declares."""

    name: str  # in the script's spelling
    hint: Any
    choices: Sequence[Any] | None
    help: str


def commands() -> list[str]:
    """trl's training commands, the most used first. Imports no torch."""
    if not find_spec("trl"):
        raise BadInput("recipes are trained by trl, which is not installed. Install it: pip install 'onsave[trl]'")
    require_commands()
    kind = _import_name("trl.cli.commands.training", "TrainingCommand")
    names = [
        command.name for command in _import_name("trl.cli.commands", "get_commands")() if isinstance(command, kind)
    ]
    return sorted(names, key=lambda name: (name != "sft", name != "dpo", name != "grpo", name))


def require_commands() -> None:
    """Raise if trl's command line is too old.

    Before 0.29, `trl.cli` is one module. In 0.29, it parses the recipe before it calls a command.
    """
    is_package = (cli := find_spec("trl.cli")) and cli.submodule_search_locations
    if not is_package or "remaining_args" in get_type_hints(_import_name("trl.cli.commands.base", "CommandContext")):
        raise BadInput(
            f"trl {version('trl')} is too old for onsave's keys in `trl sft`, and for `onsave train` and `onsave "
            "check`, which need trl 1.0 or newer. Upgrade trl, or train with a script that gives its trainer "
            "callbacks=onsave.get_callbacks(training_args, model_args)."
        )


def command_named(name: str) -> str:
    if canonical(name) not in (known := commands()):
        raise BadInput(unknown("training command", name, known))
    return canonical(name)


def parser_of(command: str) -> Any:
    return _import_name(f"trl.scripts.{command}", "make_parser")(prog=f"trl {command}")


def train(command: str, arguments: Sequence[Any]) -> None:
    _import_name(f"trl.scripts.{command}", "main")(*arguments)


def options_of(parser: Any) -> dict[str, Option]:
    hints: dict[str, Any] = {}
    for kind in parser.dataclass_types:
        hints |= get_type_hints(kind)
    return {
        canonical(action.dest): Option(action.dest, hints.get(action.dest, Any), action.choices, action.help or "")
        for action in reversed(parser._actions)  # --no_x comes after --x and has the same dest; keep --x
        if action.dest != "help"
    }


def parse_flags(parser: Any, defaults: dict[str, Any], words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The value of every key, and the words that the parser does not know. Builds no dataclass, so needs no GPU."""

    def raise_error(message: str) -> NoReturn:
        raise BadInput(f"{message}.")  # argparse would also print pages of usage text

    parser.set_defaults_with_config(**defaults)
    parser.error = raise_error
    try:
        return parser.parse_known_args(words)
    finally:
        del parser.error


def fields_of(kind: Any, values: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(values, field.name) for field in dataclasses.fields(kind) if field.init}


def flags_of(parser: argparse.ArgumentParser) -> dict[str, tuple[str, bool]]:
    """For each long flag, by canonical name: the parser's spelling, and whether it takes a value."""
    return {
        canonical(flag[2:]): (flag, action.nargs != 0)
        for action in parser._actions
        for flag in action.option_strings
        if flag.startswith("--")
    }


def with_accelerate_config(words: list[str]) -> list[str]:
    """Turns `--accelerate_config fsdp2` into the flag and the file that accelerate takes."""
    try:
        return _import_name("trl.cli.accelerate_config", "resolve_accelerate_config_argument")(words)
    except ValueError as error:
        raise BadInput(str(error)) from None


def command_line_of(command: Any, context: Any) -> tuple[str, list[str]]:
    return command.name, context.argv_after(command.name)


def stock_get_dataset() -> Any:
    return _import_name("trl.scripts.utils", "get_dataset")


def _import_name(module: str, name: str) -> Any:
    owner = import_module(module)
    if not hasattr(owner, name):
        from onsave.trainer.internals.patching import require  # imports torch, which must wait for the recipe's env

        require(owner, name)
    return getattr(owner, name)
